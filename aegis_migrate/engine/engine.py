"""Runs a job to its end: starts its workers, watches them, and ends each round."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from uuid import UUID

import psycopg

from aegis_migrate.database import connection
from aegis_migrate.database.connection import Database, Unreachable
from aegis_migrate.database.reminder import Reminder
from aegis_migrate.engine import forecast, lag, queue, runs, slots, throttle, wal
from aegis_migrate.engine.context import Assignment
from aegis_migrate.engine.in_process import InProcessWorker
from aegis_migrate.engine.jobs.base import RunnableJob
from aegis_migrate.engine.pool import WorkerPool
from aegis_migrate.engine.pool_size import PoolSizer
from aegis_migrate.engine.vacuum import PacedVacuum
from aegis_migrate.errors import Stale
from aegis_migrate.locking import replication_slots, retries
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import publications, state_store
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import by_table

log = logging.getLogger(__name__)

# Called several times a second with the command's connection, so that a display needs none.
Watcher = Callable[[Database, Assignment, throttle.Controls], None]
watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@dataclass(frozen=True)
class Outcome:
    run: UUID
    rows_done: int
    rows_rejected: int
    seconds: float


def run(
    db: Database,
    state: State,
    job: RunnableJob,
    playbook: Playbook,
    roots: Sequence[bytes],
    *,
    sets_rate_limit: bool = True,
) -> Outcome:
    """A job on another playbook's migration leaves the rate limit to that one's operator."""
    began = time.monotonic()
    state_store.create(db)
    if sets_rate_limit:
        throttle.adopt_playbook(db, state.name, playbook.backfill.max_rows_per_second)
    else:
        throttle.create_controls(db, state.name)
    run_id = runs.open_run(db, state, job)
    batch_rows = playbook.backfill.batch_rows
    bypasses = playbook.backfill.bypass is not None
    assignment = Assignment(db.dsn, tuple(roots), job, run_id, batch_rows, job.shapes(db), bypasses)
    _Supervisor(db, job, assignment, playbook).run()
    done, rejected = db.rows(
        "SELECT sum(rows_done)::bigint, sum(rows_rejected)::bigint FROM aegis_migrate.tallies"
        " WHERE run = $1",
        run_id,
    )[0]
    if done is None:
        raise Stale
    return Outcome(run_id, done, rejected, time.monotonic() - began)


class _Supervisor:
    def __init__(
        self, db: Database, job: RunnableJob, assignment: Assignment, playbook: Playbook
    ) -> None:
        self._db = db
        self._assignment = assignment
        self._job = job
        self._run = assignment.run
        self._pool = WorkerPool(assignment, playbook.backfill.workers)
        self._sizer = PoolSizer(self._pool, self._run, playbook.backfill.workers, job.vacuums)
        self._in_process = InProcessWorker(db, assignment, self._pool.exited)
        self._contended = Reminder()
        self._end_round = job.round_ender(db, assignment)
        self._vacuum = PacedVacuum(db.dsn, self._run, by_table(job.targets))
        lag_limit = playbook.backfill.max_replica_lag if job.writes else 0
        self._lag = lag.LagWatch(playbook.cutover.replicas, lag_limit)
        self._archive = wal.ArchiveWatch(playbook.backfill.max_archive_lag if job.writes else 0)
        self._counts_wal = wal.open_account(db, self._run, playbook.backfill.max_wal_per_second)
        self._began = time.monotonic()
        self._next_look = self._next_sample = self._next_round = 0.0
        self._hold: str | None = None

    def run(self) -> None:
        finished = False
        try:
            while not finished:
                try:
                    finished = self._turn()
                except psycopg.errors.ForeignKeyViolation:
                    raise Stale from None
                except (psycopg.Error, Unreachable) as error:
                    if connection.is_lost(error):
                        log.warning("Lost the connection. Reconnecting.")
                        self._in_process.stop()
                        self._db.reconnect()
                    elif isinstance(error, psycopg.Error) and connection.is_contention(error):
                        self._after_contention(error)
                    else:
                        raise
        finally:
            self._in_process.stop()
            self._vacuum.stop()
            self._lag.close()
            self._pool.stop(at_once=finished)
            with suppress(psycopg.Error, Unreachable):
                self._release_exited()

    def _after_contention(self, error: psycopg.Error) -> None:
        if self._contended.is_due:
            message = f"{connection.explain(error).cause} Trying again."
            if isinstance(error, psycopg.errors.LockNotAvailable):
                with suppress(psycopg.Error):  # the next turn deals with that
                    message = retries.describe(self._db, by_table(self._job.targets))
            self._contended.say(message)
        time.sleep(0.05)

    def _turn(self) -> bool:
        status = runs.status(self._db, self._run)
        if status.finished:
            self._count_wal()
            self._show(throttle.Controls(is_over=True))
            return True
        self._release_exited()
        self._sizer.adjust(self._db, status.chunks_waiting)
        if self._sizer.has_no_room:
            self._in_process.keep_running()
        else:
            self._in_process.stop()
        now = time.monotonic()
        if now >= self._next_look:
            # Often at first, for short jobs, and then less often, to spare the server.
            self._next_look = now + min(0.5, 0.1 + (now - self._began) / 100)
            self._check_throttles(now)
        if status.chunks_waiting or now < self._next_round or self._hold:
            self._pool.wait(max(0.01, self._next_look - now))
        else:
            pause = self._end_round(status)
            self._next_round = time.monotonic() + pause
        return False

    def _release_exited(self) -> None:
        while self._pool.exited:
            queue.release(self._db, self._run, self._pool.exited[-1])
            self._pool.exited.pop()

    def _check_throttles(self, now: float) -> None:
        self._lag.check(self._db, self._run)
        self._archive.check(self._db, self._run)
        if self._job.writes:
            self._check_consumers()
        controls = throttle.read_controls(self._db, self._run)
        self._hold = controls.hold
        self._show(controls)
        if controls.hold or self._sizer.spare < 0:
            self._vacuum.stop()
        elif self._job.vacuums and self._sizer.spare >= slots.PER_VACUUM:
            self._vacuum.start_if_due(self._db)
        if now >= self._next_sample:
            self._next_sample = now + 0.9
            forecast.take_sample(self._db, self._run)
            self._count_wal()

    def _check_consumers(self) -> None:
        for entry, targets in publications.carrying(self._db, self._job.targets):
            if gap := publications.gap(entry, map(self._job.destination.column, targets)):
                throttle.hold(self._db, self._run, throttle.Reason.PUBLICATION, gap)
        if slot := replication_slots.in_the_way(self._db):
            throttle.hold(self._db, self._run, throttle.Reason.SLOT, str(slot))

    def _count_wal(self) -> None:
        if self._counts_wal:
            wal.settle(self._db, self._run)

    def _show(self, controls: throttle.Controls) -> None:
        if watch := watcher.get():
            watch(self._db, self._assignment, controls)
