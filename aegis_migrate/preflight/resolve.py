"""Finds a playbook's columns in the database, and refuses a playbook that no longer fits."""

import difflib
from collections import Counter
from dataclasses import asdict, replace

import psycopg

from aegis_migrate.database import catalog
from aegis_migrate.database import state as state_store
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import MAX_NAME_BYTES, Relation, fitted, shown, unquoted
from aegis_migrate.database.state import State
from aegis_migrate.database.target import Target
from aegis_migrate.errors import GateError, UsageError
from aegis_migrate.playbook.model import Column, Playbook

DEFAULT_CIPHER = "aegis-128l"


def resolve(db: Database, playbook: Playbook, state: State) -> dict[Target, Column]:
    """Each column's target. Once a migration has begun, its stored targets are the truth."""
    others = [each for each in state_store.load_all(db) if each.phase and each.name != state.name]
    stored = state.targets if state.phase else ()
    found = []
    for column in playbook.columns:
        table = _table(db, column.table, stored)
        for other in others:
            if _stored_target(other.targets, table, column):
                raise GateError(
                    f"{table}.{column.column} belongs to the migration {other.name!r}, in {other}.",
                    f"Use that playbook, or set name = {other.name!r} in this one.",
                )
        known = _stored_target(stored, table, column)
        if state.phase and known is None:
            raise _edited(state, f"{table}.{column.column} is not one of its columns")
        target = _target(db, playbook, column, table, known)
        if known and (change := _difference(known, target)):
            raise _edited(state, f"for {known}, {change}")
        found.append((known or target, column))
    _refuse_clashes([target for target, _ in found])
    targets = dict(found)
    for target in stored:  # only one whose table is gone may be left out
        if target not in targets and db.has_relation(target.table.schema, target.table.name):
            raise _edited(state, f"{target} is no longer in it")
    if state.phase and playbook.cutover.dual_write != state.dual_write:
        raise _edited(state, f"dual_write was {state.dual_write!r}")
    return {target: targets[target] for target in stored if target in targets} or targets


def _edited(state: State, what: str) -> GateError:
    return GateError(
        f"The playbook no longer fits the migration {state.name!r}, which is in {state}: {what}.",
        "Only tuning, roles and secrets may change mid-way. Undo the edit; to make it, first run "
        "`aegis-migrate rollback --to 0`. Further columns go in a playbook with another name.",
    )


def _table(db: Database, text: str, stored: tuple[Target, ...]) -> Relation:
    try:
        parts = db.value("SELECT parse_ident($1)::name[]::text[]", text)
    except psycopg.errors.InvalidParameterValue:
        parts = []
    if not 1 <= len(parts) <= 2:
        raise UsageError(
            f"{text!r} is not a table's name.",
            """Write it as in SQL: "public.player", or 'billing."Card Holder"'.""",
        )
    schema, name = (parts[0] if len(parts) == 2 else None), parts[-1]
    candidates = [
        (Relation(*row[:2]), row[2])
        for row in db.rows(
            """SELECT n.nspname, c.relname, pg_table_is_visible(c.oid)
            FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
            WHERE c.relname = $1 AND c.relkind IN ('r', 'p', 'v', 'm', 'f')""",
            name,
        )
    ]
    # What was stored counts on every machine, whatever its search_path, and even if it is gone.
    known = {t.table for t in stored if t.table.name == name and schema in (None, t.table.schema)}
    if len(known) == 1:
        return known.pop()
    for table, visible in candidates:
        if table.schema == schema or (schema is None and visible):
            return table
    tables = db.rows("SELECT schemaname, tablename FROM pg_tables WHERE schemaname !~ '^pg_'")
    by_name = {row[1].lower(): Relation(*row) for row in tables}
    near = difflib.get_close_matches(name.lower(), by_name, n=1)
    raise UsageError(
        f"There is no table {text} in the database {db.connection.info.dbname}.",
        f"Did you mean {by_name[near[0]]}?" if near else "Check the playbook and the connection.",
    )


def _spellings(text: str) -> list[str]:
    """A column's name as written, and as SQL would read it."""
    return [unquoted(text), text, text.strip().lower()]


def _stored_target(stored: tuple[Target, ...], table: Relation, column: Column) -> Target | None:
    by_name = {target.column: target for target in stored if target.table == table}
    return next((by_name[name] for name in _spellings(column.column) if name in by_name), None)


def _target(
    db: Database, playbook: Playbook, column: Column, table: Relation, known: Target | None
) -> Target:
    name, column_type = (known.column, known.column_type) if known else _column(db, table, column)
    reader = None
    if column.reader and playbook.cutover.dual_write == "trigger":
        reader = (
            _given(column.reader) if isinstance(column.reader, str) else fitted("", name, "_plain")
        )
    default_storage = "bytea" if column_type == "bytea" else "text"
    return Target(
        table=table,
        column=name,
        column_type=column_type,
        new_column=_given(column.new_column) if column.new_column else fitted("", name, "_aegis"),
        reader=reader,
        key=column.key or f"{table.schema}.{table.name}.{name}",
        cipher=column.cipher or DEFAULT_CIPHER,
        legacy=replace(column.legacy, storage=column.legacy.storage or default_storage),
    )


def _column(db: Database, table: Relation, column: Column) -> tuple[str, str]:
    names = db.column(
        """SELECT a.attname FROM pg_attribute a JOIN pg_class c ON c.oid = a.attrelid
        JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE (n.nspname, c.relname) = ($1, $2) AND a.attnum > 0 AND NOT a.attisdropped""",
        table.schema,
        table.name,
    )
    for name in _spellings(column.column):
        if name in names and (facts := catalog.column(db, table, name)):
            return name, facts.type
    near = difflib.get_close_matches(column.column, names, n=1)
    raise UsageError(
        f"The table {table} has no column {column.column}.",
        f"Did you mean {near[0]}?" if near else f"It has: {', '.join(map(shown, names))}.",
    )


def _given(text: str) -> str:
    name = unquoted(text)
    if len(name.encode()) > MAX_NAME_BYTES:
        raise UsageError(f"The name {name} is too long.", "PostgreSQL allows 63 bytes.")
    return name


def _difference(stored: Target, now: Target) -> str | None:
    def flat(target: Target) -> dict[str, object]:
        legacy = {f"legacy.{name}": value for name, value in asdict(target.legacy).items()}
        fields = ("new_column", "reader", "key", "cipher")
        return {**{name: getattr(target, name) for name in fields}, **legacy}

    before, after = flat(stored), flat(now)
    return next(
        (f"{name} was {before[name]!r}" for name in before if before[name] != after[name]), None
    )


def _refuse_clashes(targets: list[Target]) -> None:
    names = Counter(
        (target.table, name)
        for target in targets
        for name in (target.column, target.new_column, target.reader)
        if name
    )
    for (table, name), count in names.items():
        if count > 1:
            raise UsageError(
                f"The playbook uses the name {shown(name)} twice for {table}.",
                "List each column once, and give each new_column and reader a name of its own.",
            )
    ciphers = {target.key: target.cipher for target in targets}
    if any(ciphers[target.key] != target.cipher for target in targets):
        raise UsageError(
            "Columns that share a key name different ciphers.",
            "A key has one cipher: use the same one, or give each column its own key.",
        )
