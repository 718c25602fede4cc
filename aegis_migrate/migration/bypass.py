"""`bypass = "owner"`: opens a way past row security or triggers for some work, and closes it after.

Commands don't count who needs the way. Each closes it unless another is plainly at work. One that
finds it closed fails safely, opens it again and repeats its work.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import TypeVar

import psycopg

from aegis_migrate.checks import finding, worker_access
from aegis_migrate.database import catalog
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import APPLICATION_NAME, Database
from aegis_migrate.database.quoting import Relation
from aegis_migrate.engine import engine
from aegis_migrate.engine.jobs.base import RunnableJob
from aegis_migrate.errors import AegisMigrateError, GateError, Stale, Superseded
from aegis_migrate.locking import ddl, footprint
from aegis_migrate.migration.session import Session
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import bypass, state_store
from aegis_migrate.schema.bypass import Kind, Opening
from aegis_migrate.schema.history import History
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import by_table

log = logging.getLogger(__name__)
T = TypeVar("T")

REPAIR = "`aegis-migrate doctor --repair` closes it."
# Replacing a trigger takes up to twice as long as a step's longest part.
PARTS_PER_TRIGGER = 2
_ATTEMPTS_TO_OPEN = 5
_AT_WORK = """SELECT migration FROM aegis_migrate.runs r
    WHERE finished_at IS NULL AND EXISTS (SELECT FROM aegis_migrate.workers
        WHERE run = r.id AND seen_at > clock_timestamp() - interval '10 s')"""
# Such as an index build or a scan, which would give way to our DDL and have to start again.
_IN_A_LONG_STATEMENT = """SELECT DISTINCT nspname, relname FROM pg_stat_activity a
    JOIN pg_locks l USING (pid) JOIN pg_class c ON c.oid = l.relation
    JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE a.application_name = $1 AND a.datname = current_database() AND l.granted
      AND a.state = 'active' AND a.query_start < clock_timestamp() - interval '1 s'
      AND a.pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)"""


def retry(session: Session, action: Callable[[], T], reads_rows: bool = True) -> T:
    """`session.retry`, for the whole of a command's work."""
    around = past_row_security if reads_rows else then_closing
    tables = by_table(session.targets)
    return around(session.db, session.playbook, tables, partial(session.retry, action))


def past_row_security(
    db: Database, playbook: Playbook, tables: Collection[Relation], action: Callable[[], T]
) -> T:
    """Runs an action that is safe to repeat. It ends by closing what a killed command left too."""

    def needed() -> list[Opening]:
        return [
            each for table in _existing(db, tables) for each in bypass.policies_needed(db, table)
        ]

    def explained() -> T:
        try:
            return action()
        except psycopg.errors.InsufficientPrivilege:
            for table in _existing(db, tables):
                finding.enforce(worker_access.row_security(db, playbook, table), 5)
            raise

    work = partial(_kept_open, db, playbook, tables, Kind.POLICY, needed, explained)
    return then_closing(db, playbook, tables, work if playbook.backfill.bypass else explained)


def run_job(
    db: Database,
    state: State,
    job: RunnableJob,
    playbook: Playbook,
    roots: Sequence[bytes],
    *,
    sets_rate_limit: bool = True,
) -> engine.Outcome:
    """Runs the engine. The user's triggers skip its workers for as long as the job writes."""
    run = partial(engine.run, db, state, job, playbook, roots, sets_rate_limit=sets_rate_limit)
    if not (playbook.backfill.bypass and job.writes):
        return run()
    written = {
        table: [job.destination.column(target) for target in targets]
        for table, targets in by_table(job.targets).items()
    }

    def needed() -> list[Opening]:
        as_replica = catalog.may_silence_triggers(db)
        found = [
            each
            for table, columns in written.items()
            for each in bypass.triggers_needed(db, table, columns, as_replica)
        ]
        finding.enforce(worker_access.irreplaceable(db, found), 5)
        return found

    def unless_rolled_back() -> engine.Outcome:
        """A rollback closes the bypass, which can fail a last batch before its worker stops."""
        try:
            return run()
        except (psycopg.Error, AegisMigrateError):
            if state_store.retry(db, state.name, lambda now: now.epoch) != state.epoch:
                raise Stale from None
            raise

    work = partial(_kept_open, db, playbook, written, Kind.TRIGGER, needed, unless_rolled_back)
    return _then_closing(db, playbook, written, work, [Kind.TRIGGER])


def _kept_open(
    db: Database,
    playbook: Playbook,
    tables: Collection[Relation],
    kind: Kind,
    needed: Callable[[], list[Opening]],
    action: Callable[[], T],
) -> T:
    def stamps() -> set[str]:
        return {each for table in _existing(db, tables) for each in bypass.stamps(db, table, kind)}

    def open_all(_: State) -> set[str]:
        for _attempt in range(_ATTEMPTS_TO_OPEN):
            seen = stamps()
            if not (openings := needed()):
                return seen
            log.info("Opening the bypass: %s.", bypass.listed(openings))
            _change(db, playbook, "bypass opened", openings, bypass.open_sql)
        raise GateError(
            f"Something keeps changing {bypass.listed(openings)}.",
            "Run the command again when the table's schema is left alone.",
        )

    while True:
        seen = state_store.retry(db, playbook.name, open_all)
        try:
            return action()
        except Superseded:  # such as by a rollback, which closed the bypass for good
            raise
        except (psycopg.Error, AegisMigrateError):
            if state_store.retry(db, playbook.name, lambda _: stamps()) == seen:
                raise
            log.info("A %s was changed meanwhile. Looking again.", kind)


