"""Waits out whoever may still use a key's old version: clients, transactions and standbys."""

import logging
import time
from datetime import datetime, timedelta

from aegis_migrate.database import state as state_store
from aegis_migrate.database.connection import Database, Unreachable
from aegis_migrate.database.locks import SESSION_FACTS, Blocker
from aegis_migrate.errors import GateError
from aegis_migrate.keys.rows import KeyRow
from aegis_migrate.locking.standbys import replica_name
from aegis_migrate.locking.waiting import Obstacle, until_clear
from aegis_migrate.phases.session import Session
from aegis_migrate.playbook import durations

log = logging.getLogger(__name__)

# Application clients and workers both look for a new version several times within this.
REFRESH_SECONDS = 5.0
# A client that can't reach the database goes on with what it knows for 30 seconds.
CUT_OFF_SECONDS = 35.0

# Every transaction, with a snapshot or not: an idle one may hold a write that is not committed.
_OPEN = f"""SELECT l.virtualxid, a.pid, {SESSION_FACTS}
    FROM pg_stat_activity a JOIN pg_locks l
      ON l.pid = a.pid AND l.locktype = 'virtualxid' AND l.virtualxid = l.virtualtransaction
    WHERE a.datname = current_database() AND a.pid <> pg_backend_pid() AND a.usesysid IS NOT NULL
      AND a.pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)"""
_PREPARED = """SELECT transaction::text, NULL, NULL, NULL, NULL, NULL FROM pg_prepared_xacts
    WHERE database = current_database()"""


def known_to_all_at(newest: KeyRow) -> datetime:
    assert newest.created_at is not None
    return newest.created_at + timedelta(seconds=REFRESH_SECONDS)


def for_clients(db: Database, newest: KeyRow, cut_off_too: bool = False) -> None:
    assert newest.created_at is not None
    age = max(0.0, state_store.now(db) - newest.created_at.timestamp())
    if (left := (CUT_OFF_SECONDS if cut_off_too else REFRESH_SECONDS) - age) > 0:
        log.info("Giving clients %s to see version %d.", durations.show(left), newest.version)
        time.sleep(left)


def for_transactions(db: Database, limit: float, where: str = "") -> None:
    """Returns when every transaction that is open now has ended."""
    # In this order, since an open transaction can end by being prepared.
    for query in (_OPEN, _PREPARED):
        old = {row[0] for row in db.rows(query)}

        def blocker(query: str = query, old: set[str] = old) -> Obstacle | None:
            left = [row for row in db.rows(query) if row[0] in old]
            return _obstacle(f"the transaction of {Blocker(*left[0][1:])}{where}") if left else None

        until_clear(blocker, limit)


def for_replicas(session: Session) -> None:
    """Returns when no listed standby can see a row as it was before now."""
    position = session.db.value("SELECT pg_current_wal_lsn()::text")
    limit = session.playbook.cutover.lock_wait
    for dsn in session.playbook.cutover.replicas:
        try:
            with Database(dsn) as replica:
                _for_replica(replica, f"the replica {replica_name(dsn)}", position, limit)
        except Unreachable as error:
            raise GateError(
                f"The replica {replica_name(dsn)} may still need that version. {error.cause}",
                "Start it, or take it out of cutover.replicas.",
            ) from None


def _for_replica(replica: Database, name: str, position: str, limit: float) -> None:
    def lag() -> Obstacle | None:
        query = "SELECT pg_is_in_recovery() AND pg_last_wal_replay_lsn() < $1::pg_lsn"
        return _obstacle(f"{name} to catch up") if replica.value(query, position) else None

    until_clear(lag, limit)
    for_transactions(replica, limit, f" on {name}")


def _obstacle(waiting_for: str) -> Obstacle:
    return Obstacle(
        waiting_for,
        "It may still write or read values under that version. Run the command again when that is "
        "over, or raise cutover.lock_wait.",
    )
