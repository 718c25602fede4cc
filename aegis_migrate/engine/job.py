"""What a job tells the engine: which rows to read, and what to make of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, NamedTuple
from uuid import UUID

from aegis_migrate.ciphers.fast_path import Finished
from aegis_migrate.database.connection import Database
from aegis_migrate.database.plain import without_length
from aegis_migrate.database.quoting import ROW, literal
from aegis_migrate.engine import pages
from aegis_migrate.engine.convert import ColumnCrypto, Outcome, Values
from aegis_migrate.engine.shape import Shape
from aegis_migrate.schema.target import Target

# The digest of a plaintext can be guessed, so the row's version stands in for it. A rewrite of the
# table keeps xmin and can give a ctid to another row, but it also changes the file.
_ROW_VERSION = f"""(pg_catalog.tidsend({ROW}.ctid) || pg_catalog.xidsend({ROW}.xmin)
    || pg_catalog.oidsend(pg_catalog.pg_relation_filenode({ROW}.tableoid)))"""


class Side(Enum):
    """One of a target's two columns. Workers see every value as bytes, even if it is text."""

    LEGACY = auto()
    NEW = auto()

    def column(self, target: Target) -> str:
        return target.new_column if self is Side.NEW else target.legacy_column

    def sql(self, target: Target) -> str:
        return target.new_sql if self is Side.NEW else target.legacy_sql

    def stored(self, target: Target) -> str:
        """SQL for the row's value as text or bytea."""
        return f"{ROW}.{target.new_sql}" if self is Side.NEW else target.stored()

    def to_bytes(self, target: Target, value: str) -> str:
        return self._converted("convert_to", target, value)

    def from_bytes(self, target: Target, value: str) -> str:
        text = self._converted("convert_from", target, value)
        is_typed = self is Side.LEGACY and target.has_spellings
        return f"{text}::{without_length(target.column_type)}" if is_typed else text

    def _converted(self, function: str, target: Target, value: str) -> str:
        if self is Side.NEW or target.source.holds_bytes:
            return value
        return f"pg_catalog.{function}({value}, pg_catalog.getdatabaseencoding())"


class Tally(NamedTuple):
    """What a batch adds to its chunk's progress."""

    done: int | None  # None stands for the number of rows that the UPDATE changes
    rejected: int


@dataclass(frozen=True)
class Job(ABC):
    """It is pickled for the workers. `name` and `purpose` are stored, and so must never change."""

    migration: str
    targets: tuple[Target, ...]

    name: ClassVar[str]  # runs.job
    source: ClassVar[Side]
    destination: ClassVar[Side]
    closing_scans: ClassVar[int]  # for the ETA: the reads of the whole table after the first round
    vacuums: ClassVar[bool] = True
    reopens_finished_run: ClassVar[bool] = False

    @property
    def writes(self) -> bool:
        return True

    @property
    def purpose(self) -> str:
        """runs.purpose. An unfinished run is resumed only by a job with the same purpose."""
        renamed = any(target.former_tables for target in self.targets)
        return self._options() + (self._table_names() if renamed else "")

    def _options(self) -> str:
        return "(False, False, False, (), [])"

    def _table_names(self) -> str:
        """A run's chunks name their tables, so it can't be resumed after those were renamed."""
        return str(sorted({str(target.table) for target in self.targets}))

    @abstractmethod
    def pending(self, target: Target) -> str:
        """SQL that is true for a row that this job has yet to do. It is never NULL."""

    def has_value(self, target: Target) -> str:
        return f"{ROW}.{self.source.sql(target)} IS NOT NULL"

    def reads_plaintext(self, target: Target) -> bool:
        return self.source is Side.LEGACY and target.source.is_in_the_clear

    def digest(self, target: Target) -> str:
        """A write lands only while the source value still has the digest that the worker saw."""
        if self.reads_plaintext(target):
            return _ROW_VERSION
        source = self.source.to_bytes(target, f"{ROW}.{self.source.sql(target)}")
        return f"pg_catalog.sha256({source})"

    def untried(self, target: Target) -> str:
        cause = self.reject_cause(target)
        return f"CASE WHEN {self.pending(target)} THEN {cause} IS NULL ELSE false END"

    def reject_cause(self, target: Target) -> str:
        """SQL for why the job gave up on the row's value. It is NULL if the job did not."""
        # Only the primary key gives this order, so it is an index probe whatever the statistics
        # say. After a back-fill they still say that there are no rejects.
        return f"""(SELECT cause FROM aegis_migrate.rejects
            WHERE target = '{target.slug}' AND run = (SELECT id FROM aegis_migrate.runs
                WHERE migration = {literal(self.migration)} AND job = '{self.name}')
              AND digest = {self.digest(target)} ORDER BY row_key LIMIT 1)"""

    def columns_read(self, target: Target) -> list[str]:
        """SQL for the values that a batch reads. In a row, another target may be the one to do."""
        column = self.source.stored(target)
        several = sum(each.table == target.table for each in self.targets) > 1
        return [f"CASE WHEN {self.pending(target)} THEN {column} END" if several else column]

    def fetched(self, target: Target, read: Sequence[str]) -> dict[str, str]:
        """SQL for each field of `Values` that the job uses, given aliases of `columns_read`."""
        return {"sources": self.source.to_bytes(target, read[0])}

    def reject_key(self, row_key: str) -> str:
        """SQL for rejects.row_key. Without one, a reject is found again by its value's digest."""
        return "NULL::text"

    def convert_natively(self, crypto: ColumnCrypto, values: Values) -> Finished | None:
        """Finishes the ordinary rows in one call, if it can. `convert` gets the rows left."""
        return None

    @abstractmethod
    def convert(self, crypto: ColumnCrypto, values: Values) -> Iterator[Outcome]:
        """One outcome for each row. They are made on demand, since a value can inflate a lot."""

    @abstractmethod
    def tally(self, rows: int, rejected: int, also_written: int) -> Tally:
        """For a batch. Of the `rejected` rows, `also_written` have a write for another target."""

    def shapes(self, db: Database) -> dict[str, Shape]:
        """By table, for a job whose rows may be written in passes."""
        return {}

    def first_round(self, db: Database) -> pages.Round:
        return pages.of_changed_partitions(db, self.targets, {})

    def resume(self, db: Database, run: UUID) -> None:
        """Called when the job joins a run that exists. Earlier rejects get another try."""
        db.execute("DELETE FROM aegis_migrate.rejects WHERE run = $1", run)