def then_closing(
    db: Database, playbook: Playbook, tables: Collection[Relation], action: Callable[[], T]
) -> T:
    """Runs the action, and then closes whatever is open, also if the action fails."""
    return _then_closing(db, playbook, tables, action, list(Kind))


def _then_closing(
    db: Database,
    playbook: Playbook,
    tables: Collection[Relation],
    action: Callable[[], T],
    kinds: Collection[Kind],
) -> T:
    def close_unused(_: State) -> None:
        if found := [each for each in closable(db, tables) if each.kind in kinds]:
            busy = tables_in_use(db)
            close(db, playbook, [each for each in found if each.table not in busy])
            if any(each.table in busy for each in found):
                log.info(
                    "Another command is at work, and will close the bypass when it ends. If that "
                    "one was killed, %s",
                    REPAIR,
                )

    try:
        result = action()
    except BaseException:
        if playbook.backfill.bypass:
            db.close()  # it may be in the middle of a statement
            try:
                close_unused(State(playbook.name))
            except (AegisMigrateError, psycopg.Error):  # it must not hide the first failure
                log.warning("The bypass may still be open. %s", REPAIR)
        raise
    state_store.retry(db, playbook.name, close_unused)
    return result


def open_on(db: Database, tables: Collection[Relation]) -> list[Opening]:
    """What is open on these tables, or on a table in no migration, such as a detached partition."""
    found = bypass.in_place(db)
    if not found:
        return []
    migrated = [
        t.table for state in state_store.load_all(db) if state.has_begun for t in state.targets
    ]
    others = _trees(db, migrated) - _trees(db, tables)
    return [each for each in found if each.table not in others]


def closable(db: Database, tables: Collection[Relation]) -> list[Opening]:
    """Of those, what this session may change. It may be a reader's, or on a standby."""
    may_alter = """SELECT pg_has_role(relowner, 'USAGE')
            AND NOT current_setting('transaction_read_only')::bool
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE nspname = $1 AND relname = $2"""
    found = open_on(db, tables)
    return [each for each in found if db.value(may_alter, each.table.schema, each.table.name)]


def close(db: Database, playbook: Playbook, openings: Sequence[Opening]) -> None:
    if not openings:
        return
    log.info("Closing the bypass: %s.", bypass.listed(openings))
    try:
        triggers = [each for each in openings if each.kind is Kind.TRIGGER]
        finding.enforce(worker_access.irreplaceable(db, triggers), 5)
        _change(db, playbook, "bypass closed", openings, bypass.close_sql)
    except GateError as error:
        raise GateError(
            str(error), f"The bypass is still open, but no other role can use it. {REPAIR}"
        ) from None


def tables_in_use(db: Database) -> set[Relation]:
    """With their partitions: those that another command of ours is working on."""
    at_work = db.column(_AT_WORK) if state_store.exists(db) else []
    scanned = {Relation(*row) for row in db.rows(_IN_A_LONG_STATEMENT, APPLICATION_NAME)}
    found: set[Relation] = set()
    for state in state_store.load_all(db):
        tables = _trees(db, by_table(state.targets))
        if state.name in at_work or tables & scanned:
            found |= tables
    return found


def foreseen(session: Session, fills: bool) -> list[Sequence[Opening]]:
    """The transactions with which one command would open the bypass, and close it again."""
    db, tables = session.db, by_table(session.targets)
    if not session.playbook.backfill.bypass:
        return []
    found = set(closable(db, tables))
    as_replica = catalog.may_silence_triggers(db)
    for table in _existing(db, tables):
        found.update(bypass.policies_needed(db, table))
        if fills:
            written = [target.new_column for target in tables[table]]
            found.update(bypass.triggers_needed(db, table, written, as_replica))
    return 2 * list(transactions(db, [each for each in found if fills or each.kind is Kind.POLICY]))


def transactions(db: Database, openings: Sequence[Opening]) -> Iterator[Sequence[Opening]]:
    """Each locks one table, and has as many of its triggers as the partitions leave time for."""
    sizes = footprint.relations(db, {each.table for each in openings})
    for (table, _), group in groupby(sorted(openings), lambda each: (each.table, each.kind)):
        step = max(1, footprint.RELATIONS_PER_TRANSACTION // (PARTS_PER_TRIGGER * sizes[table]))
        same = list(group)
        yield from (same[at : at + step] for at in range(0, len(same), step))


def _change(
    db: Database,
    playbook: Playbook,
    event: str,
    openings: Sequence[Opening],
    build: Callable[[Sequence[Opening]], list[str]],
) -> None:
    state_store.create(db)
    for some in transactions(db, openings):
        record = History(db, playbook).sql(event, {"objects": list(map(str, some))}, None)
        try:
            ddl.run(db, playbook, ddl.Transaction([some[0].table], [*build(some), *record]))
        except psycopg.errors.AmbiguousFunction as error:
            raise GateError(
                error.diag.message_primary or "",
                "In one transaction, drop that trigger and create it again as you mean it. Then "
                "run the command again.",
            ) from None


def _existing(db: Database, tables: Collection[Relation]) -> list[Relation]:
    """Without those that are gone or out of this role's reach, which the checks will report."""
    query = """SELECT has_schema_privilege(n.oid, 'USAGE') FROM pg_class c
        JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = $1 AND relname = $2"""
    return [table for table in dict.fromkeys(tables) if db.value(query, table.schema, table.name)]


def _trees(db: Database, tables: Collection[Relation]) -> set[Relation]:
    query = f"""SELECT nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE c.oid IN {TREE}"""
    return {Relation(*row) for table in _existing(db, tables) for row in db.rows(query, table.sql)}
