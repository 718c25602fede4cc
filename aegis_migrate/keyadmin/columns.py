"""The columns that use a key: those of every migration in the database."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from aegis_migrate.checks.drift import LOCATE
from aegis_migrate.checks.finding import Finding, enforce
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, shown
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import state_store, tracking
from aegis_migrate.schema.names import spellings
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target


@dataclass(frozen=True)
class Use:
    """The columns of one migration that use a key."""

    state: State
    targets: tuple[Target, ...]
    missing: tuple[Target, ...]  # renamed or dropped, and not declared dropped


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
