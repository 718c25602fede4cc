"""Where a sealed column's values come from. Each kind of legacy column has a class here."""

from aegis_migrate.ciphers.legacy import LegacyForm
from aegis_migrate.schema.sources.base import Source
from aegis_migrate.schema.sources.pgcrypto import PgcryptoSource
from aegis_migrate.schema.sources.plain import PlainSource

__all__ = ["Source", "kind_of"]


def kind_of(form: LegacyForm) -> type[Source]:
    return PlainSource if form.is_plain else PgcryptoSource
