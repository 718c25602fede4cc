"""Writes a batch in one message, which waits for nobody and overwrites nothing newer."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from uuid import UUID

from psycopg import Cursor, Error, errors, postgres, pq
from psycopg.abc import Buffer
from psycopg.adapt import Dumper

from aegis_migrate.ciphers import _native
from aegis_migrate.database import catalog, plain, row_security
from aegis_migrate.database.connection import Database, Row, explain, is_contention
from aegis_migrate.database.quoting import ROW, Relation
from aegis_migrate.engine import cost, passes
from aegis_migrate.engine.batch_size import WRITE_SECONDS
from aegis_migrate.engine.convert import NOT_UPDATED
from aegis_migrate.engine.job import Job
from aegis_migrate.engine.results import Reject, Results, Writes
from aegis_migrate.engine.shape import Shape
from aegis_migrate.errors import Stale
from aegis_migrate.locking import retries
from aegis_migrate.schema import bypass
from aegis_migrate.schema.target import Target, text_settings

_CALL = "SELECT aegis_migrate.write_batch($1, $2, $3, $4, $5::tid, $6, $7, $8, $9, $10, {})"
_CALL_IN_PARTS = """CALL aegis_migrate.write_in_parts(
    $1, $2, $3, $4, $5::tid, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16::xid8)"""
# Row locks last until the commit, so a statement that runs slowly must stop taking rows. Once it
# holds some, it also waits only briefly for any other lock. See write_in_parts.
_IN_TIME = f"""CASE WHEN tid IS NULL THEN false
    WHEN (SELECT pg_catalog.current_setting('aegis_migrate.stopped_at', true)
          IS DISTINCT FROM 'none') THEN true
    WHEN (SELECT pg_catalog.clock_timestamp() + interval '{WRITE_SECONDS} s'
          WHERE pg_catalog.set_config('lock_timeout', '200ms', true) IS NOT NULL)
        > pg_catalog.clock_timestamp() THEN true
    WHEN pg_catalog.current_setting('aegis_migrate.stopped_at') = 'none'
        THEN pg_catalog.set_config('aegis_migrate.stopped_at', n::text, true) IS NULL END"""
# With a row trigger, PostgreSQL takes every generated column for changed. If one is in a unique
# index, the UPDATE needs the stronger lock, and would wait for it unless we took it first.
_NEEDS_KEY_LOCK = f"""SELECT EXISTS (
    SELECT FROM pg_index i
    JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = ANY (i.indkey)
    WHERE i.indrelid IN {catalog.TREE} AND i.indisunique
      AND (a.attgenerated <> '' OR a.attname = ANY ($2)))"""


class _Array:
    """An array in PostgreSQL's binary form. psycopg's general dumper costs more than the seal."""

    def __init__(self, element: str, items: Sequence[bytes | None]) -> None:
        self.data = _native.pg_array(postgres.types[element].oid, tuple(items))


class _ArrayDumper(Dumper):
    format = pq.Format.BINARY  # with no oid, the server takes the type from the function

    def dump(self, obj: _Array) -> Buffer:
        return obj.data


class TableWriter:
    def __init__(
        self,
        db: Database,
        job: Job,
        run: UUID,
        worker: UUID,
        targets: Sequence[Target],
        stop: threading.Event,
        shape: Shape | None = None,
        bypasses: bool = False,
    ) -> None:
        self.server_seconds, self.passes = 0.0, 1  # of the last write
        self._shape = shape
        self._held_back: str | None = None  # a write whose old rows a snapshot still keeps
        self._stop = stop
        self._db = db
        self._job = job
        self._run = run
        self._worker = worker
        self._targets = targets
        self._as_replica = job.writes and catalog.may_silence_triggers(db)
        self._written = written = [job.destination.column(target) for target in targets]
        table = targets[0].table
        self._bypasses = bypasses
        self._has_row_security = bypasses and row_security.binds_in_tree(db, table)
        needs_key_lock = retries.until_unlocked(
            db, [table], lambda: db.value(_NEEDS_KEY_LOCK, table.sql, written), stop
        )
        self._lock = "FOR UPDATE" if needs_key_lock else "FOR NO KEY UPDATE"

    def write(self, results: Results) -> int:
        """Returns the rows done. A row that is locked or has changed is left to the next sweep."""
        try:
            self._remember_kept(results)
            self._remember_rejects(results.rejects)
            try:
                return self._call(results, results.writes, final=True)
            except errors.CheckViolation:
                return self._bisect(results, results.writes) + self._call(results, Writes(), True)
        except errors.ForeignKeyViolation:
            raise Stale from None

    def write_busy_row(self, results: Results, key: str) -> None:
        """Writes one row that is never free: queues briefly for it, holding no other row's lock."""
        writes, leaf = results.writes, results.chunk.leaf
        target, digest = self._targets[writes.targets[0]], writes.digests[0]
        # The call's own statements take new snapshots, and so see the version that this locks.
        newest = f"""ARRAY(SELECT {ROW}.ctid FROM ONLY {leaf.sql} AS {ROW}
            WHERE {"true" if key.startswith("ctid = ") else key} AND {self._job.pending(target)}
              AND {self._job.digest(target)} = $11
              AND pg_catalog.set_config('lock_timeout', '200ms', true) IS NOT NULL
            LIMIT 1 {self._lock})"""
        params = [self._run, -1, -1, self._worker, None, False, None, 0, self._as_replica]
        params += [self.statement(leaf), digest, *self._arrays(writes)[1:]]
        with (
            self._db.in_use,
            suppress(errors.LockNotAvailable, errors.CheckViolation),
            ExitStack() as stack,
        ):
            if self._has_row_security:
                stack.enter_context(self._holding_one_row(leaf))
            self._cursor().execute(_CALL.format(f"{newest}, $12, $13"), params)

    def write_held_row(
        self, leaf: Relation, key: str, convert: Callable[[str], Iterable[Results]]
    ) -> None:
        """The same where a digest won't do: a plain column has none, and none covers the tenant.

        It locks the row first, and only then has `convert` read it by its ctid.
        """
        untried = " OR ".join(map(self._job.untried, self._targets))
        query = f"""SELECT {ROW}.ctid::text FROM ONLY {leaf.sql} AS {ROW}
            WHERE {"true" if key.startswith("ctid = ") else key} AND ({untried})
            LIMIT 1 {self._lock}"""
        params: list[object] = [self._run, -1, -1, self._worker, None, False, None, 0]
        params += [self._as_replica, self.statement(leaf)]
        with (
            suppress(errors.LockNotAvailable, errors.DeadlockDetected, errors.CheckViolation),
            self._holding_one_row(leaf),
        ):
            for results in convert(tid) if (tid := self._db.value(query)) else ():
                if results.writes and results.may_be_clear:
                    self._send_unlogged(params, self._arrays(results.writes))
                elif results.writes:
                    arrays = self._arrays(results.writes)
                    self._cursor().execute(_CALL.format("$11, $12, $13"), [*params, *arrays])

    @contextmanager
    def _holding_one_row(self, leaf: Relation) -> Iterator[None]:
        with self._db.transaction(lock_timeout="200ms", idle_in_transaction_session_timeout="1s"):
            if self._has_row_security:
                row_security.see_all_rows(self._db, leaf)
            yield

    def _cursor(self) -> Cursor[Row]:
        cursor = self._db.connection.cursor()
        cursor.adapters.register_dumper(_Array, _ArrayDumper)
        return cursor

    def _bisect(self, results: Results, writes: Writes) -> int:
        """Finds the rows that a CHECK or a unique index refuses, and writes the others."""
        try:
            return self._call(results, writes, final=False) if writes else 0
        except errors.CheckViolation as error:
            tids = list(dict.fromkeys(writes.tids))
            if len(tids) == 1:
                cause = f"{NOT_UPDATED}: {error.diag.message_primary}"
                self._remember_rejects([Reject(n, digest, "", cause) for _, n, digest, _ in writes])
                results.failed_tids.add(tids[0])
                return 0
        half = len(tids) // 2
        parts = (writes.of_rows(set(tids[:half])), writes.of_rows(set(tids[half:])))
        return sum(self._bisect(results, part) for part in parts)

    def _call(self, results: Results, writes: Writes, final: bool) -> int:
        """Only a batch's `final` call counts its rejects and moves the chunk's position."""
        chunk, failed = results.chunk, results.failed_tids if final else set()
        also_written = failed.intersection(results.writes.tids) if len(self._targets) > 1 else ()
        tally = self._job.tally(results.rows if final else 0, len(failed), len(also_written))
        params = [self._run, chunk.round, chunk.id, self._worker]
        params += [results.last_tid if final else None, final and results.is_last, *tally]
        params += [self._as_replica, self.statement(chunk.leaf)]
        arrays, in_passes = self._arrays(writes), self._assign_passes(writes)
        self.passes = 1 + max(in_passes or [0])

        def send() -> int | None:
            with self._db.in_use:
                if results.may_be_clear and writes:
                    return self._send_unlogged(params, arrays)
                rest = [chunk.leaf.sql, in_passes, self._held_back]
                cursor = self._cursor().execute(_CALL_IN_PARTS, [*params, *arrays, *rest])
                self._held_back, written, self.server_seconds = cursor.fetchall()[0]
                return written  # type: ignore[no-any-return]

        def is_transient(error: Error) -> bool:
            # The worker takes smaller batches if one of several rows is cancelled.
            is_too_large = len(writes) > len(self._targets) and isinstance(
                error, errors.QueryCanceled
            )
            return is_contention(error) and not is_too_large

        written = retries.repeat(
            send, is_transient, self._why_waiting, self._stop, quiet_attempts=1
        )
        if written is None:
            raise Stale
        return written if tally.done is None else tally.done

    def _assign_passes(self, writes: Writes) -> bytes | None:
        """The pass of each row, if passes save enough WAL on a table of this shape."""
        if not (self._shape and writes):
            return None
        tids = writes.tids if len(self._targets) == 1 else list(dict.fromkeys(writes.tids))
        value_bytes = sum(map(len, filter(None, writes.values))) / len(tids)
        work = cost.Work(self._shape, self._shape.rows, value_bytes)
        if cost.best_method(work) is cost.Method.BATCHES:
            return None
        return passes.assign(tids, self._shape.row_bytes, work.growth)

    def _why_waiting(self, error: Error) -> str:
        if isinstance(error, errors.LockNotAvailable):
            return retries.describe(self._db, [self._targets[0].table])
        return f"A write keeps failing, and is tried again. {explain(error).cause}"

    def _send_unlogged(self, params: list[object], arrays: list[_Array]) -> int | None:
        """For values that may be in the clear, since parameters can reach the server's log."""
        db, cursor = self._db, self._cursor()
        settings = plain.INPUT_SETTINGS if text_settings(self._targets) else {}
        with db.transaction(undo=False, idle_in_transaction_session_timeout="1s", **settings):
            db.execute(
                "CREATE TEMP TABLE aegis_batch (t tid[], d bytea[], v bytea[]) ON COMMIT DROP"
            )
            with cursor.copy("COPY pg_temp.aegis_batch FROM STDIN (FORMAT binary)") as copy:
                copy.write_row(arrays)
            query = _CALL.format("t, d, v") + " FROM pg_temp.aegis_batch"
            began = time.monotonic()
            written: int | None = db.value(query, *params)
        self.server_seconds = time.monotonic() - began
        return written

    def _arrays(self, writes: Writes) -> list[_Array]:
        """The rows' ctids; then their digests and values, one column after the other."""
        tids, digests, values = writes.tids, list[bytes | None](writes.digests), writes.values
        width = len(self._targets)
        if width > 1 and len(writes) == len(set(tids)) * width:  # each row has every column
            tids = tids[::width]
            digests = list(chain.from_iterable(digests[n::width] for n in range(width)))
            values = list(chain.from_iterable(values[n::width] for n in range(width)))
        elif width > 1:
            places = {tid: at for at, tid in enumerate(dict.fromkeys(writes.tids))}
            tids, digests = list(places), [None] * (len(places) * len(self._targets))
            values = digests.copy()
            for tid, target, digest, value in writes:
                at = target * len(places) + places[tid]
                digests[at], values[at] = digest, value
        return [_Array("tid", tids), _Array("bytea", digests), _Array("bytea", values)]

    def statement(self, leaf: Relation) -> str:
        job, several = self._job, len(self._targets) > 1
        fields = ["pg_catalog.unnest($1) AS tid", "pg_catalog.generate_subscripts($1, 1) AS n"]
        tests, assignments = [], []
        for n, target in enumerate(self._targets):
            count = "pg_catalog.cardinality($1)"
            part = f"[{n} * {count} + 1 : {n + 1} * {count}]" if several else ""
            fields += [
                f"pg_catalog.unnest($2{part}) AS d{n}",
                f"pg_catalog.unnest($3{part}) AS v{n}",
            ]
            tests.append(
                f"({job.pending(target)} AND coalesce({job.digest(target)}, '') = batch.d{n})"
            )
            column = job.destination.sql(target)
            value = job.destination.from_bytes(target, f"batch.v{n}")
            if several:
                value = f"CASE WHEN locked.ok{n} THEN {value} ELSE {ROW}.{column} END"
            assignments.append(f"{column} = {value}")
        verdicts = "".join(f", {test} AS ok{n}" for n, test in enumerate(tests)) if several else ""
        before, in_time = "", _IN_TIME
        if self._bypasses:
            before = f"{bypass.before_write_sql(leaf, self._written, self._as_replica)};\n"
        if self._has_row_security:
            before += f"{row_security.see_all_rows_sql(leaf)};\n"
            in_time += f" AND {row_security.ONCE_PLANNED}"
        # A LATERAL lookup plans as one TID scan a row; `ctid IN (...)` would scan the table.
        return f"""{before}UPDATE ONLY {leaf.sql} AS {ROW} SET {", ".join(assignments)}
            FROM (SELECT * FROM (SELECT {", ".join(fields)} OFFSET 0) sent
                  WHERE {in_time} OFFSET 0) batch, LATERAL (
                SELECT {ROW}.ctid AS tid{verdicts} FROM ONLY {leaf.sql} AS {ROW}
                WHERE {ROW}.ctid = batch.tid AND ({" OR ".join(tests)}) {self._lock} SKIP LOCKED
            ) locked WHERE {ROW}.ctid = locked.tid"""

    def _remember_rejects(self, rejects: list[Reject]) -> None:
        if rejects:
            self._db.execute(
                "INSERT INTO aegis_migrate.rejects SELECT $1, * FROM"
                " unnest($2::text[], $3::bytea[], $4::text[], $5::text[]) ORDER BY 2, 3, 4"
                " ON CONFLICT DO NOTHING",
                self._run,
                [self._targets[reject.target].slug for reject in rejects],
                [reject.digest for reject in rejects],
                [reject.row_key for reject in rejects],
                [reject.cause for reject in rejects],
            )

    def _remember_kept(self, results: Results) -> None:
        if results.kept:
            self._db.execute(
                "INSERT INTO aegis_migrate.kept SELECT * FROM unnest($1::text[], $2::bytea[])"
                " ORDER BY 1, 2 ON CONFLICT DO NOTHING",
                [self._targets[target].slug for target, _ in results.kept],
                [digest for _, digest in results.kept],
            )
