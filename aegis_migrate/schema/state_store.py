"""Reads and writes the state in the schema aegis_migrate, column by column."""

import json
import logging
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import psycopg

from aegis_migrate.database import connection
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import literal, sql_file
from aegis_migrate.errors import AegisMigrateError, GateError, Stale
from aegis_migrate.locking import advisory
from aegis_migrate.schema import facts, inheritance, patterns, tracking
from aegis_migrate.schema.modes import MODES
from aegis_migrate.schema.state import Activity, State
from aegis_migrate.schema.target import Target

log = logging.getLogger(__name__)
T = TypeVar("T")

VERSION = 3
_WRITE_BATCH = sql_file(__file__, "write_batch.sql").replace("{fence}", str(advisory.Key.FENCE))
CREATE_SCHEMA = f"{sql_file(__file__, 'state.sql')};\n{_WRITE_BATCH}"


def exists(db: Database) -> bool:
    if not db.has_relation("aegis_migrate", "version"):
        return False
    found = db.value("SELECT max(version) FROM aegis_migrate.version")
    if found is None:
        raise GateError(
            "The schema aegis_migrate is here without its rows, as after a schema-only restore.",
            "Restore its data too, along with aegis.keys.",
        )
    if found > VERSION:
        raise GateError(
            f"This database's migration state has version {found}; this release knows {VERSION}.",
            "Upgrade aegis-migrate.",
        )
    return True


def create(db: Database) -> None:
    """Makes the schema, or upgrades an earlier release's. Commands that only read take either."""
    if exists(db) and db.value("SELECT max(version) FROM aegis_migrate.version") == VERSION:
        return
    with db.transaction():
        db.execute(advisory.SCHEMA)
        if not exists(db):
            db.execute(CREATE_SCHEMA)
        found = db.value("SELECT max(version) FROM aegis_migrate.version")
        for version in range(found + 1, VERSION + 1):
            db.execute(sql_file(__file__, f"upgrade_{version}.sql"))


def has_old_functions(state: State) -> bool:
    """The next command that works on such a migration replaces them."""
    return state.is_under_way and state.fact(facts.OBJECTS_VERSION) < VERSION


def load_all(db: Database) -> list[State]:
    if not exists(db):
        return []
    cursor = db.connection.execute("SELECT * FROM aegis_migrate.migrations ORDER BY name")
    names = [column.name for column in cursor.description or ()]
    stored = [_from_row(dict(zip(names, row, strict=True))) for row in cursor.fetchall()]
    return [
        each.with_columns(inheritance.with_children(db, (*each.targets, *each.born)))
        for each in patterns.forget_gone(db, tracking.follow(db, stored))
    ]


def load_parts(db: Database) -> list[State]:
    """For reading: each migration that has begun, and apart from it its born-sealed columns."""
    parts = (part for state in load_all(db) for part in (state, state.of_born))
    return [part for part in parts if part.has_begun and part.targets]


def load(db: Database, name: str) -> State:
    return next((state for state in load_all(db) if state.name == name), State(name))


def _from_row(row: dict[str, Any]) -> State:
    return State(
        name=row["name"],
        revision=row["revision"],
        epoch=row["epoch"],
        phase=row["phase"],
        activity=Activity(row["activity"]) if row["activity"] else None,
        reads=row["reads"],
        writes=row["writes"],
        renamed=row["renamed"],
        mode=MODES[row["dual_write"]],
        targets=tuple(Target.from_json(each, row["renamed"]) for each in row["targets"]),
        born=tuple(map(Target.from_json, facts.BORN.read(row["notes"]))),
        since=row["since"],
        unfinished=facts.UNFINISHED.read(row["notes"]),
        stored_facts=row["notes"],
    )


def save_sql(before: State, after: State, changed: Iterable[facts.Update] = ()) -> str:
    """Other facts stay as they are, since `remember` writes them without raising the revision."""
    born = facts.BORN.to([target.to_json() for target in after.born])
    notes = dict([*changed, facts.UNFINISHED.to(after.unfinished), born])
    values = {
        "revision": str(after.revision),
        "epoch": str(after.epoch),
        "phase": str(after.phase),
        "activity": literal(after.activity.value) if after.activity else "NULL",
        "reads": literal(after.reads),
        "writes": literal(after.writes),
        "renamed": str(after.renamed).lower(),
        "dual_write": literal(after.mode.name),
        "targets": as_json([target.to_json() for target in after.targets]),
    }
    updates = [f"{column} = excluded.{column}" for column in values]
    updates.append("notes = m.notes || excluded.notes")
    if after.phase != before.phase:
        updates.append("since = pg_catalog.clock_timestamp()")
    return (
        f"INSERT INTO aegis_migrate.migrations AS m (name, notes, {', '.join(values)})"
        f" VALUES ({literal(after.name)}, {as_json(notes)}, {', '.join(values.values())})"
        f" ON CONFLICT (name) DO UPDATE SET {', '.join(updates)}"
    )


def remember(db: Database, state: State, fact: facts.Update) -> None:
    """Stores a fact, unless a rollback came between. `state` has it from now on."""
    db.execute(
        f"UPDATE aegis_migrate.migrations SET notes = notes || {as_json(dict([fact]))}"
        f" WHERE name = {literal(state.name)} AND epoch = {state.epoch}"
    )
    state.stored_facts[fact.key] = fact.stored


def as_json(value: object) -> str:
    # Escapes such as \u00e9 are refused by jsonb in a SQL_ASCII database.
    return literal(json.dumps(value, ensure_ascii=False))


def retry(db: Database, name: str, action: Callable[[State], T]) -> T:
    """Runs an action that is safe to repeat, and again from fresh state if it was cut off."""
    seen = [State(name)]

    def attempt() -> T:
        seen.append(load(db, name))
        return action(seen[-1])

    return retry_with(db, attempt, lambda: None, lambda: seen[-1])


def retry_with(
    db: Database, action: Callable[[], T], reload: Callable[[], None], known: Callable[[], State]
) -> T:
    """The same for a caller that keeps the state itself: `known` is the last one that it saw."""
    is_first = True
    while True:
        try:
            if not is_first:
                reload()
            return action()
        except Stale:
            pass
        except (psycopg.Error, AegisMigrateError) as error:
            if is_first and isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                raise  # not a failover: it never was a primary
            if connection.is_lost(error):
                log.warning("Lost the connection. Reconnecting.")
                db.reconnect()
            elif not _has_moved(db, known()):
                raise
        is_first = False


def _has_moved(db: Database, state: State) -> bool:
    """If so, a refusal may have come from meeting another operator's step half-way."""
    try:
        return load(db, state.name).revision != state.revision
    except (psycopg.Error, AegisMigrateError):
        return False
