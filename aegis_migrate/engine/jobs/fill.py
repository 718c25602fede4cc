"""The back-fill: opens each legacy value, and seals it into the new column."""

from collections.abc import Iterator
from itertools import zip_longest

from aegis_migrate.ciphers.envelope import MAX_PLAINTEXT_BYTES
from aegis_migrate.ciphers.fast_path import Finished
from aegis_migrate.ciphers.legacy import MAX_VALUE_BYTES
from aegis_migrate.database.quoting import ROW
from aegis_migrate.engine.convert import TOO_LARGE, ColumnCrypto, Outcome, Oversized, Values
from aegis_migrate.engine.job import Side
from aegis_migrate.engine.jobs.sweeping import FillingJob
from aegis_migrate.schema import closing
from aegis_migrate.schema.target import Target


class Fill(FillingJob):
    name = "fill"
    source, destination = Side.LEGACY, Side.NEW
    largest_source = MAX_VALUE_BYTES
    reopens_finished_run = True  # so that `status` keeps its totals

    def pending(self, target: Target) -> str:
        is_unconverted = closing.is_unconverted_sql(f"{ROW}.{target.new_sql}")
        return f"({self.has_value(target)} AND {is_unconverted})"

    def convert_natively(self, crypto: ColumnCrypto, values: Values) -> Finished | None:
        if any(values.oversized):
            return None
        return crypto.seal_natively(values.sources, values.tenants)

    @staticmethod
    def convert(crypto: ColumnCrypto, values: Values) -> Iterator[Outcome]:
        seal = crypto.sealer(len(values.sources))
        opened = crypto.opener.open(values.rows(values.sources))
        for value, digest in zip_longest(values.sources, values.oversized):
            if value is None:
                yield None if digest is None else Oversized(digest)
            elif not isinstance(plaintext := next(opened), bytes):
                yield plaintext
            else:  # text can grow on its way to UTF-8
                yield seal(plaintext) if len(plaintext) <= MAX_PLAINTEXT_BYTES else TOO_LARGE
