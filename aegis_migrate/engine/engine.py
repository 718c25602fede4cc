"""Runs a job to its end: staffs it, watches it, and sweeps until nothing is left."""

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
from aegis_migrate.engine import forecast, queue, runs, slots, stragglers, throttle, waiting
from aegis_migrate.engine.crew import Crew
from aegis_migrate.engine.jobs import Job, Kind
from aegis_migrate.engine.solo import SoloWorker
from aegis_migrate.engine.staffing import Staffing
from aegis_migrate.engine.tooling import Assignment
from aegis_migrate.engine.vacuum import PacedVacuum
from aegis_migrate.errors import GateError, Stale
from aegis_migrate.locking import blockers
from aegis_migrate.locking.waiting import show_in_status
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import state_store
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import by_table

log = logging.getLogger(__name__)

# Sweeps that made progress and still found new rows, before we conclude that they won't stop.
MAX_ROUNDS = 25

# Called several times a second with the command's connection, so that a display needs none.
Watcher = Callable[[Database, Assignment, throttle.Orders], None]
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
    job: Job,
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
    assignment = Assignment(db.dsn, tuple(roots), job, run_id, playbook.backfill.batch_rows)
    _Supervisor(db, assignment, playbook).run()
    done, rejected = db.rows(
        "SELECT sum(rows_done)::bigint, sum(rows_rejected)::bigint FROM aegis_migrate.tallies"
        " WHERE run = $1",
        run_id,
    )[0]
    if done is None:
        raise Stale
    return Outcome(run_id, done, rejected, time.monotonic() - began)


class _Supervisor:
    def __init__(self, db: Database, assignment: Assignment, playbook: Playbook) -> None:
        self._db = db
        self._assignment = assignment
        self._job = job = assignment.job
        self._run = assignment.run
        self._crew = Crew(assignment, playbook.backfill.workers)
        vacuums = job.kind is not Kind.VERIFY
        self._staffing = Staffing(self._crew, self._run, playbook.backfill.workers, vacuums)
        self._solo = SoloWorker(db, assignment, self._crew.departed)
        self._contended, self._stuck = Reminder(), Reminder(logging.INFO)
        self._vacuum = PacedVacuum(db.dsn, self._run, by_table(job.targets))
        lag_limit = playbook.backfill.max_replica_lag if job.writes else 0
        self._lag = throttle.LagWatch(playbook.cutover.replicas, lag_limit)
        self._began = time.monotonic()
        self._next_look = self._next_sample = self._next_sweep = 0.0
        self._hold: str | None = None
        self._fruitful_rounds = self._stuck_rounds = 0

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
                        self._solo.stop()
                        self._db.reconnect()
                    elif isinstance(error, psycopg.Error) and connection.is_contention(error):
                        self._after_contention(error)
                    else:
                        raise
        finally:
            self._solo.stop()
            self._vacuum.stop()
            self._lag.close()
            self._crew.dismiss(at_once=finished)
            with suppress(psycopg.Error, Unreachable):
                self._release_departed()

    def _after_contention(self, error: psycopg.Error) -> None:
        if self._contended.is_due:
            message = f"{connection.explain(error).cause} Trying again."
            if isinstance(error, psycopg.errors.LockNotAvailable):
                with suppress(psycopg.Error):  # the next turn deals with that
                    message = waiting.describe(self._db, by_table(self._job.targets))
            self._contended.say(message)
        time.sleep(0.05)

    def _turn(self) -> bool:
        status = runs.status(self._db, self._run)
        if status.finished:
            self._show(throttle.Orders(over=True))
            return True
        self._release_departed()
        self._staffing.adjust(self._db, status.chunks_waiting)
        if self._staffing.is_empty_handed:
            self._solo.keep_running()
        else:
            self._solo.stop()
        now = time.monotonic()
        if now >= self._next_look:
            # A short job needs close attention, and a long one must cost the server little.
            self._next_look = now + min(0.5, 0.1 + (now - self._began) / 100)
            self._look_around(now)
        if status.chunks_waiting or now < self._next_sweep or self._hold:
            self._crew.wait(max(0.01, self._next_look - now))
        elif self._job.kind is Kind.VERIFY:
            self._end_verify_round(status)
        else:
            self._sweep(status)
        return False

    def _release_departed(self) -> None:
        while self._crew.departed:
            queue.release(self._db, self._run, self._crew.departed[-1])
            self._crew.departed.pop()

    def _look_around(self, now: float) -> None:
        self._lag.check(self._db, self._run)
        orders = throttle.orders(self._db, self._run)
        self._hold = orders.hold
        self._show(orders)
        if orders.hold or self._staffing.spare < 0:
            self._vacuum.stop()
        elif self._job.kind is not Kind.VERIFY and self._staffing.spare >= slots.PER_VACUUM:
            self._vacuum.start_if_due(self._db)
        if now >= self._next_sample:
            self._next_sample = now + 0.9
            forecast.take_sample(self._db, self._run)

    def _show(self, orders: throttle.Orders) -> None:
        if watch := watcher.get():
            watch(self._db, self._assignment, orders)

    def _sweep(self, status: runs.RunStatus) -> None:
        began = time.monotonic()
        written = self._db.value(
            "SELECT sum(rows_done) FROM aegis_migrate.chunks WHERE run = $1",
            self._run,
        )
        counts, ranges = runs.sweep(self._db, self._job)
        pending = sum(count.pending for count in counts.values())
        if pending and written == 0:
            self._stuck_rounds += 1
            locked = f"{pending:,} rows that other transactions hold locked"
            if self._stuck_rounds >= 2:
                stragglers.chase(self._db, self._assignment, ranges)
            if self._stuck_rounds >= 3:
                if self._stuck.is_due:
                    self._stuck.say(f"Waiting for {locked}. {self._suspect()}")
                show_in_status(self._db, self._job.migration, locked)
            pause = max(time.monotonic() - began, min(2.0, 0.05 * 2 ** min(self._stuck_rounds, 6)))
            self._next_sweep = time.monotonic() + pause
        elif pending:
            self._stuck_rounds = 0
            self._fruitful_rounds += 1
            if self._fruitful_rounds > MAX_ROUNDS:
                raise self._endless(pending)
        runs.next_round(self._db, self._job, self._run, status, ranges, counts)

    def _suspect(self) -> str:
        found = blockers.lasting_holders(self._db, list(by_table(self._job.targets)), 0)
        if others := [each for each in found if each.application != connection.APPLICATION_NAME]:
            return f"The oldest transaction on the table is {others[0]}."
        return (
            "No transaction has the table open at this moment. If this lasts, look for a trigger "
            "or rule that skips or undoes the update of those rows."
        )

    def _endless(self, pending: int) -> GateError:
        remedy = (
            "Either the application does not yet write both columns (in application mode), or the "
            "trigger can't seal: see `aegis-migrate doctor`. Then run this command again."
        )
        if self._job.kind is Kind.REENCRYPT:
            remedy = "Some client still seals with an old version. Restart it, then run this again."
        return GateError(
            f"Rows to convert keep appearing: {pending:,} after {MAX_ROUNDS} sweeps.", remedy
        )

    def _end_verify_round(self, status: runs.RunStatus) -> None:
        marks, ranges = runs.unmarked(self._db, self._job, status.marks)
        if not ranges:
            stragglers.verify_moved(self._db, self._assignment, status.start_xid)
        runs.next_round(self._db, self._job, self._run, status, ranges, marks=marks)
