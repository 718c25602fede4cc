"""How the engine waits for other sessions' locks, and lets go of its own when they wait."""

import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TypeVar

from psycopg import errors

from aegis_migrate.database.connection import Database, explain
from aegis_migrate.database.quoting import Relation
from aegis_migrate.database.reminder import Reminder
from aegis_migrate.engine import slots
from aegis_migrate.locking import blockers, giving_way
from aegis_migrate.locking.advisory import Key
from aegis_migrate.locking.blockers import SESSION_FACTS, Blocker

T = TypeVar("T")

LOCK_TIMEOUT = "2s"
# The holders of a lock that stops a write to the tables, or of the fence that a step takes.
_BLOCKERS = f"""SELECT l.pid, {SESSION_FACTS}
    FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)
    WHERE l.granted AND l.pid IS DISTINCT FROM pg_backend_pid()
      AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND l.mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')
      AND (l.locktype = 'advisory' AND l.classid = {Key.FENCE}
        OR l.locktype = 'relation' AND EXISTS (
            SELECT FROM unnest($1::text[]) name WHERE l.relation = to_regclass(name)
                OR to_regclass(name) IN (SELECT pg_partition_ancestors(l.relation))))
    ORDER BY a.xact_start LIMIT 1"""


class Stopped(Exception):
    """The worker was told to stop while it waited."""


def describe(db: Database, tables: Iterable[Relation]) -> str:
    tables = list(tables)
    names = [table.sql for table in tables]
    # If nobody holds a strong lock, we are queued behind a statement that waits for one.
    found = [Blocker(*row) for row in db.rows(_BLOCKERS, names)] or blockers.lasting_holders(
        db, tables, 0
    )
    held = f", held by {found[0]}" if found else ""
    return (
        f"Waiting for a lock on {', '.join(map(str, tables))}{held}. "
        "The work goes on when that transaction ends."
    )


def until_unlocked(
    db: Database,
    tables: Iterable[Relation],
    action: Callable[[], T],
    stop: threading.Event | None = None,
) -> T:
    """Runs `action` in a transaction of its own, again each time that a lock is refused."""
    reminder = Reminder()
    while not (stop and stop.is_set()):
        try:
            with db.transaction(lock_timeout=LOCK_TIMEOUT):
                return action()
        except (errors.LockNotAvailable, errors.DeadlockDetected):
            if reminder.is_due:
                reminder.say(describe(db, tables))
    raise Stopped


def giving_way_if_room(db: Database) -> AbstractContextManager[str]:
    """Watching for DDL takes a connection, which must not come out of the application's margin."""
    return giving_way.to_ddl(db) if slots.tightest(db).spare > 0 else nullcontext("")


def read_whole(db: Database, table: Relation, read: Callable[[str], T]) -> T:
    """A long read that starts again if DDL waits for it. `read` begins its SQL with the marker."""
    reminder = Reminder()
    while True:
        try:
            with giving_way_if_room(db) as marker:
                return until_unlocked(db, [table], partial(read, marker))
        except errors.QueryCanceled as error:
            reminder.say(f"The read of {table} starts again. {explain(error).cause}")
