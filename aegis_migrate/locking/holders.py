"""Finds the transactions that hold a table for long enough to be in our way."""

import time
from collections.abc import Sequence

from aegis_migrate.database.connection import Database
from aegis_migrate.database.locks import SESSION_FACTS, Blocker
from aegis_migrate.database.quoting import Relation

# On a standby, the exclusive locks belong to the process that replays WAL.
_HOLDERS = f"""WITH held AS MATERIALIZED (
        SELECT virtualtransaction, pid, relation FROM pg_locks
        WHERE granted AND locktype = 'relation' AND pid IS DISTINCT FROM pg_backend_pid()
          AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
          AND NOT (pg_is_in_recovery() AND mode = 'AccessExclusiveLock')),
    ours AS MATERIALIZED (SELECT to_regclass(name) AS oid FROM unnest($1::text[]) name)
    SELECT DISTINCT l.virtualtransaction, l.pid, {SESSION_FACTS.replace("clock", "statement")},
        coalesce(a.query LIKE 'autovacuum:%to prevent wraparound%', false)
    FROM held l LEFT JOIN pg_stat_activity a USING (pid)
    WHERE l.relation IN (TABLE ours)
       OR EXISTS (SELECT FROM pg_partition_ancestors(l.relation) WHERE relid IN (TABLE ours))
    ORDER BY 7 DESC, 6 DESC NULLS LAST"""


def lasting(db: Database, tables: Sequence[Relation], seconds: float) -> list[Blocker]:
    """Those that hold these tables or their partitions now and `seconds` later, oldest first.

    It compares two looks, because a role can't see when another role's transaction began.
    """
    deadline = time.monotonic() + seconds
    left = _holders(db, tables)
    while left and time.monotonic() < deadline:
        time.sleep(min(0.02, seconds))
        left = {key: blocker for key, blocker in _holders(db, tables).items() if key in left}
    return list(left.values())


def _holders(db: Database, tables: Sequence[Relation]) -> dict[str, Blocker]:
    found = db.rows(_HOLDERS, [table.sql for table in tables])
    return {row[0]: Blocker(*row[1:]) for row in found}
