"""Writes values again as they are, so that subscribers get those that a publication left out."""

from collections.abc import Iterator
from dataclasses import dataclass

from aegis_migrate.database.quoting import ROW
from aegis_migrate.engine.convert import ColumnCrypto, Outcome, Restored, Values
from aegis_migrate.engine.job import Side
from aegis_migrate.engine.jobs.sweeping import SweepingJob
from aegis_migrate.schema.target import Target


@dataclass(frozen=True)
class ResendNew(SweepingJob):
    since_xid: str  # this transaction and all later ones were published in full

    name = "resend"
    source = destination = Side.NEW

    def pending(self, target: Target) -> str:
        """A frozen row's xmin can seem to lie in the future."""
        since = f"pg_catalog.age('{self.since_xid}'::pg_catalog.xid)"
        is_sent = f"pg_catalog.age({ROW}.xmin) BETWEEN 0 AND {since}"
        return f"({self.has_value(target)} AND NOT {is_sent})"

    def convert(self, crypto: ColumnCrypto, values: Values) -> Iterator[Outcome]:
        return iter(values.sources)


class ResendLegacy(ResendNew):
    source = destination = Side.LEGACY

    def convert(self, crypto: ColumnCrypto, values: Values) -> Iterator[Outcome]:
        """They may be in the clear."""
        return (None if value is None else Restored(bytes(value)) for value in values.sources)
