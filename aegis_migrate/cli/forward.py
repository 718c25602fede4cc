"""The commands of phases 1 to 4, and `run`. `drop` uses `complete` too."""

from typing import Annotated

import typer

from aegis_migrate.cli import options, output, progress, steer, verify
from aegis_migrate.migration import prechecks, runner, tenants, upkeep, verification
from aegis_migrate.migration.session import Session
from aegis_migrate.reports.observer import Observer
from aegis_migrate.schema.position import PHASE_NAMES, Position
from aegis_migrate.wording import counted


def complete(session: Session, phase: int, dry_run: bool, happened: str) -> None:
    if dry_run:
        prechecks.require_tables(session)
        previewed = runner.preview(session, phase)
        output.print_steps(session, *(steps for number, steps in previewed if number == phase))
        return
    with progress.showing(session.playbook):
        tenants.catch_up(session)
    if session.state.position.has_completed(phase):
        output.conclude(session, "Already done:")
    else:
        prechecks.require_phase(session.state, phase - 1, PHASE_NAMES[phase])
        with progress.showing(session.playbook):
            runner.advance(session, phase, repeats_warnings=True)
        output.conclude(session, happened)


def add_columns(
    playbook: options.PlaybookPath = options.DEFAULT_PLAYBOOK,
    dsn: options.Dsn = "",
    dry_run: options.DryRun = False,
    log_json: options.LogJson = False,
    yes: options.Unasked = False,
) -> None:
    """Phase 1: add the empty new columns, the wrapped keys and the readers."""
    with options.open_session(playbook, dsn) as session:
        complete(session, 1, dry_run, "The new columns are there, and empty.")


def dual_write(
    playbook: options.PlaybookPath = options.DEFAULT_PLAYBOOK,
    dsn: options.Dsn = "",
    dry_run: options.DryRun = False,
    log_json: options.LogJson = False,
    yes: options.Unasked = False,
) -> None:
    """Phase 2: keep both columns in step. The new one stays closed until the back-fill ends."""
    with options.open_session(playbook, dsn) as session:
        complete(session, 2, dry_run, "Dual-write is on.")


def backfill(
    playbook: options.PlaybookPath = options.DEFAULT_PLAYBOOK,
    dsn: options.Dsn = "",
    workers: options.Workers = None,
    max_rows_per_second: Annotated[
        float | None,
        typer.Option(metavar="N", help="A rate limit over all hosts; 0 lifts it."),
    ] = None,
    metrics_port: options.MetricsPort = None,
    metrics_host: options.MetricsHost = options.LOOPBACK,
    dry_run: options.DryRun = False,
    log_json: options.LogJson = False,
    yes: options.Unasked = False,
) -> None:
    """Phase 3: convert the existing rows. Run it again to resume, or on more hosts to go faster."""
    with (
        options.open_session(playbook, dsn, workers) as session,
        Observer(session.playbook, dsn) as observer,
        observer.serving_metrics(metrics_host, metrics_port),
    ):
        if max_rows_per_second is not None and session.state.seals_writes and not dry_run:
            steer.set_rate_limit(session, max_rows_per_second)
        if dry_run or not session.state.is_filled or session.state.new_is_master:
            complete(session, 3, dry_run, "The back-fill is finished.")
            return
        with progress.showing(session.playbook):
            tenants.catch_up(session)
            rejected = upkeep.refill(session)
        found = "Every row is converted"
        if rejected:
            found = f"{counted(rejected, 'row is', 'rows are')} still rejected"
        happened = f"Already done. The table was checked again. {found}."
        output.conclude(session, happened, "rejects" if rejected else None)


def flip(
    playbook: options.PlaybookPath = options.DEFAULT_PLAYBOOK,
    dsn: options.Dsn = "",
    workers: options.Workers = None,
    override: options.Override = None,
    reason: options.Reason = "",
    dry_run: options.DryRun = False,
    log_json: options.LogJson = False,
    yes: options.Unasked = False,
) -> None:
    """Phase 4: verify, switch reads to AEGIS, and start the soak."""
    with options.open_session(playbook, dsn, workers, override, reason) as session:
        complete(session, 4, dry_run, "Reads come from AEGIS, and the soak has begun.")


def run(
    playbook: options.PlaybookPath = options.DEFAULT_PLAYBOOK,
    dsn: options.Dsn = "",
    to: Annotated[
        int, typer.Option(min=1, max=5, metavar="PHASE", help="The last phase to complete.")
    ] = 3,
    workers: options.Workers = None,
    override: options.Override = None,
    reason: options.Reason = "",
    dry_run: options.DryRun = False,
    yes: options.Yes = False,
    log_json: options.LogJson = False,
) -> None:
    """Go through the phases as far as the back-fill, and verify. Only --to goes further."""
    with options.open_session(playbook, dsn, workers, override, reason) as session:
        if dry_run:
            prechecks.require_tables(session)
            output.print_steps(session, *(steps for _, steps in runner.preview(session, to)))
            return
        state = session.state
        if not state.position.has_completed(to):
            question = f"Take {state.name} from {state} to phase {to} ({PHASE_NAMES[to]})?"
            output.confirm(yes, question, typed=state.name if to == 5 else None)
        with progress.showing(session.playbook):
            tenants.catch_up(session)
            runner.advance(session, to)
            if (
                to == 3
                and session.state.position is Position.BACKFILLED
                and not verification.stands(session.db, session.state)
            ):
                verify.conclude(session, upkeep.verify(session))
                return
        output.conclude(session, "Already done:" if state.position.has_completed(to) else "Done:")
