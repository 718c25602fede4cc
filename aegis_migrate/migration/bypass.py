"""`bypass = "owner"`: opens a way past row security or triggers for some work, and closes it after.

Commands don't count who needs the way. Each closes it unless another is plainly at work. One that
finds it closed fails safely, opens it again and repeats its work.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Self, TypeVar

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
Needed = Callable[[], list[Opening]]  # what is not open yet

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


class Bypass:
    """A context around a command or a job. It closes what is open when that ends, or fails.

    That includes what a killed command left. To open it and to close it each take a table's
    ACCESS EXCLUSIVE lock, within the budget of any other DDL, and outside the list of steps.
    """

    def __init__(
        self,
        db: Database,
        playbook: Playbook,
        tables: Collection[Relation],
        closes: Collection[Kind] = tuple(Kind),
    ) -> None:
        self._db, self._playbook, self._tables, self._closes = db, playbook, tables, closes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            self._retried(self._close_unused)
        elif self._playbook.backfill.bypass:
            self._db.close()  # it may be in the middle of a statement
            try:
                self._close_unused()
            except (AegisMigrateError, psycopg.Error):  # it must not hide the first failure
                log.warning("The bypass may still be open. %s", REPAIR)

    def past_row_security(self, action: Callable[[], T]) -> T:
        """Runs an action that is safe to repeat."""
        explained = partial(self._naming_row_security, action)
        if not self._playbook.backfill.bypass:
            return explained()
        return self._kept_open(Kind.POLICY, self._policies_needed, explained)

    def past_triggers(self, written: Mapping[Relation, list[str]], action: Callable[[], T]) -> T:
        """The same, for workers that write these columns."""
        return self._kept_open(Kind.TRIGGER, partial(self._triggers_needed, written), action)

    def _naming_row_security(self, action: Callable[[], T]) -> T:
        try:
            return action()
        except psycopg.errors.InsufficientPrivilege:
            for table in self._existing:
                finding.enforce(worker_access.row_security(self._db, self._playbook, table), 5)
            raise

    def _policies_needed(self) -> list[Opening]:
        return [each for t in self._existing for each in bypass.policies_needed(self._db, t)]

    def _triggers_needed(self, written: Mapping[Relation, list[str]]) -> list[Opening]:
        as_replica = catalog.may_silence_triggers(self._db)
        found = [
            each
            for table, columns in written.items()
            for each in bypass.triggers_needed(self._db, table, columns, as_replica)
        ]
        finding.enforce(worker_access.irreplaceable(self._db, found), 5)
        return found

    def _kept_open(self, kind: Kind, needed: Needed, action: Callable[[], T]) -> T:
        while True:
            seen = self._retried(partial(self._open, kind, needed))
            try:
                return action()
            except Superseded:  # such as by a rollback, which closed the bypass for good
                raise
            except (psycopg.Error, AegisMigrateError):
                if self._retried(partial(self._stamps, kind)) == seen:
                    raise
                log.info("A %s was changed meanwhile. Looking again.", kind)

    def _open(self, kind: Kind, needed: Needed) -> set[str]:
        """Gives the stamps of the triggers or policies, once all that is needed is open."""
        for _attempt in range(_ATTEMPTS_TO_OPEN):
            seen = self._stamps(kind)
            if not (openings := needed()):
                return seen
            log.info("Opening the bypass: %s.", bypass.listed(openings))
            _change(self._db, self._playbook, "bypass opened", openings, bypass.open_sql)
        raise GateError(
            f"Something keeps changing {bypass.listed(openings)}.",
            "Run the command again when the table's schema is left alone.",
        )

    def _close_unused(self) -> None:
        db = self._db
        if found := [each for each in closable(db, self._tables) if each.kind in self._closes]:
            busy = tables_in_use(db)
            close(db, self._playbook, [each for each in found if each.table not in busy])
            if any(each.table in busy for each in found):
                log.info(
                    "Another command is at work, and will close the bypass when it ends. If that "
                    "one was killed, %s",
                    REPAIR,
                )

    def _stamps(self, kind: Kind) -> set[str]:
        return {each for t in self._existing for each in bypass.stamps(self._db, t, kind)}

    def _retried(self, action: Callable[[], T]) -> T:
        return state_store.retry(self._db, self._playbook.name, lambda _: action())

    @property
    def _existing(self) -> list[Relation]:
        return _existing(self._db, self._tables)


def around_command(session: Session, action: Callable[[], T], reads_rows: bool = True) -> T:
    """Runs a command's work with `session.retry`, past row security if the playbook asks that."""
    tables = by_table((*session.targets, *session.state.born))
    with Bypass(session.db, session.playbook, tables) as way:
        work = partial(session.retry, action)
        return way.past_row_security(work) if reads_rows else work()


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
    with Bypass(db, playbook, written, closes=[Kind.TRIGGER]) as way:
        return way.past_triggers(written, partial(_unless_rolled_back, db, state, run))


def _unless_rolled_back(db: Database, state: State, run: Callable[[], T]) -> T:
    """A rollback closes the bypass, which can fail a last batch before its worker stops."""
    try:
        return run()
    except (psycopg.Error, AegisMigrateError):
        if state_store.retry(db, state.name, lambda now: now.epoch) != state.epoch:
            raise Stale from None
        raise


def open_on(db: Database, tables: Collection[Relation]) -> list[Opening]:
    """What is open on these tables, or on a table in no migration, such as a detached partition."""
    found = bypass.in_place(db)
    if not found:
        return []
    migrated = [t.table for state in state_store.load_parts(db) for t in state.targets]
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
        tables = _trees(db, by_table((*state.targets, *state.born)))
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
