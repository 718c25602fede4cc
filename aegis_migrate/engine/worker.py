"""A worker process: it reads the next batch and writes the last one while it converts this one.

Its parent sends the assignment on stdin. The end of stdin means "finish the batch and go", so
no worker outlives a parent that was killed. A worker that loses its connections ends too: its
parent starts another when there is room for one.
"""

import gc
import itertools
import json
import logging
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from uuid import UUID

import psycopg

from aegis_migrate.database import connection
from aegis_migrate.database.connection import Database, Unreachable
from aegis_migrate.database.reminder import Reminder
from aegis_migrate.engine import queue, results, throttle, wal
from aegis_migrate.engine.batch_size import FIRST_ROWS, BatchSize
from aegis_migrate.engine.context import Assignment, WorkerContext
from aegis_migrate.engine.reading import BATCH_BYTES, Batch, tid_text
from aegis_migrate.errors import AegisMigrateError, Stale
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.locking import replication_slots, retries

HEARTBEAT_SECONDS = 0.5
# A heartbeat takes four round trips, so a distant worker sends fewer.
_ROUND_TRIPS_A_HEARTBEAT, _LONGEST_HEARTBEAT_SECONDS = 25, 1.25
_FEWEST_ROWS_UNDER_A_WAL_LIMIT = 64
# The batches of all workers that are under way write at most this share of what a slot may keep.
_SHARE_OF_SLOT_LIMIT, _FIRST_ROWS_UNDER_A_SLOT_LIMIT = 1 / 16, 8
# Small partitions are converted together, since each call of pgcrypto costs milliseconds.
_GATHERED_CHUNKS, _GATHERING_SECONDS = 64, 0.25
_LONGEST_MESSAGE = 600  # so that it crosses the pipe in one piece


