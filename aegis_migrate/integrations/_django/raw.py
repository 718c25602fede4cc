"""Keeps `raw()` from giving a stored column for the field's value, in either mode.

With `SELECT *`, the legacy column would overwrite the attribute, and a row that is not back-filled
would load as None. Where the row does not settle the value, the field is left deferred.
"""

from collections.abc import Callable, Iterator
from typing import Any

from django.db import connections
from psycopg.postgres import types

from aegis_migrate.integrations._django import common

_BYTEA = types["bytea"].oid
_LEGACY = "_aegis_legacy_{}"  # the attribute that holds a legacy value while its row is loaded


def _ours(queryset: Any) -> list[Any]:
    return list(filter(common.is_ours, queryset.model._meta.fields))


def wrap_init_order(original: Callable[..., Any], queryset: Any) -> Any:
    names, positions, annotations = original(queryset)
    if not (fields := _ours(queryset)):
        return names, positions, annotations
    result, columns = queryset.query.cursor.pgresult, queryset.columns
    queryset._aegis_sealed = {
        field
        for field in fields
        if field.column in columns and result.ftype(columns.index(field.column)) == _BYTEA
    }
    for field in fields:
        if field in queryset._aegis_sealed and columns.count(field.legacy_column) == 1:
            # In a join, a column of that name may be another table's or another row's.
            at, table = (
                columns.index(field.legacy_column),
                result.ftable(columns.index(field.column)),
            )
            if table and result.ftable(at) == table:
                annotations.append((_LEGACY.format(field.name), at))
        named = [each for each in annotations if each[0] == field.attname]
        # `email_plain AS email` is neither bytea nor a table's column. It gives the value if no
        # other column does, and as in Django the first of a name counts.
        if named and field.column not in columns:
            first = named[0][1]
            if result.ftype(first) != _BYTEA and not result.ftable(first):
                del named[0]
        annotations = [each for each in annotations if each not in named]
    return names, positions, annotations


def wrap_iterate(original: Callable[..., Any], iterable: Any) -> Iterator[Any]:
    queryset = iterable.queryset
    if not (fields := _ours(queryset)):
        yield from original(iterable)
        return
    for instance in original(iterable):
        for field in fields:
            is_sealed = field in queryset._aegis_sealed
            _settle(vars(instance), field, is_sealed, connections[queryset.db])
        yield instance


def _settle(loaded: dict[str, Any], field: Any, is_sealed: bool, connection: Any) -> None:
    """`is_sealed` says that the query selected the new column itself."""
    has_legacy = _LEGACY.format(field.name) in loaded
    legacy = loaded.pop(_LEGACY.format(field.name), None)
    if not is_sealed:
        return
    column = common.in_process(field, connection) if common.is_in_process(field) else None
    if column and not column.writes_new:
        loaded[field.attname] = None  # nothing keeps the new column up to date yet
    if loaded.get(field.attname) is not None or (has_legacy and legacy is None):
        return
    if column and isinstance(legacy, bytes) and not column.target.legacy.secret_by:
        loaded[field.attname] = field.from_text(column.open_legacy_text(legacy), column)
    elif has_legacy or not column or column.writes_legacy:
        loaded.pop(field.attname, None)
