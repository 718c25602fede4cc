"""Cuts a step's DDL into parts, and packs those into transactions that are each brief."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from aegis_migrate.checks.usersql import copies
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation
from aegis_migrate.locking import footprint
from aegis_migrate.schema.target import Target, by_table

Builder = Callable[[Target], Sequence[str]]


@dataclass(frozen=True, eq=False)
class Part:
    """A few statements on one column. The application works after each part, whatever follows."""

    target: Target
    number: int  # its place among that column's parts
    statements: Sequence[str]


def parts(targets: Iterable[Target], *builders: Builder) -> list[Part]:
    """One part for each target and builder, unless the builder has nothing to do for it."""
    return [
        Part(target, number, statements)
        for target in targets
        for number, build in enumerate(builders)
        if (statements := build(target))
    ]


def together(*builders: Builder) -> Builder:
    """Statements that must commit at once."""
    return lambda target: [statement for build in builders for statement in build(target)]


def table_groups(db: Database, tables: Collection[Relation]) -> dict[Relation, Relation]:
    """Maps each table to the first of its group.

    A table that receives copies of another's rows must gain and lose a column together with it.
    """
    first = {table: table for table in tables}
    for pair in copies.copied_tables(db, tables) if len(first) > 1 else ():
        if all(table in first for table in pair):
            kept, merged = sorted(first[table] for table in pair)
            first = {table: kept if each == merged else each for table, each in first.items()}
    return first


class PartQueue:
    """The parts that are still to be committed."""

    def __init__(self, db: Database, waiting: Sequence[Part]) -> None:
        self._db = db
        self._waiting = list(waiting)
        self._tables = by_table(dict.fromkeys(part.target for part in waiting))
        self._relations = footprint.relations(db, self._tables) if waiting else {}
        self._singly = False

    def take_tables_singly(self) -> None:
        self._singly = True

    def next_batch(self) -> list[Part]:
        if not self._singly and self._size(self._waiting) <= footprint.RELATIONS_PER_TRANSACTION:
            return list(self._waiting)
        batch: list[Part] = []
        for (group, *_), same in groupby(sorted(self._waiting, key=self._place), self._place):
            inseparable = list(same)
            is_full = self._size(batch + inseparable) > footprint.RELATIONS_PER_TRANSACTION
            if batch and (is_full or (self._singly and group != self._place(batch[0])[0])):
                break
            batch += inseparable
        return batch

    def is_divisible(self, batch: Sequence[Part]) -> bool:
        tables = {part.target.table for part in batch}
        return len(tables) > 1 and len({self._groups[table] for table in tables}) > 1

    def left_after(self, batch: Sequence[Part]) -> dict[str, int]:
        """For each target that would have parts left, the number of the next."""
        taken = set(batch)
        return {p.target.slug: p.number for p in reversed(self._waiting) if p not in taken}

    def remove(self, batch: Sequence[Part]) -> bool:
        """Returns whether any part is left."""
        taken = set(batch)
        self._waiting = [part for part in self._waiting if part not in taken]
        return bool(self._waiting)

    @cached_property
    def _groups(self) -> dict[Relation, Relation]:
        return table_groups(self._db, self._tables)

    def _place(self, part: Part) -> tuple[Relation, int, int]:
        """Parts with the same place are for the same column of tables in one group."""
        table = part.target.table
        return self._groups[table], self._tables[table].index(part.target), part.number

    def _size(self, batch: Sequence[Part]) -> int:
        return sum(self._relations[part.target.table] for part in batch)
