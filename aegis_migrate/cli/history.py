"""Who did what and when."""

import json
import textwrap
from typing import Annotated

import typer

from aegis_migrate.cli import output
from aegis_migrate.cli.options import DEFAULT_PLAYBOOK, AsJson, Dsn, PlaybookPath
from aegis_migrate.database.connection import Database
from aegis_migrate.playbook import parse
from aegis_migrate.schema import history as record


def history(
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    sql: Annotated[bool, typer.Option("--sql", help="Show each step's SQL too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the append-only record: steps, verify results, overrides and steering."""
    name = parse.load(playbook).name
    # A session needs the tables, and an auditor may come long after they are gone.
    with Database(dsn) as db:
        entries = record.entries(db, name)
    if as_json:
        output.say_json(entries)
        return
    if not entries:
        output.say(f"Nothing has been done to {name} in this database.")
    for entry in entries:
        when = entry["at"][:19].replace("T", " ")
        who = f"{entry['operator']} as {entry['role']}, playbook {entry['playbook_sha256'][:12]}"
        output.say(f"{when} UTC  {entry['event']}  ({who})")
        if entry["details"]:
            facts = (
                f"{key}: {json.dumps(value, ensure_ascii=False)}"
                for key, value in entry["details"].items()
            )
            output.say(f"    {', '.join(facts)}")
        if sql and entry["sql"]:
            output.say(textwrap.indent(entry["sql"].rstrip(), "    | "))
