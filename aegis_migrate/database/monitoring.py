"""What a server says about its WAL and its replicas. Hosted services withhold some of it.

Each such question goes through `ask`, so that a refusal is one exception and harms no transaction.
"""

import time
from contextlib import nullcontext
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import psycopg

from aegis_migrate.database import hosting
from aegis_migrate.database.connection import Database, Row, is_contention, is_lost

# Not permitted or not defined, not supported, not with these settings, and a service's own error.
_REFUSALS = ("42", "0A", "55", "XX")
# Each refusal is a line in the server's log, and the watches ask twice a second.
_ASK_AGAIN_SECONDS = 60
# Neon's walproposer ships WAL to its storage, and is no replica. The state is NULL for a role
# without pg_read_all_stats. A consumer that replays nothing, such as pg_recvlogical, is as far as
# it has written. One that reports nothing is where its slot is, and a backup is nowhere.
_STREAMS = """SELECT concat_ws(' at ', nullif(r.application_name, ''), host(r.client_addr)),
        CASE WHEN r.state IS NULL THEN NULL WHEN reached < sent_lsn OR r.state = 'catchup'
            THEN coalesce(extract(epoch FROM coalesce(replay_lag, write_lag,
                CASE r.state WHEN 'catchup' THEN now() - r.backend_start END)), 0)
            ELSE 0 END::float8,
        a.datid IS NULL, reached IS NOT NULL OR r.state IS NULL, (reached - '0/0')::int8
    FROM pg_stat_replication r JOIN pg_stat_activity a USING (pid)
    LEFT JOIN pg_replication_slots s ON s.active_pid = r.pid,
        coalesce(replay_lsn, write_lsn, flush_lsn, s.confirmed_flush_lsn, s.restart_lsn) reached
    WHERE r.application_name <> 'walproposer'"""
# These share the writer's storage, and stream no WAL. A deleted one stays listed for a while.
_AURORA_READERS = """SELECT server_id::text, replica_lag_in_msec::float8 / 1000, true, true
    FROM aurora_replica_status() WHERE session_id <> 'MASTER_SESSION_ID'
    AND coalesce(last_update_timestamp > now() - interval '5 minutes', true)"""


class Unavailable(Exception):
    """The server has no such function or view, or keeps it from this role."""

    def __init__(self, error: psycopg.Error) -> None:
        super().__init__(error.diag.message_primary)
        self.needs_privilege = isinstance(error, psycopg.errors.InsufficientPrivilege)


@dataclass(frozen=True)
class Replica:
    name: str
    lag: float | None  # in seconds; None if this role can't see it
    is_physical: bool  # a logical subscriber replays no lock
    follows: bool  # it has a place in the WAL, or this role can't tell
    position: int | None = None


_refused: WeakKeyDictionary[Database, dict[str, tuple[float, psycopg.Error]]] = WeakKeyDictionary()


def ask(db: Database, query: str, *params: object) -> list[Row]:
    refused = _refused.setdefault(db, {})
    if query in refused and time.monotonic() < refused[query][0]:
        raise Unavailable(refused[query][1])
    with db.in_use:
        is_idle = db.connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
        try:
            with nullcontext() if is_idle else db.connection.transaction():
                return db.rows(query, *params)
        except psycopg.Error as error:
            if (
                is_lost(error)
                or is_contention(error)
                or (error.sqlstate or "")[:2] not in _REFUSALS
            ):
                raise
            refused[query] = time.monotonic() + _ASK_AGAIN_SECONDS, error.with_traceback(None)
            raise Unavailable(error) from None


def replicas(db: Database) -> list[Replica]:
    """Those that the primary knows of."""
    found = ask(db, _STREAMS)
    if hosting.service(db) is hosting.AURORA:
        found += ask(db, _AURORA_READERS)
    return [Replica(*row) for row in found]


def unlisted_standbys(db: Database, listed: int) -> str | None:
    """Says that there are more standbys than the playbook lists, or that they can't be counted."""
    try:
        connected = sum(each.is_physical for each in replicas(db))
    except Unavailable as why:
        return None if listed else f"The replicas can't be counted ({why}), and none is listed."
    if connected > listed:
        return f"{connected} replicas are connected, and the playbook lists {listed}."
    if not listed and (service := hosting.service(db)) and not service.shows_replicas:
        return f"{service.name} does not show whether there are replicas, and none is listed."
    return None
