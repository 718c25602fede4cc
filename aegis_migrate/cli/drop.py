"""Phase 5."""

from typing import Annotated

import typer

from aegis_migrate.cli import forward, options, output
from aegis_migrate.migration import prechecks, runner
from aegis_migrate.migration.session import Session


def drop(
    playbook: options.PlaybookPath = options.DEFAULT_PLAYBOOK,
    dsn: options.Dsn = "",
    rehearse: Annotated[
        bool,
        typer.Option(
            "--rehearse",
            help="Only rename the legacy columns and keep them in step: `rollback` stays instant.",
        ),
    ] = False,
    workers: options.Workers = None,
    override: options.Override = None,
    reason: options.Reason = "",
    dry_run: options.DryRun = False,
    yes: options.Yes = False,
    log_json: options.LogJson = False,
) -> None:
    """Phase 5: after a clean soak, prove the new columns complete and drop the legacy ones."""
    with options.open_session(playbook, dsn, workers, override, reason) as session:
        if rehearse:
            _rehearse(session, dry_run, yes)
            return
        if not dry_run and not session.state.position.has_completed(5):
            prechecks.require_phase(session.state, 4, "drop")
            question = f"Drop {_names(session)}? Undoing it takes a rebuild of every row."
            output.confirm(yes, question, typed=session.state.name)
        forward.complete(session, 5, dry_run, "The legacy columns are dropped.")


def _rehearse(session: Session, dry_run: bool, yes: bool) -> None:
    planned = runner.rehearsal(session)
    if dry_run:
        output.print_steps(session, planned)
        return
    if planned:
        output.confirm(yes, f"Rename {_names(session)}? Whatever still names it will fail.")
        runner.rehearse(session)
    undo = output.command(session.playbook, "rollback --to 4")
    output.conclude(session, f"Watch for failing queries; `{undo}` gives the names back at once.")


def _names(session: Session) -> str:
    return ", ".join(map(str, session.targets))
