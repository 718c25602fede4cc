"""Waits until the transactions that are open now have ended. Later ones are of no concern."""

from collections.abc import Callable

from aegis_migrate.database.connection import Database
from aegis_migrate.locking.blockers import SESSION_FACTS, Blocker
from aegis_migrate.locking.waiting import Obstacle, until_clear

# By virtual transaction id, as CREATE INDEX CONCURRENTLY does. A vacuum reads no value.
_OPEN = f"""SELECT l.virtualxid, a.pid, {SESSION_FACTS}
    FROM pg_stat_activity a JOIN pg_locks l
      ON l.pid = a.pid AND l.locktype = 'virtualxid' AND l.virtualxid = l.virtualtransaction
    WHERE a.datname = current_database() AND a.pid <> pg_backend_pid() AND a.usesysid IS NOT NULL
      AND a.pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)"""
_PREPARED = """SELECT transaction::text, NULL, NULL, NULL, NULL, NULL FROM pg_prepared_xacts
    WHERE database = current_database()"""


def wait_for_snapshots(db: Database, limit: float, report: Callable[[str], None]) -> None:
    """For those that could still see a column as it was before it was filled."""

    def describe(blocker: Blocker) -> Obstacle:
        return Obstacle(
            f"the old snapshot of {blocker}",
            "It may be older than the last filled row, which it would read as NULL. Let that "
            "transaction end, and run the command again.",
        )

    query = f"{_OPEN} AND a.backend_xmin IS NOT NULL ORDER BY a.xact_start"
    _outlast(db, query, describe, limit, report)


def wait_for_all(db: Database, limit: float, describe: Callable[[Blocker], Obstacle]) -> None:
    """For those with no snapshot too: an idle one may hold a write that is not committed."""
    for query in (_OPEN, _PREPARED):  # in this order, since an open one can end by being prepared
        _outlast(db, query, describe, limit)


def _outlast(
    db: Database,
    query: str,
    describe: Callable[[Blocker], Obstacle],
    limit: float,
    report: Callable[[str], None] | None = None,
) -> None:
    old = {row[0] for row in db.rows(query)}

    def oldest() -> Obstacle | None:
        left = [row for row in db.rows(query) if row[0] in old]
        old.intersection_update(row[0] for row in left)
        return describe(Blocker(*left[0][1:])) if left else None

    until_clear(oldest, limit, report)
