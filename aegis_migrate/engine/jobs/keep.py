"""`rejects keep`: seals the back-fill's rejects as they are stored, without opening them."""

from collections.abc import Iterator

from aegis_migrate.ciphers.legacy import Failure
from aegis_migrate.database.connection import Database
from aegis_migrate.engine import pages
from aegis_migrate.engine.convert import ColumnCrypto, Kept, Outcome, Values
from aegis_migrate.engine.job import Side
from aegis_migrate.engine.jobs.fill import Fill
from aegis_migrate.engine.jobs.sweeping import SweepingJob
from aegis_migrate.schema.target import Target


class Keep(SweepingJob):
    name = "keep"
    source, destination = Side.LEGACY, Side.NEW

    def pending(self, target: Target) -> str:
        fill = Fill(self.migration, self.targets)
        return f"({fill.pending(target)} AND {fill.reject_cause(target)} IS NOT NULL)"

    def first_round(self, db: Database) -> pages.Round:
        """No pages, since the first sweep finds these few rows faster."""
        return pages.Round({}, [])

    def convert(self, crypto: ColumnCrypto, values: Values) -> Iterator[Outcome]:
        """A value that opens by now is converted as usual."""
        for value, outcome in zip(values.sources, Fill.convert(crypto, values), strict=True):
            # A kept value's digest is stored, which would give a plaintext away.
            is_reject = isinstance(outcome, Failure) and not crypto.target.source.is_in_the_clear
            yield Kept(crypto.keep(value)) if value is not None and is_reject else outcome
