"""What an ORM's own migration does where the application crosses.

A database that aegis-migrate is moving is left alone. A fresh one gets the final schema at once.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aegis_migrate.ciphers.envelope import CIPHERS
from aegis_migrate.database.quoting import Relation, fitted, ident, literal, sql_file, unquoted
from aegis_migrate.errors import GateError, UsageError
from aegis_migrate.keys import root, rows
from aegis_migrate.playbook import parse
from aegis_migrate.playbook.model import Column, Playbook
from aegis_migrate.schema import reader
from aegis_migrate.schema.resolve import DEFAULT_CIPHER
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

# Runs a statement with no parameters in the ORM's transaction, and gives its first row, if any.
Run = Callable[[str], Any]
PlaybookPath = str | os.PathLike[str]
_NAME = r'"(?:[^"]|"")+"|[^.\s"]+'


@dataclass(frozen=True)
class Entry:
    """A playbook's column, with its names worked out."""

    playbook: Playbook
    column: Column

    @property
    def table(self) -> tuple[str | None, str]:
        return split_name(self.column.table)

    @property
    def legacy(self) -> str:
        return unquoted(self.column.column)

    @property
    def new(self) -> str:
        return unquoted(self.column.new_column or "") or fitted("", self.legacy, "_aegis")

    @property
    def reader(self) -> str:
        given = self.column.reader
        return unquoted(given) if isinstance(given, str) else fitted("", self.legacy, "_plain")

    def target(self, table: Relation) -> Target:
        column = self.column
        key = column.key or f"{table.schema}.{table.name}.{self.legacy}"
        cipher = column.cipher or DEFAULT_CIPHER
        return Target(
            table, self.legacy, "bytea", self.new, self.reader, key, cipher, column.legacy
        )


def entries(path: PlaybookPath) -> list[Entry]:
    playbook = parse.load(Path(path))
    return [Entry(playbook, column) for column in playbook.columns]


def find_table(run: Run, name: str) -> Relation | None:
    found = run(
        "SELECT nspname::text, relname::text FROM pg_catalog.pg_class c JOIN"
        " pg_catalog.pg_namespace n ON n.oid = relnamespace"
        f" WHERE c.oid = pg_catalog.to_regclass({literal(name)})"
    )
    return Relation(*found) if found else None


def extension_schema(run: Run) -> str | None:
    found = run(
        "SELECT nspname::text FROM pg_catalog.pg_extension JOIN pg_catalog.pg_namespace n"
        " ON n.oid = extnamespace WHERE extname = 'pg_aegis'"
    )
    return found[0] if found else None


def split_name(text: str) -> tuple[str | None, str]:
    """A table's schema, if the SQL name has one, and its own name."""
    *schema, name = (
        unquoted(part) if part[0] == '"' else part.lower()
        for part in re.findall(_NAME, text) or ['""']
    )
    return next(iter(schema), None), name


def has_column(run: Run, table: Relation, name: str) -> bool:
    query = "SELECT 1 FROM pg_catalog.pg_attribute WHERE attrelid = {}::regclass AND attname = {}"
    return bool(run(query.format(literal(table.sql), literal(name))))


def prepare(run: Run, entry: Entry) -> None:
    """Makes sure that the application's new SQL works on this column, or raises."""
    playbook, table = entry.playbook, find_table(run, entry.column.table)
    if playbook.cutover.dual_write != "trigger" or not entry.column.reader:
        raise UsageError(
            f"{playbook.path} gives {entry.column.table} no reader, which the ORM types need.",
            "In application mode, use the client. Otherwise, take out `reader = false`.",
        )
    if table is None:
        raise UsageError(
            f"There is no table {entry.column.table}, which {playbook.path} names.",
            "Run this after the migration that creates it.",
        )
    target, phase = entry.target(table), _phase(run, playbook.name)
    if phase >= 2:
        return
    if has_column(run, table, target.column):
        # A playbook's columns move together, so one in use keeps the empty ones as they are too.
        if phase or any(_holds_values(run, Entry(playbook, each)) for each in playbook.columns):
            raise GateError(
                f"The columns of {playbook.path} are in use, and dual-write is not on: the new "
                "code would fail.",
                "Run `aegis-migrate run --to 2` on this database first.",
            )
        _convert(run, target)
    if not run(f"SELECT pg_catalog.to_regprocedure({literal(target.reader_signature)})::oid")[0]:
        _add_key(run, entry, target)
        _add_reader(run, target)


def _phase(run: Run, migration: str) -> int:
    if not find_table(run, "aegis_migrate.migrations"):
        return 0
    found = run(f"SELECT phase FROM aegis_migrate.migrations WHERE name = {literal(migration)}")
    return int(found[0]) if found else 0


def _holds_values(run: Run, entry: Entry) -> bool:
    table = find_table(run, entry.column.table)
    if table is None or not has_column(run, table, entry.legacy):
        return False
    return bool(run(f"SELECT 1 FROM {table.sql} WHERE {ident(entry.legacy)} IS NOT NULL LIMIT 1"))


def _convert(run: Run, target: Target) -> None:
    """Renamed, not dropped: a value that we could not see fails the CHECK, and is not lost."""
    alter, new = f"ALTER TABLE {target.table.sql}", target.new_sql
    run(f"{alter} RENAME COLUMN {target.legacy_sql} TO {new}")
    run(
        f"{alter} ALTER COLUMN {new} DROP DEFAULT,"
        f" ALTER COLUMN {new} TYPE bytea USING pg_catalog.convert_to({new}::text, 'UTF8')"
    )


def _add_reader(run: Run, target: Target) -> None:
    new = target.new_sql
    run(
        f"ALTER TABLE {target.table.sql} ALTER COLUMN {new} SET STORAGE EXTERNAL,"
        f" ADD CONSTRAINT {ident(target.format_check)} CHECK (pg_catalog.octet_length({new}) >= 37"
        f" AND pg_catalog.substr({new}, 1, 1) <= pg_catalog.decode('03', 'hex'))"
    )
    run("CREATE EXTENSION IF NOT EXISTS pg_aegis")
    schema = str(extension_schema(run))
    final = State("", phase=5, reads="aegis")
    for statement in (*reader.install(target, final, schema), *reader.publish(target)):
        run(statement)


def _add_key(run: Run, entry: Entry, target: Target) -> None:
    if not find_table(run, "aegis.keys"):
        for statement in sql_file(rows.__file__, "keys.sql").split(";\n"):
            run(statement)
    if run(f"SELECT 1 FROM aegis.keys WHERE name = {literal(target.key)}"):
        return
    sharing = [
        each for each in entry.playbook.columns if each is entry.column or each.key == target.key
    ]
    roles = {role for each in sharing for role in each.roles or ()}
    roles.add(run("SELECT current_user::text")[0])
    cipher = CIPHERS[target.cipher]
    row = rows.KeyRow(rows.new_id([]), target.key, 1, cipher.id, tuple(sorted(roles)))
    row = row.wrap(root.load(entry.playbook.root)[0], os.urandom(cipher.key_len))
    run(
        "INSERT INTO aegis.keys (id, name, version, format, roles, root_fingerprint, wrapped)"
        f" VALUES ({row.id}, {literal(row.name)}, 1, {row.format},"
        f" ARRAY[{', '.join(map(literal, row.roles))}], {literal(row.root_fingerprint)},"
        f" pg_catalog.decode('{row.wrapped.hex()}', 'hex'))"
    )
