"""Builds an index concurrently, one partition at a time. Reads and writes pass throughout."""

import logging
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from psycopg import errors
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from aegis_migrate.database import catalog, indexes
from aegis_migrate.database.catalog import TREE, Leaf
from aegis_migrate.database.connection import Database, Unreachable
from aegis_migrate.database.indexes import Index
from aegis_migrate.database.quoting import Relation, ident, shown
from aegis_migrate.errors import GateError, Stale
from aegis_migrate.locking import ddl, giving_way, waiting
from aegis_migrate.locking.blockers import SESSION_FACTS, Blocker
from aegis_migrate.locking.waiting import Obstacle
from aegis_migrate.playbook.model import Playbook

log = logging.getLogger(__name__)
T = TypeVar("T")

_MOST_INTERRUPTIONS = 10
# A concurrent build is no transaction, so SET LOCAL can't reach it. With the second setting, the
# server ends the build of a client that was killed, and that can't give way.
_OPTIONS = "-c lock_timeout=0 -c client_connection_check_interval=100"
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
        with _for_long_statements(self.db) as own:
            for leaf in leaves:
                self._patiently(partial(self._build_leaf, own, index, leaf))
        if not indexes.stands(self.db, self.table, index):
            self._join(index, leaves)
        for statement in index.comment_sql(self.table):
            self.db.execute(statement)

    def analyze(self) -> None:
        """The planner passes over an index on an expression that it has no statistics for."""
        with _for_long_statements(self.db) as own:
            self._patiently(lambda: _yielding(own, f"ANALYZE {self.table.sql}"))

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

    def _build_leaf(self, own: Database, index: Index, leaf: Leaf) -> None:
        relation, name = leaf.relation, index.name_on(self.table, leaf)
        drop = f"DROP INDEX CONCURRENTLY IF EXISTS {ident(relation.schema, name)}"
        is_valid = indexes.validity(self.db, relation, name)
        if is_valid:
            return
        if is_valid is not None:
            log.info("Removing the half-built index %s.", shown(name))
            _yielding(own, drop)
        log.info("Building the index %s on %s.", shown(name), relation)
        try:
            _yielding(own, index.create_sql(relation, name, concurrently=True))
        except errors.UniqueViolation:
            _yielding(own, drop)  # an invalid index still slows writes, and may refuse some
            raise
        except errors.DuplicateTable:
            if indexes.validity(self.db, relation, name) is not None:
                raise Stale from None  # another host began it in the same instant
            raise GateError(
                f"The name {shown(name)}, which an index of {relation} needs, is taken.",
                "Rename what has it, and run the command again.",
            ) from None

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
            except _INTERRUPTED:
                time.sleep(random.uniform(0.1, 0.5))
        raise GateError(
            f"Indexing {self.table} gave way to other DDL or a vacuum {_MOST_INTERRUPTIONS} times.",
            "Run the command again when the table is left alone for one whole build.",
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
        db.execute(statement.replace(" ", f" {marker} ", 1))


@contextmanager
def _for_long_statements(db: Database) -> Iterator[Database]:
    """Start-up options are not session state. A pooler refuses them, and then we do without."""
    given = conninfo_to_dict(db.dsn).get("options") or os.environ.get("PGOPTIONS", "")
    with Database(make_conninfo(db.dsn, options=f"{given} {_OPTIONS}".strip())) as own:
        try:
            chosen = own if own.connection else db
        except Unreachable:
            chosen = db
        yield chosen
