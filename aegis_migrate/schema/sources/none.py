"""No legacy column at all: the column is born sealed, and behaves as a plain one of its type."""

from aegis_migrate.schema.sources.plain import PlainSource


class NoSource(PlainSource):
    has_column = False

    def __str__(self) -> str:
        return f"born sealed, {self.column_type}"
