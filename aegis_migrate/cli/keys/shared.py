"""What the key commands have in common."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from aegis_migrate.ciphers.envelope import CIPHERS
from aegis_migrate.cli import output
from aegis_migrate.database.connection import Database
from aegis_migrate.errors import UsageError
from aegis_migrate.keys.keyring import LazyKeyring
from aegis_migrate.playbook import parse
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import state_store


def _known_cipher(cipher: str | None) -> str | None:
    if cipher is not None and cipher not in CIPHERS:
        raise UsageError(f"There is no cipher {cipher}.", f"There are: {', '.join(CIPHERS)}.")
    return cipher


KeyName = Annotated[str, typer.Argument(metavar="NAME", help="The data key's name.")]
Cipher = Annotated[
    str | None,
    typer.Option("--cipher", metavar="CIPHER", callback=_known_cipher, help=", ".join(CIPHERS)),
]


@contextmanager
def connect(path: Path, dsn: str) -> Iterator[tuple[Database, Playbook, LazyKeyring]]:
    """It does not look for the playbook's columns, since keys outlive their tables."""
    playbook = parse.load(path)
    with Database(dsn) as db:
        state_store.exists(db)  # refuses a later release's state
        yield db, playbook, LazyKeyring(playbook.root)


def command(playbook: Playbook, *words: object) -> str:
    return output.command(playbook, shlex.join(["keys", *map(str, words)]))


def done(changed: bool) -> str:
    return "Done" if changed else "Already done"
