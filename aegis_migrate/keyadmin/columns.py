"""The columns that use a key: those of every migration in the database, and copies of them."""

import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import psycopg

from aegis_migrate.checks.drift import LOCATE
from aegis_migrate.checks.finding import Finding, enforce
from aegis_migrate.database import row_security
from aegis_migrate.database.connection import READ_SETTINGS, Database
from aegis_migrate.database.quoting import ROW, Relation, shown
from aegis_migrate.engine import scans
from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import state_store, tracking
from aegis_migrate.schema.names import spellings
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

# Columns with one of the names $1, or with the CHECK $2. A parent table stands for its children.
_LOOKALIKES = """SELECT n.nspname, c.relname, a.attname, c.relkind = 'm', k.oid IS NOT NULL
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    JOIN pg_attribute a ON a.attrelid = c.oid AND a.atttypid = 'bytea'::regtype
    LEFT JOIN pg_constraint k ON k.conrelid = c.oid AND k.conname = $2 AND k.conkey[1] = a.attnum
    WHERE c.relkind IN ('r', 'p', 'm') AND c.relispopulated AND c.relpersistence <> 't'
      AND a.attinhcount = 0 AND (a.attname = ANY ($1::name[]) OR k.oid IS NOT NULL)
    ORDER BY 1, 2, 3"""


@dataclass(frozen=True)
class Use:
    """The columns of one migration that use a key."""

    state: State
    targets: tuple[Target, ...]
    missing: tuple[Target, ...]  # renamed or dropped, and not declared dropped


@dataclass(frozen=True)
class Copy:
    """A column in no migration that has a migrated column's name or CHECK, so may use its key."""

    migration: str
    target: Target
    is_materialized_view: bool
    has_our_check: bool  # as a detached partition has


def uses(db: Database, key: str) -> Iterator[Use]:
    for state in state_store.load_all(db):
        if with_key := [target for target in state.sealed if target.key == key]:
            yield use_of(db, state, with_key)


def use_of(db: Database, state: State, targets: Sequence[Target]) -> Use:
    present = tuple(target for target in targets if tracking.has_column(db, target))
    absent = [target for target in targets if target not in present]
    missing = tuple(each for each in absent if not tracking.is_declared_dropped(state, each))
    return Use(state, present, missing)


def missing(found: Iterable[Use]) -> Iterator[Finding]:
    for use in found:
        for target in use.missing:
            way_back = LOCATE if use.state.of(target).was_dropped else "Give it its name back."
            yield Finding.of(
                "drift",
                target,
                f"{name_of(target)}, of the migration {use.state.name}, was renamed or dropped, "
                "and can't be checked.",
                f"{way_back} If it was dropped, run "
                f"`aegis-migrate keys locate --dropped {shlex.quote(str(target.table))}`.",
            )


def refuse_missing(found: Iterable[Use]) -> None:
    enforce(missing(found), 5)


def copies(db: Database, key: str, leave: Collection[str] = ()) -> list[Copy]:
    """`leave` names tables to pass over."""
    states = state_store.load_parts(db)
    seen = {(t.table, t.new_column) for state in states for t in state.targets if not t.lost}
    alike = cache(lambda check, *names: db.rows(_LOOKALIKES, list(names), check))
    found = []
    for state in (each for each in states if each.seals_writes):
        for target in (each for each in state.targets if each.key == key):
            names = [target.new_column, *target.former_new_columns]
            for schema, name, column, *facts in alike(target.format_check, *names):
                table = Relation(schema, name)
                if (table, column) not in seen and str(table) not in leave:
                    seen.add((table, column))
                    copy = replace(target, table=table, new_column=column, lost=False)
                    found.append(Copy(state.name, replace(copy, pinned_name=name_of(copy)), *facts))
    return found


def tables(db: Database, playbook: Playbook, key: str, leave: Collection[str]) -> set[Relation]:
    """Every table that may hold values under the key."""
    targets = [target for use in uses(db, key) for target in use.targets]
    targets += [*never_migrated(db, playbook), *(copy.target for copy in copies(db, key, leave))]
    return {target.table for target in targets}


def name_of(target: Target) -> str:
    return f"{target.table}.{shown(target.new_column)}"


def names_of(targets: Sequence[Target]) -> str:
    return ", ".join(map(name_of, targets))


def never_migrated(db: Database, playbook: Playbook) -> Iterator[Target]:
    """New columns that have no migration state, as when a framework created the tables."""
    if state_store.load(db, playbook.name).phase:
        return
    for column in playbook.columns:
        for schema, name in db.rows(
            "SELECT n.nspname, c.relname FROM pg_class c"
            " JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = to_regclass($1)",
            column.table,
        ):
            for legacy in spellings(column.column):
                target = Target.of(column, Relation(schema, name), legacy)
                if tracking.has_column(db, target):
                    yield target
                    break


def count(db: Database, target: Target, key_ids: tuple[int, ...], otherwise: str = "") -> int:
    """How many values are under these versions. It reads the whole table, or fails.

    `otherwise` is a second remedy for a table that can't be read.
    """

    def read(marker: str) -> int:
        with db.transaction(undo=False, **READ_SETTINGS):
            row_security.see_all_rows(db, target.table)
            source = f"{target.table.sql} AS {ROW} WHERE {target.sealed_under(key_ids)}"
            return int(db.value(f"{marker} SELECT count(*) FROM {source}"))

    try:
        return scans.read_whole(db, target.table, read)
    except psycopg.errors.InsufficientPrivilege as error:
        raise AegisMigrateError(
            f"{name_of(target)} can't be checked: {error.diag.message_primary}.",
            "Connect as a role that can read all its rows. Under forced row security, the table's "
            f'owner can, with bypass = "owner" in the playbook. {otherwise}'.strip(),
        ) from None


def count_in_copy(db: Database, copy: Copy, key_ids: tuple[int, ...]) -> int:
    otherwise = f"If it holds no value that must stay readable, add `{_leave(copy)}`."
    return count(db, copy.target, key_ids, otherwise)


def remedy_for(copy: Copy) -> str:
    """How to get an old version's values out of a copy."""
    target = copy.target
    command = f"aegis-migrate keys reencrypt {shlex.quote(target.key)}"
    way = f"`{command}{'' if copy.has_our_check else ' --copies'}`"
    if copy.is_materialized_view:
        way = f"`REFRESH MATERIALIZED VIEW {target.table}`, once its tables are re-encrypted"
    return f"For {target.table}, run {way}; if it need not stay readable, add `{_leave(copy)}`."


def _leave(copy: Copy) -> str:
    return f"--leave {shlex.quote(str(copy.target.table))}"
