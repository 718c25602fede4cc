"""Going back."""

from typing import Annotated

import typer

from aegis_migrate.cli import options, output, progress
from aegis_migrate.migration import runner, tenants
from aegis_migrate.schema.position import PHASE_NAMES


def rollback(
    playbook: options.PlaybookPath = options.DEFAULT_PLAYBOOK,
    dsn: options.Dsn = "",
    to: Annotated[
        int | None,
        typer.Option(min=0, max=4, metavar="PHASE", help="The phase to end in; 0 is untouched."),
    ] = None,
    workers: options.Workers = None,
    override: options.Override = None,
    reason: options.Reason = "",
    dry_run: options.DryRun = False,
    yes: options.Yes = False,
    log_json: options.LogJson = False,
) -> None:
    """Undo the last phase, or the one in progress. Scripts should give --to: it can be repeated."""
    with options.open_session(playbook, dsn, workers, override, reason) as session:
        state = session.state
        to = state.position.previous_phase if to is None else to
        if dry_run:
            phases = runner.preview(session, to, backward=True)
            output.print_steps(session, *(steps for _, steps in phases))
        elif not state.position.is_beyond(to):
            runner.roll_back(session, to)  # it still closes a bypass that a killed command left
            tenants.catch_up(session, lets_new_join=False)
            output.conclude(session, "Nothing to roll back:")
        else:
            slow = " That rebuilds every row of the legacy columns." * state.new_is_master
            output.confirm(
                yes, f"Roll {state.name} back from {state} to phase {to} ({PHASE_NAMES[to]})?{slow}"
            )
            with progress.showing(session.playbook):
                runner.roll_back(session, to)
                tenants.catch_up(session, lets_new_join=False)
            output.conclude(session, "Rolled back:")
