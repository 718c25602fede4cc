"""The rows that page ranges can't catch, because the application keeps moving them."""

from collections.abc import Iterable
from functools import partial
from uuid import uuid4

from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation
from aegis_migrate.engine import results, waiting
from aegis_migrate.engine.queue import Chunk, PageRange
from aegis_migrate.engine.tooling import Assignment, Tooling
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.schema.target import by_table

_CHASED_AT_ONCE = 10


def _whole(table: Relation, leaf: Relation) -> Chunk:
    """Stands for a whole partition, and is in no queue."""
    return Chunk(-1, -1, str(table), leaf, "", 0)


def chase(db: Database, assignment: Assignment, ranges: Iterable[PageRange]) -> None:
    """A row that is updated without a pause is always locked, or elsewhere, when a batch comes."""
    with Tooling(assignment, uuid4(), Keyring(assignment.roots), db) as tools:
        for chunk in {_whole(each.table, each.leaf) for each in ranges}:
            name = chunk.table_name
            for batch, key in tools.readers[name].leftovers(chunk, _CHASED_AT_ONCE):
                for converted in results.convert(batch, tools.converters[name]):
                    if converted.writes and not converted.kept:
                        tools.writers[name].chase(converted, key)
                    else:
                        tools.writers[name].write(converted)


def verify_moved(db: Database, assignment: Assignment, start_xid: str) -> None:
    """An update can carry a row from a page not yet read to one already read."""
    job = assignment.job
    with Tooling(assignment, uuid4(), Keyring(assignment.roots), db) as tools:
        for table in by_table(job.targets):
            name = str(table)
            leaves = waiting.until_unlocked(db, [table], partial(catalog.leaves, db, table))
            chunks = [
                _whole(table, leaf.relation) for leaf in leaves if leaf.oid not in job.vouched
            ]
            with (
                waiting.giving_way_if_room(db) as marker,
                tools.readers[name].written_since(chunks, start_xid, marker) as batches,
            ):
                findings = [
                    converted
                    for batch in batches
                    for converted in results.convert(batch, tools.converters[name])
                    if converted.rejects or converted.writes
                ]
            # Only after the snapshot's transaction, which would keep the rows locked.
            for converted in findings:
                tools.writers[name].write(converted)
