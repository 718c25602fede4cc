"""Reads a batch of rows by page range, without taking a row lock."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain

from aegis_migrate.database import catalog, row_security
from aegis_migrate.database.connection import READ_SETTINGS, Database, Row
from aegis_migrate.database.quoting import ROW, Relation, literal
from aegis_migrate.engine.convert import Values
from aegis_migrate.engine.job import Job, Side
from aegis_migrate.engine.queue import Chunk
from aegis_migrate.locking.retries import LOCK_TIMEOUT
from aegis_migrate.schema.target import Target, plain_columns, text_settings

BATCH_BYTES = 4_000_000
_RECENT_BATCH_ROWS = 512
_PAST_THE_LAST_PAGE = 2**32 - 1
# Only a TID range scan returns rows in page order, which resuming relies on.
_IN_PAGE_ORDER = {
    "lock_timeout": LOCK_TIMEOUT,
    "enable_tidscan": "on",
    "enable_seqscan": "off",
    "enable_indexscan": "off",
    "enable_bitmapscan": "off",
    "max_parallel_workers_per_gather": "0",
}


@dataclass(frozen=True)
class Rows:
    """Rows of one table as parallel arrays, with an item for each row."""

    tids: Sequence[bytes] = ()
    keys: Sequence[str | None] = ()  # as WHERE clauses, if the job asks for them
    values: Sequence[Values] = field(default=(), repr=False)  # one for each target

    def __len__(self) -> int:
        return len(self.tids)

    def part(self, start: int, end: int) -> "Rows":
        values = [Values(*(array[start:end] for array in each)) for each in self.values]
        return Rows(self.tids[start:end], self.keys[start:end], values)

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        parts = [part for part in parts if part]
        values = [
            Values(*(list(chain(*arrays)) for arrays in zip(*of_target, strict=True)))
            for of_target in zip(*(part.values for part in parts), strict=True)
        ]
        tids, keys = chain(*(part.tids for part in parts)), chain(*(part.keys for part in parts))
        return Rows(list(tids), list(keys), values)


@dataclass(frozen=True)
class Batch:
    chunk: Chunk
    rows: Rows = Rows()
    size: int = 0  # in bytes
    is_last: bool = True

    @property
    def last_tid(self) -> str | None:
        return tid_text(self.rows.tids[-1]) if self.rows else None


def tid_text(tid: bytes) -> str:
    return f"({int.from_bytes(tid[:4], 'big')},{int.from_bytes(tid[4:], 'big')})"


class TableReader:
    def __init__(self, db: Database, job: Job, table: Relation, targets: Sequence[Target]) -> None:
        self._db = db
        self._key = catalog.row_key_sql(db, table, plain_columns(targets, table))
        self._text = text_settings(targets)
        self._has_row_security = row_security.binds_in_tree(db, table)
        self._reject_key = job.reject_key(self._key)
        self._fields: list[list[str]] = []  # for each target, the fields of Values that are fetched
        inner, outer, sizes = [f"{ROW}.ctid AS tid"], list[str](), []
        for number, target in enumerate(targets):
            read = {f"t{number}_{n}": sql for n, sql in enumerate(job.columns_read(target))}
            inner += [f"{sql} AS {alias}" for alias, sql in read.items()]
            sizes += [f"coalesce(octet_length({sql}), 0)" for sql in read.values()]
            fetched = job.fetched(target, list(read))
            if target.source.other_columns and Side.LEGACY in (job.source, job.destination):
                inner.append(f"{target.source.tenant_bytes()} AS tenant{number}")
                fetched["tenants"] = f"tenant{number}"
            if job.reads_plaintext(target):
                inner.append(f"{job.digest(target)} AS version{number}")
                fetched["versions"] = f"version{number}"
            self._fields.append(list(fetched))
            outer += fetched.values()
        size = " + ".join(sizes)
        inner += [f"{size} AS size", f"sum({size}) OVER (ROWS UNBOUNDED PRECEDING) AS so_far"]
        self._inner, self._outer = ", ".join(inner), ", ".join(outer)
        self._pending = " OR ".join(job.pending(target) for target in targets)
        self._untried = " OR ".join(job.untried(target) for target in targets)

    def read(self, chunk: Chunk, after_tid: str, limit: int) -> Batch:
        settings = _IN_PAGE_ORDER | self._text
        # A frozen worker must not hold its table lock for long, and no batch goes to a temp file.
        settings |= {"lock_timeout": LOCK_TIMEOUT, "tcp_user_timeout": "10s", "work_mem": "64MB"}
        query = self._range_query(chunk, after_tid, chunk.end_page, limit)
        before = row_security.see_all_rows_sql(chunk.leaf) if self._has_row_security else ""
        return self._batch(chunk, self._db.read_at_once(query, before, **settings), limit)

    def _range_query(
        self, chunk: Chunk, after_tid: str, end_page: int, limit: int, where: str = "true"
    ) -> str:
        in_range = f"{ROW}.ctid > {literal(after_tid)} AND {ROW}.ctid < '({end_page},0)'"
        where = f"{in_range} AND {where} AND ({self._pending})"
        return self._query(chunk, self._reject_key, where, limit)

    def _batch(self, chunk: Chunk, found: list[Row], limit: int) -> Batch:
        rows, size = self._transpose(found)
        return Batch(chunk, rows, size, is_last=len(rows) < limit and size < BATCH_BYTES)

    def _query(self, chunk: Chunk, key: str, where: str, limit: int) -> str:
        # Large values stay TOAST pointers in the inner query; the outer fetches those that fit.
        return f"""SELECT tid, so_far, key, {self._outer} FROM (
            SELECT {key} AS key, {self._inner} FROM ONLY {chunk.leaf.sql} AS {ROW}
            WHERE {where} LIMIT {limit}) batch WHERE so_far - size < {BATCH_BYTES}"""

    def _transpose(self, found: list[Row]) -> tuple[Rows, int]:
        """The rows that `_query` gave, and their size."""
        if not found:
            return Rows(), 0
        tids, bytes_so_far, keys, *fetched = zip(*found, strict=True)
        arrays = iter(fetched)
        values = [Values(**{name: next(arrays) for name in names}) for names in self._fields]
        return Rows(tids, keys, values), int(bytes_so_far[-1])

    def leftovers(self, chunk: Chunk, limit: int) -> Iterator[tuple[Batch, str]]:
        """Rows still to do, wherever they lie by now: each as a batch of one, with its key."""
        with self._db.table_read(lock_timeout=LOCK_TIMEOUT, **self._text):
            self._see_all_rows(chunk)
            found = self._db.rows(self._query(chunk, self._key, self._untried, limit), binary=True)
        for row in found:
            rows, size = self._transpose([row])
            # As in any other batch of a job that writes, a reject is stored without its key.
            yield Batch(chunk, replace(rows, keys=[None]), size, is_last=False), str(rows.keys[0])

    def at(self, chunk: Chunk, tid: str) -> Batch:
        """One row, which the caller's transaction holds. It leaves that one's settings alone."""
        query = self._query(chunk, "NULL::text", f"{ROW}.ctid = $1::tid", 1)
        with self._db.transaction(undo=True, **READ_SETTINGS, **self._text):
            self._see_all_rows(chunk)
            rows, size = self._transpose(self._db.rows(query, tid, binary=True))
        return Batch(chunk, rows, size, is_last=False)

    @contextmanager
    def written_since(
        self, chunks: Sequence[Chunk], xid: str, marker: str = ""
    ) -> Iterator[Iterator[Batch]]:
        """Every row of these partitions written since `xid`, all in one snapshot."""
        # The caller converts each batch while the transaction is open.
        settings = {**_IN_PAGE_ORDER, **self._text, "idle_in_transaction_session_timeout": "10min"}
        with self._db.table_read(isolation="REPEATABLE READ", **settings):
            if self._has_row_security and chunks:
                # Before the snapshot, so that it has the policies that the reads will be under.
                leaves = ", ".join(f"ONLY {chunk.leaf.sql}" for chunk in chunks)
                self._db.execute(f"LOCK TABLE {leaves} IN ACCESS SHARE MODE")
            now = int(self._db.value("SELECT pg_snapshot_xmax(pg_current_snapshot())::text"))
            # A frozen row keeps its xmin, whose age turns negative after 2^31 transactions.
            recent = f"age({ROW}.xmin) BETWEEN 0 AND age('{int(xid) % 2**32}'::xid)"
            if not 0 <= now - int(xid) < 2**30:  # too long ago, or in another cluster
                recent = "true"
            yield (batch for chunk in chunks for batch in self._all(chunk, recent, marker))

    def _see_all_rows(self, chunk: Chunk) -> None:
        if self._has_row_security:
            row_security.see_all_rows(self._db, chunk.leaf)

    def _all(self, chunk: Chunk, where: str, marker: str) -> Iterator[Batch]:
        self._see_all_rows(chunk)
        after_tid: str | None = "(0,0)"
        while after_tid:
            limit = _RECENT_BATCH_ROWS
            query = self._range_query(chunk, after_tid, _PAST_THE_LAST_PAGE, limit, where)
            batch = self._batch(chunk, self._db.rows(f"{marker} {query}", binary=True), limit)
            yield batch
            after_tid = None if batch.is_last else batch.last_tid
