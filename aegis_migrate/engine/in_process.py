"""A worker on the command's own connection, for when no other connection is free."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from uuid import UUID, uuid4

from aegis_migrate.database.connection import Database
from aegis_migrate.engine.context import Assignment
from aegis_migrate.engine.worker import Worker


class InProcessWorker:
    def __init__(self, db: Database, assignment: Assignment, exited: list[UUID]) -> None:
        self._db = db
        self._assignment = assignment
        self._exited = exited
        self._running: tuple[UUID, threading.Event, Future[None]] | None = None

    def keep_running(self) -> None:
        """Starts it if need be, and raises the error that ended it."""
        if self._running is None:
            worker, stop, thread = uuid4(), threading.Event(), ThreadPoolExecutor(1)
            work = thread.submit(Worker(self._assignment, worker, stop).run, self._db)
            thread.shutdown(wait=False)
            self._running = worker, stop, work
        _, _, work = self._running
        if work.done():
            self.stop()
            work.result()

    def stop(self) -> None:
        """Lets it finish its batch, unless that takes seconds."""
        if self._running:
            worker, stop, work = self._running
            stop.set()
            while wait([work], timeout=3).not_done:
                self._db.cancel()
            self._running = None
            self._exited.append(worker)
