"""Finds pg_aegis for a field in trigger mode, before a statement takes plaintext to the server."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from aegis_migrate.errors import UsageError
from aegis_migrate.integrations import _schema
from aegis_migrate.integrations._django import common

_is_printing = ContextVar("is_printing", default=False)


def function(connection: Any, name: str) -> str:
    """With the extension's schema, which may be off the search_path."""
    schema = _find_schema(connection)
    return f"{common.quoted(schema)}.{name}" if schema else name


def require(connection: Any, field: Any) -> None:
    """Without it the statement would fail, and the server would log it with its values."""
    if not _is_printing.get() and not _find_schema(connection):
        raise UsageError(
            f"{common.label(field)} is in trigger mode, and the database has no pg_aegis.",
            "In application mode, name the playbook that lists this field in the setting "
            "AEGIS_PLAYBOOKS. In trigger mode, run `aegis-migrate run`, or `manage.py "
            "migrate` on a fresh database.",
        )


def reader_gives_bytes(connection: Any, table: str, reader: str) -> bool:
    """Each connection looks it up once for each database."""
    known: dict[object, bool | None] = vars(connection).setdefault("_pg_aegis_readers", {})
    place = (connection.settings_dict["NAME"], table, reader)
    if known.get(place) is None and not _is_printing.get():
        known[place] = _schema.reader_gives_bytes(partial(_run_uncounted, connection), *place[1:])
    return bool(known.get(place))


def _find_schema(connection: Any) -> str | None:
    """Each connection looks it up once for each database."""
    known: dict[str, str | None] = vars(connection).setdefault("_pg_aegis_schemas", {})
    database = connection.settings_dict["NAME"]
    if not known.get(database):
        known[database] = _schema.extension_schema(partial(_run_uncounted, connection))
    return known[database]


def _run_uncounted(connection: Any, statement: str) -> Any:
    """On the driver's own cursor, so that an application's `assertNumQueries` does not see it."""
    connection.validate_no_broken_transaction()
    with connection.cursor() as cursor, connection.wrap_database_errors:
        cursor.cursor.execute(statement)
        return cursor.fetchone()


def wrap_print(original: Callable[..., Any], query: Any) -> Any:
    """`str(queryset.query)` sends nothing, and must work with no database."""
    token = _is_printing.set(True)
    try:
        return original(query)
    finally:
        _is_printing.reset(token)
