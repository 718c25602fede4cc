"""What an ETA is made from: the size of a job, and its progress against time."""

import time
from collections.abc import Sequence
from uuid import UUID

from aegis_migrate.database import catalog, row_security
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ROW
from aegis_migrate.engine import queue
from aegis_migrate.engine.job import Job
from aegis_migrate.schema.target import Target

_SAMPLE_PAGES = 30_000  # the count then errs by about 0.6%
_PROBE_PAGES = 1000
_CACHE_PAGES = "SELECT setting::int8 FROM pg_settings WHERE name = 'effective_cache_size'"


def rows(db: Database, job: Job, targets: Sequence[Target], marker: str) -> int:
    """The rows to do in one table: counted if it is small, and sampled if not."""
    table = targets[0].table
    pages = sum(leaf.pages for leaf in catalog.leaves(db, table))
    share = min(1.0, _SAMPLE_PAGES / max(1, pages))
    with db.table_read():
        row_security.see_all_rows(db, table)
        found = db.value(
            f"{marker} SELECT count(*) FROM {table.sql} AS {ROW}"
            f" TABLESAMPLE SYSTEM ({100 * share})"
            f" WHERE {' OR '.join(job.pending(target) for target in targets)}"
        )
    return round(int(found) / share)


def closing_seconds(db: Database, job: Job, targets: Sequence[Target]) -> float:
    """What the ETA adds for the job's last reads of the whole table, scaled up from a short one."""
    leaves = catalog.leaves(db, targets[0].table)
    largest = max(leaves, key=lambda leaf: leaf.pages, default=None)
    if largest is None or largest.pages < _PROBE_PAGES:
        return 0.0
    pages = sum(leaf.pages for leaf in leaves)
    probe = f"""SELECT {ROW}.tableoid, count(*) FROM ONLY {largest.relation.sql} AS {ROW}
        WHERE {ROW}.ctid < '({_PROBE_PAGES},0)' AND {job.has_value(targets[0])} GROUP BY 1"""
    with db.table_read(max_parallel_workers_per_gather="0"):
        row_security.see_all_rows(db, largest.relation)
        db.execute(probe)  # a first read also sets hint bits, which the sweeps need not
        began = time.monotonic()
        db.execute(probe)
        a_page = (time.monotonic() - began) / _PROBE_PAGES
    # A table larger than the cache takes about twice as long. Timing a cold read is less exact.
    from_disk = 2 if pages > db.value(_CACHE_PAGES) else 1
    return job.closing_scans * from_disk * a_page * pages


def take_sample(db: Database, run: UUID) -> None:
    """Progress against time, once a second for two minutes back: the rate and its trend."""
    db.execute(
        f"""WITH old AS (DELETE FROM aegis_migrate.samples WHERE (run, second, table_name) IN (
            SELECT run, second, table_name FROM aegis_migrate.samples
            WHERE run = $1 AND at < now() - interval '2 minutes' FOR UPDATE SKIP LOCKED))
        INSERT INTO aegis_migrate.samples
        SELECT run, floor(extract(epoch FROM now())), table_name, now(), t.rows_done
            + coalesce(sum(c.rows_done + c.rows_rejected), 0) + t.rows_rejected
        FROM aegis_migrate.tallies t LEFT JOIN aegis_migrate.chunks c USING (run, table_name)
        WHERE run = $1 AND {queue.NO_FLUSH} GROUP BY run, table_name, t.rows_done, t.rows_rejected
        ORDER BY table_name ON CONFLICT DO NOTHING""",
        run,
    )
    db.execute(
        f"""UPDATE aegis_migrate.runs SET progress_at = now(), progress_rows = seen.total
        FROM (SELECT sum(rows_seen) AS total FROM aegis_migrate.samples WHERE run = $1
              GROUP BY second ORDER BY second DESC LIMIT 1) seen
        WHERE id = $1 AND progress_rows <> seen.total AND {queue.NO_FLUSH}""",
        run,
    )
