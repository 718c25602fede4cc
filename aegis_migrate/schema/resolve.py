"""Finds a playbook's columns in the database, and refuses a playbook that no longer fits."""

import difflib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import lru_cache
from itertools import count, takewhile

import psycopg

from aegis_migrate.database import catalog, plain, row_security, user_types
from aegis_migrate.database.connection import READ_SETTINGS, Database
from aegis_migrate.database.quoting import MAX_NAME_BYTES, ROW, Relation, shown, unquoted
from aegis_migrate.errors import GateError, UsageError
from aegis_migrate.keys import rows
from aegis_migrate.playbook.model import Column, Playbook
from aegis_migrate.schema import inheritance, names, patterns, sources, state_store, tracking
from aegis_migrate.schema.modes import mode_of
from aegis_migrate.schema.position import Position
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

_FOR_APPLY = ("cipher", "lookup", "unique")


@dataclass(frozen=True)
class Declared:
    """A column of the playbook, as it should be and as the state has it."""

    column: Column
    wanted: Target
    stored: Target | None = None
    has_legacy_column: bool = False  # only said of one that is not stored


def resolve(
    db: Database, playbook: Playbook, state: State, confirmed: bool = False
) -> dict[Target, Column]:
    """The columns that the phases work on. Once it has begun, those are the stored ones."""
    found = migrated(db, playbook, state, confirmed)
    if state.has_begun:
        columns = {each.stored: each.column for each in found if each.stored}
    else:
        columns = {each.wanted: each.column for each in found if each.has_legacy_column}
    return dict(zip(inheritance.with_children(db, columns), columns.values(), strict=True))


def migrated(
    db: Database, playbook: Playbook, state: State, confirmed: bool = False
) -> list[Declared]:
    """The playbook's columns that have or had a legacy column.

    A finished migration's playbook may give a table's present name or a former one. If the
    catalog does not show where a column went, an edited playbook does; with `confirmed`, so does
    one that was not edited.
    """
    entries = [column for column in playbook.columns if not column.type]
    return _declared(db, playbook, state, entries, confirmed)


def born(db: Database, playbook: Playbook, state: State, confirmed: bool = False) -> list[Declared]:
    entries = [column for column in playbook.columns if column.type]
    return _declared(db, playbook, state.of_born, entries, confirmed)


def to_take_over(db: Database, playbook: Playbook, state: State) -> dict[str, list[Declared]]:
    """By name: the other finished migrations all of whose columns this playbook has too."""

    def claim(target: Target) -> Declared | None:
        for entry in playbook.columns:
            schema, table = names.split_table(entry.table)
            is_named = (schema or target.table.schema, table) == astuple(target.table)
            is_named = is_named and target.column in names.spellings(entry.column)
            if patterns.members(entry, [target]) if entry.schemas else is_named:
                with suppress(GateError):  # it says something else of that column
                    return _edit_of(db, playbook, state, entry, target)
        return None

    found = {}
    for other in state_store.load_all(db) if state.position is Position.DROPPED else ():
        is_alike = (other.position, other.mode, other.born) == (state.position, state.mode, ())
        if is_alike and other.name != state.name and other.targets:
            claimed = list(takewhile(bool, map(claim, other.targets)))
            if len(claimed) == len(other.targets):
                found[other.name] = list(filter(None, claimed))
    return found


def _declared(
    db: Database, playbook: Playbook, state: State, entries: list[Column], confirmed: bool
) -> list[Declared]:
    stored = state.targets if state.has_begun else ()
    if not entries and not stored:
        return []
    slugs = {target.slug for target in stored}
    others = {
        target: part
        for part in state_store.load_parts(db)
        for target in part.targets
        if part.name != state.name or target.slug not in slugs
    }
    coming = {each.column for some in to_take_over(db, playbook, state).values() for each in some}
    single = [column for column in entries if not column.schemas and column not in coming]
    found = list(_listed(db, playbook, state, single, others, confirmed))
    taken = {(t.table, t.column) for t in (*others, *(each.wanted for each in found)) if not t.lost}
    for entry in (column for column in entries if column.schemas):
        found += _matching(db, playbook, state, entry, taken)
    refuse_clashes([each.wanted for each in found])
    by_slug = {each.stored.slug: each for each in found if each.stored}
    for target in stored:  # only one whose table is gone may be left out
        if target.slug not in by_slug and tracking.has_table(db, target):
            raise _left_out(state, target)
    if stored and playbook.cutover.dual_write != state.mode.name:
        raise _edited(state, f"dual_write was {state.mode.name!r}")
    in_use = {target.stable_name for target in (*others, *stored)}
    return [
        *(by_slug[target.slug] for target in stored if target.slug in by_slug),
        *(replace(e, wanted=_with_unique_name(e.wanted, in_use)) for e in found if not e.stored),
    ]


