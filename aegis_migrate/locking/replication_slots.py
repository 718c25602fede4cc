"""Keeps our WAL from costing a replication slot.

Under max_slot_wal_keep_size, a checkpoint invalidates each slot that is further behind than that,
and its consumer must start over. We use half of the limit, and leave the rest to the application.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil

from aegis_migrate.database import hosting, monitoring
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import literal, shown
from aegis_migrate.errors import GateError
from aegis_migrate.locking.waiting import Obstacle, until_clear
from aegis_migrate.playbook import sizes

# The server counts both settings in whole segments. A slot that is lost has no safe_wal_size.
_SLOTS = """SELECT slot_name, slot_type = 'logical', active, safe_wal_size,
        greatest(pg_size_bytes(current_setting('max_slot_wal_keep_size')),
                 pg_size_bytes(current_setting('wal_keep_size'))) / segment * segment
    FROM pg_replication_slots, pg_size_bytes(current_setting('wal_segment_size')) segment
    WHERE safe_wal_size IS NOT NULL ORDER BY safe_wal_size, slot_name"""
_UNWRITTEN = "SELECT greatest(0, pg_current_wal_insert_lsn() - pg_current_wal_lsn())::int8"
_IDLE = """SELECT slot_name FROM pg_replication_slots
    WHERE NOT active AND wal_status IN ('reserved', 'extended') AND safe_wal_size IS NULL"""
_SPARE_MEGABYTES = 64  # for the rounding to whole segments


@dataclass(frozen=True)
class Slot:
    name: str
    is_logical: bool
    is_active: bool
    safe_bytes: int  # after so much more WAL it may be lost
    limit: int

    def has_room(self, wal_bytes: float = 0) -> bool:
        return bool(self.limit) and self.safe_bytes - wal_bytes >= self.limit / 2

    def __str__(self) -> str:
        unread = "" if self.is_active else ", which nothing reads,"
        return (
            f"{shown(self.name)}{unread} is lost after {sizes.show(max(0, self.safe_bytes))} "
            f"more of WAL (max_slot_wal_keep_size is {sizes.show(self.limit)})"
        )

    def remedy(self, db: Database, wal_bytes: float = 0) -> str:
        """It gives a limit under which this much more WAL fits."""
        kept = max(self.limit, self.limit - self.safe_bytes) + wal_bytes
        size = f"{ceil(2 * kept / 2**20) + _SPARE_MEGABYTES}MB"
        how = f"run: ALTER SYSTEM SET max_slot_wal_keep_size = '{size}'; SELECT pg_reload_conf();"
        if hosting.service(db):
            how = f"set max_slot_wal_keep_size to {size}{hosting.where_to_set(db)}."
        other = "Let its consumer catch up." if self.is_active else start_or_drop(self.name)
        return f"{other} Or, if the disk has that much room, {how}"


def drop_sql(name: str) -> str:
    return f"SELECT pg_drop_replication_slot({literal(name)})"


def start_or_drop(name: str) -> str:
    return f"Start its consumer, or if it has none any more, remove it with `{drop_sql(name)}`."


def limited(db: Database) -> list[Slot]:
    """The slots that WAL can cost, with the one that would go first in front."""
    unwritten, found = 0, []
    with suppress(monitoring.Unavailable):
        if found := monitoring.ask(db, _SLOTS):
            unwritten = monitoring.ask(db, _UNWRITTEN)[0][0]  # safe_wal_size leaves this out
    slots = [Slot(*row) for row in found]
    return [replace(slot, safe_bytes=slot.safe_bytes - unwritten) for slot in slots]


def idle_and_unlimited(db: Database) -> list[str]:
    """The slots that keep all the WAL that we write."""
    with suppress(monitoring.Unavailable):
        return [name for (name,) in monitoring.ask(db, _IDLE)]
    return []


def without_room(db: Database, wal_bytes: float = 0) -> Slot | None:
    return next((slot for slot in limited(db) if not slot.has_room(wal_bytes)), None)


def in_the_way(db: Database) -> Slot | None:
    """The slot that a job's workers must wait for. Raises GateError if even waiting may cost it."""
    slot = without_room(db)
    if slot and slot.safe_bytes <= slot.limit / 8:  # the heartbeats of idle workers are WAL too
        raise GateError(
            f"The replication slot {slot}, so the work has stopped.",
            f"{slot.remedy(db)} Then run the command again.",
        )
    if slot:
        _hurry(db, slot)
    return slot


def wait_for_room(db: Database, what: str, wal_bytes: Callable[[], float], limit: float) -> None:
    """Before a statement that can't pause. All its WAL must fit, as no consumer may keep up."""
    if not limited(db):
        return
    needed = wal_bytes()

    def look() -> Obstacle | None:
        if not (slot := without_room(db, needed)):
            return None
        _hurry(db, slot)
        return Obstacle(
            f"room for the {sizes.show(needed)} of WAL of {what}: the replication slot {slot}",
            f"{slot.remedy(db, needed)} Then run the command again.",
            slot.name,
        )

    until_clear(look, limit)


def _hurry(db: Database, slot: Slot) -> None:
    """A logical slot moves on only at a record that the server writes every 15 seconds."""
    if slot.is_logical and slot.is_active:
        with suppress(monitoring.Unavailable):
            monitoring.ask(db, "SELECT pg_log_standby_snapshot()::text")
