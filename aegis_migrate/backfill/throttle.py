"""Pause, the rate limit and replica lag: kept in the database, so they reach every host."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from uuid import UUID

import psycopg

from aegis_migrate.backfill.queue import NO_FLUSH
from aegis_migrate.database.connection import Database, Unreachable
from aegis_migrate.playbook import durations

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Orders:
    """What the workers of a run are to do now."""

    hold: str | None = None
    rate_limit: float | None = None
    workers: int = 1
    over: bool = False  # finished, or rolled back


def orders(db: Database, run: UUID) -> Orders:
    found = db.rows(
        """SELECT CASE WHEN c.paused THEN 'paused' WHEN r.hold_until > now() THEN r.hold END,
               c.rate_limit, greatest(1, (SELECT count(*) FROM aegis_migrate.workers w
                   WHERE w.run = r.id AND w.seen_at > now() - interval '3 seconds'))
        FROM aegis_migrate.runs r JOIN aegis_migrate.controls c USING (migration)
        WHERE r.id = $1 AND r.finished_at IS NULL""",
        run,
    )
    return Orders(*found[0]) if found else Orders(over=True)


def reserve(db: Database, migration: str, rows: int) -> float:
    """Books time for these rows on the schedule that all workers share; returns the wait."""
    wait: float | None = db.value(
        f"""UPDATE aegis_migrate.controls SET next_slot =
            greatest(next_slot, clock_timestamp()) + make_interval(secs => $2 / rate_limit)
        WHERE migration = $1 AND rate_limit IS NOT NULL AND {NO_FLUSH}
        RETURNING extract(epoch FROM next_slot - clock_timestamp())::float8 - $2 / rate_limit""",
        migration,
        float(rows),
    )
    return max(0.0, wait or 0.0)


def set_paused(db: Database, migration: str, paused: bool) -> None:
    db.execute(
        "INSERT INTO aegis_migrate.controls (migration, paused) VALUES ($1, $2)"
        " ON CONFLICT (migration) DO UPDATE SET paused = excluded.paused",
        migration,
        paused,
    )


def set_rate_limit(
    db: Database, migration: str, limit: float | None, in_playbook: float | None
) -> None:
    """The limit stands until it is set again, or the playbook's own is edited."""
    db.execute(
        """INSERT INTO aegis_migrate.controls (migration, rate_limit, playbook_rate_limit)
        VALUES ($1, $2, $3) ON CONFLICT (migration) DO UPDATE
        SET rate_limit = $2, playbook_rate_limit = $3, next_slot = '-infinity'""",
        migration,
        limit,
        in_playbook,
    )


def adopt_playbook(db: Database, migration: str, in_playbook: float | None) -> None:
    """A host that joins with the same playbook must not undo what the on-call operator set."""
    db.execute(
        """INSERT INTO aegis_migrate.controls AS c (migration, rate_limit, playbook_rate_limit)
        VALUES ($1, $2, $2) ON CONFLICT (migration) DO UPDATE
        SET rate_limit = $2, playbook_rate_limit = $2, next_slot = '-infinity'
        WHERE c.playbook_rate_limit IS DISTINCT FROM $2""",
        migration,
        in_playbook,
    )


def replica_lags(db: Database) -> dict[str, float]:
    """Seconds behind, by replica. Empty for a role without pg_read_all_stats."""
    found = db.rows(
        """SELECT concat_ws(' at ', nullif(application_name, ''), host(client_addr)),
               max(CASE WHEN replay_lsn < sent_lsn OR state = 'catchup'
                   THEN coalesce(extract(epoch FROM replay_lag), 0) ELSE 0 END)::float8
        FROM pg_stat_replication WHERE replay_lsn IS NOT NULL GROUP BY 1"""
    )
    return dict(found)


class LagWatch:
    """Holds a run's workers while a replica is too far behind."""

    def __init__(self, replicas: Sequence[str], limit: float) -> None:
        self._replicas = [Database(dsn) for dsn in replicas]
        self._limit = limit

    def check(self, db: Database, run: UUID) -> None:
        if not self._limit:
            return
        lags = replica_lags(db) or self._ask_replicas()
        name = max(lags, key=lags.__getitem__, default=None)
        if name is not None and lags[name] > self._limit:
            behind, limit = durations.show(lags[name]), durations.show(self._limit)
            db.execute(
                "UPDATE aegis_migrate.runs SET hold = $2, hold_until = now() + interval '2 seconds'"
                f" WHERE id = $1 AND {NO_FLUSH}",
                run,
                f"replica lag: {name} is {behind} behind (max_replica_lag is {limit})",
            )

    def close(self) -> None:
        for replica in self._replicas:
            replica.close()

    def _ask_replicas(self) -> dict[str, float]:
        lags = {}
        for number, replica in enumerate(self._replicas, start=1):
            try:
                lags[f"replica {number}"] = replica.value(
                    """SELECT CASE WHEN pg_last_wal_replay_lsn() < pg_last_wal_receive_lsn()
                    THEN coalesce(extract(epoch FROM now() - pg_last_xact_replay_timestamp()), 0)
                    ELSE 0 END::float8"""
                )
            except (Unreachable, psycopg.OperationalError):
                replica.close()  # a replica that is down serves no stale reads
        return lags
