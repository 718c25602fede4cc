"""What a piece of the user's SQL does with tables, as the scanner reports it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from aegis_migrate.database.quoting import Relation

Column = tuple[Relation, str]


class Value(NamedTuple):
    """One named position of a row, and the column whose stored bytes it passes on, if any."""

    name: str
    column: Column | None = None


# A Relation stands for all its columns at run time, and None for columns that we can't tell.
Row = tuple[Relation | Value | None, ...]


class Fit(Enum):
    """How the number of values must match the number of columns that they fill."""

    EXACT = "as many as the row has columns"
    AT_MOST = "no more than the row has columns"
    UNION = "as many as the other query has, and nothing is stored"
    ANY = "any number"
    BY_NAME = "columns are matched by name"


class Copy(NamedTuple):
    source: Row
    into: Row
    fit: Fit


@dataclass
class Usage:
    columns: set[Column] = field(default_factory=set)  # may hold words that are not columns
    updated: set[Column] = field(default_factory=set)
    copies: list[Copy] = field(default_factory=list)


def tables_of(row: Row) -> Iterator[Relation]:
    return (each for each in row if isinstance(each, Relation))
