"""The rows that a job could not convert, and those where verify found a difference."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from aegis_migrate.database import catalog, row_security
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ROW
from aegis_migrate.engine import scans
from aegis_migrate.engine.job import Job
from aegis_migrate.schema.target import Target, plain_columns

UNTRIED = "not tried yet"


@dataclass(frozen=True)
class BadRow:
    column: str
    row: str  # as a WHERE clause
    cause: str


@dataclass
class Listing:
    causes: Counter[str] = field(default_factory=Counter)
    rows: list[BadRow] = field(default_factory=list)  # only the first so many

    @property
    def total(self) -> int:
        return self.causes.total()


def unconverted(db: Database, job: Job, limit: int | None, untried_too: bool) -> Listing:
    """Looks at the table itself, so a row that was fixed or deleted is no longer listed."""
    listing = Listing()
    for target in job.targets:
        room = None if limit is None else limit - len(listing.rows)
        found = scans.read_whole(
            db, target.table, partial(_unconverted_in, db, job, target, room, untried_too)
        )
        listing.causes += found.causes
        listing.rows += found.rows
    return listing


def _unconverted_in(
    db: Database, job: Job, target: Target, limit: int | None, untried_too: bool, marker: str
) -> Listing:
    listing = Listing()
    key = catalog.row_key_sql(db, target.table, plain_columns(job.targets, target.table))
    query = f"""{marker} SELECT key, coalesce(cause, '{UNTRIED}') FROM (
            SELECT {key} AS key, {job.reject_cause(target)}
            FROM {target.table.sql} AS {ROW} WHERE {job.pending(target)} OFFSET 0) found
        WHERE {untried_too} OR cause IS NOT NULL"""
    with db.table_read():
        row_security.see_all_rows(db, target.table)
        for row, cause in db.connection.cursor().stream(query):
            listing.causes[cause] += 1
            if limit is None or len(listing.rows) < limit:
                listing.rows.append(BadRow(str(target), row, cause))
    return listing


def differences(db: Database, job: Job, limit: int) -> Listing:
    """What the last run of a verify job found."""
    source = """FROM aegis_migrate.rejects WHERE run = (
        SELECT id FROM aegis_migrate.runs WHERE migration = $1 AND job = $2)"""
    names = {target.slug: str(target) for target in job.targets}
    causes = db.rows(f"SELECT cause, count(*) {source} GROUP BY 1", job.migration, job.name)
    rows = db.rows(
        f"SELECT target, row_key, cause {source} ORDER BY 1, length(row_key), 2 LIMIT $3",
        *(job.migration, job.name, limit),
    )
    return Listing(
        Counter(dict(causes)),
        [BadRow(names[slug], row, cause) for slug, row, cause in rows],
    )
