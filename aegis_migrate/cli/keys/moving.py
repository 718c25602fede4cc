"""Carrying data keys to another database."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from aegis_migrate.cli import output
from aegis_migrate.cli.keys.shared import command, connect
from aegis_migrate.cli.options import DEFAULT_PLAYBOOK, Dsn, PlaybookPath, Yes
from aegis_migrate.keyadmin import grants, moving
from aegis_migrate.schema.history import History
from aegis_migrate.wording import counted


def dump(
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new file. It gets mode 0600.")],
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
) -> None:
    """Write every data key to a file, wrapped by the root key, for `keys load`."""
    with connect(playbook, dsn) as (db, loaded, keys):
        count = moving.dump(keys.current(db), History(db, loaded), out)
    output.say(
        f"Wrote {counted(count, 'key version')} to {out}. Only the root key opens it.\n"
        f"Next, on the other database: aegis-migrate keys load {shlex.quote(str(out))}"
    )


def load(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What `keys dump` wrote.")],
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    yes: Yes = False,
) -> None:
    """Add another database's data keys, so that its rows can move here.

    No key is replaced, and this database goes on sealing with its own.
    """

    def confirm(arrivals: Sequence[moving.Arrival]) -> None:
        output.confirm(yes, "\n".join([*_described(arrivals), "Load these keys?"]))

    with connect(playbook, dsn) as (db, loaded, keys):
        arrivals = moving.load(db, keys.current(db), History(db, loaded), file, confirm)
    if not arrivals:
        output.say(f"Already done: this database has the keys of {file}.")
        return
    for line in _described(arrivals) if yes else ():
        output.say(line)
    count = sum(len(each.added) for each in arrivals)
    output.say(f"Done: loaded {counted(count, 'key version')}. The rows can now be copied.")
    for each in (each for each in arrivals if each.renumbered):
        output.say(f"Next, once they are here: {command(loaded, 'reencrypt', each.name)}")


def _described(arrivals: Sequence[moving.Arrival]) -> Iterator[str]:
    for each in arrivals:
        yield f"{each.name}, for {grants.listed(each.roles)}:"
        for old, new in each.added.items():
            yield f"  The file's version {old} becomes version {new} here."
        for old, new in list(each.renumbered.items())[:1]:
            yield f"  This database's version {old} goes on sealing, as version {new}."
        if each.has_other_tags:
            yield (
                "  The file's lookup tags differ. Until `keys reencrypt`, a join or a unique index "
                "on tags misses moved rows in a column that has no guard."
            )
