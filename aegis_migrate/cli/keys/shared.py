"""What the key commands have in common."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from aegis_migrate.ciphers.envelope import CIPHERS
from aegis_migrate.cli import output
from aegis_migrate.errors import UsageError
from aegis_migrate.keyadmin.key_session import KeySession
from aegis_migrate.playbook import parse


def _known_cipher(cipher: str | None) -> str | None:
    if cipher is not None and cipher not in CIPHERS:
        raise UsageError(f"There is no cipher {cipher}.", f"There are: {', '.join(CIPHERS)}.")
    return cipher


KeyName = Annotated[str, typer.Argument(metavar="NAME", help="The data key's name.")]
Cipher = Annotated[
    str | None,
    typer.Option("--cipher", metavar="CIPHER", callback=_known_cipher, help=", ".join(CIPHERS)),
]


def open_keys(playbook: Path, dsn: str, workers: int | None = None) -> KeySession:
    loaded = parse.load(playbook)
    if workers:
        loaded = replace(loaded, backfill=replace(loaded.backfill, workers=workers))
    return KeySession(loaded, dsn)


def command(session: KeySession, *words: object) -> str:
    return output.command(session.playbook, shlex.join(["keys", *map(str, words)]))
