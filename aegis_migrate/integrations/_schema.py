"""What the ORM migration that switches a column to AEGIS does to the database.

A database that aegis-migrate is moving is left alone. A fresh one gets the final schema at once,
from the script that `aegis-migrate schema` prints.
"""

import json
import math
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from aegis_migrate.ciphers import lookup
from aegis_migrate.ciphers.envelope import CIPHERS, SealingKey
from aegis_migrate.database import plain
from aegis_migrate.database.quoting import Relation, ident, literal
from aegis_migrate.errors import GateError, UsageError
from aegis_migrate.integrations import _legacy
from aegis_migrate.keys import root, rows
from aegis_migrate.playbook.model import Column, Playbook
from aegis_migrate.schema import equality, guard, names, patterns, rules, script, sources
from aegis_migrate.schema.modes import mode_of
from aegis_migrate.schema.rules import Rules
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

# Runs a statement with no parameters in the ORM's transaction, and gives its first row, if any.
Run = Callable[[str], Any]
PlaybookPath = str | os.PathLike[str]
_prepared_at = [-math.inf]
_SCHEMAS_WITH = """SELECT ARRAY(SELECT nspname::text FROM pg_catalog.pg_class
    JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
    WHERE relname = {} AND relkind IN ('r', 'p') AND relpersistence <> 't' ORDER BY 1)"""


def last_prepared() -> float:
    """When this process last made a key. What it read of a database before that is void."""
    return _prepared_at[0]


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


def columns_of(run: Run, table: Relation) -> list[str]:
    query = "SELECT ARRAY(SELECT attname::text FROM pg_catalog.pg_attribute WHERE attrelid = {})"
    return list(run(query.format(f"{literal(table.sql)}::regclass"))[0])


def find_target(run: Run, column: Column) -> Target | None:
    """None if there is no such table."""
    schema = f"{ident(column.schema)}." if column.schema else ""
    table = find_table(run, schema + column.table)
    if table is None:
        return None
    name = names.legacy_column(column.column, columns_of(run, table))
    # The ORM types seal text, and cast what the reader gives.
    return Target.of(
        column, table, name, "text" if sources.kind_of(column.legacy).is_in_the_clear else "bytea"
    )


def in_each_schema(run: Run, playbook: Playbook) -> list[Column]:
    """The playbook's columns. One with `schemas` comes once for each schema that has it."""
    found = [column for column in playbook.columns if not column.schemas]
    listed = {(t.table, t.column) for column in found if (t := find_target(run, column))}
    for entry in (column for column in playbook.columns if column.schemas):
        query = _SCHEMAS_WITH.format(literal(names.folded(entry.table)))
        for schema in (each for each in run(query)[0] if fnmatchcase(each, entry.schemas or "")):
            target = find_target(run, column := replace(entry, schema=schema))
            if not target or (target.table, target.column) in listed:
                continue
            if entry.type or {target.column, target.new_column} & {*columns_of(run, target.table)}:
                found.append(column)
    return found


def prepare_all(run: Run, playbook: Playbook) -> None:
    """A missing table is passed over if it shares a key with one that is there.

    That is how a playbook lists an audit table, which the models don't make.
    """
    targets = {column: find_target(run, column) for column in in_each_schema(run, playbook)}
    keys = {each.key for each in targets.values() if each}
    for column, target in targets.items():
        if target or column.key not in keys:
            prepare(run, playbook, column)


def prepare_copies(run: Run, playbook: Playbook, source: Target, modelled: Iterable[str]) -> None:
    """Converts the columns that share this one's key in tables with no model, as in an audit table.

    In trigger mode, an application may read such a table with its own SQL, and by the legacy name.
    So there the table must be one that a trigger of the source names.
    """
    if _state(run, playbook.name).is_under_way:
        return
    targets = {column: find_target(run, column) for column in in_each_schema(run, playbook)}
    sharing = {
        column: target
        for column, target in targets.items()
        if target
        and target.key == source.key
        and target.table != source.table
        and not column.schemas
    }
    others = {find_table(run, each) for each in modelled} if sharing else set()
    has_reader = mode_of(playbook).uses_extension
    for column, target in sharing.items():
        if target.table in others or target.column not in columns_of(run, target.table):
            continue
        if not has_reader or _has_trigger_naming(run, source.table, target.table):
            prepare(run, playbook, column, is_copy=True)


