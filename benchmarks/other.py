"""Runs an installation's own command, as a user would, so that two releases can be compared."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from aegis_migrate.database.connection import Database
from aegis_migrate.errors import AegisMigrateError, UsageError
from aegis_migrate.sandbox.bench.rig import COPY, LEGACY, Rig, timed
from aegis_migrate.sandbox.bench.scratch import SCHEMA

THIS_INSTALLATION = shlex.join([sys.executable, "-m", "aegis_migrate"])
_DATABASE = "bench_installation"
# Every release reads version 1.
_PLAYBOOK = """\
version = 1
name = "{name}"
keys.root = {{ file = "root.key" }}
backfill.workers = {workers}
cutover = {{ soak = "0s", quiet = "0s" }}

[[columns]]
table = "{table}"
column = "{column}"
{fields}
"""
_PGCRYPTO = 'legacy.secret = { file = "passphrase" }'


@dataclass(frozen=True)
class Installation:
    words: list[str]
    playbook: Path
    db: Database

    def run(self, *arguments: str, dsn: str | None = None) -> float:
        """Gives the seconds that the command took, its start included."""
        return timed(lambda: self.output(*arguments, dsn=dsn))

    def output(self, *arguments: str, dsn: str | None = None) -> str:
        try:
            result = subprocess.run(
                [*self.words, *arguments, "--playbook", self.playbook],
                env={**os.environ, "AEGIS_MIGRATE_DSN": dsn or self.db.dsn},
                cwd=self.playbook.parent,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
        except OSError as error:
            raise UsageError(
                f"Can't run {self.words[0]}: {error.strerror}.",
                "Give --against the full path of another installation's aegis-migrate.",
            ) from None
        if result.returncode:
            said = "\n".join(result.stderr.splitlines()[-10:])
            raise AegisMigrateError(f"`{shlex.join([*self.words, *arguments])}` failed:\n{said}")
        return result.stdout


@contextmanager
def installed(
    rig: Rig, command: str, fields: str = _PGCRYPTO, workers: int = 2, database: str = _DATABASE
) -> Iterator[Installation]:
    """With the rig's copy in a database of its own, since states differ by release."""
    assert rig.server, "a user's server is not ours to create databases on"
    playbook = rig.folder / f"{database}.toml"
    playbook.write_text(
        _PLAYBOOK.format(name=SCHEMA, workers=workers, table=COPY, column=LEGACY, fields=fields)
    )
    (rig.folder / "root.key").touch(0o600)
    (rig.folder / "root.key").write_text(rig.server.root_key.hex())
    rig.db.execute(f"CREATE DATABASE {database}")
    try:
        with Database(rig.server.dsn(database)) as db:
            _copy_table(rig.db, db)
            yield Installation(split(command), playbook, db)
    finally:
        rig.db.execute(f"DROP DATABASE {database} (FORCE)")


@contextmanager
def dual_writing(
    rig: Rig, command: str, workers: int = 2, options: str = ""
) -> Iterator[Installation]:
    fields = _PGCRYPTO + f'\nlegacy.options = "{options}"' * bool(options)
    with installed(rig, command, fields, workers) as installation:
        installation.run("run", "--to", "2", "--yes")
        rig.settle()
        yield installation


def split(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError:
        words = []
    if not words:
        raise UsageError("--against is not a command.", "Write it as you would in a shell.")
    return words


def _copy_table(source: Database, to: Database) -> None:
    columns = source.value(
        """SELECT string_agg(format('%I %s', attname, format_type(atttypid, atttypmod)), ', '
            ORDER BY attnum) FROM pg_attribute WHERE attrelid = $1::regclass AND attnum > 0""",
        COPY,
    )
    to.execute(f"CREATE EXTENSION pgcrypto; CREATE SCHEMA {SCHEMA}")
    to.execute(f"CREATE TABLE {COPY} ({columns})")
    with (
        source.connection.cursor().copy(f"COPY {COPY} TO STDOUT (FORMAT binary)") as rows,
        to.connection.cursor().copy(f"COPY {COPY} FROM STDIN (FORMAT binary)") as copy,
    ):
        for block in rows:
            copy.write(block)
    to.execute(f"ALTER TABLE {COPY} ADD PRIMARY KEY (id)")
    others = "SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = $1::regclass"
    for statement in source.column(f"{others} AND NOT indisprimary", COPY):
        to.execute(statement)
    to.execute(f"VACUUM ANALYZE {COPY}")
