"""After the drop: rewrites each table, since DROP COLUMN leaves the old ciphertext in its files."""

import logging
import time
from dataclasses import dataclass, replace
from typing import Any

import psycopg

from aegis_migrate.checks import drift, finding
from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database, is_contention
from aegis_migrate.database.quoting import ROW, Relation
from aegis_migrate.errors import AegisMigrateError, GateError, Superseded
from aegis_migrate.locking import ddl, replication_slots
from aegis_migrate.locking.waiting import Obstacle, Pace, until_clear
from aegis_migrate.migration import prechecks
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.reclaim import repack, statistics
from aegis_migrate.schema import state_store
from aegis_migrate.schema.facts import RECLAIMED, Reclaimed
from aegis_migrate.schema.history import History
from aegis_migrate.schema.resolve import resolve
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import by_table

log = logging.getLogger(__name__)

_SAMPLE_BYTES = 32 << 20
_REPACK_WAL = 2  # times the new files: it logs each row, and then each page for its hint bits
# A logical slot that is being read moves on about every 15 seconds.
_SNAPSHOT_WAIT_SECONDS = 40


@dataclass(frozen=True)
class Rewrite:
    """Of one table, or one partition."""

    relation: Relation
    bytes_now: int
    bytes_after: int  # so much disk must be free during the rewrite
    seconds: float | None  # None if no sample could be copied
    offline_because: str | None  # why pg_repack can't do it

    @property
    def statement(self) -> str:
        if self.offline_because:
            return f"VACUUM (FULL) {self.relation.sql}"
        return repack.shown(self.relation)


@dataclass(frozen=True)
class Plan:
    state: State
    rewrites: list[Rewrite]
    has_statistics: bool  # the statistics catalogs may hold old values
    clears_statistics: bool  # and this role may rewrite them

    @property
    def offline(self) -> list[Rewrite]:
        return [each for each in self.rewrites if each.offline_because]

    def refuse_offline(self, command_that_accepts_it: str) -> None:
        for each in self.offline:
            raise GateError(
                f"{each.relation} can't be rewritten online: {each.offline_because}.",
                "Nothing was changed. Mend that, or accept the lock with "
                f"`{command_that_accepts_it}`.",
            )


def is_done(state: State) -> bool:
    return _progress(state).are_statistics_clear


def _progress(state: State) -> Reclaimed:
    stored = state.fact(RECLAIMED)
    return stored if stored.epoch == state.epoch else Reclaimed(state.epoch)


def _remember(db: Database, state: State, **progress: Any) -> None:
    state_store.remember(db, state, RECLAIMED.to(replace(_progress(state), **progress)))


def _load_state(db: Database, playbook: Playbook) -> State:
    """Without the tables that are gone and no longer in the playbook."""
    state = state_store.load(db, playbook.name)
    return replace(state, targets=tuple(resolve(db, playbook, state)))


def plan(db: Database, playbook: Playbook) -> Plan:
    state = _load_state(db, playbook)
    prechecks.require_phase(state, 5, "reclaim")
    done = _progress(state).tables
    lost = [each for t in state.targets for each in drift.missing_parts(db, state, t)]
    finding.enforce(lost, 5)
    missing = repack.missing(db)
    planned = []
    for table in by_table(state.targets):
        for leaf in catalog.leaves(db, table):
            had_the_column, is_ours, size = db.rows(
                """SELECT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attisdropped),
                    pg_has_role(relowner, 'USAGE'), pg_total_relation_size(oid)
                FROM pg_class c WHERE oid = $1::regclass""",
                leaf.relation.sql,
            )[0]
            if str(leaf.relation) in done or not had_the_column:
                continue
            if not is_ours:
                raise GateError(
                    f"Only its owner can rewrite {leaf.relation}.", "Connect as that role."
                )
            obstacle = repack.obstacle(db, leaf.relation, missing)
            planned.append(Rewrite(leaf.relation, size, *_measure(db, leaf, size), obstacle))
    has_statistics = not statistics_are_clear(db, state)
    return Plan(state, planned, has_statistics, has_statistics and statistics.may_rewrite(db))


def not_rewritten(db: Database, state: State) -> list[tuple[Relation, Relation]]:
    """Each table with each of its partitions that `reclaim` has yet to rewrite."""
    had_it = "SELECT EXISTS (SELECT FROM pg_attribute WHERE attrelid = $1::oid AND attisdropped)"
    return [
        (table, leaf.relation)
        for table in by_table(state.targets)
        if db.has_relation(table.schema, table.name)
        for leaf in catalog.leaves(db, table)
        if str(leaf.relation) not in _progress(state).tables and db.value(had_it, leaf.oid)
    ]


