"""Finds a playbook's columns in the database, and refuses a playbook that no longer fits."""

import difflib
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import count

import psycopg

from aegis_migrate.database import catalog, plain, row_security
from aegis_migrate.database.connection import READ_SETTINGS, Database
from aegis_migrate.database.quoting import MAX_NAME_BYTES, ROW, Relation, shown, unquoted
from aegis_migrate.errors import GateError, UsageError
from aegis_migrate.keys import rows
from aegis_migrate.playbook.model import Column, Playbook
from aegis_migrate.schema import inheritance, names, sources, state_store, tracking
from aegis_migrate.schema.modes import mode_of
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target


def resolve(
    db: Database, playbook: Playbook, state: State, confirmed: bool = False
) -> dict[Target, Column]:
    """Each column's target. Once a migration has begun, its stored targets are the truth.

    A finished migration's playbook may give a table's present name or a former one. If the
    catalog does not show where a column went, an edited playbook does; with `confirmed`, so does
    one that was not edited.
    """
    others = [
        each for each in state_store.load_all(db) if each.has_begun and each.name != state.name
    ]
    stored = state.targets if state.has_begun else ()
    tables = [_table(db, column.table, stored) for column in playbook.columns]
    matches = _match(stored, playbook.columns, tables)
    taken = {target.stable_name for other in others for target in other.targets}
    found = []
    for column, table, known in zip(playbook.columns, tables, matches, strict=True):
        if known is None or known.lost:
            _refuse_if_in_other_migration(others, table, column)
            unmatched = [known] if known else [t for t in stored if t.lost and t not in matches]
            known = _relocated(db, unmatched, table, column, confirmed) or known
        if state.has_begun and known is None:
            raise _edited(state, f"{table}.{column.column} is not one of its columns")
        target = _target(db, playbook, column, table, known)
        if known and (change := _difference(known, target)):
            raise _edited(state, f"for {known}, {change}")
        found.append((known or _with_unique_name(target, taken), column))
    _refuse_clashes([target for target, _ in found])
    by_slug = {target.slug: (target, column) for target, column in found}
    for target in stored:  # only one whose table is gone may be left out
        if target.slug not in by_slug and tracking.has_table(db, target):
            raise _edited(state, f"{target} is no longer in it")
    if state.has_begun and playbook.cutover.dual_write != state.mode.name:
        raise _edited(state, f"dual_write was {state.mode.name!r}")
    columns = dict([by_slug[target.slug] for target in stored if target.slug in by_slug] or found)
    return dict(zip(inheritance.with_children(db, columns), columns.values(), strict=True))


def _match(
    stored: tuple[Target, ...], columns: Sequence[Column], tables: list[Relation]
) -> list[Target | None]:
    """The stored target that each column means. One table may have taken another's old name."""
    options = [
        _stored_targets([t for t in stored if table in (t.table, *t.former_tables)], column)
        for column, table in zip(columns, tables, strict=True)
    ]
    certain = {each[0] for each in options if len(each) == 1}
    return [
        min(
            each,
            key=lambda t: (t in certain, column.key not in (None, t.key), t.table != table),
            default=None,
        )
        for each, column, table in zip(options, columns, tables, strict=True)
    ]


def _refuse_if_in_other_migration(others: list[State], table: Relation, column: Column) -> None:
    for other in others:
        if _stored_targets([t for t in other.targets if t.table == table and not t.lost], column):
            raise GateError(
                f"{table}.{column.column} belongs to the migration {other.name!r}, in {other}.",
                f"Use that playbook, or set name = {other.name!r} in this one.",
            )


def _relocated(
    db: Database, lost: list[Target], table: Relation, column: Column, confirmed: bool
) -> Target | None:
    """The lost target that the playbook places in `table`, if its key sealed the values there."""
    for target in _stored_targets(lost, column):
        new_column = unquoted(column.new_column) if column.new_column else target.new_column
        _refuse_long(new_column)
        moved = target.moved_to(table, new_column)
        is_edited = table not in (target.table, *target.former_tables) or new_column not in (
            target.new_column,
            *target.former_new_columns,
        )
        if not (is_edited or confirmed) or not tracking.has_column(db, moved):
            continue
        if _holds_its_key(db, moved):
            return tracking.with_reader_schema(db, moved)
        if is_edited:
            raise GateError(
                f"{table}.{shown(new_column)} can't be the new column of {target}: its values are "
                f"not sealed under the key {target.key}.",
                "Correct `table` and `new_column` in the playbook.",
            )
    return None


