"""Where a migration stands. It lives in the database and commits with the DDL it describes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Any

from aegis_migrate.database import locks, tracking
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import literal, sql_file
from aegis_migrate.database.target import Target
from aegis_migrate.errors import GateError

VERSION = 2
PHASE_NAMES = ("untouched", "add-columns", "dual-write", "backfill", "flip", "drop")
CREATE_SCHEMA = ";\n".join(sql_file(__file__, name) for name in ("state.sql", "write_batch.sql"))
_UPGRADE_TO_2 = ";\n".join(
    sql_file(__file__, path.name) for path in sorted(Path(__file__).parent.glob("upgrade_2*.sql"))
)


class Activity(StrEnum):
    BACKFILL = "backfill"  # in phase 2
    DROP = "drop"  # in phase 4: the proof's CHECK is on the table
    HANDOVER = "handover"  # an application that writes both columns was told to stop
    REBUILD = "rebuild"  # in phase 5


@dataclass(frozen=True)
class Unfinished:
    """A step that takes several transactions, of which some have committed."""

    event: str
    left: Mapping[str, int]  # by a target's slug, the number of its next part

    def is_left(self, target: Target, part: int) -> bool:
        return target.slug in self.left and part >= self.left[target.slug]


@dataclass(frozen=True)
class State:
    name: str
    revision: int = 0
    epoch: int = 0
    phase: int = 0
    activity: Activity | None = None
    reads: str = "legacy"
    writes: str = "legacy"  # what an application in application mode writes: both, then aegis
    renamed: bool = False
    dual_write: str = "trigger"
    targets: tuple[Target, ...] = ()
    notes: dict[str, Any] = field(default_factory=dict)
    since: datetime | None = None
    unfinished: Unfinished | None = None

    @property
    def by_application(self) -> bool:
        return self.dual_write == "application"

    @property
    def has_legacy_column(self) -> bool:
        return self.phase < 5 or self.activity is not None

    @property
    def new_is_master(self) -> bool:
        """True once the legacy column may lack a committed write."""
        return self.phase == 5 or self.activity is Activity.HANDOVER

    @property
    def height(self) -> float:
        """Orders positions: a phase in progress lies half-way between two completed ones."""
        if self.unfinished:
            steps = {"add-columns": 0.5, "dual-write": 1.5}
            return steps.get(self.unfinished.event.removeprefix("rollback "), 4.5)
        if self.activity in (Activity.HANDOVER, Activity.REBUILD):
            return 4.5
        return self.phase + (0.5 if self.activity or self.renamed else 0)

    def with_names(self, renamed: bool) -> "State":
        """With the legacy columns under their own names, or under those of a rehearsal."""
        targets = tuple(replace(target, renamed=renamed) for target in self.targets)
        return replace(self, renamed=renamed, targets=targets)

    def __str__(self) -> str:
        doing = f", {self.activity} in progress" if self.activity else ""
        doing = doing or (", drop rehearsed" if self.renamed else "")
        if self.unfinished:
            doing = f", {self.unfinished.event} partly done"
        return f"phase {self.phase} ({PHASE_NAMES[self.phase]}){doing}"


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
    with db.transaction():
        db.execute(locks.SCHEMA)
        if not exists(db):
            db.execute(CREATE_SCHEMA)
        if db.value("SELECT max(version) FROM aegis_migrate.version") < 2:
            db.execute(_UPGRADE_TO_2)


def load_all(db: Database) -> list[State]:
    if not exists(db):
        return []
    cursor = db.connection.execute("SELECT * FROM aegis_migrate.migrations ORDER BY name")
    names = [column.name for column in cursor.description or ()]
    stored = [_from_row(dict(zip(names, row, strict=True))) for row in cursor.fetchall()]
    return tracking.follow(db, stored)


def load(db: Database, name: str) -> State:
    return next((state for state in load_all(db) if state.name == name), State(name))


def _from_row(row: dict[str, Any]) -> State:
    targets = tuple(Target.from_json(each, row["renamed"]) for each in row["targets"])
    activity = Activity(row["activity"]) if row["activity"] else None
    noted = row["notes"].get("unfinished")
    unfinished = Unfinished(noted["event"], noted["left"]) if noted else None
    return State(**{**row, "targets": targets, "activity": activity, "unfinished": unfinished})


def save_sql(before: State, after: State, notes: Mapping[str, object]) -> str:
    """Notes are merged, not replaced, since `note` writes them without raising the revision."""
    step = after.unfinished
    notes = {**notes, "unfinished": step and {"event": step.event, "left": step.left}}
    values = {
        "revision": str(after.revision),
        "epoch": str(after.epoch),
        "phase": str(after.phase),
        "activity": literal(after.activity.value) if after.activity else "NULL",
        "reads": literal(after.reads),
        "writes": literal(after.writes),
        "renamed": str(after.renamed).lower(),
        "dual_write": literal(after.dual_write),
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


def note(db: Database, state: State, key: str, value: object) -> None:
    """Remembers a fact, unless a rollback came between."""
    db.execute(
        f"UPDATE aegis_migrate.migrations SET notes = notes || {as_json({key: value})}"
        f" WHERE name = {literal(state.name)} AND epoch = {state.epoch}"
    )


def as_json(value: object) -> str:
    # Escapes such as \u00e9 are refused by jsonb in a SQL_ASCII database.
    return literal(json.dumps(value, ensure_ascii=False))


def clock(db: Database, target: Target, side: str) -> int | None:
    """When the application last wrote this side, in Unix milliseconds; None if it never has."""
    if not db.has_relation("aegis_migrate", target.clock(side)):
        return None
    query = f"SELECT last_value FROM aegis_migrate.{target.clock(side)} WHERE last_value > 1000"
    milliseconds: int | None = db.value(query)
    return milliseconds


def now(db: Database) -> float:
    """The server's time, which is the one that every host agrees on."""
    return float(db.value("SELECT extract(epoch FROM clock_timestamp())"))


def seconds_since_write(db: Database, target: Target, side: str) -> float | None:
    milliseconds = clock(db, target, side)
    return None if milliseconds is None else max(0.0, now(db) - milliseconds / 1000)
