"""How the engine waits for other sessions' locks: it repeats a statement, and never gives up."""

import itertools
import math
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from psycopg import Error, errors

from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation
from aegis_migrate.database.reminder import Reminder
from aegis_migrate.locking import blockers
from aegis_migrate.locking.advisory import Key
from aegis_migrate.locking.blockers import SESSION_FACTS, Blocker
from aegis_migrate.locking.waiting import Obstacle, Pace, until_clear

T = TypeVar("T")

LOCK_TIMEOUT = "2s"
# `repeat` logs a warning itself, since only warnings get from a worker to its command.
_PACE = Pace(first=0.05, longest=0.05, log_after=math.inf)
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

    def attempt() -> T:
        with db.transaction(lock_timeout=LOCK_TIMEOUT):
            return action()

    refusals = (errors.LockNotAvailable, errors.DeadlockDetected)
    return repeat(
        attempt, lambda error: isinstance(error, refusals), lambda _: describe(db, tables), stop
    )


def repeat(
    action: Callable[[], T],
    is_transient: Callable[[Error], bool],
    warning: Callable[[Error], str],
    stop: threading.Event | None = None,
    quiet_attempts: int = 0,
) -> T:
    """Runs `action` until it succeeds or fails for good. Raises Stopped once `stop` is set."""
    result: list[T] = []
    reminder, failures = Reminder(), itertools.count(1)

    def attempt() -> Obstacle | None:
        try:
            result.append(action())
            return None
        except Error as error:
            if not is_transient(error):
                raise
            if next(failures) > quiet_attempts and reminder.is_due:
                reminder.say(warning(error))
        if stop and stop.is_set():
            raise Stopped
        return Obstacle("a lock", remedy="", ends_by_itself=True)

    until_clear(attempt, math.inf, pace=_PACE)
    return result[0]
