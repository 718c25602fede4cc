"""Keeps one process's view of the keys and flags fresh, with no thread while nobody asks.

Each reading runs in a thread of its own, so that a database that hangs holds up no caller for long.
"""

import logging
import math
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import psycopg

from aegis_migrate.database.connection import Database, explain
from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.keys.keyring import Keyring

log = logging.getLogger("aegis_migrate.integrations")

# All in seconds. `drop` and the rebuild count on FRESH when they wait for the application.
REFRESH = 1.0  # an older view is read again, while callers go on
FRESH = 2.0  # for an older one they wait,
PATIENCE = 1.0  # but no longer than this after the reading began
USABLE = 30.0  # an older one is never used
GIVE_UP = 15.0  # the longest wait for a reading; then the next takes a new connection


@dataclass(frozen=True)
class Flags:
    """Which column to read, and which to write, in one statement that is sent at once."""

    reads: Literal["legacy", "aegis"]
    writes: Literal["legacy", "both", "aegis"]


_NOT_BEGUN = Flags("legacy", "legacy")


@dataclass
class _Reading:
    db: Database
    began: float
    done: threading.Event = field(default_factory=threading.Event)


class Watch:
    def __init__(self, dsn: str, keyring: Keyring, migration: str | None) -> None:
        self.flags = _NOT_BEGUN
        self._dsn = dsn
        self._keyring = keyring
        self._migration = migration
        self._lock = threading.Lock()
        self._reading: _Reading | None = None
        self._as_of = -math.inf  # when the last reading that worked began
        self._failed_at = -math.inf
        self._problem: AegisMigrateError | None = None

    def keep_fresh(self) -> None:
        now = time.monotonic()
        age, since_failure = now - self._as_of, now - self._failed_at
        if age > USABLE:
            self.catch_up(now - USABLE)
        elif age > REFRESH and since_failure > REFRESH:
            reading = self._start()
            if age > FRESH and since_failure > FRESH:
                reading.done.wait(reading.began + PATIENCE - now)

    def catch_up(self, since: float) -> None:
        """Returns once the view holds all that was committed at that time, or raises."""
        deadline = time.monotonic() + GIVE_UP
        while self._as_of < since:
            now = time.monotonic()
            if self._problem and now - self._failed_at < REFRESH:
                raise type(self._problem)(self._problem.cause, self._problem.remedy)
            reading = self._start()
            if not reading.done.wait(min(deadline, reading.began + GIVE_UP) - now):
                raise _too_slow()

    def close(self) -> None:
        with self._lock:
            if self._reading and self._reading.done.wait(GIVE_UP):
                self._reading.db.close()

    def _start(self) -> _Reading:
        """The reading under way, or else a new one."""
        with self._lock:
            last, now = self._reading, time.monotonic()
            is_idle = last is not None and last.done.is_set()
            if last and not is_idle and now - last.began < GIVE_UP:
                return last
            # A frozen server keeps its connections open, and its successor must still be found.
            reading = _Reading(last.db if last and is_idle else Database(self._dsn), now)
            thread = threading.Thread(
                target=self._run, args=(reading,), name="aegis-migrate", daemon=True
            )
            thread.start()
            self._reading = reading
            return reading

    def _run(self, reading: _Reading) -> None:
        try:
            try:
                flags = self._read(reading.db)
            except psycopg.Error:  # the connection may only have died while it was idle
                reading.db.close()
                flags = self._read(reading.db)
            if time.monotonic() - reading.began >= GIVE_UP:
                raise _too_slow()
            self.flags, self._as_of, self._problem = flags, reading.began, None
        except Exception as error:
            reading.db.close()
            if self._as_of < reading.began:
                self._note_failure(error)
        finally:
            reading.done.set()

    def _read(self, db: Database) -> Flags:
        # One transaction, so that a pooler gives it one server and the timeout ends with it.
        with db.transaction(statement_timeout="5s"):
            found = []
            if self._migration and db.has_relation("aegis_migrate", "migrations"):
                query = "SELECT reads, writes FROM aegis_migrate.migrations WHERE name = $1"
                found = db.rows(query, self._migration)
            # Keys second: a flag that asks for the new column never comes before its key.
            self._keyring.refresh(db)
        # Unwrapped now, a key outlives a rewrap under a root key that this process lacks.
        for row in self._keyring.rows:
            if row.is_data_key and row.retired_at is None:
                with suppress(AegisMigrateError):
                    self._keyring.key(row)
        return Flags(*found[0]) if found else _NOT_BEGUN

    def _note_failure(self, error: Exception) -> None:
        if isinstance(error, psycopg.Error):
            problem = AegisMigrateError(explain(error).cause, "Check the client's connection.")
        elif isinstance(error, AegisMigrateError):
            problem = error
        else:
            problem = AegisMigrateError(f"Can't read the keys and flags: {error!r}.")
        if self._problem is None:
            log.warning("The keys and flags were not refreshed. %s", problem.cause)
        self._failed_at, self._problem = time.monotonic(), problem


def _too_slow() -> AegisMigrateError:
    return AegisMigrateError(
        f"PostgreSQL did not give the keys and flags in {GIVE_UP:.0f} seconds.",
        "Check the server, and the network to it.",
    )