def _measure(db: Database, leaf: catalog.Leaf, size: int) -> tuple[int, float | None]:
    """Copies and indexes a sample, in temporary tables that are rolled back, and scales it up."""
    table = leaf.relation.sql
    share = min(1.0, max(_SAMPLE_BYTES / max(1, size), 8 / max(1, leaf.pages)))
    try:
        with db.transaction(undo=True, row_security="off"):
            like = f"LIKE {table} INCLUDING STORAGE"
            db.execute(f"CREATE TEMP TABLE aegis_sample ({like})")
            db.execute(f"CREATE TEMP TABLE aegis_indexed ({like} INCLUDING INDEXES)")
            seconds = _timed(
                db,
                f"INSERT INTO pg_temp.aegis_sample SELECT * FROM ONLY {table} AS {ROW}"
                f" TABLESAMPLE SYSTEM ({100 * share})",
            )
            db.execute("INSERT INTO pg_temp.aegis_indexed TABLE pg_temp.aegis_sample")
            seconds += _timed(db, "REINDEX TABLE pg_temp.aegis_indexed")
            sampled = db.value("SELECT pg_total_relation_size('pg_temp.aegis_indexed')")
    except psycopg.errors.InsufficientPrivilege:
        return size, None
    return min(size, round(sampled / share)), seconds / share


def _timed(db: Database, statement: str) -> float:
    began = time.monotonic()
    db.execute(statement)
    return time.monotonic() - began


def run(db: Database, playbook: Playbook, planned: Plan) -> tuple[int, State]:
    """One table at a time, each remembered when done. Returns the bytes freed and the state."""
    state, freed = planned.state, 0
    done = _progress(state).tables
    for rewrite in planned.rewrites:
        state = _load_state(db, playbook)
        if state.epoch != planned.state.epoch:
            raise Superseded("Another command rolled the drop back.", "This one has stopped.")
        _wait_for_slots(db, playbook, rewrite)
        relation, began = rewrite.relation, time.monotonic()
        method = "VACUUM FULL" if rewrite.offline_because else "pg_repack"
        log.info("Rewriting %s with %s.", relation, method)
        file = _file(db, relation)
        said = (_vacuum_full if rewrite.offline_because else repack.run)(db, playbook, relation)
        # Both tools skip a table with a mere warning, so only a new file proves anything.
        if _file(db, relation) == file:
            raise AegisMigrateError(
                f"{method} did not rewrite {relation}. {said}".strip(),
                "The table is as it was. Run the command again when that is mended.",
            )
        size = db.value("SELECT pg_total_relation_size($1::regclass)", relation.sql)
        freed += max(0, rewrite.bytes_now - size)
        done.append(str(relation))
        _remember(db, state, tables=done)
        History(db, playbook).record(
            "reclaim",
            rewrite.statement,
            table=str(relation),
            method=method,
            bytes_before=rewrite.bytes_now,
            bytes_after=size,
            seconds=round(time.monotonic() - began, 1),
        )
    return freed, state


def _wait_for_slots(db: Database, playbook: Playbook, rewrite: Rewrite) -> None:
    wal_bytes = rewrite.bytes_after * (1 if rewrite.offline_because else _REPACK_WAL)
    what = f"rewriting {rewrite.relation}"
    replication_slots.wait_for_room(db, what, lambda: wal_bytes, playbook.cutover.lock_wait)


def statistics_are_clear(db: Database, state: State) -> bool:
    """Also true once someone else has rewritten the catalogs that an earlier run left to them."""
    progress = _progress(state)
    if progress.are_statistics_clear or not state.targets:
        return True
    left = progress.statistics_files
    return bool(left) and not set(left or ()) & set(statistics.files(db))


def clear_statistics(db: Database, playbook: Playbook, state: State) -> bool:
    """False if this role may not. It raises NotCleared if a snapshot or a lock is in the way."""
    cutover = playbook.cutover
    if not statistics_are_clear(db, state):
        drop = statistics.last_drop(db, list(by_table(state.targets)))
        statistics.wait_until_removable(db, drop, min(cutover.lock_wait, _SNAPSHOT_WAIT_SECONDS))
        if not statistics.may_rewrite(db):
            # No snapshot keeps the old rows any more, so a new file will prove them gone.
            left = _progress(state).statistics_files or statistics.files(db)
            _remember(db, state, statistics_files=left)
            return False
        log.info("Rewriting the statistics catalogs.")
        statistics.rewrite(db, drop, cutover.lock_timeout)
        History(db, playbook).record("reclaim statistics", statistics.SCRIPT)
    _remember(db, state, are_statistics_clear=True)
    return True


def _file(db: Database, relation: Relation) -> int:
    return int(db.value("SELECT pg_relation_filenode($1::regclass)", relation.sql))


def _vacuum_full(db: Database, playbook: Playbook, relation: Relation) -> str:
    def attempt() -> Obstacle | None:
        # Makes autovacuum yield, and waits for a long transaction, naming it.
        ddl.run(db, playbook, ddl.Transaction([relation]))
        try:
            db.execute_alone(f"VACUUM (FULL) {relation.sql}", lock_timeout=timeout)
            return None
        except psycopg.Error as error:
            if not is_contention(error) or isinstance(error, psycopg.errors.QueryCanceled):
                raise
        remedy = "The table is as it was. Run the command again at a quieter time."
        return Obstacle(f"a lock on {relation}", remedy)

    pause = max(0.25, playbook.cutover.lock_timeout)
    timeout = str(max(1, round(playbook.cutover.lock_timeout * 1000)))
    until_clear(attempt, playbook.cutover.lock_wait, pace=Pace(pause, pause))
    return ""
