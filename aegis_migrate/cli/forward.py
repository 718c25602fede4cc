"""The commands of phases 1 to 4, and `run`."""

from typing import Annotated

import typer

from aegis_migrate.cli import output, progress, steer, verify
from aegis_migrate.cli.observer import LOOPBACK, MetricsHost, MetricsPort, Observer, serving_metrics
from aegis_migrate.cli.options import (
    DEFAULT_PLAYBOOK,
    DryRun,
    Dsn,
    LogJson,
    Override,
    PlaybookPath,
    Reason,
    Workers,
    Yes,
    open_session,
)
from aegis_migrate.migration import prechecks, runner, upkeep, verification
from aegis_migrate.migration.session import Session
from aegis_migrate.schema.position import PHASE_NAMES, Position


def print_phases(session: Session, to: int, only_last: bool) -> None:
    phases = runner.preview(session, to)
    output.print_steps(
        session,
        [step for phase, planned in phases if phase == to or not only_last for step in planned],
    )


def complete(session: Session, phase: int, dry_run: bool, happened: str) -> None:
    if dry_run:
        print_phases(session, phase, only_last=True)
    elif session.state.position.has_completed(phase):
        prechecks.apply_playbook_version(session)
        output.conclude(session, "Already done:")
    else:
        prechecks.require_phase(session.state, phase - 1, PHASE_NAMES[phase])
        with progress.showing(session.playbook):
            runner.advance(session, phase)
        output.conclude(session, happened)


def add_columns(
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    dry_run: DryRun = False,
    log_json: LogJson = False,
) -> None:
    """Phase 1: add the empty new columns, the wrapped keys and the readers."""
    with open_session(playbook, dsn) as session:
        complete(session, 1, dry_run, "The new columns are there, and empty.")


def dual_write(
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    dry_run: DryRun = False,
    log_json: LogJson = False,
) -> None:
    """Phase 2: keep both columns in step. The application's new version can go out from now on."""
    with open_session(playbook, dsn) as session:
        complete(
            session,
            2,
            dry_run,
            "Dual-write is on, so the application's new version can be deployed.",
        )


def backfill(
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    workers: Workers = None,
    max_rows_per_second: Annotated[
        float | None,
        typer.Option(metavar="N", help="A rate limit over all hosts; 0 lifts it."),
    ] = None,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = LOOPBACK,
    dry_run: DryRun = False,
    log_json: LogJson = False,
) -> None:
    """Phase 3: convert the existing rows. Run it again to resume, or on more hosts to go faster."""
    with (
        open_session(playbook, dsn, workers) as session,
        Observer(session.playbook, dsn) as observer,
        serving_metrics(observer, metrics_host, metrics_port),
    ):
        if max_rows_per_second is not None and session.state.phase >= 2 and not dry_run:
            steer.set_rate_limit(session, max_rows_per_second)
        if dry_run or session.state.phase < 3 or session.state.new_is_master:
            complete(session, 3, dry_run, "The back-fill is finished.")
            return
        with progress.showing(session.playbook):
            rejected = upkeep.refill(session)
        left = f"{rejected:,} rejected rows are" if rejected else "no row is"
        output.conclude(session, f"Already done, and after another sweep {left} left to convert:")


def flip(
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    workers: Workers = None,
    override: Override = None,
    reason: Reason = "",
    dry_run: DryRun = False,
    log_json: LogJson = False,
) -> None:
    """Phase 4: verify, switch reads to AEGIS, and start the soak."""
    with open_session(playbook, dsn, workers, override, reason) as session:
        complete(session, 4, dry_run, "Reads come from AEGIS, and the soak has begun.")


def run(
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    to: Annotated[
        int, typer.Option(min=1, max=5, metavar="PHASE", help="The last phase to complete.")
    ] = 3,
    workers: Workers = None,
    override: Override = None,
    reason: Reason = "",
    dry_run: DryRun = False,
    yes: Yes = False,
    log_json: LogJson = False,
) -> None:
    """Go through the phases as far as the back-fill, and verify. Only --to goes further."""
    with open_session(playbook, dsn, workers, override, reason) as session:
        if dry_run:
            print_phases(session, to, only_last=False)
            return
        state = session.state
        if not state.position.has_completed(to):
            question = f"Take {state.name} from {state} to phase {to} ({PHASE_NAMES[to]})?"
            output.confirm(yes, question, typed=state.name if to == 5 else None)
        with progress.showing(session.playbook):
            runner.advance(session, to)
            if (
                to == 3
                and session.state.position is Position.BACKFILLED
                and not verification.stands(session.db, session.state)
            ):
                verify.conclude(session, upkeep.verify(session))
                return
        output.conclude(
            session, "Done:" if not state.position.has_completed(to) else "Already done:"
        )
