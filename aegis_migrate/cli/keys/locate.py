"""Recording what became of a migrated table."""

from typing import Annotated

import typer

from aegis_migrate.checks import finding
from aegis_migrate.cli import output
from aegis_migrate.cli.keys.shared import command, open_keys
from aegis_migrate.cli.options import DEFAULT_PLAYBOOK, Dsn, PlaybookPath, Yes
from aegis_migrate.keyadmin import key_columns, key_locate


def locate(
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    dropped: Annotated[
        str | None,
        typer.Option(metavar="TABLE", help="Record that this table or its new column was dropped."),
    ] = None,
    yes: Yes = False,
) -> None:
    """Record where a finished migration's columns are, as the catalog or the playbook shows."""
    with open_keys(playbook, dsn) as session:
        if dropped is None:
            for target in session.retry(lambda: key_locate.locate(session)):
                if not target.lost:
                    output.say(f"Done: {target.stable_name} is in {key_columns.name_of(target)}.")
            use = key_columns.use_of(session.db, session.state, session.state.targets)
            finding.enforce(key_columns.missing([use]), 5)
        else:
            columns = key_locate.to_declare_dropped(session, dropped)
            names = key_columns.names_of([target for _, target in columns])
            output.confirm(
                yes,
                f"Record that {names} was dropped? If it was only renamed, `keys retire` can make "
                "its values unreadable.",
            )
            key_locate.declare_dropped(session, columns)
            output.say(f"Done: {names} is recorded as dropped.")
    output.say(f"Next: {command(session, 'list')}")