def _has_trigger_naming(run: Run, table: Relation, other: Relation) -> bool:
    return bool(
        run(
            "SELECT 1 FROM pg_catalog.pg_trigger JOIN pg_catalog.pg_proc p ON p.oid = tgfoid"
            f" WHERE tgrelid = {literal(table.sql)}::regclass AND pg_catalog.strpos("
            f"pg_catalog.lower(prosrc), pg_catalog.lower({literal(other.name)})) > 0"
        )
    )


def prepare(run: Run, playbook: Playbook, column: Column, is_copy: bool = False) -> None:
    """Makes sure that the application's new SQL works on this column, or raises."""
    target = find_target(run, column)
    has_reader = mode_of(playbook).uses_extension
    if has_reader and not column.reader and not is_copy:
        raise UsageError(
            f"{playbook.path} gives {column.table} no reader, which the ORM types need.",
            "Take out `reader = false`.",
        )
    if target is None:
        raise UsageError(
            f"There is no table {column.table}, which {playbook.path} names.",
            "Run this after the migration that creates it.",
        )
    state = _state(run, playbook.name)
    existing = columns_of(run, target.table)
    has_legacy = not column.type and target.column in existing
    if has_legacy and state.has_begun and not has_reader:
        _legacy.require_supported(str(target), target.legacy)
    if has_legacy and state.was_dropped and target.new_column not in existing:
        if _holds_values(run, column):
            raise GateError(
                f"{target} holds legacy values, and the migration of {playbook.path} is finished.",
                "Migrate it first, with a playbook that has another `name`.",
            )
    elif has_legacy:
        if state.is_open if has_reader else state.has_begun:  # in application mode, flags lead
            return
        # A playbook's columns move together, so one in use keeps the empty ones as they are too.
        if state.has_begun or any(_holds_values(run, c) for c in in_each_schema(run, playbook)):
            raise GateError(
                f"The columns of {playbook.path} are in use, and the new ones are closed: the new "
                "code would fail.",
                f"Run `aegis-migrate run{'' if has_reader else ' --to 2'}` on this database first.",
            )
    is_made = _has_reader if has_reader and column.reader else _has_format_check
    if has_legacy or not (is_made(run, target) or (state.is_under_way and not column.type)):
        _make(run, playbook, column, state, target, has_legacy)


def _make(
    run: Run, playbook: Playbook, column: Column, state: State, target: Target, has_legacy: bool
) -> None:
    """The keys are made here, and not by the server, so that the role need not be a superuser."""
    is_guarded = mode_of(playbook).uses_extension
    declared = _declared(run, column, state, target)
    target = _as_declared(run, column, target, declared)
    target = target if is_guarded else replace(target, reader=None)
    held_to = declared if target.has_rules else None
    if has_legacy:
        _convert(run, target, held_to)
    if is_guarded:
        run("CREATE EXTENSION IF NOT EXISTS pg_aegis")
    entry = script.Entry(column, target, held_to)
    run(script.block(playbook, [entry], extension_schema(run) or "public"))
    _add_key(run, playbook, column, target)
    if is_guarded:
        _add_guard_record(run, playbook, target)


def _declared(run: Run, column: Column, state: State, target: Target) -> Rules:
    """By the playbook's `type`, the legacy column, or another tenant's. With none, any text."""
    if column.type:
        return _of_type(run, target.column, column.type)
    peer = next(iter(patterns.members(column, state.targets) if column.schemas else ()), target)
    for table in (target.table, peer.rules_table):
        if found := run(rules.query(table, target.column)):
            return rules.parse(found[0])
    return Rules(target.column, peer.column_type, peer.collation)


def _of_type(run: Run, name: str, kind: str) -> Rules:
    if not run(f"SELECT pg_catalog.to_regtype({literal(kind)})::oid")[0]:
        raise UsageError(
            f"{kind!r} is not a type.", "Run this after the migration that creates it."
        )
    run(f"CREATE TEMPORARY TABLE aegis_type ({ident(name)} {kind}\n)")
    table = find_table(run, "pg_temp.aegis_type")
    assert table
    found = rules.parse(run(rules.query(table, name))[0])
    run(f"DROP TABLE {table.sql}")
    return found


def _as_declared(run: Run, column: Column, target: Target, declared: Rules) -> Target:
    base = run(plain.BASE_TYPE.replace("$1", literal(declared.type)))[0]
    storage = column.legacy.storage or names.storage(base == "bytea")
    target = replace(
        target, column_type=declared.type, legacy=replace(target.legacy, storage=storage)
    )
    if not target.has_rules:
        return target
    base_type = base if base != declared.type else None
    return replace(target, collation=declared.collation, base_type=base_type)