def _listed(
    db: Database,
    playbook: Playbook,
    state: State,
    columns: list[Column],
    others: Mapping[Target, State],
    confirmed: bool,
) -> Iterator[Declared]:
    stored = state.targets if state.has_begun else ()
    tables = [_table(db, column.table, stored) for column in columns]
    matches = _match(stored, columns, tables)
    for column, table, known in zip(columns, tables, matches, strict=True):
        if known is None or known.lost:
            _refuse_if_sealed(state, {**others, **dict.fromkeys(stored, state)}, table, column)
            unmatched = [known] if known else [t for t in stored if t.lost and t not in matches]
            known = _relocated(db, unmatched, table, column, confirmed) or known
        if known:
            yield _edit_of(db, playbook, state, column, known)
            continue
        new = _newcomer(db, playbook, column, table, _columns_of(db, table))
        if state.has_begun and (new.has_legacy_column or state.has_legacy_column):
            raise _edited(state, f"{table}.{column.column} is not one of its columns")
        yield new


def _matching(
    db: Database, playbook: Playbook, state: State, entry: Column, taken: set[tuple[Relation, str]]
) -> list[Declared]:
    """A table that is listed by name, or is in another migration, is not the pattern's."""
    stored = patterns.members(entry, state.targets if state.has_begun else ())
    stored = [target for target in stored if (target.table, target.column) not in taken]
    found = [
        _edit_of(db, playbook, state, replace(entry, schema=known.table.schema), known)
        for known in stored
    ]
    taken, is_matched = taken | {(target.table, target.column) for target in stored}, False
    for column, table, existing in patterns.matches(db, entry):
        target = Target.of(column, table, names.legacy_column(column.column, existing))
        if column.type or {target.column, target.new_column} & {*existing}:
            is_matched = True
            if (table, target.column) not in taken:
                found.append(_newcomer(db, playbook, column, table, existing))
    if not (is_matched or state.has_begun):
        raise UsageError(
            f"No schema that matches {entry.schemas} has {entry.table}.{entry.column}.",
            "Check `schemas`, where * stands for any text, and the connection.",
        )
    return found


def _edit_of(
    db: Database, playbook: Playbook, state: State, column: Column, known: Target
) -> Declared:
    storage = column.legacy.storage or names.storage(known.source.holds_bytes)
    given = replace(column, legacy=replace(column.legacy, storage=storage))
    first_table = (*known.former_tables, known.table)[0]  # names the key
    kind = _type(db, column.type) if column.type else known.column_type
    now = _in_mode(playbook, Target.of(given, first_table, known.column, kind))
    if now.new_column in known.former_new_columns:
        now = replace(now, new_column=known.new_column)
    may_differ = _FOR_APPLY if state.position is Position.DROPPED else ()
    if change := _difference(known, now, may_differ):
        raise _edited(state, f"for {known}, {change}")
    edits = {name: getattr(now, name) for name in may_differ}
    known = replace(known, schemas=column.schemas)
    return Declared(column, replace(known, pending=None, **edits), known)


def _newcomer(
    db: Database, playbook: Playbook, column: Column, table: Relation, existing: list[str]
) -> Declared:
    """One whose table has only the new column was made by a framework, or by hand."""
    name = names.legacy_column(column.column, existing)
    facts = None if column.type else catalog.column(db, table, name)
    if not (facts or column.type or Target.of(column, table, name).new_column in existing):
        near = difflib.get_close_matches(column.column, existing, n=1)
        raise UsageError(
            f"The table {table} has no column {column.column}.",
            f"Did you mean {near[0]}?" if near else f"It has: {', '.join(map(shown, existing))}.",
        )
    source = sources.kind_of(column.legacy)
    unknown = "text" if source.is_in_the_clear else "bytea"
    kind = _type(db, column.type) if column.type else facts.type if facts else unknown
    storage = column.legacy.storage or source.default_storage(db, kind)
    given = replace(column, legacy=replace(column.legacy, storage=storage))
    target = _in_mode(playbook, Target.of(given, table, name, kind))
    if target.has_rules:
        base, collation = plain.base_type(db, kind), facts.collation if facts else None
        target = replace(target, collation=collation, base_type=base if base != kind else None)
    return Declared(column, target, None, facts is not None)