def _holds_its_key(db: Database, target: Target) -> bool:
    """True if one of the first 100 values is sealed under its key, or if it has no values."""
    ids = tuple(row.id for row in rows.fetch(db) if row.name == target.key)
    with db.transaction(undo=False, **READ_SETTINGS):
        row_security.see_all_rows(db, target.table)
        sample = db.column(
            f"SELECT {target.sealed_under(ids)} FROM {target.table.sql} AS {ROW}"
            f" WHERE {ROW}.{target.new_sql} IS NOT NULL LIMIT 100"
        )
    return any(sample) or not sample


def _with_unique_name(target: Target, taken: set[str]) -> Target:
    """A table that took a migrated table's old name must not take its legacy record too."""
    if target.stable_name not in taken:
        return target
    numbered = (f"{target}#{number}" for number in count(2))
    return replace(target, pinned_name=next(name for name in numbered if name not in taken))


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
    for listed in ([t.table for t in stored], [old for t in stored for old in t.former_tables]):
        known = {each for each in listed if each.name == name and schema in (None, each.schema)}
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


def _stored_targets(targets: list[Target], column: Column) -> list[Target]:
    spelt = ([t for t in targets if t.column == name] for name in names.spellings(column.column))
    return next(filter(None, spelt), [])


def _target(
    db: Database, playbook: Playbook, column: Column, table: Relation, known: Target | None
) -> Target:
    name, column_type = (known.column, known.column_type) if known else _column(db, table, column)
    if not column.legacy.storage:
        if known:  # the legacy column and its type may be gone by now
            storage = names.storage(known.source.holds_bytes)
        else:
            storage = sources.kind_of(column.legacy).default_storage(db, column_type)
        column = replace(column, legacy=replace(column.legacy, storage=storage))
    first_table = (*known.former_tables, known.table)[0] if known else table  # names the key
    target = replace(Target.of(column, first_table, name, column_type), table=table)
    if not mode_of(playbook).uses_extension:
        target = replace(target, reader=None)
    if target.has_rules and not known:
        facts, base = catalog.column(db, table, name), plain.base_type(db, column_type)
        collation = facts.collation if facts else None
        target = replace(
            target, collation=collation, base_type=base if base != column_type else None
        )
    _refuse_long(target.reader, target.new_column)
    if known and target.new_column in known.former_new_columns:
        return replace(target, new_column=known.new_column)
    return target


def _column(db: Database, table: Relation, column: Column) -> tuple[str, str]:
    existing = db.column(
        """SELECT a.attname FROM pg_attribute a JOIN pg_class c ON c.oid = a.attrelid
        JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE (n.nspname, c.relname) = ($1, $2) AND a.attnum > 0 AND NOT a.attisdropped""",
        table.schema,
        table.name,
    )
    for name in names.spellings(column.column):
        if name in existing and (facts := catalog.column(db, table, name)):
            return name, facts.type
    near = difflib.get_close_matches(column.column, existing, n=1)
    raise UsageError(
        f"The table {table} has no column {column.column}.",
        f"Did you mean {near[0]}?" if near else f"It has: {', '.join(map(shown, existing))}.",
    )


def _refuse_long(*given: str | None) -> None:
    for name in given:
        if name and len(name.encode()) > MAX_NAME_BYTES:
            raise UsageError(f"The name {name} is too long.", "PostgreSQL allows 63 bytes.")


def _difference(stored: Target, now: Target) -> str | None:
    def flat(target: Target) -> dict[str, object]:
        legacy = {f"legacy.{name}": value for name, value in asdict(target.legacy).items()}
        fields = ("new_column", "reader", "key", "cipher", "lookup", "unique")
        return {**{name: getattr(target, name) for name in fields}, **legacy}

    before, after = flat(stored), flat(now)
    return next(
        (f"{name} was {before[name]!r}" for name in before if before[name] != after[name]), None
    )


def _refuse_clashes(targets: list[Target]) -> None:
    counts = Counter(
        (target.table, name)
        for target in targets
        for name in (target.column, target.new_column, target.reader, target.matcher)
        if name
    )
    for (table, name), uses in counts.items():
        if uses > 1:
            raise UsageError(
                f"The playbook uses the name {shown(name)} twice for {table}.",
                "List each column once, and give each new_column and reader a name of its own.",
            )
    by_key: dict[str, Target] = {}
    for target in targets:
        first = by_key.setdefault(target.key, target)
        both = f"{first} and {target} share the key {target.key}"
        if first.cipher != target.cipher:
            raise UsageError(
                f"{both}, and name different ciphers.",
                "A key has one cipher: use the same one, or give each column its own key.",
            )
        if first.lookup != target.lookup:
            raise UsageError(
                f"{both}, and differ in `lookup`.",
                "The lookup belongs to the key: use the same one, or give each column its own key.",
            )
