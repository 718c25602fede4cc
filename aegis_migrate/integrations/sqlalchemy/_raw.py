"""Refuses a raw query that would give a stored column as the plaintext, in either mode.

The type itself refuses a result of bytea. A legacy column may hold text, which only its origin
tells from a plaintext.
"""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from sqlalchemy import orm

from aegis_migrate.integrations.sqlalchemy import _internals
from aegis_migrate.integrations.sqlalchemy._following import runner
from aegis_migrate.integrations.sqlalchemy._reading import origins
from aegis_migrate.integrations.sqlalchemy._type import BYTEA_OID, is_sealed, stored_form_selected


@sa.event.listens_for(sa.Engine, "after_cursor_execute")
def _refuse_stored_form(
    connection: sa.Connection, cursor: Any, _sql: Any, _values: Any, context: Any, _: Any
) -> None:
    query = getattr(context, "invoked_statement", None)
    for position, column in _sealed_columns(query):
        found = cursor.description or ()
        # Matched by position, `SELECT *` gives the attribute the legacy column.
        if any(each[0] == column.name and each[1] == BYTEA_OID for each in found):
            raise stored_form_selected()
        if position is None:
            names = [each[0] for each in found]
            matches = (names.index(it) for it in (column.name, column.key) if it in names)
            position = next(matches, len(found))
        if position < len(found) and (oid := _table_oid(cursor, position)):
            table = runner(connection)(
                f"SELECT relname::text FROM pg_catalog.pg_class WHERE oid = {oid:d}"
            )
            if any(table[0] == getattr(each.table, "name", None) for each in origins(column)):
                raise stored_form_selected()


def _sealed_columns(query: Any) -> Iterator[tuple[int | None, Any]]:
    """Those that a raw query fills, each with its position unless it is matched by name."""
    raw = query.element if isinstance(query, orm.FromStatement) else query
    if isinstance(raw, sa.TextualSelect):
        for position, column in enumerate(raw.selected_columns):
            if is_sealed(column):
                yield position if raw.positional else None, column
    if isinstance(raw, sa.TextClause | sa.TextualSelect) and raw is not query:
        wanted = sa.select(*_internals.selected_entities(query)).selected_columns
        yield from ((None, each) for each in wanted if is_sealed(each))


def _table_oid(cursor: Any, position: int) -> int | None:
    """The table that a result's column comes from unchanged. Only psycopg and psycopg2 tell."""
    if result := getattr(getattr(cursor, "_cursor", cursor), "pgresult", None):
        return int(result.ftable(position))
    return getattr(cursor.description[position], "table_oid", None)
