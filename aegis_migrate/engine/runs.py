"""A run of a job: opening it, the sweeps between its rounds, and its end."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from uuid import UUID

from aegis_migrate.database import row_security
from aegis_migrate.database.connection import Database, Row
from aegis_migrate.database.quoting import ROW
from aegis_migrate.engine import forecast, pages, queue
from aegis_migrate.engine.job import Job
from aegis_migrate.engine.queue import PageRange
from aegis_migrate.engine.scans import read_whole
from aegis_migrate.errors import Stale
from aegis_migrate.locking import advisory
from aegis_migrate.locking.retries import until_unlocked
from aegis_migrate.schema.state import State
from aegis_migrate.schema.state_store import as_json
from aegis_migrate.schema.target import Target, by_table

# In a sweep, these stand in for the chunk number of a row that needs no more work.
_CONVERTED, _REJECTED = -1, -2


@dataclass(frozen=True)
class RunStatus:
    round: int
    finished: bool
    chunks_waiting: int  # counted only as far as any host has workers
    marks: dict[str, str]
    start_xid: str


@dataclass
class Count:
    converted: int = 0
    pending: int = 0
    rejected: int = 0


def open_run(db: Database, state: State, job: Job) -> UUID:
    """Joins the job's unfinished run, or starts one."""
    tables = by_table(job.targets)
    # Taken before the pages are counted, so that it covers every row that lands beyond them.
    start_xid = db.value("SELECT pg_snapshot_xmin(pg_current_snapshot())::text")
    # Each table in a transaction of its own, since looking at it locks all its partitions.
    estimates, closing = {}, 0.0
    for table, targets in tables.items():
        estimates[table] = read_whole(db, table, partial(forecast.rows, db, job, targets))
        closing += until_unlocked(db, [table], partial(forecast.closing_seconds, db, job, targets))
    marks, ranges = job.first_round(db)

    def join_or_start() -> UUID:
        db.execute(advisory.fence(job.migration))
        query = "SELECT revision FROM aegis_migrate.migrations WHERE name = $1"
        if db.value(query, job.migration) != state.revision:
            raise Stale
        this = (job.migration, job.name, job.purpose)
        db.execute(
            "DELETE FROM aegis_migrate.runs WHERE migration = $1 AND job = $2"
            " AND (purpose <> $3 OR finished_at IS NOT NULL AND NOT $4)",
            *(*this, job.reopens_finished_run),
        )
        db.execute("DELETE FROM aegis_migrate.workers WHERE seen_at < now() - interval '1 minute'")
        run: UUID | None = db.value(
            "UPDATE aegis_migrate.runs SET finished_at = NULL"
            " WHERE migration = $1 AND job = $2 AND purpose = $3 RETURNING id",
            *this,
        )
        if run is not None:
            job.resume(db, run)
            return run
        new: UUID = db.value(
            "INSERT INTO aegis_migrate.runs (migration, job, purpose, closing_seconds, start_xid,"
            f" marks) VALUES ($1, $2, $3, $4, $5::xid8, {as_json(marks)}) RETURNING id",
            *(*this, closing, start_xid),
        )
        for table, rows in estimates.items():
            db.execute(
                "INSERT INTO aegis_migrate.tallies VALUES ($1, $2, $3)", new, str(table), rows
            )
        queue.add(db, new, 0, ranges)
        return new

    return until_unlocked(db, tables, join_or_start)


def status(db: Database, run: UUID) -> RunStatus:
    found = db.rows(
        """SELECT round, finished_at IS NOT NULL, (SELECT count(*) FROM (
            SELECT FROM aegis_migrate.chunks WHERE run = $1 AND NOT done LIMIT 256) waiting),
            marks, start_xid::text
        FROM aegis_migrate.runs WHERE id = $1""",
        run,
    )
    if not found:
        raise Stale
    return RunStatus(*found[0])


