"""Takes the snapshots that `status` and the metrics show."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Annotated, Self

import psycopg
import typer

from aegis_migrate.cli import output
from aegis_migrate.database import connection
from aegis_migrate.database.reminder import Reminder
from aegis_migrate.engine.jobs import Kind
from aegis_migrate.engine.throttle import Replicas
from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.migration import gates, watching
from aegis_migrate.migration.session import Session
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.reclaim import rewriting
from aegis_migrate.reports import blocking, progress
from aegis_migrate.reports.progress import Progress
from aegis_migrate.reports.snapshot import GateView, Snapshot
from aegis_migrate.schema import facts
from aegis_migrate.schema.position import Position

LOOPBACK = "127.0.0.1"
MetricsPort = Annotated[
    int | None,
    typer.Option(min=1, max=65535, metavar="PORT", help="Serve Prometheus metrics on this port."),
]
MetricsHost = Annotated[
    str, typer.Option(metavar="ADDRESS", help="Where to serve them. They have no password.")
]

# One gate reads all of pg_stat_statements, which is too much to do every second.
_GATE_SECONDS = 5
# However many scrapers there are, the database is asked no more often than this.
_FRESH_SECONDS = 0.5


class Observer:
    """It has a connection of its own, writes nothing and needs no key."""

    def __init__(self, playbook: Playbook, dsn: str) -> None:
        self.playbook = playbook
        self.problem = ""  # why the last look failed
        self._session = Session(playbook, dsn)
        self._replicas = Replicas(playbook.cutover.replicas)
        self._lock = threading.Lock()
        self._last: Snapshot | None = None
        self._last_at = self._gates_at = float("-inf")
        self._gates: list[GateView] | None = None
        self._gates_revision = -1
        self._failing = Reminder()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A scrape may be using the connections; if it hangs, they end with the process.
        if self._lock.acquire(timeout=1):
            self._session.db.close()
            self._replicas.close()
            self._lock.release()

    def look_if_possible(self) -> Snapshot | None:
        """For any thread. After a failure, the next call connects again."""
        with self._lock:
            if time.monotonic() - self._last_at >= _FRESH_SECONDS:
                try:
                    self._last, self.problem = self.look(), ""
                except (psycopg.Error, AegisMigrateError) as error:
                    told = connection.explain(error) if isinstance(error, psycopg.Error) else error
                    self._last, self.problem = None, told.cause
                    self._session.db.close()
                self._last_at = time.monotonic()
            return self._last

    def look_for_metrics(self) -> Snapshot | None:
        """A scrape shows only that the look failed, so the reason goes to the log."""
        seen = self.look_if_possible()
        if seen is None:
            self._failing.say(f"There are no metrics until the next look succeeds. {self.problem}")
        return seen

    def look(self) -> Snapshot:
        session, db, name = self._session, self._session.db, self.playbook.name
        try:
            session.reload()
        except psycopg.errors.InsufficientPrivilege:
            session.reload_state()
        state = session.state
        converting = progress.load(db, name, other_than=Kind.VERIFY)
        verifying = progress.load(db, name, Kind.VERIFY) if state.phase >= 3 else Progress()
        return Snapshot(
            at=datetime.now(UTC),
            state=state,
            progress=converting,
            verify=verifying if verifying.workers else None,
            replica_lags=self._replicas.lags(db),
            blocked=converting.waiting_for or blocking.lock_wait(db),
            soak_seconds_left=gates.soak_seconds_left(db, state, self.playbook.cutover)
            if state.phase == 4
            else None,
            gates=self._look_at_gates(),
            next_command=self._next_command(converting),
        )

    def _look_at_gates(self) -> list[GateView] | None:
        session = self._session
        is_fresh = time.monotonic() - self._gates_at < _GATE_SECONDS
        if not is_fresh or self._gates_revision != session.state.revision:
            try:
                with session.db.transaction(undo=True, lock_timeout="300ms"):
                    found = watching.current_gates(session.db, session.state, session.playbook)
                self._gates = [GateView(each.name, each.is_open, each.detail) for each in found]
            except (psycopg.errors.InsufficientPrivilege, psycopg.errors.LockNotAvailable):
                self._gates = None
            self._gates_at, self._gates_revision = time.monotonic(), session.state.revision
        return self._gates

    def _next_command(self, converting: Progress) -> str | None:
        state = self._session.state
        words = state.next_command or (None if rewriting.is_done(state) else "reclaim")
        if converting.paused:
            words = "resume"
        elif (
            state.position is Position.BACKFILLED
            and converting.rows_rejected
            and not state.fact(facts.VERIFIED)
        ):
            words = "rejects"
        return words and output.command(self.playbook, words)


@contextmanager
def serving_metrics(observer: Observer, host: str, port: int | None) -> Iterator[None]:
    if port is None:
        yield
        return
    from aegis_migrate.reports import metrics

    with metrics.serving(host, port, observer.playbook.name, observer.look_for_metrics):
        observer.look_for_metrics()  # connects, so that the workers are fitted around it
        yield
