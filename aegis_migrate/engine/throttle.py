"""Pause, the rate limit and replica lag: kept in the database, so they reach every host."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from uuid import UUID

import psycopg

from aegis_migrate.database.connection import Database, Unreachable, explain
from aegis_migrate.database.reminder import Reminder
from aegis_migrate.engine.queue import NO_FLUSH
from aegis_migrate.locking import standbys
from aegis_migrate.playbook import durations

log = logging.getLogger(__name__)

_RETRY_REPLICA_SECONDS = 15


class Reason(StrEnum):
    """The first words of a hold that ends by itself."""

    REPLICA = "replica lag"
    ARCHIVER = "WAL archiver"

    def explains(self, hold: str | None) -> bool:
        return bool(hold and hold.startswith(self))


@dataclass(frozen=True)
class Controls:
    """What holds back or ends a run's workers at this moment."""

    hold: str | None = None  # why they must wait
    rate_limit: float | None = None
    workers: int = 1
    wal_limit: float | None = None  # in bytes a second
    is_over: bool = False  # finished, or rolled back


def read_controls(db: Database, run: UUID) -> Controls:
    found = db.rows(
        """SELECT CASE WHEN c.paused THEN 'paused' WHEN r.hold_until > now() THEN r.hold END,
               c.rate_limit, greatest(1, (SELECT count(*) FROM aegis_migrate.workers w
                   WHERE w.run = r.id AND w.seen_at > now() - interval '3 seconds')),
               (SELECT bytes_per_second FROM aegis_migrate.wal WHERE run = r.id)
        FROM aegis_migrate.runs r JOIN aegis_migrate.controls c USING (migration)
        WHERE r.id = $1 AND r.finished_at IS NULL""",
        run,
    )
    return Controls(*found[0]) if found else Controls(is_over=True)


def hold(db: Database, run: UUID, reason: Reason, detail: str) -> None:
    """It lapses by itself, so a host that dies leaves no hold behind."""
    db.execute(
        "UPDATE aegis_migrate.runs SET hold = $2, hold_until = now() + interval '2 seconds'"
        f" WHERE id = $1 AND {NO_FLUSH}",
        run,
        f"{reason}: {detail}",
    )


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


def create_controls(db: Database, migration: str) -> None:
    """Workers read the pause and the rate limit from this row, so it must exist."""
    query = "INSERT INTO aegis_migrate.controls (migration) VALUES ($1) ON CONFLICT DO NOTHING"
    db.execute(query, migration)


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


def in_force(db: Database, migration: str, in_playbook: float | None) -> tuple[bool, float | None]:
    """Whether a job that started now would be paused, and its rate limit. It writes nothing."""
    found = db.has_relation("aegis_migrate", "controls") and db.rows(
        """SELECT paused, CASE WHEN playbook_rate_limit IS DISTINCT FROM $2::float8 THEN $2
            ELSE rate_limit END FROM aegis_migrate.controls WHERE migration = $1""",
        migration,
        in_playbook,
    )
    return (found[0][0], found[0][1]) if found else (False, in_playbook)


class Replicas:
    """Measures replay lag: as the primary reports it, and by asking the playbook's `replicas`."""

    def __init__(self, dsns: Sequence[str]) -> None:
        self._listed = [standbys.connect(dsn) for dsn in dsns]
        self._down_until = [0.0] * len(dsns)
        self._reminders = [Reminder() for _ in dsns]

    def lags(self, db: Database) -> dict[str, float] | None:
        """Seconds behind, by replica. None if there are some, and this role can't see how far."""
        streams = db.rows(
            """SELECT concat_ws(' at ', nullif(application_name, ''), host(client_addr)),
                max(CASE WHEN replay_lsn < sent_lsn OR state = 'catchup'
                    THEN coalesce(extract(epoch FROM replay_lag), 0) ELSE 0 END)::float8,
                bool_or(state IS NULL)
            FROM pg_stat_replication WHERE replay_lsn IS NOT NULL OR state IS NULL GROUP BY 1"""
        )
        lags = {name: lag for name, lag, is_hidden in streams if not is_hidden}
        if self._listed:
            lags |= self._ask_listed(db)
        return None if streams and not lags else lags

    def close(self) -> None:
        for replica in self._listed:
            replica.close()

    def _ask_listed(self, db: Database) -> dict[str, float]:
        # Against the primary's position, so that a replica that receives nothing counts too.
        position = db.value(
            """SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
            ELSE pg_current_wal_flush_lsn() END::text"""
        )
        lags = {}
        for index, replica in enumerate(self._listed):
            if time.monotonic() < self._down_until[index]:
                continue
            name = f"replica {index + 1}"
            try:
                lags[name] = replica.value(
                    """SELECT CASE WHEN pg_is_in_recovery() AND pg_last_wal_replay_lsn() < $1
                    THEN greatest(0, extract(epoch FROM now()
                        - coalesce(pg_last_xact_replay_timestamp(), pg_postmaster_start_time())))
                    ELSE 0 END::float8""",
                    position,
                )
            except (Unreachable, psycopg.OperationalError) as error:
                told = error if isinstance(error, Unreachable) else explain(error)
                self._reminders[index].say(
                    f"The lag of {name} is not watched until it answers. {told.cause}"
                )
                replica.close()  # a replica that is down serves no stale reads
                self._down_until[index] = time.monotonic() + _RETRY_REPLICA_SECONDS
        return lags


class LagWatch:
    """Holds a run's workers while a replica is too far behind."""

    def __init__(self, replicas: Sequence[str], limit: float) -> None:
        self._replicas = Replicas(replicas)
        self._limit = limit
        self._has_warned = False

    def check(self, db: Database, run: UUID) -> None:
        if not self._limit:
            return
        lags = self._replicas.lags(db)
        if lags is None and not self._has_warned:
            self._has_warned = True
            log.warning(
                "This role can't see the replicas' lag, so the workers will not wait for them. "
                "Grant it pg_read_all_stats, or list `replicas` in the playbook."
            )
        if not lags:
            return
        name = max(lags, key=lags.__getitem__)
        if lags[name] > self._limit:
            behind, limit = durations.show(lags[name]), durations.show(self._limit)
            hold(db, run, Reason.REPLICA, f"{name} is {behind} behind (max_replica_lag is {limit})")

    def close(self) -> None:
        self._replicas.close()
