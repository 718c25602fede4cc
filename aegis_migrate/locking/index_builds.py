"""Builds an index concurrently, one partition at a time. Reads and writes pass throughout."""

import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from psycopg import errors

from aegis_migrate.database import catalog, indexes, row_security
from aegis_migrate.database.catalog import TREE, Leaf
from aegis_migrate.database.connection import Database, explain
from aegis_migrate.database.indexes import Index
from aegis_migrate.database.quoting import Relation, ident, shown
from aegis_migrate.errors import GateError, Stale
from aegis_migrate.locking import ddl, giving_way, replication_slots, waiting
from aegis_migrate.locking.blockers import SESSION_FACTS, Blocker
from aegis_migrate.locking.waiting import Obstacle
from aegis_migrate.playbook.model import Playbook

log = logging.getLogger(__name__)
T = TypeVar("T")

_MOST_INTERRUPTIONS = 10
_SAMPLE_PAGES = 1000
# Autovacuum has no role. It yields once we queue behind it.
_MAINTAINER = f"""SELECT a.pid IN (SELECT pid FROM pg_stat_progress_create_index),
        a.pid, {SESSION_FACTS}
    FROM pg_locks l JOIN pg_stat_activity a USING (pid)
    WHERE l.relation IN {TREE} AND l.mode = 'ShareUpdateExclusiveLock' AND a.usesysid IS NOT NULL
      AND a.datname = current_database() ORDER BY 1 DESC LIMIT 1"""
_INTERRUPTED = (errors.QueryCanceled, errors.DeadlockDetected, errors.LockNotAvailable)


@dataclass(frozen=True)
class Builder:
    db: Database
    playbook: Playbook
    table: Relation
    revision: int  # of the migration's state. If another command moves it, we raise Stale

    def build(self, index: Index) -> None:
        """Goes on from wherever an earlier build was stopped. May raise UniqueViolation."""
        leaves = catalog.leaves(self.db, self.table)
        for leaf in leaves:
            self._patiently(partial(self._build_leaf, index, leaf))
        if not indexes.stands(self.db, self.table, index):
            self._join(index, leaves)
        for statement in index.comment_sql(self.table):
            self.db.execute(statement)

    def analyze(self) -> None:
        """The planner passes over an index on an expression that it has no statistics for."""

        def run(marker: str) -> None:
            with self.db.transaction(lock_timeout="0"):
                self.db.execute(f"ANALYZE {marker} {self.table.sql}")

        self.scan(run)

    def scan(self, read: Callable[[str], T]) -> T:
        """Runs a long query, which must hold the comment that it is given."""

        def attempt() -> T:
            with giving_way.to_ddl(self.db) as marker:
                return read(marker)

        return self._patiently(attempt)

    def require_same_state(self) -> None:
        query = "SELECT revision FROM aegis_migrate.migrations WHERE name = $1"
        if self.db.value(query, self.playbook.name) != self.revision:
            raise Stale

    def _build_leaf(self, index: Index, leaf: Leaf) -> None:
        relation, name = leaf.relation, index.name_on(self.table, leaf)
        drop = f"DROP INDEX CONCURRENTLY IF EXISTS {ident(relation.schema, name)}"
        is_valid = indexes.validity(self.db, relation, name)
        if is_valid:
            return
        if is_valid is not None:
            log.info("Removing the half-built index %s.", shown(name))
            _yielding(self.db, drop)
        what, size = f"the index {shown(name)}", partial(self._size, index, leaf)
        replication_slots.wait_for_room(self.db, what, size, self.playbook.cutover.lock_wait)
        self.require_same_state()
        log.info("Building the index %s on %s.", shown(name), relation)
        try:
            _yielding(self.db, index.create_sql(relation, name, concurrently=True))
        except errors.UniqueViolation:
            _yielding(self.db, drop)  # an invalid index still slows writes, and may refuse some
            raise
        except errors.DuplicateTable:
            if indexes.validity(self.db, relation, name) is not None:
                raise Stale from None  # another host began it in the same instant
            raise GateError(
                f"The name {shown(name)}, which an index of {relation} needs, is taken.",
                "Rename what has it, and run the command again.",
            ) from None

    def _size(self, index: Index, leaf: Leaf) -> float:
        """From a sample. A row's header stands in for an entry's, and for the pages' free space."""
        share = min(1.0, _SAMPLE_PAGES / max(1, leaf.pages))
        with self.db.table_read():
            row_security.see_all_rows(self.db, leaf.relation)
            sampled: int = self.db.value(
                f"SELECT coalesce(sum(pg_column_size(ROW({', '.join(index.keys)}))), 0)"
                f" FROM ONLY {leaf.relation.sql} TABLESAMPLE SYSTEM ({100 * share})"
            )
        return sampled / share

    def _join(self, index: Index, leaves: list[Leaf]) -> None:
        """Makes the constraint, or the partitioned table's index, from those that are built."""
        db, table, statements = self.db, self.table, []
        for leaf in leaves if index.constraint else ():
            name = index.name_on(table, leaf)
            if not indexes.has_constraint(db, leaf.relation, name):
                add = f"ADD CONSTRAINT {ident(name)} UNIQUE USING INDEX {ident(name)}"
                statements.append(f"ALTER TABLE {leaf.relation.sql} {add}")
        # PostgreSQL would name the indexes in between after a column's private name.
        names = {**index.partition_names, str(table): index.name}
        for parent in catalog.partitioned_upwards(db, table):
            if (own := names.get(str(parent))) and indexes.validity(db, parent, own) is None:
                add = f"ALTER TABLE {parent.sql} ADD CONSTRAINT {ident(own)} {index.constraint}"
                statements.append(add if index.constraint else index.create_sql(parent, own))

        def recheck() -> None:
            """A partition with no index of its own would be indexed under the exclusive lock."""
            if indexes.stands(db, table, index) or not all(
                indexes.validity(db, leaf.relation, index.name_on(table, leaf))
                for leaf in catalog.leaves(db, table)
            ):
                raise Stale

        ddl.run(db, self.playbook, ddl.Transaction([table], statements, self.revision, recheck))

    def _patiently(self, action: Callable[[], T]) -> T:
        """Waits outside the lock's queue, where we would make another host's build give way."""
        report = partial(waiting.show_in_status, self.db, self.playbook.name)
        for _ in range(_MOST_INTERRUPTIONS):
            waiting.until_clear(self._maintainer, self.playbook.cutover.lock_wait, report)
            self.require_same_state()
            try:
                return action()
            except _INTERRUPTED as error:
                last = explain(error).cause
                time.sleep(random.uniform(0.1, 0.5))
        raise GateError(
            f"Indexing {self.table} was interrupted {_MOST_INTERRUPTIONS} times. {last}",
            "A build gives way to other DDL and to vacuums, and anyone may cancel it. Run the "
            "command again when the table is left alone for one whole build.",
        )

    def _maintainer(self) -> Obstacle | None:
        for is_building, *facts in self.db.rows(_MAINTAINER, self.table.sql):
            what = "an index build" if is_building else "maintenance"
            return Obstacle(
                f"{what} on {self.table}, by {Blocker(*facts)}",
                "Let it end, and run the command again.",
                facts[0],
                ends_by_itself=is_building,
            )
        return None


def _yielding(db: Database, statement: str) -> None:
    with giving_way.to_ddl(db) as marker:
        db.execute_alone(statement.replace(" ", f" {marker} ", 1))
