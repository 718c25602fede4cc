"""How far the replicas are behind, and the hold that it puts on a run's workers."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from uuid import UUID

import psycopg

from aegis_migrate.database import catalog, hosting, monitoring
from aegis_migrate.database.connection import Database, Unreachable, explain
from aegis_migrate.database.monitoring import Unavailable
from aegis_migrate.database.reminder import Reminder
from aegis_migrate.engine import throttle
from aegis_migrate.locking import standbys
from aegis_migrate.playbook import durations

log = logging.getLogger(__name__)

_RETRY_REPLICA_SECONDS = 15
_POSITION = """SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
    ELSE pg_current_wal_flush_lsn() END::text"""
_FLUSHED = "SELECT (pg_current_wal_flush_lsn() - '0/0')::int8"
# Against the primary's position, so that a replica that receives nothing counts too.
_OWN_LAG = """SELECT CASE WHEN pg_is_in_recovery() AND pg_last_wal_replay_lsn() < $1
    THEN greatest(0, extract(epoch FROM now()
        - coalesce(pg_last_xact_replay_timestamp(), pg_postmaster_start_time())))
    ELSE 0 END::float8"""
_WATCH_IT = "Watch the lag in another way, and slow the workers with `aegis-migrate throttle`."


@dataclass(frozen=True)
class Lags:
    seconds: dict[str, float]  # by replica
    unmeasured: throttle.Unmeasured | None  # if there may be replicas besides those


class Replicas:
    """Measures replay lag: as the primary reports it, and by asking the playbook's `replicas`."""

    def __init__(self, dsns: Sequence[str]) -> None:
        self._listed = [standbys.connect(dsn) for dsn in dsns]
        self._down_until = [0.0] * len(dsns)
        self._reminders = [Reminder() for _ in dsns]
        self._marks: deque[tuple[int, float]] = deque()  # the primary's position, and when

    def lags(self, db: Database) -> Lags:
        """The two sources can't be matched up by name, so their counts say what is missing."""
        seconds, refusals = self._ask_listed(db)
        try:
            known = [each for each in monitoring.replicas(db) if each.follows]
        except Unavailable as why:
            is_covered = self._listed and not refusals
            return Lags(seconds, None if is_covered else _unmeasured(str(why), _WATCH_IT))
        self._mark(db, known)
        shown = [(r.name, max(r.lag, self._seen_lag(r))) for r in known if r.lag is not None]
        seconds |= sorted(shown, key=lambda each: each[1])  # of two with one name, the worse
        measured = max(len(shown), len(self._listed) - len(refusals))
        if measured < len(known) and hosting.service(db) is not hosting.AURORA:
            grant = f"GRANT pg_read_all_stats TO {catalog.quote_ident(db)};"
            remedy = f"List each in cutover.replicas, or have {hosting.administrator(db)} run:"
            return Lags(seconds, _unmeasured("this role can't see it", remedy, grant))
        if measured < max(len(known), len(self._listed)):
            cause = str(refusals[0]) if refusals else "a reader reports none"
            return Lags(seconds, _unmeasured(cause, _WATCH_IT))
        if not self._listed and (service := hosting.service(db)) and not service.shows_replicas:
            remedy = 'List each in cutover.replicas. If there is none, set max_replica_lag = "0".'
            return Lags(seconds, _unmeasured(f"{service.name} does not show them", remedy))
        return Lags(seconds, None)

    def close(self) -> None:
        for replica in self._listed:
            replica.close()

    def _mark(self, db: Database, known: Sequence[monitoring.Replica]) -> None:
        positions = [each.position for each in known if each.position is not None]
        while self._marks and self._marks[0][0] <= min(positions, default=inf):
            self._marks.popleft()
        with suppress(Unavailable):
            for (position,) in monitoring.ask(db, _FLUSHED) if positions else ():
                self._marks.append((position, time.monotonic()))

    def _seen_lag(self, replica: monitoring.Replica) -> float:
        """By our own looks. The server's figure is NULL or stale once a consumer stops moving."""
        position = inf if replica.position is None else replica.position
        return next((time.monotonic() - at for mark, at in self._marks if mark > position), 0.0)

    def _ask_listed(self, db: Database) -> tuple[dict[str, float], list[Unavailable]]:
        """The lags, and a refusal for each replica that is up and can't be measured."""
        if not self._listed:
            return {}, []
        try:
            position = monitoring.ask(db, _POSITION)[0][0]
        except Unavailable as why:
            return {}, [why] * len(self._listed)
        lags, refusals = {}, []
        for index, replica in enumerate(self._listed):
            if time.monotonic() < self._down_until[index]:
                continue
            name = f"replica {index + 1}"
            try:
                lags[name] = monitoring.ask(replica, _OWN_LAG, position)[0][0]
            except Unavailable as why:
                refusals.append(why)
            except (Unreachable, psycopg.OperationalError) as error:
                told = error if isinstance(error, Unreachable) else explain(error)
                self._reminders[index].say(
                    f"The lag of {name} is not watched until it answers. {told.cause}"
                )
                replica.close()  # a replica that is down serves no stale reads
                self._down_until[index] = time.monotonic() + _RETRY_REPLICA_SECONDS
        return lags, refusals


def _unmeasured(cause: str, remedy: str, *sql: str) -> throttle.Unmeasured:
    return throttle.Unmeasured("max_replica_lag", "The lag of replicas", cause, remedy, sql)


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
        if lags.unmeasured and not self._has_warned:
            self._has_warned = True
            log.warning("%s", lags.unmeasured)
        name, seconds = max(lags.seconds.items(), key=lambda each: each[1], default=("", 0))
        if seconds > self._limit:
            behind, limit = durations.show(seconds), durations.show(self._limit)
            detail = f"{name} is {behind} behind (max_replica_lag is {limit})"
            throttle.hold(db, run, throttle.Reason.REPLICA, detail)

    def close(self) -> None:
        self._replicas.close()
