"""`leftovers`: what is left of pgcrypto in the database."""

import os
from typing import Annotated

import typer

from aegis_migrate.cli import options, output
from aegis_migrate.database.connection import Database
from aegis_migrate.discovery.leftovers import Item, find
from aegis_migrate.errors import GateError
from aegis_migrate.playbook import parse


def leftovers(
    playbook: options.PlaybookPath = options.DEFAULT_PLAYBOOK,
    dsn: options.Dsn = "",
    every_row: Annotated[
        bool, typer.Option("--every-row", help="Read large tables whole, not a sample of them.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """List what is left of pgcrypto in the database. It needs no playbook and no root key.

    It exits with 3 if anything is left, or if a table could not be searched.
    """
    is_absent = playbook == options.DEFAULT_PLAYBOOK and not os.path.lexists(playbook)
    loaded = None if is_absent else parse.load(playbook)
    with Database(dsn) as db:
        found = find(db, loaded, every_row)
    if as_json:
        lists = {"left": found.left, "unsearched": found.unsearched, "limits": found.limits}
        report = {name: [each._asdict() for each in items] for name, items in lists.items()}
        output.say_json({"database": found.database, "clean": found.is_clean, **report})
    else:
        if found.is_clean:
            output.say(f"Nothing of pgcrypto was found in {found.database}.")
        else:
            counts = f"Left: {len(found.left)}. Could not be searched: {len(found.unsearched)}."
            output.say(f"{found.database} is not clean. {counts}")
        _print("Left", found.left)
        _print("Could not be searched", found.unsearched)
        _print("Beyond this search", found.limits)
    raise SystemExit(0 if found.is_clean else GateError.exit_code)


def _print(title: str, items: list[Item]) -> None:
    """A remedy follows the last of the items that share it."""
    if items:
        output.say(f"\n{title}:")
    for item, following in zip(items, [*items[1:], None], strict=False):
        kind = "" if item.kind in ("place", "form") else f"{item.kind} "
        output.say(f"  {kind}{item.name}: {item.detail}.")
        if item.remedy and (following is None or following.remedy != item.remedy):
            output.say(f"    {item.remedy}")
