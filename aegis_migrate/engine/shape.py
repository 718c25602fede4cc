"""The facts about a table and its server that decide what filling a column of it costs."""

from collections.abc import Sequence
from dataclasses import dataclass

from aegis_migrate.database import row_security
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation

PAGE_BYTES = 8192
ROOM_ON_A_PAGE = PAGE_BYTES - 24
_SAMPLE_PAGES = 1000

_SERVER = """SELECT pg_size_bytes(current_setting('max_wal_size')),
    pg_size_bytes(current_setting('wal_segment_size')),
    current_setting('checkpoint_completion_target')::float8,
    extract(epoch FROM current_setting('checkpoint_timeout')::interval)::float8,
    current_setting('full_page_writes')::bool,
    current_setting('data_checksums') = 'on' OR current_setting('wal_log_hints')::bool,
    current_setting('wal_compression') <> 'off', current_setting('wal_level') = 'logical'"""
_LEAVES = f"""SELECT oid, pg_relation_size(oid) / {PAGE_BYTES}, coalesce((
        SELECT option_value::int FROM pg_options_to_table(reloptions)
        WHERE option_name = 'fillfactor'), 100)
    FROM pg_class WHERE oid IN {TREE} AND relkind = 'r' ORDER BY 2 DESC NULLS LAST"""
_FULL_IDENTITY = f"""SELECT coalesce(sum(pg_relation_size(oid)
        + coalesce(pg_relation_size(nullif(reltoastrelid, 0)), 0)), 0)::int8
    FROM pg_class WHERE oid IN {TREE} AND relkind = 'r' AND relreplident = 'f'"""
# A BRIN index has no entry for each row. An index without statistics counts as scattered.
_INDEXES = f"""SELECT pg_relation_size(i.indexrelid) / {PAGE_BYTES},
        CASE WHEN m.amname = 'btree' THEN 1 - coalesce(s.correlation, 0) ^ 2 ELSE 1 END::float8,
        CASE WHEN m.amname = 'btree' AND i.indnkeyatts = 1 AND s.n_distinct > 0
            THEN s.n_distinct::float8 END,
        CASE WHEN i.indpred IS NOT NULL AND x.reltuples >= 0 AND t.reltuples > 0
            THEN least(1, x.reltuples / t.reltuples) ELSE 1 END::float8,
        EXISTS (SELECT FROM pg_attribute w WHERE w.attrelid = t.oid AND w.attname = ANY ($2)
            AND (w.attnum = ANY (i.indkey) OR EXISTS (
                SELECT FROM pg_depend d WHERE d.classid = 'pg_class'::regclass
                  AND d.objid = i.indexrelid AND d.refobjid = t.oid AND d.refobjsubid = w.attnum)))
    FROM pg_index i JOIN pg_class x ON x.oid = i.indexrelid JOIN pg_am m ON m.oid = x.relam
    JOIN pg_class t ON t.oid = i.indrelid JOIN pg_namespace n ON n.oid = t.relnamespace
    LEFT JOIN pg_attribute a ON a.attrelid = t.oid AND a.attnum = i.indkey[0]
    LEFT JOIN LATERAL (SELECT correlation, n_distinct FROM pg_stats WHERE schemaname = n.nspname
        AND tablename = t.relname AND attname = a.attname AND NOT inherited LIMIT 1) s ON true
    WHERE i.indrelid = $1::int8::oid AND i.indisready AND m.amname <> 'brin'"""


@dataclass(frozen=True)
class WalSettings:
    max_wal_size: int
    segment_size: int
    completion_target: float
    checkpoint_timeout: float
    logs_pages: bool  # full_page_writes
    logs_hints: bool  # with checksums, even setting a hint bit logs the page
    compresses: bool
    is_logical: bool

    @property
    def checkpoint_bytes(self) -> float:
        """The WAL from one checkpoint to the next: CalculateCheckpointSegments in xlog.c."""
        segments = self.max_wal_size // self.segment_size // (1 + self.completion_target)
        return max(1, segments) * self.segment_size


@dataclass(frozen=True)
class Index:
    pages: float
    scatter: float  # 0 if its order is the table's, and 1 if the two are unrelated
    distinct_keys: float | None  # if there are few, new entries go to only that many places
    share_of_rows: float  # below 1 for a partial index
    has_written_column: bool


@dataclass(frozen=True)
class Shape:
    """The indexes are those of the largest partition, which stands for all."""

    rows: float
    pages: int
    largest_leaf_pages: int
    fillfactor: int
    indexes: tuple[Index, ...]
    wal: WalSettings
    full_identity_bytes: int  # the partitions with REPLICA IDENTITY FULL, with their TOAST tables

    @property
    def row_bytes(self) -> float:
        """A row's share of its page, with its header and its line pointer."""
        return self.pages * ROOM_ON_A_PAGE * self.fillfactor / 100 / max(1, self.rows)

    @property
    def allows_hot(self) -> bool:
        return not any(index.has_written_column for index in self.indexes)


def read(db: Database, table: Relation, written: Sequence[str], rows: float | None = None) -> Shape:
    """Call it in a transaction with a lock timeout. Without `rows`, it counts a sample."""
    leaves = db.rows(_LEAVES, table.sql) or [(0, 0, 100)]
    largest, largest_pages, fillfactor = leaves[0]
    pages = sum(leaf_pages or 0 for _, leaf_pages, _ in leaves)
    if rows is None:
        share = min(1.0, _SAMPLE_PAGES / max(1, pages))
        sample = f"SELECT count(*) FROM {table.sql} TABLESAMPLE SYSTEM ({100 * share})"
        with db.table_read():
            row_security.see_all_rows(db, table)
            rows = db.value(sample) / share
    found = db.rows(_INDEXES, largest, list(written))
    indexes = tuple(Index(*row) for row in found if row[0] is not None)
    settings = WalSettings(*db.rows(_SERVER)[0])
    full = db.value(_FULL_IDENTITY, table.sql)
    return Shape(rows, pages, largest_pages or 0, fillfactor, indexes, settings, full)
