"""Divides the tables into the page ranges of a round."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation
from aegis_migrate.engine.queue import PageRange, pages_per_chunk
from aegis_migrate.locking.retries import until_unlocked
from aegis_migrate.schema import triggers
from aegis_migrate.schema.target import Target, by_table


class Round(NamedTuple):
    marks: dict[str, str]  # for each partition, its file and the stamps of our triggers
    ranges: list[PageRange]


def of_changed_partitions(
    db: Database, targets: Sequence[Target], old: dict[str, str], skipped: Collection[int] = ()
) -> Round:
    """All pages of each partition that is new, rewritten or was without its trigger since `old`."""
    marks, ranges = found = Round({}, [])
    for table, of_table in by_table(targets).items():
        stamps = until_unlocked(db, [table], partial(triggers.stamps, db, of_table))
        partitions = leaves(db, table)
        size = pages_per_chunk(sum(leaf.pages for leaf in partitions))
        for leaf in partitions:
            name = str(leaf.relation)
            marks[name] = f"{leaf.file} {[stamps.get(f'{t.slug} {leaf.oid}') for t in of_table]}"
            if old.get(name) != marks[name] and leaf.oid not in skipped:
                ranges.extend(
                    PageRange(table, leaf.relation, first, min(first + size, leaf.pages))
                    for first in range(0, leaf.pages, size)
                )
    return found


def leaves(db: Database, table: Relation) -> list[catalog.Leaf]:
    return until_unlocked(db, [table], partial(catalog.leaves, db, table))
