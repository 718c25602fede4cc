"""Where a sealed column's values come from. Each kind of legacy column has a class here."""

from aegis_migrate.ciphers.legacy import NO_FORM, LegacyForm
from aegis_migrate.schema.sources.base import Source
from aegis_migrate.schema.sources.none import NoSource
from aegis_migrate.schema.sources.pgcrypto import PgcryptoSource
from aegis_migrate.schema.sources.plain import PlainSource

__all__ = ["Source", "kind_of"]


def kind_of(form: LegacyForm) -> type[Source]:
    if form.form == NO_FORM:
        return NoSource
    return PlainSource if form.is_plain else PgcryptoSource
