"""Gives the back-fill's rejects the marker, so that a NULL in the new column means NULL."""

from collections.abc import Iterator, Sequence

from aegis_migrate.ciphers.envelope import new_marker
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ROW
from aegis_migrate.engine import pages
from aegis_migrate.engine.convert import ColumnCrypto, Outcome, Values
from aegis_migrate.engine.job import Side
from aegis_migrate.engine.jobs.fill import Fill
from aegis_migrate.engine.jobs.sweeping import SweepingJob
from aegis_migrate.schema.target import Target


class Mark(SweepingJob):
    """It fetches no value. The write tests `pending` again, and needs no other guard."""

    name = "mark"
    source, destination = Side.LEGACY, Side.NEW

    def pending(self, target: Target) -> str:
        is_rejected = f"{Fill(self.migration, self.targets).reject_cause(target)} IS NOT NULL"
        is_unfilled = f"{self.has_value(target)} AND {ROW}.{target.new_sql} IS NULL"
        return f"CASE WHEN {is_unfilled} THEN {is_rejected} ELSE false END"

    def reads_plaintext(self, target: Target) -> bool:
        return False

    def digest(self, target: Target) -> str:
        return "pg_catalog.sha256('')"

    def columns_read(self, target: Target) -> list[str]:
        return [f"CASE WHEN {self.pending(target)} THEN ''::bytea END"]

    def fetched(self, target: Target, read: Sequence[str]) -> dict[str, str]:
        return {"sources": read[0]}

    def first_round(self, db: Database) -> pages.Round:
        """No pages, since the first sweep finds these few rows faster."""
        return pages.Round({}, [])

    def convert(self, crypto: ColumnCrypto, values: Values) -> Iterator[Outcome]:
        return (None if each is None else new_marker() for each in values.sources)