def _in_mode(playbook: Playbook, target: Target) -> Target:
    _refuse_long(target.reader, target.new_column)
    return target if mode_of(playbook).uses_extension else replace(target, reader=None)


def _columns_of(db: Database, table: Relation) -> list[str]:
    return db.column(
        """SELECT a.attname FROM pg_attribute a JOIN pg_class c ON c.oid = a.attrelid
        JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE (n.nspname, c.relname) = ($1, $2) AND a.attnum > 0 AND NOT a.attisdropped""",
        table.schema,
        table.name,
    )


@lru_cache(maxsize=64)
def _type(db: Database, text: str) -> str:
    if not (found := user_types.declared_as(db, text)):
        raise UsageError(
            f"{text!r} is not a type in the database {db.connection.info.dbname}.",
            'Write it as in CREATE TABLE, with nothing after it: type = "varchar(8)".',
        )
    return found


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


def _refuse_if_sealed(
    state: State, known: Mapping[Target, State], table: Relation, column: Column
) -> None:
    for target, other in known.items():
        if target.table != table or target.lost:
            continue
        if target.new_column in names.spellings(column.column):
            raise GateError(
                f"{table}.{column.column} is sealed already: it is the new column of {target}.",
                f"To change it, edit the playbook of {other.name!r} and run `aegis-migrate apply`.",
            )
        if not _stored_targets([target], column):
            continue
        if other.name != state.name:
            raise GateError(
                f"{table}.{column.column} belongs to the migration {other.name!r}, in {other}.",
                f"Use that playbook, or set name = {other.name!r} in this one. If both are "
                "finished, copy all of that one's columns here, and `apply` takes them over.",
            )
        was = "had `legacy`, and no `type`" if target.source.has_column else "had a `type`"
        raise _edited(other, f"{target} {was}")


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
    remedy = (
        "Only tuning, roles and secrets may change mid-way. Undo the edit; to make it, first run "
        "`aegis-migrate rollback --to 0`."
    )
    if state.position is Position.DROPPED:
        remedy = "Undo the edit. `apply` can change only `lookup`, `unique`, `cipher` and `roles`."
    return GateError(
        f"The playbook no longer fits the migration {state.name!r}, which is in {state}: {what}.",
        f"{remedy} Further columns to migrate go in a playbook with another name.",
    )


def _left_out(state: State, target: Target) -> GateError:
    error = _edited(state, f"{target} is no longer in it")
    if state.position is not Position.DROPPED:
        return error
    drop = f"ALTER TABLE {target.table} DROP COLUMN {shown(target.new_column)} CASCADE;"
    return GateError(
        error.cause, f"Put it back: no command drops a sealed column. To be rid of it, run: {drop}"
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


def _refuse_long(*given: str | None) -> None:
    for name in given:
        if name and len(name.encode()) > MAX_NAME_BYTES:
            raise UsageError(f"The name {name} is too long.", "PostgreSQL allows 63 bytes.")


def _difference(stored: Target, now: Target, apart_from: Collection[str]) -> str | None:
    def flat(target: Target) -> dict[str, object]:
        fields = [f for f in ("new_column", "reader", "key", *_FOR_APPLY) if f not in apart_from]
        legacy = {f"legacy.{name}": value for name, value in vars(target.legacy).items()}
        return {
            **{name: getattr(target, name) for name in fields},
            "type": target.column_type,
        } | legacy

    before, after = flat(stored), flat(now)
    return next(
        (f"{name} was {before[name]!r}" for name in before if before[name] != after[name]), None
    )


def refuse_clashes(targets: list[Target]) -> None:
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
                "The lookup belongs to the key, so give each of them the same one. A column that "
                "is not sealed yet can have a key of its own instead.",
            )
