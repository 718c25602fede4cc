"""The objects of a sealed column. `drop` leaves these, and an ORM's fresh database gets them.

The phases add them one by one, online, and from the same functions.
"""

from aegis_migrate.schema import columns, constraints, lookup_indexes, reader
from aegis_migrate.schema.sealed import SealedColumn


def on_table(column: SealedColumn) -> list[str]:
    """For a bytea column that exists. These hold the table's lock while they read it."""
    indexes = [lookup_indexes.of_tags(column)] if column.lookup else []
    return [
        *columns.set_storage(column),
        *constraints.add_format_check(column),
        constraints.validate(column, column.format_check),
        *(index.create_sql(column.table) for index in indexes),
    ]


def functions(column: SealedColumn, extension_schema: str) -> list[str]:
    """The reader and the matcher."""
    return [*reader.install_final(column, extension_schema), *reader.publish(column)]
