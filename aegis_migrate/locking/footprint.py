"""What DDL costs under its exclusive lock: time, and slots in the server's shared lock table.

Both grow with the partitions, since PostgreSQL repeats each statement for each of them. So a
step is cut into parts, none of which has more than a few statements on one column.
"""

import time
from collections.abc import Collection

import psycopg

from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation

# Parts share a transaction up to this sum of their tables and partitions: about 100 ms of DDL.
RELATIONS_PER_TRANSACTION = 600
# The longest part replaces a column and its trigger. It takes as long as this many ADD COLUMNs.
LONGEST_PART = 4.5
# A relation, and the trigger, CHECK and NOT NULL constraint that `drop` removes from it.
SLOTS_PER_RELATION = 4
# The rest of the lock table is left to the application.
OUR_SHARE_OF_SLOTS = 0.75

_PROBE_PARTITIONS = 40
_USUAL_ADD_COLUMN_SECONDS = 60e-6
# pg_partition_tree() would lock every partition.
_RELATIONS = """WITH RECURSIVE tree (n, oid) AS (
        SELECT n, to_regclass(name)::oid FROM unnest($1::text[]) WITH ORDINALITY given (name, n)
        UNION ALL SELECT n, inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.oid)
    SELECT count(*) FROM tree GROUP BY n ORDER BY n"""


def relations(db: Database, tables: Collection[Relation]) -> dict[Relation, int]:
    """For each table, how many relations its lock covers: itself and its partitions."""
    counts = db.column(_RELATIONS, [table.sql for table in tables])
    return dict(zip(tables, counts, strict=True))


def lock_table_size(db: Database) -> tuple[int, int]:
    """The processes that the lock table is sized for, and the slots that it has for each."""
    processes, slots_each = db.rows(
        """SELECT sum(setting::int)::int, current_setting('max_locks_per_transaction')::int
        FROM pg_settings WHERE name IN ('max_connections', 'max_prepared_transactions',
            'autovacuum_max_workers', 'max_worker_processes', 'max_wal_senders')"""
    )[0]
    return processes, slots_each


def hold_seconds(db: Database, relation_count: int) -> float:
    """How long the longest part takes on so many relations. Many are timed on this server."""
    each = _time_add_column(db) if relation_count > 100 else _USUAL_ADD_COLUMN_SECONDS
    return LONGEST_PART * relation_count * each


def _time_add_column(db: Database) -> float:
    """For one partition, on a temporary table that is rolled back."""
    create = ["CREATE TEMP TABLE aegis_probe (id int, value bytea) PARTITION BY LIST (id)"]
    create += [
        f"CREATE TEMP TABLE aegis_probe_{n} PARTITION OF pg_temp.aegis_probe FOR VALUES IN ({n})"
        for n in range(_PROBE_PARTITIONS)
    ]
    timings = []
    try:
        with db.transaction(undo=True):
            db.execute(";".join(create))
            for n in range(3):
                timings.append(
                    _seconds(db, f"ALTER TABLE pg_temp.aegis_probe ADD COLUMN c{n} bytea")
                    - _seconds(db, "SELECT")
                )
    except (psycopg.errors.InsufficientPrivilege, psycopg.errors.ReadOnlySqlTransaction):
        return _USUAL_ADD_COLUMN_SECONDS
    return max(sorted(timings)[1] / _PROBE_PARTITIONS, _USUAL_ADD_COLUMN_SECONDS / 2)


def _seconds(db: Database, statement: str) -> float:
    began = time.monotonic()
    db.execute(statement)
    return time.monotonic() - began
