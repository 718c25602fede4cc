"""`rewrite`: the DDL that moves views and functions off pgcrypto, and back."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from aegis_migrate.cli import options, output
from aegis_migrate.discovery.rewrite import script
from aegis_migrate.discovery.rewrite.script import FORWARD, UNDO, Rewrite
from aegis_migrate.errors import GateError
from aegis_migrate.migration import prechecks


def rewrite(
    playbook: options.PlaybookPath = options.DEFAULT_PLAYBOOK,
    dsn: options.Dsn = "",
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where to write; by default rewrite/, by the playbook."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Write DDL that moves views and functions off pgcrypto, and DDL that puts them back.

    It applies nothing. What it can't rewrite with certainty it lists by line, and leaves alone.
    It then exits with 3.
    """
    folder = out or playbook.parent / "rewrite"
    with options.open_session(playbook, dsn) as session:
        prechecks.require_tables(session)
        result = script.prepare(session)
    if result.rewritten:
        result.write(folder)
    if as_json:
        output.say_json(result.report(folder))
    else:
        _print(result, folder)
    if result.left_alone:
        raise typer.Exit(GateError.exit_code)


def _print(result: Rewrite, folder: Path) -> None:
    output.say(f"Rewritten: {len(result.rewritten)}. Left alone: {len(result.left_alone)}.")
    for change in result.rewritten:
        output.say(f"  {change}")
    if result.left_alone:
        output.say("\nLeft alone, for you to change before `drop`:")
    for line in (line for change in result.left_alone for line in script.lines(change)):
        output.say(f"  {line}")
    if not result.rewritten:
        output.say("\nNo file was written.")
        return
    forward, undo = (shlex.quote(str(folder / name)) for name in (FORWARD, UNDO))
    output.say(f"\nWrote {forward} and {undo}, and applied nothing.")
    output.say(f"{undo} is private: it has the original text, which may hold a passphrase. Next:")
    output.say(f"  1. {output.command(result.playbook, f'trial --sql {forward} --sql {undo}')}")
    output.say(f"  2. In phase 3 or 4: psql -X -v ON_ERROR_STOP=1 -f {forward}")
