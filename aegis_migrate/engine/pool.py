"""This host's worker processes."""

import json
import logging
import os
import pickle
import selectors
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

from aegis_migrate.database.reminder import Reminder
from aegis_migrate.engine.context import Assignment
from aegis_migrate.errors import AegisMigrateError

log = logging.getLogger(__name__)

_GRACE_SECONDS = 10
_START_SECONDS, _SILENT_SECONDS = 60, 8  # after these, a worker counts as frozen
_DEATHS_A_MINUTE = 5  # for each worker
_REFUSED_SECONDS = 5  # no worker starts for this long after one was refused a connection


@contextmanager
def _ctrl_c_held_back() -> Iterator[None]:
    """A child inherits the mask, so it ignores Ctrl-C even while it starts. The parent stops it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class WorkerPool:
    def __init__(self, assignment: Assignment, most: int) -> None:
        self._assignment = assignment
        self._most = most
        self._processes: dict[UUID, subprocess.Popen[bytes]] = {}
        self._leaving: set[UUID] = set()
        self._pipes = selectors.DefaultSelector()
        self._due: dict[UUID, float] = {}
        self._deaths: list[float] = []
        self._reminders: defaultdict[str, Reminder] = defaultdict(Reminder)
        self.exited: list[UUID] = []  # workers whose leases can be handed back
        self.refused_until = 0.0

    @property
    def size(self) -> int:
        return len(self._processes) - len(self._leaving)

    @property
    def is_shrinking(self) -> bool:
        return bool(self._leaving)

    def start(self, worker: UUID) -> None:
        with _ctrl_c_held_back():
            # -P: no module from the current folder gets into a process that holds keys.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "aegis_migrate.engine.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
            )
            assert process.stdin and process.stdout
            self._pipes.register(process.stdout, selectors.EVENT_READ, worker)
            self._due[worker] = time.monotonic() + _START_SECONDS
            self._processes[worker] = process
        with suppress(BrokenPipeError):
            process.stdin.write(pickle.dumps((self._assignment, worker)))

    def shrink(self, count: int) -> None:
        """The newest workers finish their batch and exit."""
        for worker, process in list(self._processes.items())[-count:]:
            assert process.stdin
            process.stdin.close()
            self._leaving.add(worker)
            self._due[worker] = time.monotonic() + _GRACE_SECONDS

    def wait(self, seconds: float) -> None:
        """Returns early when a worker runs out of chunks. Raises a worker's error."""
        for key, _ in self._pipes.select(seconds):
            said = os.read(key.fd, 1 << 20)
            if key.data not in self._leaving:
                self._due[key.data] = time.monotonic() + _SILENT_SECONDS
            if not said:
                self._after_exit(key.data)
            for message in map(json.loads, said.splitlines()):
                if "cause" in message:
                    raise AegisMigrateError(message["cause"], message["remedy"])
                if "refused" in message:
                    self.refused_until = time.monotonic() + _REFUSED_SECONDS
                if "warning" in message:
                    # Workers tend to meet the same trouble at the same time.
                    self._reminders[message["warning"].split(".")[0]].say(message["warning"])
        for worker, process in self._processes.items():
            if time.monotonic() > self._due[worker]:
                log.warning("Worker %d is frozen.", process.pid)
                self._due[worker] += _START_SECONDS
                process.kill()

    def stop(self, at_once: bool) -> None:
        """Lets each worker finish its batch. One that is frozen is killed, which is safe too."""
        deadline = time.monotonic() + (0.5 if at_once else _GRACE_SECONDS)
        for process in self._processes.values():
            assert process.stdin
            process.stdin.close()
        try:
            for process in self._processes.values():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0.0, deadline - time.monotonic()))
        finally:
            for worker in list(self._processes):
                self._reap(worker)
            self._pipes.close()

    def _reap(self, worker: UUID) -> None:
        with self._processes.pop(worker) as process:
            assert process.stdout
            self._pipes.unregister(process.stdout)
            process.kill()
        self._leaving.discard(worker)
        self.exited.append(worker)

    def _after_exit(self, worker: UUID) -> None:
        process = self._processes[worker]
        code = process.wait()
        self._reap(worker)
        if code == 0:
            return
        now = time.monotonic()
        self._deaths = [*(at for at in self._deaths if now - at < 60), now]
        how = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
        if len(self._deaths) > _DEATHS_A_MINUTE * self._most:
            raise AegisMigrateError(
                f"The workers keep dying; the last one {how}.",
                "Check this host's memory and its kernel log, then run the command again.",
            )
        log.warning("Worker %d %s. Another takes over its rows.", process.pid, how)
