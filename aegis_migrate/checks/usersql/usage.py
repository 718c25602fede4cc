"""What a piece of the user's SQL does with tables, as the analyser reports it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal, NamedTuple

from aegis_migrate.ciphers.legacy import LegacyForm
from aegis_migrate.database.quoting import Relation

UNKNOWN = "__unknown__"  # stands for a part of dynamic SQL that is known only at run time
Column = tuple[Relation, str]


class Call(NamedTuple):
    """Of a cipher of pgcrypto's. pg_stat_statements hides all constants."""

    is_raw: bool
    encrypts: bool
    iv: bytes | None  # None if it is not a constant, and empty if the function takes none
    options: str | None  # None if they are not a constant

    @property
    def converts_crlf(self) -> bool:
        return LegacyForm(options=self.options or "").converts_crlf


class Value(NamedTuple):
    """What an expression gives, or one position of a row."""

    name: str = ""
    column: Column | None = None  # whose stored bytes it passes on
    row: "Row" = ()  # the row that it holds, or an array of which
    form: Literal["row", "text", "document"] = "row"  # a document is JSON or hstore
    texts: tuple[str, ...] = (UNKNOWN,)  # each text that it may be
    changed: frozenset[Column] = frozenset()  # the fields of its row that were assigned
    opened: tuple[Column, bool] | None = None  # whose plaintext it is, and if its case is folded
    inputs: frozenset[Column] = frozenset()  # the columns that it is computed from
    made_by: frozenset[Call] = frozenset()  # the calls that encrypted it

    @property
    def columns(self) -> frozenset[Column]:
        return self.inputs | {self.column} if self.column else self.inputs

    @property
    def constant(self) -> str | None:
        return self.texts[0] if len(self.texts) == 1 and UNKNOWN not in self.texts[0] else None

    def computed_from(self, values: Sequence["Value"]) -> "Value":
        return self._replace(
            inputs=self.inputs.union(*(each.columns for each in values)),
            made_by=self.made_by.union(*(each.made_by for each in values)),
        )


# A Relation stands for all its columns at run time, and None for columns that we can't tell.
Row = tuple[Relation | Value | None, ...]


class Fit(Enum):
    """How the number of values must match the number of columns that they fill."""

    EXACT = "as many as the row has columns"
    AT_MOST = "no more than the row has columns"
    UNION = "as many as the other query has, and nothing is stored"
    ANY = "any number"
    BY_NAME = "columns are matched by name"
    DOCUMENT = "one column gets them all, under their names"


class Copy(NamedTuple):
    source: Row
    into: Row
    fit: Fit


class Answer(Enum):
    """Whether SQL uses a column. Every answer but the last counts as a use."""

    BY_NAME = "names it"
    BY_ROW = "uses the whole row, or the order of its columns"
    CANT_TELL = "may use it"
    DOES_NOT = "does not use it"


@dataclass
class Usage:
    columns: set[Column] = field(default_factory=set)  # named; may hold functions of a row
    reached: set[Column] = field(default_factory=set)  # by any means, such as a position
    rows: set[Relation] = field(default_factory=set)  # used whole
    doubts: set[Column] = field(default_factory=set)
    copies: list[Copy] = field(default_factory=list)
    encrypted: set[Column] = field(default_factory=set)  # by an UPDATE
    ciphers: set[tuple[Column, Call]] = field(default_factory=set)  # that read or write a column
    searches: set[tuple[Column, bool]] = field(default_factory=set)  # as in `Value.opened`
    aliases: set[tuple[Relation, str]] = field(default_factory=set)  # each table's name in FROM
    operands: set[Column] = field(default_factory=set)  # whose type chose an operator or function
    is_ambiguous: bool = False  # a table's name could also mean one that we ask about

    def answer(self, column: Column) -> Answer:
        if column in self.columns:
            return Answer.BY_NAME
        if column in self.reached or column[0] in self.rows:
            return Answer.BY_ROW
        return Answer.CANT_TELL if column in self.doubts else Answer.DOES_NOT


def tables_of(row: Row) -> Iterator[Relation]:
    return (each for each in row if isinstance(each, Relation))


def single(row: Row) -> Value:
    """A row of one value is that value."""
    return row[0] if len(row) == 1 and isinstance(row[0], Value) else Value(row=row)
