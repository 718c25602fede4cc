"""The objects of a sealed column. `drop` leaves these, and script.py makes them at once.

The phases add them one by one, online, and from the same functions.
"""

from aegis_migrate.schema import columns, constraints, guard, lookup_indexes, reader, rules
from aegis_migrate.schema.rules import Rules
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


def guarding(column: SealedColumn, held_to: Rules | None, extension_schema: str) -> list[str]:
    """The rules, the guard and the DEFAULT. The guard's record needs the root key."""
    stored = rules.store(column, held_to) if held_to else []
    return [*stored, *guard.install(column, held_to, extension_schema)]
