"""The rows that would not convert."""

from dataclasses import asdict
from typing import Annotated

import typer

from aegis_migrate.cli import options, output, progress
from aegis_migrate.engine.convert import NOT_UPDATED
from aegis_migrate.errors import GateError, UsageError
from aegis_migrate.migration import prechecks, upkeep
from aegis_migrate.migration.session import Session
from aegis_migrate.wording import counted

app = typer.Typer()


@app.callback(invoke_without_command=True)
def rejects(
    context: typer.Context,
    playbook: options.PlaybookPath = options.DEFAULT_PLAYBOOK,
    dsn: options.Dsn = "",
    limit: Annotated[
        int, typer.Option(min=0, metavar="N", help="Rows to list; 0 lists all.")
    ] = 100,
    as_json: options.AsJson = False,
) -> None:
    """List the rows that would not convert, by key and cause. It reads the whole table."""
    if context.invoked_subcommand:
        sources = [context.get_parameter_source(name) for name in context.params]
        if any(source and source.name == "COMMANDLINE" for source in sources):
            raise UsageError(f"Options go after `rejects {context.invoked_subcommand}`.")
        return
    with options.open_session(playbook, dsn) as session:
        found = upkeep.rejected_rows(session, limit or None)
        if as_json:
            rows = [asdict(row) for row in found.rows]
            output.say_json({"total": found.total, "causes": found.causes, "rejects": rows})
            return
        if not found.total:
            output.conclude(session, "No row is rejected.")
            return
        for row in found.rows:
            output.say(f"{row.column}  {row.row}  {row.cause}")
        total = counted(found.total, "value was", "values were")
        output.say(f"\n{total} not converted ({counted(len(found.rows), 'is', 'are')} listed):")
        for cause, count in found.causes.most_common():
            output.say(f"{count:>12,}  {cause}")
        _warn_of_triggers(session)
        if session.state.new_is_master:
            output.say("Write those rows anew or erase them, and run the rollback again.")
            return
        if all(cause.startswith(NOT_UPDATED) for cause in found.causes):
            retry = output.command(
                session.playbook, "rejects retry" if session.state.is_filled else "backfill"
            )
            output.say(f"Correct those rows, or drop the constraint. Then run `{retry}`.")
            return
        output.say(
            "Write those rows anew, or add their secret to the playbook, then run "
            f"`{output.command(session.playbook, 'rejects retry')}`.\n"
            f"Or keep them unreadable: `{output.command(session.playbook, 'rejects keep')}`."
        )


@app.command()
def retry(
    playbook: options.PlaybookPath = options.DEFAULT_PLAYBOOK,
    dsn: options.Dsn = "",
    workers: options.Workers = None,
    log_json: options.LogJson = False,
) -> None:
    """Try the rejected rows again, with the playbook's present secrets."""
    with options.open_session(playbook, dsn, workers) as session:
        _refill(session, keep=False)


@app.command()
def keep(
    playbook: options.PlaybookPath = options.DEFAULT_PLAYBOOK,
    dsn: options.Dsn = "",
    workers: options.Workers = None,
    log_json: options.LogJson = False,
    yes: options.Yes = False,
) -> None:
    """Seal the rejected values as they are stored. Reading one raises; a rebuild restores it."""
    with options.open_session(playbook, dsn, workers) as session:
        prechecks.require_phase(session.state, 3, "rejects keep")
        _warn_of_triggers(session)
        if not yes and (total := upkeep.rejected_rows(session, 0).total):
            output.confirm(
                yes,
                f"Keep {counted(total, 'value')} that can't be read? Reading one raises an error.",
            )
        _refill(session, keep=True)


def _warn_of_triggers(session: Session) -> None:
    for each in upkeep.frozen_rows(session):
        session.warn_once(str(each))


def _refill(session: Session, keep: bool) -> None:
    with progress.showing(session.playbook):
        left = upkeep.refill(session, keep)
    if left:
        listing = output.command(session.playbook, "rejects")
        raise GateError(
            f"{counted(left, 'row is', 'rows are')} still rejected.",
            f"`{listing}` gives the causes.",
        )
    output.conclude(session, "No row is rejected any more.")