class Worker:
    def __init__(
        self,
        assignment: Assignment,
        worker: UUID,
        stop: threading.Event,
        on_idle: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_idle = on_idle
        self._assignment = assignment
        self._id = worker
        self._stop = stop
        self._keyring = Keyring(assignment.roots)
        self._size = BatchSize(assignment.batch_rows)
        self._wal_per_row: float | None = None
        self._controls = throttle.Controls()
        self._claimed: deque[int] = deque(maxlen=4 * _GATHERED_CHUNKS)
        self._position: tuple[queue.Chunk, str] | None = None
        self._abort = threading.Event()
        self._doing = "starting"
        self._waits_for_wal = False
        self._rows_done = 0
        self._blocked = Reminder()

    def run(self, shared: Database | None = None) -> None:
        failing = Reminder()
        context = WorkerContext(self._assignment, self._id, self._keyring, shared, self._stop)
        with suppress(Stale, retries.Stopped), context:
            while not self._stop.is_set():
                try:
                    self._work(context)
                    return
                except psycopg.Error as error:
                    if not connection.is_contention(error):
                        raise
                    if self._stop.is_set():
                        return
                    self._size.after_failure()
                    cause = connection.explain(error).cause
                    failing.say(f"A batch failed, and is tried again in smaller parts. {cause}")

    def _work(self, context: WorkerContext) -> None:
        run = self._assignment.run
        self._position = None
        self._abort.clear()
        queue.release(context.writing, run, self._id)
        self._beat(context.reading)
        with ThreadPoolExecutor(3) as threads:
            heart = threads.submit(self._keep_beating, context)
            try:
                self._pipeline(context, threads)
            finally:
                self._abort.set()
        heart.result()
        queue.release(context.writing, run, self._id)

    def _pipeline(self, context: WorkerContext, threads: ThreadPoolExecutor) -> None:
        upcoming = threads.submit(self._next_batches, context)
        last_write: Future[None] | None = None
        while (batches := upcoming.result()) and not self._is_ending():
            upcoming = threads.submit(self._next_batches, context)
            for converted in results.convert(batches, context.converters):
                # In order, so that a chunk's progress never passes a write that failed.
                if last_write:
                    last_write.result()
                last_write = threads.submit(self._write, context, converted)
                if self._is_ending():
                    break
        if last_write:
            last_write.result()

    def _is_ending(self) -> bool:
        return self._stop.is_set() or self._abort.is_set() or self._controls.is_over

    @property
    def _keeps_slots(self) -> bool:
        return self._controls.slot_limit is not None and self._assignment.job.writes

    def _next_batches(self, context: WorkerContext) -> list[Batch]:
        idle_seconds = 0.01
        while not self._is_ending():
            if self._controls.hold:
                self._doing = self._controls.hold
                self._abort.wait(0.05)
            elif batches := self._gather(context):
                self._keep_to_rate(context.reading, sum(len(batch.rows) for batch in batches))
                return batches
            else:
                self._stop.wait(idle_seconds)
                idle_seconds = min(0.25, idle_seconds * 1.5)
        return []

    def _gather(self, context: WorkerContext) -> list[Batch]:
        """One batch, or the batches of several chunks if those are small."""
        limit = self._size.rows
        if self._controls.rate_limit:  # so that a changed limit takes effect soon
            limit = min(limit, max(1, int(self._controls.rate_limit / 4 / self._controls.workers)))
        if self._controls.wal_limit:
            share = self._controls.wal_limit * wal.BURST_SECONDS / self._controls.workers
            fitting = share / self._wal_per_row if self._wal_per_row else 0
            limit = min(limit, max(_FEWEST_ROWS_UNDER_A_WAL_LIMIT, int(fitting)))
        if self._keeps_slots:
            share = (self._controls.slot_limit or 0) * _SHARE_OF_SLOT_LIMIT / self._controls.workers
            known = self._wal_per_row
            limit = min(limit, int(share / known) + 1 if known else _FIRST_ROWS_UNDER_A_SLOT_LIMIT)
        batches: list[Batch] = []
        rows = size = 0
        deadline = time.monotonic() + _GATHERING_SECONDS
        while batch := self._read(context, limit):
            batches.append(batch)
            rows, size = rows + len(batch.rows), size + batch.size
            is_enough = rows * 4 >= min(limit, FIRST_ROWS) * 3 or size * 4 >= BATCH_BYTES
            if is_enough or len(batches) == _GATHERED_CHUNKS or time.monotonic() > deadline:
                break
        return batches

    def _read(self, context: WorkerContext, limit: int) -> Batch | None:
        if self._position is None:
            chunk = queue.claim(context.reading, self._assignment.run, self._id)
            if chunk is None:
                self._doing = "idle"
                return None
            self._claimed.append(chunk.id)
            self._position = chunk, chunk.after_tid
        chunk, after_tid = self._position
        try:
            batch = context.readers[chunk.table_name].read(chunk, after_tid, limit)
        except psycopg.errors.LockNotAvailable:
            self._doing = f"waiting for a lock on {chunk.leaf}"
            if self._blocked.is_due:
                self._blocked.say(retries.describe(context.reading, [chunk.leaf]))
            return None
        except psycopg.errors.UndefinedTable:
            # A partition was dropped; the sweep finds what is left.
            batch = Batch(chunk)
        self._doing = "working"
        self._position = None if batch.is_last else (chunk, tid_text(batch.rows.tids[-1]))
        return batch

    def _keep_to_rate(self, db: Database, rows: int) -> None:
        limit = self._controls.rate_limit
        if limit and rows:
            due = time.monotonic() + throttle.reserve(db, self._assignment.job.migration, rows)
            while not self._is_ending() and self._controls.rate_limit == limit:
                if (wait := due - time.monotonic()) <= 0 and not self._controls.hold:
                    break
                self._doing = self._controls.hold or "keeping to the rate limit"
                self._abort.wait(min(wait, 0.05) if wait > 0 else 0.05)

    def _write(self, context: WorkerContext, converted: results.Results) -> None:
        writer = context.writers[converted.chunk.table_name]
        try:
            self._wait_for_slots(context.writing)
            with self._keeping_to_wal_limit(context.writing, converted.rows):
                self._rows_done += writer.write(converted)
        except BaseException:
            self._abort.set()  # the reader may be idle, with nothing to wake the pipeline
            raise
        self._size.after_write(converted.rows, writer.server_seconds, writer.passes)
        if converted.is_last and self._doing == "idle" and converted.chunk.id == self._claimed[-1]:
            self._on_idle()

    def _wait_for_slots(self, db: Database) -> None:
        """Before each write, since a hold takes a second to reach us."""
        while self._keeps_slots and replication_slots.without_room(db):
            if self._is_ending():
                raise retries.Stopped
            self._abort.wait(0.1)

    @contextmanager
    def _keeping_to_wal_limit(self, db: Database, rows: int) -> Iterator[None]:
        """Waits until the limit allows a write, and learns from that write what a row costs."""
        if not ((self._controls.wal_limit or self._keeps_slots) and rows):
            yield
            return
        run = self._assignment.run
        while (before := wal.settle(db, run)).wait > 0 or self._controls.hold:
            if self._is_ending():
                break
            self._waits_for_wal = not self._controls.hold
            self._abort.wait(max(0.01, min(abs(before.wait), wal.BURST_SECONDS)))
        self._waits_for_wal = False
        yield
        # A checkpoint makes rows dearer at once, so a cheap batch counts for less than a dear one.
        cost = max(1, wal.settle(db, run).bytes - before.bytes) / rows
        self._wal_per_row = max(cost, 0.75 * (self._wal_per_row or 0))

    def _keep_beating(self, context: WorkerContext) -> None:
        """On whichever connection is free, so that neither a long write nor pgcrypto delays it."""
        try:
            distant = _ROUND_TRIPS_A_HEARTBEAT * self._size.round_trip
            pause = max(HEARTBEAT_SECONDS, min(distant, _LONGEST_HEARTBEAT_SECONDS))
            while not self._abort.wait(pause):
                either = itertools.cycle((context.reading, context.writing))
                db = next(each for each in either if each.in_use.acquire(timeout=0.02))
                try:
                    self._beat(db)
                finally:
                    db.in_use.release()
        finally:
            self._abort.set()

    def _beat(self, db: Database) -> None:
        run = self._assignment.run
        doing = "keeping to the WAL limit" if self._waits_for_wal else self._doing
        db.execute(
            f"""INSERT INTO aegis_migrate.workers SELECT $1, $2, $3, $4, $5, $6, clock_timestamp()
            WHERE {queue.NO_FLUSH} ON CONFLICT (id) DO UPDATE
            SET pid = $4, doing = $5, rows_done = $6, seen_at = excluded.seen_at""",
            *(self._id, run, socket.gethostname(), os.getpid(), doing, self._rows_done),
        )
        queue.renew(db, run, self._id, tuple(self._claimed))
        began = time.monotonic()
        self._controls = throttle.read_controls(db, run)
        self._size.saw_round_trip(time.monotonic() - began)
        self._keyring.refresh(db)


def _tell_parent(message: dict[str, object]) -> None:
    with suppress(OSError):
        os.write(sys.stdout.fileno(), json.dumps(message).encode() + b"\n")


class _ToParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _tell_parent({"warning": record.getMessage()[:_LONGEST_MESSAGE]})


def _report_alive(stop: threading.Event) -> None:
    """Shows the parent that we are not frozen, until it closes our input."""
    _tell_parent({"alive": True})
    while not select.select([sys.stdin], [], [], 1)[0]:
        _tell_parent({"alive": True})
    stop.set()


def main() -> None:
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    try:
        assignment, worker = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # the parent ended while it wrote
        return
    threading.Thread(target=_report_alive, args=(stop,), daemon=True).start()
    logging.getLogger("aegis_migrate").addHandler(_ToParent(logging.WARNING))
    gc.freeze()
    gc.set_threshold(100_000)  # batches make many tuples and no cycles
    try:
        Worker(assignment, worker, stop, lambda: _tell_parent({"idle": True})).run()
    except Unreachable as error:
        _tell_parent({"refused": True, "warning": f"A worker got no connection. {error}"})
    except (psycopg.Error, AegisMigrateError) as error:
        failure = connection.explain(error) if isinstance(error, psycopg.Error) else error
        if connection.is_lost(error):
            _tell_parent({"warning": f"A worker lost its connection. {failure.cause}"})
        else:
            _tell_parent({"cause": failure.cause, "remedy": failure.remedy})
            sys.exit(1)


if __name__ == "__main__":
    main()
