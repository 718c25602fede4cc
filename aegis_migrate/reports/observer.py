"""Takes the snapshots that `status` and the metrics show."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Self

import psycopg

from aegis_migrate.applying import differences
from aegis_migrate.checks import drift, limits
from aegis_migrate.database import connection
from aegis_migrate.database.connection import APPLICATION_NAME, Database
from aegis_migrate.database.reminder import Reminder
from aegis_migrate.engine.jobs.rebuild import Rebuild
from aegis_migrate.engine.jobs.verify import Verify
from aegis_migrate.engine.lag import Replicas
from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.locking.blockers import SESSION_FACTS, Blocker
from aegis_migrate.migration import bypass, gates, watching
from aegis_migrate.migration.overrides import Gate
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.reports import index_progress, next_step, progress
from aegis_migrate.reports.progress import Progress
from aegis_migrate.reports.snapshot import Snapshot
from aegis_migrate.schema import state_store
from aegis_migrate.schema.bypass import Opening
from aegis_migrate.schema.position import Position
from aegis_migrate.schema.resolve import resolve
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import by_table

# One gate reads all of pg_stat_statements, which is too much to do every second.
_GATE_SECONDS = 5
# However many scrapers there are, the database is asked no more often than this.
_FRESH_SECONDS = 0.5


class Observer:
    """It has a connection of its own, writes nothing and needs no key."""

    def __init__(self, playbook: Playbook, dsn: str) -> None:
        self.playbook = playbook
        self.problem = ""  # why the last look failed
        self._db = Database(dsn)
        self._replicas = Replicas(playbook.cutover.replicas)
        self._lock = threading.Lock()
        self._last: Snapshot | None = None
        self._last_at = self._gates_at = float("-inf")
        self._gates: list[Gate] | None = None
        self._gates_revision = -1
        self._failing = Reminder()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A scrape may be using the connections; if it hangs, they end with the process.
        if self._lock.acquire(timeout=1):
            self._db.close()
            self._replicas.close()
            self._lock.release()

    def look_if_possible(self) -> Snapshot | None:
        """Safe in any thread. It returns None on failure, and the next call connects again."""
        with self._lock:
            if time.monotonic() - self._last_at >= _FRESH_SECONDS:
                try:
                    self._last, self.problem = self.look(), ""
                except (psycopg.Error, AegisMigrateError) as error:
                    told = connection.explain(error) if isinstance(error, psycopg.Error) else error
                    self._last, self.problem = None, told.cause
                    self._db.close()
                self._last_at = time.monotonic()
            return self._last

    def _look_for_metrics(self) -> Snapshot | None:
        """A scrape shows only that the look failed, so the reason goes to the log."""
        seen = self.look_if_possible()
        if seen is None:
            self._failing.say(f"There are no metrics until the next look succeeds. {self.problem}")
        return seen

    def look(self) -> Snapshot:
        db, playbook = self._db, self.playbook
        state, changes = state_store.load(db, playbook.name), []
        with suppress(psycopg.errors.InsufficientPrivilege):  # any role may look
            changes = differences.find(db, playbook, state, at_a_glance=True).lines()
            state = replace(state, targets=tuple(resolve(db, playbook, state)))
        # Until a rebuild is over, the finished back-fill says nothing about what is left to do.
        job = Rebuild.name if state.position is Position.REBUILDING else None
        converting = progress.load(db, state.name, job, other_than=Verify.name)
        verifying = progress.load(db, state.name, Verify.name) if state.is_filled else Progress()
        soak = gates.soak_seconds_left(db, state, playbook.cutover) if state.is_soaking else None
        missing = drift.missing_tables(db, state)
        is_stuck = (
            bool(missing) and not state.was_dropped
        )  # every step refuses until that is mended
        words = "doctor" if is_stuck else next_step.words(db, state, converting.paused)
        if changes and not (is_stuck or converting.paused or state.unfinished):
            words = "apply"
        lags = self._replicas.lags(db)
        return Snapshot(
            at=datetime.now(UTC),
            state=state,
            progress=converting,
            verify=verifying if verifying.workers else None,
            replica_lags=lags.seconds,
            blocked=converting.waiting_for or _lock_wait(db),
            soak_seconds_left=soak,
            gates=None if is_stuck else self._current_gates(state),
            next_command=words and next_step.command(playbook.path, words),
            missing_tables=missing,
            changes=changes,
            index_builds=index_progress.load(db, state),
            unmeasured=limits.unmeasured(db, playbook.backfill, lags),
            bypass=_open_bypass(db, state),
        )

    def _current_gates(self, state: State) -> list[Gate] | None:
        is_fresh = time.monotonic() - self._gates_at < _GATE_SECONDS
        if not is_fresh or self._gates_revision != state.revision:
            try:
                with self._db.transaction(undo=True, lock_timeout="300ms"):
                    self._gates = watching.current_gates(self._db, state, self.playbook)
            except (psycopg.errors.InsufficientPrivilege, psycopg.errors.LockNotAvailable):
                self._gates = None
            self._gates_at, self._gates_revision = time.monotonic(), state.revision
        return self._gates

    @contextmanager
    def serving_metrics(self, host: str, port: int | None) -> Iterator[None]:
        if port is None:
            yield
            return
        from aegis_migrate.reports import metrics

        with metrics.serving(host, port, self.playbook.name, self._look_for_metrics):
            # This connects, so the count of free connections for workers includes ours.
            self._look_for_metrics()
            yield


def _open_bypass(db: Database, state: State) -> list[Opening] | None:
    try:
        with db.transaction(undo=True, lock_timeout="100ms"):
            return bypass.open_on(db, by_table(state.targets))
    except psycopg.errors.LockNotAvailable:
        return None


def _lock_wait(db: Database) -> str | None:
    """Who keeps a connection of ours waiting."""
    found = db.rows(
        f"""WITH waiting AS MATERIALIZED (
            SELECT l.pid, l.relation FROM pg_locks l JOIN pg_stat_activity ours USING (pid)
            WHERE NOT l.granted AND ours.application_name = $1
              AND ours.datname = current_database())
        SELECT coalesce(w.relation::regclass::text, 'a row'), a.pid, {SESSION_FACTS}
        FROM waiting w JOIN pg_stat_activity a ON a.pid = ANY (pg_blocking_pids(w.pid))
        WHERE a.application_name <> $1 ORDER BY a.xact_start LIMIT 1""",
        APPLICATION_NAME,
    )
    return f"a lock on {found[0][0]}, held by {Blocker(*found[0][1:])}" if found else None
