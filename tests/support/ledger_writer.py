"""One of the ledger's threads: it paces the traffic, reconnects, and settles writes in doubt."""

import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager

import psycopg

from support.ledger_traffic import OPERATIONS, NoRowLeft, Traffic

RECONNECT_SECONDS = 60
LOCK_SPACE = 0x1ED6E4


class Writer:
    def __init__(self, ledger, index, seed):
        self.ledger = ledger
        self.traffic = Traffic(ledger, index, seed)
        self.busy = threading.Lock()  # Held for a whole operation, until its outcome is known.
        self.done = Counter()
        self.disconnects = 0
        self._connected_to = None

    def start(self):
        self._connect()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def ask_to_stop(self):
        self._stopping.set()

    def join(self):
        self._thread.join(30)
        if self._thread.is_alive():
            self.ledger.problems.append("a writer is stuck")
            self.traffic.conn.cancel()

    def _run(self):
        try:
            while True:
                # A shuffled deck, so that even a short run has every operation.
                for name in self.traffic.random.sample(OPERATIONS, len(OPERATIONS)):
                    if self._stopping.wait(self.ledger.pace):
                        return
                    with self.busy:
                        self._perform(name)
        except Exception:
            self.ledger.problems.append(f"a writer died: {traceback.format_exc()}")
        finally:
            self.traffic.conn.close()

    def _perform(self, name):
        traffic = self.traffic
        style = traffic.random.choice(self.ledger.deployed)
        try:
            if self._connected_to != self.ledger.dsn:
                self._connect()
            with self._fenced():
                getattr(traffic, name)(style)
        except NoRowLeft:
            traffic.pending = {}
        except psycopg.Error as error:
            if not (traffic.conn.closed and self.ledger.tolerate_disconnects):
                self.ledger.problems.append(f"{name} failed: {error!r}")
                traffic.pending = {}
            if traffic.conn.closed:
                self.disconnects += 1
                self._recover(style)
        else:
            traffic.commit_pending()
            self.done[name] += 1

    @contextmanager
    def _fenced(self):
        """Wait for this writer's last transaction, which may outlive a broken connection."""
        if not self.ledger.tolerate_disconnects:
            yield
            return
        with self.traffic.conn.transaction():
            lock = (LOCK_SPACE, self.traffic.index)
            self.traffic.conn.execute("SELECT pg_advisory_xact_lock(%s, %s)", lock)
            yield

    def _recover(self, style):
        deadline = time.monotonic() + RECONNECT_SECONDS
        while True:
            try:
                self._connect()
                return self._settle(style)
            except psycopg.OperationalError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def _settle(self, style):
        """Look whether the interrupted operation committed: all of it, or none."""
        traffic = self.traffic
        with self._fenced():
            found = {id: traffic.fetch(style, id) for id in traffic.pending}
        if found == traffic.pending:
            traffic.commit_pending()
        elif found != {id: traffic.rows.get(id) for id in found}:
            self.ledger.problems.append(f"half of {traffic.pending} was written: {found}")
        traffic.pending = {}

    def _connect(self):
        if self.traffic.conn:
            self.traffic.conn.close()
        self._connected_to = self.ledger.dsn
        self.traffic.conn = self.ledger.connect(self._connected_to)
        if self.traffic.conn.execute("SELECT pg_is_in_recovery()").fetchone()[0]:
            self.traffic.conn.close()
            raise psycopg.OperationalError("the server is still a standby")
