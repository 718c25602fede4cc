"""The queue of page ranges. It is a table, so any number of hosts can share it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from uuid import UUID

from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation

LEASE = "interval '6 seconds'"
# Bookkeeping that a crash may lose should not wait for the disk or for a synchronous standby.
NO_FLUSH = "pg_catalog.set_config('synchronous_commit', 'off', true) IS NOT NULL"
# What a worker is doing from its start until it has its connections.
CONNECTING = "connecting"


@dataclass(frozen=True)
class PageRange:
    table: Relation
    leaf: Relation
    first_page: int
    end_page: int


@dataclass(frozen=True)
class Chunk:
    round: int
    id: int
    table_name: str
    leaf: Relation
    after_tid: str
    end_page: int

    @classmethod
    def whole(cls, table: Relation, leaf: Relation) -> "Chunk":
        """Stands for a whole partition, and is in no queue."""
        return cls(-1, -1, str(table), leaf, "", 0)


def pages_per_chunk(pages: int) -> int:
    """A small table gets enough chunks to share, and a huge one few enough to add up often."""
    return max(1, min(512, pages // 24), pages // 20_000)


def add(db: Database, run: UUID, round_: int, ranges: Iterable[PageRange]) -> None:
    cursor = db.connection.cursor()
    with cursor.copy(
        "COPY aegis_migrate.chunks"
        " (run, round, id, table_name, leaf_schema, leaf_name, after_tid, end_page) FROM STDIN"
    ) as copy:
        for number, each in enumerate(ranges):
            place = (str(each.table), each.leaf.schema, each.leaf.name)
            copy.write_row((run, round_, number, *place, f"({each.first_page},0)", each.end_page))


def claim(db: Database, run: UUID, worker: UUID) -> Chunk | None:
    found = db.rows(
        f"""UPDATE aegis_migrate.chunks SET worker = $2, lease_until = clock_timestamp() + {LEASE}
        WHERE (run, round, id) = (
            SELECT run, round, id FROM aegis_migrate.chunks
            WHERE run = $1 AND NOT done AND lease_until < clock_timestamp()
            ORDER BY id LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED) AND {NO_FLUSH}
        RETURNING round, id, table_name, leaf_schema, leaf_name, after_tid::text, end_page""",
        run,
        worker,
    )
    if not found:
        return None
    round_, number, table_name, schema, name, after_tid, end_page = found[0]
    return Chunk(round_, number, table_name, Relation(schema, name), after_tid, end_page)


def renew(db: Database, run: UUID, worker: UUID, chunk_ids: Sequence[int]) -> None:
    db.execute(
        f"""UPDATE aegis_migrate.chunks SET lease_until = clock_timestamp() + {LEASE}
        WHERE (run, round, id) IN (
            SELECT run, round, id FROM aegis_migrate.chunks
            WHERE run = $1 AND NOT done AND worker = $2 AND id = ANY ($3::int[])
            FOR NO KEY UPDATE SKIP LOCKED) AND {NO_FLUSH}""",
        run,
        worker,
        list(chunk_ids),
    )


def release(db: Database, run: UUID, worker: UUID) -> None:
    """Hands a worker's unfinished chunks back now, sparing the others the wait for its leases."""
    db.execute(
        "UPDATE aegis_migrate.chunks SET worker = NULL, lease_until = '-infinity'"
        f" WHERE run = $1 AND NOT done AND worker = $2 AND {NO_FLUSH}",
        run,
        worker,
    )
    db.execute(f"DELETE FROM aegis_migrate.workers WHERE id = $1 AND {NO_FLUSH}", worker)
