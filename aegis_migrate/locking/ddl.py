"""Runs one transaction of DDL. `_attempt` takes its locks, always in the same order."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import psycopg
from psycopg import errors

from aegis_migrate.database.connection import Database, is_contention
from aegis_migrate.database.quoting import Relation
from aegis_migrate.errors import GateError, Stale
from aegis_migrate.locking import advisory, blockers, giving_way, waiting
from aegis_migrate.locking.standbys import Standbys
from aegis_migrate.locking.waiting import Obstacle, Pace
from aegis_migrate.playbook import durations
from aegis_migrate.playbook.model import Playbook

# For a lock that blocks no query. Autovacuum gives way only to a wait beyond deadlock_timeout.
_OUTWAIT_AUTOVACUUM = """SELECT set_config('lock_timeout', (2000 + setting::int)::text, true)
    FROM pg_settings WHERE name = 'deadlock_timeout'"""
_BEGIN = f"""BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '10s';
    SET LOCAL statement_timeout = 0;
    SET LOCAL synchronous_commit = local;
    SET LOCAL client_min_messages = warning;
    {_OUTWAIT_AUTOVACUUM}"""
_LONGEST_LOOK_SECONDS = 0.5
_MOST_INTERRUPTIONS = 10


class Crowded(Exception):
    """Short transactions keep the tables from being free together. Fewer at a time may do."""


class _StandbyReader(Exception):
    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


@dataclass(frozen=True)
class Transaction:
    tables: Sequence[Relation]  # locked against everything, within the budget
    statements: Sequence[str] = ()
    revision: int | None = None  # of the migration's state, if this transaction changes it
    recheck: Callable[[], None] | None = None  # raises if the DDL has become unsafe
    stop_workers: str | None = None  # SQL to run while no worker is writing
    lets_reads_pass: bool = False  # only writers of the tables are shut out
    is_divisible: bool = False  # the caller can lock fewer tables, and wants to hear of Crowded
    # An attempt that is rolled back raises through this, for a `recheck` that has written.
    around_attempt: Callable[[], AbstractContextManager[None]] = nullcontext


def run(db: Database, playbook: Playbook, transaction: Transaction) -> None:
    """Tries until the transaction commits, or `cutover.lock_wait` is over."""
    cutover = playbook.cutover
    pace = Pace(max(0.25, cutover.lock_timeout), max(4.0, cutover.lock_timeout), log_after=0)
    reaches_standbys = transaction.tables and not transaction.lets_reads_pass
    with Standbys(cutover.replicas if reaches_standbys else ()) as standbys:
        attempt = partial(_attempt_or_explain, db, playbook, transaction, standbys)
        report = partial(waiting.show_in_status, db, playbook.name)
        waiting.until_clear(attempt, cutover.lock_wait, report, pace)
    # Only now wait for a synchronous standby: a stalled one must not prolong our locks.
    with suppress(errors.SerializationFailure):
        db.execute("UPDATE aegis_migrate.version SET version = version")


def _attempt(
    db: Database, playbook: Playbook, transaction: Transaction, standbys: Standbys
) -> None:
    tables, budget = transaction.tables, playbook.cutover.lock_timeout
    db.execute(_BEGIN)

    # 1. Lock.MIGRATION, so that of two operators only one takes this step.
    if transaction.revision is not None:
        db.execute(advisory.migration(playbook.name))
        query = "SELECT revision FROM aegis_migrate.migrations WHERE name = $1"
        if (db.value(query, playbook.name) or 0) != transaction.revision:
            raise Stale

    # 2. Lock.WEAK, against vacuum and other DDL. What is checked from here on stays true.
    if tables:
        db.execute(weak_lock(tables))
    if transaction.recheck:
        transaction.recheck()

    # 3. No lock: a last look at the standbys, where our exclusive lock would have no timeout.
    if reader := standbys.reader_of(tables, min(budget, _LONGEST_LOOK_SECONDS)):
        raise _StandbyReader(reader)

    # 4. Lock.FENCE, which waits for the workers' writes in flight and holds off further ones.
    if transaction.stop_workers:
        db.execute(advisory.fence(playbook.name))
        db.execute(transaction.stop_workers)

    # 5. Lock.EXCLUSIVE, against everything. One message holds the lock, the DDL and COMMIT, so if
    # we freeze now, the server finishes without us.
    locking = strong_lock(tables, budget, transaction.lets_reads_pass) if tables else []
    db.execute(";\n".join([*locking, *transaction.statements, "COMMIT"]))


def run_scan(db: Database, playbook: Playbook, table: Relation, statement: str) -> None:
    """DDL that reads the whole table under the weak lock. It starts anew after giving way."""
    cutover, interruptions = playbook.cutover, 0

    def scan() -> None:
        with db.transaction():
            db.execute(f"{_OUTWAIT_AUTOVACUUM}; {weak_lock([table])}")
            # The server then ends the scan of a client that was killed, and can't give way.
            db.execute("SET LOCAL client_connection_check_interval = 100")
            with giving_way.to_ddl(db) as marker:
                db.execute(statement.replace(" ", f" {marker} ", 1))

    def attempt() -> Obstacle | None:
        try:
            scan()
        except (errors.LockNotAvailable, errors.DeadlockDetected):
            busy = Obstacle(f"a lock on {table}", "Run the command again at a quieter time.")
            return _lasting_holder(db, [table], _LONGEST_LOOK_SECONDS) or busy
        return None

    while True:
        try:
            report = partial(waiting.show_in_status, db, playbook.name)
            return waiting.until_clear(attempt, cutover.lock_wait, report, Pace(log_after=0))
        except errors.QueryCanceled:
            interruptions += 1
            if interruptions == _MOST_INTERRUPTIONS:
                raise GateError(
                    f"The scan of {table} gave way to other DDL or a vacuum {interruptions} times.",
                    "Run the command again when the table is left alone for one whole scan.",
                ) from None


def weak_lock(tables: Sequence[Relation]) -> str:
    """Shuts out vacuum and other DDL. Readers and writers pass, also while we wait for it."""
    return f"LOCK TABLE {', '.join(table.sql for table in tables)} IN SHARE UPDATE EXCLUSIVE MODE"


def strong_lock(
    tables: Sequence[Relation], budget: float, lets_reads_pass: bool = False
) -> list[str]:
    """One statement under one timeout, because lock_timeout would count anew for each table."""
    milliseconds = max(1, round(budget * 1000))
    mode = "SHARE" if lets_reads_pass else "ACCESS EXCLUSIVE"
    return [
        f"SET LOCAL statement_timeout = {milliseconds}",
        f"LOCK TABLE {', '.join(table.sql for table in tables)} IN {mode} MODE",
        "SET LOCAL statement_timeout = 0",
        f"SET LOCAL lock_timeout = {milliseconds}",
    ]


def _attempt_or_explain(
    db: Database, playbook: Playbook, transaction: Transaction, standbys: Standbys
) -> Obstacle | None:
    try:
        with transaction.around_attempt():
            _attempt(db, playbook, transaction, standbys)
        return None
    except BaseException as error:
        with suppress(psycopg.Error):
            db.execute("ROLLBACK")
        if isinstance(error, _StandbyReader):
            return error.obstacle
        if not is_contention(error):
            raise
    if not transaction.tables:
        return Obstacle("another command that is changing the migration", "Run the command again.")
    budget = playbook.cutover.lock_timeout
    if obstacle := _lasting_holder(db, transaction.tables, min(budget, _LONGEST_LOOK_SECONDS)):
        return obstacle
    if transaction.is_divisible:
        raise Crowded
    return Obstacle(
        f"a lock on {_some(transaction.tables)}, which short transactions keep from being free "
        f"within {durations.show(budget)}",
        "No single transaction is to blame. Raise cutover.lock_timeout, or run the command again "
        "at a quieter time.",
    )


def _lasting_holder(db: Database, tables: Sequence[Relation], seconds: float) -> Obstacle | None:
    for blocker in blockers.lasting_holders(db, tables, seconds):
        return Obstacle(
            f"a lock on {_some(tables)}, held by {blocker}",
            "Let that transaction end, or end it with pg_terminate_backend(), and run the command "
            "again.",
            blocker.pid,
            # An autovacuum that outlasts our wait is preventing wraparound.
            ends_by_itself=blocker.is_autovacuum,
        )
    return None


def _some(tables: Sequence[Relation]) -> str:
    more = f" and {len(tables) - 5} more" if len(tables) > 5 else ""
    return ", ".join(map(str, tables[:5])) + more
