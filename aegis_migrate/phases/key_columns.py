"""The columns that are known to use a key: those of every migration in the database."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from aegis_migrate.backfill import jobs
from aegis_migrate.backfill.reading import READ_SETTINGS
from aegis_migrate.database import catalog
from aegis_migrate.database import state as state_store
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, fitted, shown, unquoted
from aegis_migrate.database.state import State
from aegis_migrate.database.target import ROW, Target
from aegis_migrate.playbook.model import Playbook


@dataclass(frozen=True)
class Use:
    state: State
    targets: tuple[Target, ...]
    missing: tuple[Target, ...]  # renamed or dropped since


def uses(db: Database, key: str) -> Iterator[Use]:
    # Before phase 2, the new column is kept empty.
    for state in (each for each in state_store.load_all(db) if each.phase >= 2):
        if with_key := [target for target in state.targets if target.key == key]:
            present = tuple(target for target in with_key if _exists(db, target))
            yield Use(state, present, tuple(each for each in with_key if each not in present))


def _exists(db: Database, target: Target) -> bool:
    if not db.has_relation(target.table.schema, target.table.name):
        return False
    facts = catalog.column(db, target.table, target.new_column)
    return facts is not None and facts.type == "bytea"


def name_of(target: Target) -> str:
    return f"{target.table}.{shown(target.new_column)}"


def names_of(targets: Sequence[Target]) -> str:
    return ", ".join(map(name_of, targets))


def _never_migrated(db: Database, playbook: Playbook) -> Iterator[Target]:
    """A framework's migrations give a fresh database the new columns, and no state."""
    if state_store.load(db, playbook.name).phase:
        return
    for column in playbook.columns:
        for schema, name in db.rows(
            "SELECT n.nspname, c.relname FROM pg_class c"
            " JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = to_regclass($1)",
            column.table,
        ):
            new = unquoted(column.new_column or "") or fitted("", unquoted(column.column), "_aegis")
            target = Target(
                Relation(schema, name), column.column, "bytea", new, None, "", "", column.legacy
            )
            if _exists(db, target):
                yield target


def holding(db: Database, playbook: Playbook, key: str, key_id: int) -> dict[str, int]:
    """How many values each column has under this version, where any. It reads whole tables."""
    counts = {}
    migrated = [target for use in uses(db, key) for target in use.targets]
    for target in [*migrated, *_never_migrated(db, playbook)]:
        with db.transaction(undo=False, **READ_SETTINGS):
            counts[name_of(target)] = db.value(
                f"SELECT count(*) FROM {target.table.sql} AS {ROW}"
                f" WHERE {jobs.sealed_under(target, (key_id,))}"
            )
    return {name: count for name, count in counts.items() if count}
