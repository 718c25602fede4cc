"""Reads a batch of rows by page range, without taking a row lock."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from aegis_migrate.ciphers.envelope import MAX_SEALED_BYTES
from aegis_migrate.ciphers.legacy import MAX_VALUE_BYTES
from aegis_migrate.database import catalog
from aegis_migrate.database.connection import READ_SETTINGS, Database, Row
from aegis_migrate.database.quoting import ROW, Relation
from aegis_migrate.engine.jobs import Job, Kind
from aegis_migrate.engine.queue import Chunk
from aegis_migrate.schema.target import Target

BATCH_BYTES = 4_000_000
_RECENT_BATCH_ROWS = 512
_PAST_THE_LAST_PAGE = 2**32 - 1
# Only a TID range scan returns rows in page order, which resuming relies on.
_IN_PAGE_ORDER = {
    "enable_tidscan": "on",
    "enable_seqscan": "off",
    "enable_indexscan": "off",
    "enable_bitmapscan": "off",
    "max_parallel_workers_per_gather": "0",
}


@dataclass(frozen=True)
class Batch:
    """Each row is: ctid, bytes so far, its key (for verify), then two values for each column."""

    chunk: Chunk
    rows: list[Row] = field(repr=False)
    is_last: bool

    @property
    def size(self) -> int:
        return int(self.rows[-1][1]) if self.rows else 0


def tid_text(tid: bytes) -> str:
    return f"({int.from_bytes(tid[:4], 'big')},{int.from_bytes(tid[4:], 'big')})"


class TableReader:
    def __init__(self, db: Database, job: Job, table: Relation, targets: Sequence[Target]) -> None:
        self._db = db
        self._key = catalog.row_key_sql(db, table)
        key = self._key if job.kind is Kind.VERIFY else "NULL::text"
        inner, outer, sizes = [f"{ROW}.ctid AS tid", f"{key} AS key"], [], []
        for number, target in enumerate(targets):
            source, copy = f"s{number}", f"c{number}"
            column = f"{ROW}.{job.source_column(target)}"
            if len(targets) > 1:
                column = f"CASE WHEN {job.pending(target)} THEN {column} END"
            inner.append(f"{column} AS {source}")
            sizes.append(f"coalesce(octet_length({column}), 0)")
            value = source if job.reads_new else _as_bytes(source, target)
            if job.kind is Kind.VERIFY and not job.alone:
                column = f"{ROW}.{job.written_column(target)}"
                inner.append(f"{column} AS {copy}")
                sizes.append(f"coalesce(octet_length({column}), 0)")
                outer += [value, _as_bytes(copy, target) if job.mirrored else copy]
            elif job.kind in (Kind.FILL, Kind.REBUILD):
                limit = MAX_SEALED_BYTES if job.reads_new else MAX_VALUE_BYTES
                fits = f"octet_length({source}) <= {limit}"
                outer += [f"CASE WHEN {fits} THEN {value} END"]
                outer += [f"CASE WHEN NOT {fits} THEN sha256({value}) END"]
            else:
                outer += [value, "NULL::bytea"]
        size = " + ".join(sizes)
        inner += [f"{size} AS size", f"sum({size}) OVER (ROWS UNBOUNDED PRECEDING) AS so_far"]
        # Large values stay TOAST pointers in the inner query; the outer fetches those that fit.
        self._select = (
            f"SELECT tid, so_far, key, {', '.join(outer)} FROM (SELECT {', '.join(inner)}"
        )
        self._pending = " OR ".join(job.pending(target) for target in targets)
        self._untried = " OR ".join(job.untried(target) for target in targets)

    def read(self, chunk: Chunk, after_tid: str, limit: int) -> Batch:
        settings = {**READ_SETTINGS, **_IN_PAGE_ORDER}
        # A frozen worker must not hold its table lock for long.
        settings["idle_in_transaction_session_timeout"] = settings["tcp_user_timeout"] = "10s"
        with self._db.transaction(undo=False, lock_timeout="2s", **settings):
            return self._read(chunk, after_tid, chunk.end_page, limit)

    def _read(
        self,
        chunk: Chunk,
        after_tid: str,
        end_page: int,
        limit: int,
        where: str = "true",
        marker: str = "",
    ) -> Batch:
        query = f"""{marker} {self._select} FROM ONLY {chunk.leaf.sql} AS {ROW}
            WHERE {ROW}.ctid > $1::tid AND {ROW}.ctid < $2::tid AND {where} AND ({self._pending})
            LIMIT $3) batch WHERE so_far - size < {BATCH_BYTES}"""
        rows = self._db.rows(query, after_tid, f"({end_page},0)", limit, binary=True)
        is_last = len(rows) < limit and (not rows or rows[-1][1] < BATCH_BYTES)
        return Batch(chunk, rows, is_last)

    def leftovers(self, chunk: Chunk, limit: int) -> list[tuple[Batch, str]]:
        """Rows still to do, wherever they lie by now: each as a batch of one, with its key."""
        select = self._select.replace("NULL::text AS key", f"{self._key} AS key", 1)
        query = f"""{select} FROM ONLY {chunk.leaf.sql} AS {ROW} WHERE {self._untried} LIMIT $1
            ) batch WHERE so_far - size < {BATCH_BYTES}"""
        with self._db.transaction(undo=False, lock_timeout="2s", **READ_SETTINGS):
            rows = self._db.rows(query, limit, binary=True)
        return [(Batch(chunk, [(*row[:2], None, *row[3:])], False), row[2]) for row in rows]

    @contextmanager
    def written_since(
        self, chunks: Iterable[Chunk], xid: str, marker: str = ""
    ) -> Iterator[Iterator[Batch]]:
        """Every row of these partitions written since `xid`, all in one snapshot."""
        settings = {**READ_SETTINGS, **_IN_PAGE_ORDER, "lock_timeout": "2s"}
        # The caller converts each batch while the transaction is open.
        settings["idle_in_transaction_session_timeout"] = "10min"
        with self._db.transaction(undo=False, isolation="REPEATABLE READ", **settings):
            now = int(self._db.value("SELECT pg_snapshot_xmax(pg_current_snapshot())::text"))
            # A frozen row keeps its xmin, whose age turns negative after 2^31 transactions.
            recent = f"age({ROW}.xmin) BETWEEN 0 AND age('{int(xid) % 2**32}'::xid)"
            if not 0 <= now - int(xid) < 2**30:  # too long ago, or in another cluster
                recent = "true"
            yield (batch for chunk in chunks for batch in self._all(chunk, recent, marker))

    def _all(self, chunk: Chunk, where: str, marker: str) -> Iterator[Batch]:
        after_tid = "(0,0)"
        while True:
            batch = self._read(
                chunk, after_tid, _PAST_THE_LAST_PAGE, _RECENT_BATCH_ROWS, where, marker
            )
            yield batch
            if batch.is_last:
                return
            after_tid = tid_text(batch.rows[-1][0])


def _as_bytes(value: str, target: Target) -> str:
    return value if target.column_type == "bytea" else f"convert_to({value}, getdatabaseencoding())"
