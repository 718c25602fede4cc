"""Waits out the transactions that could still see a column as it was before it was filled."""

import logging
import time
from collections.abc import Callable

from aegis_migrate.database.connection import Database
from aegis_migrate.database.locks import SESSION_FACTS, Blocker
from aegis_migrate.errors import GateError
from aegis_migrate.playbook import durations

log = logging.getLogger(__name__)

# By virtual transaction id, as CREATE INDEX CONCURRENTLY does: later ones are of no concern.
_HOLDING_A_SNAPSHOT = f"""SELECT l.virtualxid, a.pid, {SESSION_FACTS}
    FROM pg_stat_activity a JOIN pg_locks l
      ON l.pid = a.pid AND l.locktype = 'virtualxid' AND l.virtualxid = l.virtualtransaction
    WHERE a.datname = current_database() AND a.backend_xmin IS NOT NULL
      AND a.pid <> pg_backend_pid() AND a.usesysid IS NOT NULL
      AND a.pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
    ORDER BY a.xact_start"""


def wait_for_older(db: Database, limit: float, tell: Callable[[str], None] | None = None) -> None:
    began = time.monotonic()
    old = {row[0] for row in db.rows(_HOLDING_A_SNAPSHOT)}
    told = False
    while left := [row for row in db.rows(_HOLDING_A_SNAPSHOT) if row[0] in old]:
        old = {row[0] for row in left}
        blocker, waited = Blocker(*left[0][1:]), time.monotonic() - began
        if waited > limit:
            raise GateError(
                f"Gave up after {durations.show(limit)} waiting for {blocker}. Its snapshot may be "
                "older than the last filled row, which it would read as NULL.",
                "Let that transaction end, and run the command again.",
            )
        if waited > 1 and not told:
            log.info("Waiting for the old snapshot of %s.", blocker)
            told = True
        if told and tell:
            tell(f"the old snapshot of {blocker}")
        time.sleep(min(0.5, 0.02 + waited / 4))
