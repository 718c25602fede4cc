"""What a field in trigger mode asks the catalog. Each connection asks once for each database."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from aegis_migrate.errors import UsageError
from aegis_migrate.integrations import _matchers, _schema
from aegis_migrate.integrations._django import common

T = TypeVar("T")
_is_printing = ContextVar("is_printing", default=False)


def function(connection: Any, name: str) -> str:
    """With the extension's schema, which may be off the search_path."""
    schema = _ask(connection, _schema.extension_schema)
    return f"{common.quoted(schema)}.{name}" if schema else name


def reader(connection: Any, field: Any) -> _matchers.Reader:
    """Raises if there is no pg_aegis, since the server would log the statement with its values."""
    if not _is_printing.get() and not _ask(connection, _schema.extension_schema):
        raise UsageError(
            f"{common.label(field)} is in trigger mode, and the database has no pg_aegis.",
            "In application mode, name the playbook that lists this field in the setting "
            "AEGIS_PLAYBOOKS. In trigger mode, run `aegis-migrate run`, or `manage.py "
            "migrate` on a fresh database.",
        )
    table = common.table_sql(field)
    found = _ask(connection, _matchers.find_reader, table, field.reader_name)
    return found or _matchers.Reader("text", "S")


def matcher(connection: Any, field: Any) -> _matchers.Matcher | None:
    table = common.table_sql(field)
    return _ask(connection, _matchers.find, table, field.legacy_column, field.key, keeps_none=True)


def forget(connection: Any) -> None:
    vars(connection).pop("_aegis_catalog", None)


def _ask(
    connection: Any, find: Callable[..., T | None], *about: str, keeps_none: bool = False
) -> T | None:
    known: dict[object, T | None] = vars(connection).setdefault("_aegis_catalog", {})
    place = (connection.settings_dict["NAME"], find, *about)
    if place not in known and not _is_printing.get():
        found = find(partial(run, connection), *about)
        if found or keeps_none:
            known[place] = found
    return known.get(place)


def run(connection: Any, statement: str) -> Any:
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