def sweep(db: Database, job: Job) -> tuple[dict[str, Count], list[PageRange]]:
    """Counts each table in one read, with no row locks, and finds the pages with rows left."""
    counts: dict[str, Count] = {}
    ranges: list[PageRange] = []
    for table, targets in by_table(job.targets).items():
        leaves = {leaf.oid: leaf for leaf in pages.leaves(db, table)}
        size = queue.pages_per_chunk(sum(leaf.pages for leaf in leaves.values()))
        found = read_whole(db, table, partial(_count_by_chunk, db, job, targets, size))
        count = counts[str(table)] = Count()
        for oid, chunk, rows in sorted(found, key=lambda row: (row[0] or 0, row[1])):
            if chunk == _CONVERTED:
                count.converted = rows
            elif chunk == _REJECTED:
                count.rejected = rows
            else:
                count.pending += rows
                if oid in leaves:
                    first = chunk * size
                    ranges.append(PageRange(table, leaves[oid].relation, first, first + size))
    return counts, ranges


def _count_by_chunk(
    db: Database, job: Job, targets: Sequence[Target], size: int, marker: str
) -> list[Row]:
    """Counts the rows still to do by partition and chunk, and the others in two totals."""
    with db.table_read(work_mem="64MB", enable_sort="off"):
        row_security.see_all_rows(db, targets[0].table)
        return db.rows(
            f"""{marker} SELECT CASE WHEN chunk >= 0 THEN leaf END, chunk, count(*) FROM (
                SELECT {ROW}.tableoid AS leaf, CASE
                    WHEN NOT ({" OR ".join(job.pending(t) for t in targets)}) THEN {_CONVERTED}
                    WHEN NOT ({" OR ".join(job.untried(t) for t in targets)}) THEN {_REJECTED}
                    ELSE ({ROW}.ctid::text::point)[0]::bigint / {size} END AS chunk
                FROM {targets[0].table.sql} AS {ROW}
                WHERE {" OR ".join(job.has_value(t) for t in targets)} OFFSET 0) found
            GROUP BY 1, 2"""
        )


def next_round(
    db: Database,
    job: Job,
    run: UUID,
    seen: RunStatus,
    ranges: Sequence[PageRange],
    counts: dict[str, Count] | None = None,
    marks: dict[str, str] | None = None,
) -> None:
    """Queues more work, or ends the run if there is none. Of several hosts, the first one does."""
    finished = not ranges and not any(count.pending for count in (counts or {}).values())

    def advance() -> None:
        db.execute(advisory.fence(job.migration))
        if not db.execute(
            f"""UPDATE aegis_migrate.runs SET round = round + 1, marks = {as_json(marks or {})},
                finished_at = CASE WHEN $3 THEN clock_timestamp() END
            WHERE id = $1 AND round = $2""",
            *(run, seen.round, finished),
        ):
            return
        db.execute(
            """WITH gone AS (DELETE FROM aegis_migrate.chunks WHERE run = $1 RETURNING *)
            UPDATE aegis_migrate.tallies t
            SET rows_done = t.rows_done + g.done, rows_rejected = t.rows_rejected + g.rejected,
                vacuumed_at_rows = t.vacuumed_at_rows + g.in_passes
            FROM (SELECT table_name, sum(rows_done) AS done, sum(rows_rejected) AS rejected,
                      sum(rows_in_passes) AS in_passes
                  FROM gone GROUP BY 1) g
            WHERE t.run = $1 AND t.table_name = g.table_name""",
            run,
        )
        for name, count in (counts or {}).items():
            db.execute(
                """UPDATE aegis_migrate.tallies SET rows_done = greatest(rows_done, $3),
                    rows_total = greatest(rows_done, $3) + $4 + $5, rows_rejected = $5
                WHERE run = $1 AND table_name = $2""",
                *(run, name, count.converted, count.pending, count.rejected),
            )
        if finished:
            db.execute(
                "UPDATE aegis_migrate.tallies SET rows_total = rows_done + rows_rejected"
                " WHERE run = $1",
                run,
            )
        queue.add(db, run, seen.round + 1, ranges)

    until_unlocked(db, by_table(job.targets), advance)
