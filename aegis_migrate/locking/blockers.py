"""Other sessions that are in our way, and how a message names them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation
from aegis_migrate.playbook import durations


@dataclass(frozen=True)
class Blocker:
    """Another session. Its query is never shown, since it may hold a passphrase."""

    pid: int | None  # None for a prepared transaction
    role: str | None
    application: str | None
    state: str | None
    seconds: float | None
    never_yields: bool = False

    @property
    def is_autovacuum(self) -> bool:
        return self.pid is not None and self.role is None

    def __str__(self) -> str:
        if self.pid is None:
            return "a prepared transaction (see pg_prepared_xacts)"
        if self.never_yields:
            return f"pid {self.pid} (an anti-wraparound vacuum, which never yields)"
        age = f"open for {durations.show(self.seconds)}" if self.seconds else None
        facts = (self.role or "autovacuum", self.application, self.state, age)
        return f"pid {self.pid} ({', '.join(fact for fact in facts if fact)})"


SESSION_FACTS = """a.usename::text, a.application_name, a.state,
    extract(epoch FROM statement_timestamp() - a.xact_start)::float8"""

# On a standby, the exclusive locks belong to the process that replays WAL.
_HOLDERS = f"""WITH RECURSIVE held AS MATERIALIZED (
        SELECT virtualtransaction, pid, relation FROM pg_locks
        WHERE granted AND locktype = 'relation' AND pid IS DISTINCT FROM pg_backend_pid()
          AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
          AND NOT (pg_is_in_recovery() AND mode = 'AccessExclusiveLock')),
    ours (oid) AS (SELECT to_regclass(name)::oid FROM unnest($1::text[]) name
        UNION SELECT inhrelid FROM ours JOIN pg_inherits ON inhparent = oid)
    SELECT DISTINCT l.virtualtransaction, l.pid, {SESSION_FACTS},
        coalesce(a.query LIKE 'autovacuum:%to prevent wraparound%', false)
    FROM held l LEFT JOIN pg_stat_activity a USING (pid)
    WHERE l.relation IN (TABLE ours)
    ORDER BY 7 DESC, 6 DESC NULLS LAST"""


def lasting_holders(db: Database, tables: Sequence[Relation], seconds: float) -> list[Blocker]:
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