def _has_format_check(run: Run, target: Target) -> bool:
    table, name = literal(target.table.sql), literal(target.format_check)
    where = f"conrelid = {table}::regclass AND conname = {name}"
    return bool(run(f"SELECT 1 FROM pg_catalog.pg_constraint WHERE {where}"))


def _has_reader(run: Run, target: Target) -> bool:
    signature = literal(target.reader_signature)
    return bool(run(f"SELECT pg_catalog.to_regprocedure({signature})::oid")[0])


def _state(run: Run, migration: str) -> State:
    """Only its phase, its migrated columns and its facts."""
    found = find_table(run, "aegis_migrate.migrations") and run(
        "SELECT phase, targets::text, notes::text FROM aegis_migrate.migrations"
        f" WHERE name = {literal(migration)}"
    )
    phase, stored, notes = found or (0, "[]", "{}")
    targets = tuple(map(Target.from_json, json.loads(stored))) if phase else ()
    return State(migration, phase=phase, targets=targets, stored_facts=json.loads(notes))


def _holds_values(run: Run, column: Column) -> bool:
    target = find_target(run, column)
    if column.type or not target or target.column not in columns_of(run, target.table):
        return False
    query = f"SELECT 1 FROM {target.table.sql} WHERE {target.legacy_sql} IS NOT NULL LIMIT 1"
    return bool(run(query))


def _convert(run: Run, target: Target, held_to: Rules | None) -> None:
    """The column is renamed, so a value that row security hid fails the CHECK and is not lost."""
    alter, new = f"ALTER TABLE {target.table.sql}", target.new_sql
    if target.source.is_in_the_clear:
        _drop_pattern_indexes(run, target)
    for check in held_to.checks if held_to else ():
        run(f"{alter} DROP CONSTRAINT {ident(check.name)}")
    run(f"{alter} RENAME COLUMN {target.legacy_sql} TO {new}")
    run(
        f"{alter} ALTER COLUMN {new} DROP DEFAULT,"
        f" ALTER COLUMN {new} TYPE bytea USING pg_catalog.convert_to({new}::text, 'UTF8')"
    )


def _drop_pattern_indexes(run: Run, target: Target) -> None:
    """Django gives an indexed text column one for LIKE, and that can't hold bytea."""
    names = run(
        f"""SELECT ARRAY(SELECT indexrelid::regclass::text FROM pg_catalog.pg_index
        JOIN pg_catalog.pg_attribute ON attrelid = indrelid AND attnum = indkey[0]
        JOIN pg_catalog.pg_opclass c ON c.oid = indclass[0]
        WHERE indrelid = {literal(target.table.sql)}::regclass AND NOT indisunique
          AND attname = {literal(target.column)} AND opcname ~ '_pattern_ops$')"""
    )[0]
    for name in names:
        run(f"DROP INDEX {name}")


def _add_key(run: Run, playbook: Playbook, column: Column, target: Target) -> None:
    _prepared_at[0] = time.monotonic()
    if run(f"SELECT 1 FROM aegis.keys WHERE name = {literal(target.key)}"):
        return
    sharing = [column, *(each for each in playbook.columns if each.key == target.key)]
    roles = {role for each in sharing for role in each.roles or ()}
    roles.add(run("SELECT current_user::text")[0])
    lookup_key = lookup.new_key(equality.normaliser(target.lookup, target.value_type))
    key = SealingKey.generate(rows.new_id([]), CIPHERS[target.cipher], lookup_key)
    row = rows.KeyRow(key.id, target.key, 1, key.format.id, tuple(sorted(roles)))
    _store(run, row.wrap(root.load(playbook.root)[0], key.payload))


def _add_guard_record(run: Run, playbook: Playbook, target: Target) -> None:
    oid = run(f"SELECT {literal(target.table.sql)}::pg_catalog.regclass::pg_catalog.oid")[0]
    row = guard.record_row(target, rows.new_id([]))
    if not run(f"SELECT 1 FROM aegis.keys WHERE name = {literal(row.name)}"):
        _store(run, row.wrap(root.load(playbook.root)[0], guard.record_payload(target, oid)))


def _store(run: Run, row: rows.KeyRow) -> None:
    run(
        "INSERT INTO aegis.keys (id, name, version, format, roles, root_fingerprint, wrapped)"
        f" VALUES ({row.id}, {literal(row.name)}, 1, {row.format},"
        f" ARRAY[{', '.join(map(literal, row.roles))}]::text[], {literal(row.root_fingerprint)},"
        f" pg_catalog.decode('{row.wrapped.hex()}', 'hex'))"
    )
