"""A playbook entry with `schemas` stands for one table in each schema that matches."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation
from aegis_migrate.playbook.model import Column
from aegis_migrate.schema import guard, names
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

_COLUMNS = """SELECT n.nspname, c.relname, ARRAY(SELECT attname::text FROM pg_catalog.pg_attribute
        WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped)
    FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relname = ANY ($1::name[]) AND c.relkind IN ('r', 'p') AND c.relpersistence <> 't'
    ORDER BY 1, 2"""
_TRIGGER = """SELECT true FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid,
        unnest($1::text[]) record, convert_to(record, getdatabaseencoding()) argument
    WHERE p.proname = $2 OR position(argument || decode('00', 'hex') IN tgargs) = 1"""


def tables_named(db: Database, wanted: Collection[str]) -> dict[Relation, list[str]]:
    """In every schema, each with its columns."""
    found = db.rows(_COLUMNS, list(wanted)) if wanted else ()
    return {Relation(schema, name): columns for schema, name, columns in found}


def matches(db: Database, entry: Column) -> Iterator[tuple[Column, Relation, list[str]]]:
    """For each table that it stands for: the entry for that table alone, the table, its columns."""
    for table, columns in tables_named(db, [names.folded(entry.table)]).items():
        if fnmatchcase(table.schema, entry.schemas or ""):
            yield replace(entry, schema=table.schema), table, columns


def members(entry: Column, targets: Iterable[Target]) -> list[Target]:
    """The stored columns that came from this entry, whatever their schemas are called now."""
    table = names.folded(entry.table)
    spelt = {(table, name) for name in names.spellings(entry.column)}
    return [
        target
        for target in targets
        if {(target.table.name, target.column), (target.entry or ())[1:]} & spelt
        and (
            target.schemas == entry.schemas or fnmatchcase(target.table.schema, entry.schemas or "")
        )
    ]


def has_trigger(db: Database, target: Target) -> bool:
    """Whether any table, under whatever name, has a trigger that we made for this column."""
    records = [target.record, guard.record_name(target)]
    return bool(db.value(_TRIGGER, records, f"watch_{target.slug}"))


def forget_gone(db: Database, states: list[State]) -> list[State]:
    """A tenant may leave in any phase. One that was only renamed is kept."""
    every = [target for state in states for target in (*state.targets, *state.born)]
    if not (tables := {target.table.name for target in every if target.schemas}):
        return states
    present = tables_named(db, tables)

    def is_gone(state: State, target: Target) -> bool:
        if state.was_dropped or not target.source.has_column:
            return target.lost
        columns = present.get(target.table)  # it may have been made anew
        if columns is not None and (target.new_column in columns or state.unfinished):
            return False
        return not has_trigger(db, target)

    def without_gone(state: State) -> State:
        own = (*state.targets, *state.born)
        gone = {t.slug: t for t in own if t.schemas and is_gone(state, t)}
        kept = [target for target in own if target.slug not in gone]
        return replace(state, targets=(), born=(), gone=tuple(gone.values())).with_columns(kept)

    return list(map(without_gone, states))
