"""Keeps this host's workers within the free connections, for as long as a job runs."""

import logging
import socket
import time
from math import ceil
from uuid import UUID, uuid4

from aegis_migrate.database.connection import Database
from aegis_migrate.engine import slots
from aegis_migrate.engine.pool import WorkerPool
from aegis_migrate.engine.queue import CONNECTING, NO_FLUSH
from aegis_migrate.locking import advisory

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1
# After giving connections back we wait, so that we do not take them again between two bursts.
_QUIET_SECONDS = 10


class PoolSizer:
    def __init__(self, pool: WorkerPool, run: UUID, wanted: int, vacuums: bool) -> None:
        self._pool = pool
        self._run = run
        self._wanted = wanted
        self._vacuums = vacuums
        self._next_look = self._next_start = 0.0
        self._reported_size: int | None = None  # when we last warned of too few workers
        self._had_no_room = False
        self.spare = 0

    @property
    def has_no_room(self) -> bool:
        """True if there is work for a worker, and no connection for one."""
        is_refused = time.monotonic() < self._pool.refused_until
        return not self._pool.size and (self._had_no_room or is_refused)

    def adjust(self, db: Database, chunks_waiting: int) -> None:
        now = time.monotonic()
        missing = min(self._wanted, chunks_waiting) - self._pool.size
        may_start = missing > 0 and now >= max(self._next_start, self._pool.refused_until)
        if now < self._next_look and not may_start:
            return
        self._next_look = now + _LOOK_SECONDS
        if may_start:
            limit = self._start_workers(db, missing)
        else:
            limit = slots.tightest(db)
            self.spare = limit.spare
        if self.spare < 0 and self._pool.size and not self._pool.is_shrinking:
            self._pool.shrink(ceil(-self.spare / slots.PER_WORKER))
            self._next_start = now + _QUIET_SECONDS
            self._report(limit)
        elif may_start and self._pool.size < min(self._wanted, chunks_waiting):
            self._next_start = now + _LOOK_SECONDS
            self._report(limit)
        elif self._reported_size is not None and self._pool.size == self._wanted:
            self._reported_size = None
            log.info("There are connections for every worker again.")

    def _start_workers(self, db: Database, missing: int) -> slots.Limit:
        """A new worker has its row before it connects, so that other hosts count it already."""
        with db.transaction(lock_timeout="2s", idle_in_transaction_session_timeout="5s"):
            db.execute(advisory.CONNECTIONS)
            connecting = db.value(
                "SELECT count(*) FROM aegis_migrate.workers"
                " WHERE doing = $1 AND seen_at > now() - interval '30 seconds'",
                CONNECTING,
            )
            limit = slots.tightest(db)
            self.spare = limit.spare
            limit = limit.with_more_used(connecting * slots.PER_WORKER)
            started = [uuid4() for _ in range(min(missing, limit.workers(self._vacuums)))]
            if started:
                db.execute(
                    "INSERT INTO aegis_migrate.workers SELECT id, $2, $3, 0, $4, 0, now()"
                    f" FROM unnest($1::uuid[]) id WHERE {NO_FLUSH}",
                    *(started, self._run, socket.gethostname(), CONNECTING),
                )
        for worker in started:
            self._had_no_room = False
            self._pool.start(worker)
        return limit.with_more_used(len(started) * slots.PER_WORKER)

    def _report(self, limit: slots.Limit) -> None:
        size = self._pool.size
        self._had_no_room = not size
        if size == self._reported_size:
            return
        self._reported_size = size
        message = slots.shortage(limit, size, self._wanted)
        if self._vacuums and not size and limit.spare < slots.PER_VACUUM:
            message += " It leaves vacuuming to autovacuum, so the table may grow more."
        if limit.spare < slots.PER_LONG_READ:
            message += " Its reads of the whole table will not give way to a waiting ALTER TABLE."
        log.warning("%s %s", message, limit.remedy(self._wanted - size, self._vacuums))
