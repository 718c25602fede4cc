"""Runs DDL so that the application never waits longer than one short budget."""

import logging
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import psycopg

from aegis_migrate.database import locks
from aegis_migrate.database.connection import Database, is_contention
from aegis_migrate.database.quoting import Relation, literal
from aegis_migrate.errors import GateError
from aegis_migrate.playbook import durations
from aegis_migrate.playbook.model import Playbook

log = logging.getLogger(__name__)

# Autovacuum gives way only to a wait longer than deadlock_timeout.
_BEGIN = """BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '10s';
    SET LOCAL statement_timeout = 0;
    SET LOCAL synchronous_commit = local;
    SET LOCAL client_min_messages = warning;
    SELECT set_config('lock_timeout', (2000 + setting::int)::text, true)
    FROM pg_settings WHERE name = 'deadlock_timeout'"""


def weak_lock(tables: Sequence[Relation]) -> str:
    """Shuts out vacuum and other DDL. Readers and writers pass, also while we wait for it."""
    return f"LOCK TABLE {', '.join(table.sql for table in tables)} IN SHARE UPDATE EXCLUSIVE MODE"


def strong_lock(tables: Sequence[Relation], budget: float) -> list[str]:
    """One statement under one timeout, because lock_timeout would count anew for each table."""
    milliseconds = max(1, round(budget * 1000))
    return [
        f"SET LOCAL statement_timeout = {milliseconds}",
        f"LOCK TABLE {', '.join(table.sql for table in tables)} IN ACCESS EXCLUSIVE MODE",
        "SET LOCAL statement_timeout = 0",
        f"SET LOCAL lock_timeout = {milliseconds}",
    ]


def run(
    db: Database,
    playbook: Playbook,
    tables: Sequence[Relation],
    statements: Sequence[str],
    first: Callable[[], None],
    under_weak_lock: Callable[[], None],
) -> None:
    """One transaction, tried until it gets its locks or `lock_wait` is over."""
    cutover = playbook.cutover
    deadline = time.monotonic() + cutover.lock_wait
    pause, named = max(0.25, cutover.lock_timeout), None
    while True:
        try:
            db.execute(_BEGIN)
            first()
            if tables:
                db.execute(weak_lock(tables))
            under_weak_lock()
            locking = strong_lock(tables, cutover.lock_timeout) if tables else []
            # One message, COMMIT included: if we freeze now, the server finishes without us.
            db.execute(";\n".join([*locking, *statements, "COMMIT"]))
            break
        except BaseException as error:
            with suppress(psycopg.Error):
                db.execute("ROLLBACK")
            if not is_contention(error):
                raise
        blocker = next(iter(locks.holders(db, tables)), None)
        waiting = f"a lock on {', '.join(map(str, tables)) or 'the migration'}"
        waiting += f", held by {blocker}" if blocker else ""
        # An autovacuum that outlasts our wait is preventing wraparound, and ends by itself.
        if time.monotonic() > deadline and not (blocker and blocker.is_autovacuum):
            raise GateError(
                f"Gave up after {durations.show(cutover.lock_wait)} waiting for {waiting}.",
                "This step changed nothing. Let that transaction end, or end it with "
                "pg_terminate_backend(), and run the command again.",
            )
        if blocker is None or blocker.pid != named:
            log.info("Waiting for %s. Trying again, briefly, so that queries pass.", waiting)
            named = blocker.pid if blocker else None
        publish_wait(db, playbook.name, waiting)
        time.sleep(pause * random.uniform(1, 1.5))
        pause = min(pause * 1.5, max(4.0, cutover.lock_timeout))
    # Only now wait for a synchronous standby: a stalled one must not prolong our locks.
    with suppress(psycopg.errors.SerializationFailure):
        db.execute("UPDATE aegis_migrate.version SET version = version")


def publish_wait(db: Database, migration: str, waiting: str) -> None:
    """Lets `status` show, on any machine, what a command is waiting for."""
    if db.has_relation("aegis_migrate", "controls"):
        db.execute(
            "INSERT INTO aegis_migrate.controls (migration, waiting_for, waiting_at)"
            f" VALUES ({literal(migration)}, {literal(waiting)}, now()) ON CONFLICT (migration)"
            " DO UPDATE SET waiting_for = excluded.waiting_for, waiting_at = now()"
        )
