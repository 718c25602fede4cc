"""A run of a job: opening it, the sweeps between its rounds, and its end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from uuid import UUID

from aegis_migrate.backfill import forecast, queue
from aegis_migrate.backfill.jobs import Job, Kind
from aegis_migrate.backfill.queue import PageRange
from aegis_migrate.backfill.reading import READ_SETTINGS
from aegis_migrate.database import catalog, locks
from aegis_migrate.database.catalog import Leaf
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation
from aegis_migrate.database.state import State, as_json
from aegis_migrate.database.target import ROW, by_table
from aegis_migrate.errors import Stale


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
    """Joins the job's unfinished run, or starts one. Earlier rejects get another try."""
    tables = by_table(job.targets)
    estimates = {table: forecast.rows(db, job, targets) for table, targets in tables.items()}
    closing = sum(forecast.closing_seconds(db, job, targets) for targets in tables.values())
    with db.transaction():
        db.execute(locks.fence(job.migration))
        query = "SELECT revision FROM aegis_migrate.migrations WHERE name = $1"
        if db.value(query, job.migration) != state.revision:
            raise Stale
        this = (job.migration, job.kind.value, job.purpose)
        db.execute(
            "DELETE FROM aegis_migrate.runs WHERE migration = $1 AND job = $2"
            " AND (purpose <> $3 OR finished_at IS NOT NULL AND job <> 'fill')",
            *this,
        )
        db.execute("DELETE FROM aegis_migrate.workers WHERE seen_at < now() - interval '1 minute'")
        run: UUID | None = db.value(
            "UPDATE aegis_migrate.runs SET finished_at = NULL"
            " WHERE migration = $1 AND job = $2 AND purpose = $3 RETURNING id",
            *this,
        )
        if run is not None:
            if job.kind is not Kind.VERIFY:
                db.execute("DELETE FROM aegis_migrate.rejects WHERE run = $1", run)
            return run
        new: UUID = db.value(
            "INSERT INTO aegis_migrate.runs (migration, job, purpose, closing_seconds)"
            " VALUES ($1, $2, $3, $4) RETURNING id",
            *this,
            float(closing),
        )
        for table, rows in estimates.items():
            db.execute(
                "INSERT INTO aegis_migrate.tallies VALUES ($1, $2, $3)", new, str(table), rows
            )
        if job.kind is not Kind.KEEP:  # its few rows are found faster by a sweep
            marks, ranges = unmarked(db, job, {})
            db.execute(f"UPDATE aegis_migrate.runs SET marks = {as_json(marks)} WHERE id = $1", new)
            queue.add(db, new, 0, ranges)
        return new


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


def unmarked(db: Database, job: Job, old: dict[str, str]) -> tuple[dict[str, str], list[PageRange]]:
    """All pages of each partition that is new, rewritten or was without its trigger since `old`."""
    marks: dict[str, str] = {}
    ranges: list[PageRange] = []
    for table, targets in by_table(job.targets).items():
        stamps = catalog.trigger_stamps(db, targets)
        leaves = catalog.leaves(db, table)
        size = queue.pages_per_chunk(sum(leaf.pages for leaf in leaves))
        for leaf in leaves:
            name = str(leaf.relation)
            of_leaf = [stamps.get(f"{target.slug} {leaf.oid}") for target in targets]
            marks[name] = f"{leaf.file} {of_leaf}"
            if old.get(name) != marks[name] and leaf.oid not in job.vouched:
                ranges += _cover(table, leaf, size)
    return marks, ranges


def _cover(table: Relation, leaf: Leaf, size: int) -> Iterator[PageRange]:
    for first in range(0, leaf.pages, size):
        yield PageRange(table, leaf.relation, first, min(first + size, leaf.pages))


def sweep(db: Database, job: Job) -> tuple[dict[str, Count], list[PageRange]]:
    """Counts each table in one unlocked read, and finds the pages that have rows left to do."""
    counts: dict[str, Count] = {}
    ranges: list[PageRange] = []
    for table, targets in by_table(job.targets).items():
        leaves = {leaf.oid: leaf for leaf in catalog.leaves(db, table)}
        size = queue.pages_per_chunk(sum(leaf.pages for leaf in leaves.values()))
        untried = " OR ".join(job.untried(target) for target in targets)
        # A row's `chunk` is -1 if it is converted, -2 if it is rejected, or else where it lies.
        with db.transaction(undo=False, work_mem="64MB", enable_sort="off", **READ_SETTINGS):
            found = db.rows(
                f"""SELECT CASE WHEN chunk >= 0 THEN leaf END, chunk, count(*) FROM (
                    SELECT {ROW}.tableoid AS leaf, CASE
                        WHEN NOT ({" OR ".join(job.pending(t) for t in targets)}) THEN -1
                        WHEN NOT ({untried}) THEN -2
                        ELSE ({ROW}.ctid::text::point)[0]::bigint / {size} END AS chunk
                    FROM {table.sql} AS {ROW} WHERE {" OR ".join(job.has_value(t) for t in targets)}
                    OFFSET 0) found
                GROUP BY 1, 2"""
            )
        count = counts[str(table)] = Count()
        for oid, chunk, rows in sorted(found, key=lambda row: (row[0] or 0, row[1])):
            if chunk == -1:
                count.converted = rows
            elif chunk == -2:
                count.rejected = rows
            else:
                count.pending += rows
                if oid in leaves:
                    first = chunk * size
                    ranges.append(PageRange(table, leaves[oid].relation, first, first + size))
    return counts, ranges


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
    with db.transaction():
        db.execute(locks.fence(job.migration))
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
            SET rows_done = t.rows_done + g.done, rows_rejected = t.rows_rejected + g.rejected
            FROM (SELECT table_name, sum(rows_done) AS done, sum(rows_rejected) AS rejected
                  FROM gone GROUP BY 1) g
            WHERE t.run = $1 AND t.table_name = g.table_name""",
            run,
        )
        for name, count in (counts or {}).items():
            # What the trigger converted is done too.
            converted = count.converted if job.kind in (Kind.FILL, Kind.REBUILD) else 0
            db.execute(
                """UPDATE aegis_migrate.tallies SET rows_done = greatest(rows_done, $3),
                    rows_total = greatest(rows_done, $3) + $4 + $5, rows_rejected = $5
                WHERE run = $1 AND table_name = $2""",
                *(run, name, converted, count.pending, count.rejected),
            )
        if finished:
            db.execute(
                "UPDATE aegis_migrate.tallies SET rows_total = rows_done + rows_rejected"
                " WHERE run = $1",
                run,
            )
        queue.add(db, run, seen.round + 1, ranges)
