"""Writes a batch in one statement that waits for nobody and overwrites nothing newer."""

import itertools
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from uuid import UUID

from psycopg import Cursor, errors, postgres, pq
from psycopg.abc import Buffer
from psycopg.adapt import Dumper

from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database, Row, explain, is_contention
from aegis_migrate.database.quoting import ROW, Relation
from aegis_migrate.database.reminder import Reminder
from aegis_migrate.engine import waiting
from aegis_migrate.engine.jobs import Job, Kind
from aegis_migrate.engine.results import Reject, Results, Write
from aegis_migrate.errors import Stale
from aegis_migrate.schema.target import Target

_CALL = "SELECT aegis_migrate.write_batch($1, $2, $3, $4, $5::tid, $6, $7, $8, $9, $10, {})"
# With a row trigger, PostgreSQL takes every generated column for changed. If one is in a unique
# index, the UPDATE needs the stronger lock, and would wait for it unless we took it first.
_NEEDS_KEY_LOCK = f"""SELECT EXISTS (
    SELECT FROM pg_index i
    JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = ANY (i.indkey)
    WHERE i.indrelid IN {catalog.TREE} AND i.indisunique
      AND (a.attgenerated <> '' OR a.attname = ANY ($2)))"""
_QUIET_ATTEMPTS = 2
_LENGTH = struct.Struct("!i").pack
_NULL = _LENGTH(-1)


class _Array:
    """An array in PostgreSQL's binary form. psycopg's general dumper costs more than the seal."""

    def __init__(self, element: str, items: Sequence[bytes | None]) -> None:
        head = struct.pack("!iiIii", 1, 0, postgres.types[element].oid, len(items), 1)
        body = [_NULL if item is None else _LENGTH(len(item)) + item for item in items]
        self.data = b"".join([head, *body])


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
    ) -> None:
        self._stop = stop
        self._db = db
        self._job = job
        self._run = run
        self._worker = worker
        self._targets = targets
        self._as_replica = job.writes and catalog.may_silence_triggers(db)
        written = [t.legacy_column if job.writes_legacy else t.new_column for t in targets]
        table = targets[0].table
        needs_key_lock = waiting.until_unlocked(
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
                return self._bisect(results, results.writes) + self._call(results, [], final=True)
        except errors.ForeignKeyViolation:
            raise Stale from None

    def chase(self, results: Results, key: str) -> None:
        """Writes one row that is never free: queues briefly for it, holding no other row's lock."""
        _, column, digest, _ = results.writes[0]
        target, leaf = self._targets[column], results.chunk.leaf
        # The call's own statements take new snapshots, and so see the version that this locks.
        newest = f"""ARRAY(SELECT {ROW}.ctid FROM ONLY {leaf.sql} AS {ROW}
            WHERE {"true" if key.startswith("ctid = ") else key} AND {self._job.pending(target)}
              AND {self._job.digest(target)} = $11
              AND pg_catalog.set_config('lock_timeout', '200ms', true) IS NOT NULL
            LIMIT 1 {self._lock})"""
        params = [self._run, -1, -1, self._worker, None, False, None, 0, self._as_replica]
        params += [self.statement(leaf), digest, *self._arrays(results.writes)[1:]]
        with self._db.in_use, suppress(errors.LockNotAvailable, errors.CheckViolation):
            self._cursor().execute(_CALL.format(f"{newest}, $12, $13"), params)

    def _cursor(self) -> Cursor[Row]:
        cursor = self._db.connection.cursor()
        cursor.adapters.register_dumper(_Array, _ArrayDumper)
        return cursor

    def _bisect(self, results: Results, writes: list[Write]) -> int:
        """Finds the rows that a constraint of the user's refuses, and writes the others."""
        try:
            return self._call(results, writes, final=False) if writes else 0
        except errors.CheckViolation as error:
            tids = list(dict.fromkeys(write[0] for write in writes))
            if len(tids) == 1:
                cause = f"the row can't be updated: {error.diag.message_primary}"
                self._remember_rejects([Reject(w[1], w[2], "", cause) for w in writes])
                results.failed_tids.add(tids[0])
                return 0
        half = set(tids[: len(tids) // 2])
        done = self._bisect(results, [write for write in writes if write[0] in half])
        return done + self._bisect(results, [write for write in writes if write[0] not in half])

    def _call(self, results: Results, writes: list[Write], final: bool) -> int:
        chunk, failed = results.chunk, len(results.failed_tids) if final else 0
        checked = None
        if self._job.kind is Kind.VERIFY:
            checked = results.rows - failed if final else 0
        elif final and len(self._targets) > 1:
            # A row with one column written and another rejected counts once, as rejected.
            failed = len(results.failed_tids - {write[0] for write in results.writes})
        params = [self._run, chunk.round, chunk.id, self._worker]
        params += [results.last_tid if final else None, final and results.is_last, checked, failed]
        params += [self._as_replica, self.statement(chunk.leaf)]
        arrays, reminder = self._arrays(writes), Reminder()
        for attempt in itertools.count(1):
            try:
                with self._db.in_use:
                    written = self._send(params, arrays, unlogged=bool(results.kept and writes))
                break
            except errors.OperationalError as error:
                if not is_contention(error):
                    raise
                if len(writes) > len(self._targets) and isinstance(error, errors.QueryCanceled):
                    raise
                if attempt >= _QUIET_ATTEMPTS and reminder.is_due:
                    reminder.say(self._why_waiting(error))
                if self._stop.wait(0.05):
                    raise waiting.Stopped from None
        if written is None:
            raise Stale
        return written if checked is None else checked

    def _why_waiting(self, error: errors.OperationalError) -> str:
        if isinstance(error, errors.LockNotAvailable):
            return waiting.describe(self._db, [self._targets[0].table])
        return f"A write keeps failing, and is tried again. {explain(error).cause}"

    def _send(self, params: list[object], arrays: list[_Array], unlogged: bool) -> int | None:
        db = self._db
        cursor = self._cursor()
        if not unlogged:
            cursor.execute(_CALL.format("$11, $12, $13"), [*params, *arrays])
            return cursor.fetchall()[0][0]  # type: ignore[no-any-return]
        # Kept bytes may be in the clear, and parameters can reach the server's log.
        with db.transaction(idle_in_transaction_session_timeout="1s"):
            db.execute(
                "CREATE TEMP TABLE aegis_batch (t tid[], d bytea[], v bytea[]) ON COMMIT DROP"
            )
            with cursor.copy("COPY pg_temp.aegis_batch FROM STDIN (FORMAT binary)") as copy:
                copy.write_row(arrays)
            query = _CALL.format("t, d, v") + " FROM pg_temp.aegis_batch"
            return db.value(query, *params)  # type: ignore[no-any-return]

    def _arrays(self, writes: list[Write]) -> list[_Array]:
        """The rows' ctids; then their digests and values, one column after the other."""
        if len(self._targets) == 1 and writes:
            tids, _, digests, values = zip(*writes, strict=True)
            return [_Array("tid", tids), _Array("bytea", digests), _Array("bytea", values)]
        places = {tid: at for at, tid in enumerate(dict.fromkeys(write[0] for write in writes))}
        all_digests: list[bytes | None] = [None] * (len(places) * len(self._targets))
        all_values = all_digests.copy()
        for tid, column, digest, value in writes:
            at = column * len(places) + places[tid]
            all_digests[at], all_values[at] = digest, value
        return [
            _Array("tid", list(places)),
            _Array("bytea", all_digests),
            _Array("bytea", all_values),
        ]

    def statement(self, leaf: Relation) -> str:
        job, several = self._job, len(self._targets) > 1
        fields, tests, assignments = ["pg_catalog.unnest($1) AS tid"], [], []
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
            value, column = f"batch.v{n}", job.written_column(target)
            if job.writes_legacy and target.column_type != "bytea":
                value = f"pg_catalog.convert_from({value}, pg_catalog.getdatabaseencoding())"
            if several:
                value = f"CASE WHEN locked.ok{n} THEN {value} ELSE {ROW}.{column} END"
            assignments.append(f"{column} = {value}")
        verdicts = "".join(f", {test} AS ok{n}" for n, test in enumerate(tests)) if several else ""
        # A LATERAL lookup plans as one TID scan a row; `ctid IN (...)` would scan the table.
        return f"""UPDATE ONLY {leaf.sql} AS {ROW} SET {", ".join(assignments)}
            FROM (SELECT {", ".join(fields)}) batch, LATERAL (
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
                [self._targets[reject.column].slug for reject in rejects],
                [reject.digest for reject in rejects],
                [reject.row_key for reject in rejects],
                [reject.cause for reject in rejects],
            )

    def _remember_kept(self, results: Results) -> None:
        if results.kept and self._job.kind is Kind.KEEP:
            self._db.execute(
                "INSERT INTO aegis_migrate.kept SELECT * FROM unnest($1::text[], $2::bytea[])"
                " ORDER BY 1, 2 ON CONFLICT DO NOTHING",
                [self._targets[column].slug for column, _ in results.kept],
                [digest for _, digest in results.kept],
            )
