"""In trigger mode, a field in a query stands for its plaintext, which the reader gives.

A value is sealed only as it is assigned to the column.
"""

from collections.abc import Callable
from typing import Any

from django.db.models.functions import Cast

from aegis_migrate.integrations._django import catalog, common
from aegis_migrate.integrations._django.common import Sql, quoted
from aegis_migrate.schema import names


class Plaintext(common.Column):
    def as_sql(self, compiler: Any, connection: Any) -> Sql:
        field = self.target
        if self.alias is None:  # in a constraint, where the row has no name
            decrypt = catalog.function(connection, "aegis_decrypt")
            return f"{decrypt}({quoted(field.column)}, %s::text)::{field.plain_type}", [field.key]
        reader = catalog.reader(connection, field)
        sql = read_sql(field, common.row_sql(self, compiler, connection))
        if reader.type == "bytea":
            sql = f"pg_catalog.convert_from({sql}, 'UTF8')"
        if not field.takes(reader):
            return f"{sql}::{field.plain_type}", []
        # Text must keep its type and collation. The rest may be text in another tenant's schema.
        return sql if field.python_type is str else f"{sql}::{reader.type}", []


def read_sql(field: Any, row: str) -> str:
    schema, _ = names.split_table(common.table_sql(field))
    if schema:  # row.reader is found only on the search_path
        return f"{quoted(schema, field.reader_name)}({row}.*)"
    return f"{row}.{quoted(field.reader_name)}"


def wrap_group_by(original: Callable[..., Any], query: Any, wrapper: Any = None) -> Any:
    """A subquery that reads an outer row's field needs that whole row, unless it is grouped too."""
    columns, whole = original(query, wrapper), wrapper or query
    reads_row = any(isinstance(each, Plaintext) for each in columns)
    return [*columns, whole] if reads_row and not whole.contains_aggregate else columns


class Sealed:
    """A value or a resolved expression, on its way into the column."""

    def __init__(self, field: Any, value: Any) -> None:
        self.field = field
        self.value = value

    def as_sql(self, compiler: Any, connection: Any) -> Sql:
        is_expression = hasattr(self.value, "as_sql")
        sql, params = compiler.compile(self.value) if is_expression else ("%s", [self.value])
        # Django prepares each Value inside an expression for saving too, as in bulk_update.
        params = [each.value if isinstance(each, Sealed) else each for each in params]
        encrypt = catalog.function(connection, "aegis_encrypt")
        return f"{encrypt}({self._as_text(sql, connection)}, %s::text)", [*params, self.field.key]

    def _as_text(self, sql: str, connection: Any) -> str:
        """By way of the field's type and the column's, in a spelling that no setting changes."""
        field, reader = self.field, catalog.reader(connection, self.field)
        if field.python_type is str:
            return f"({sql})::text"
        spell = catalog.function(connection, "aegis_text")
        if reader.category != "S" and reader.type != "bytea":
            return f"{spell}(({sql})::{field.plain_type}::{reader.type})"
        # django-pgcrypto-fields stores 2.0, which a cast to a float would make 2.
        is_given = isinstance(self.value, float | Cast)  # the Cast is bulk_update's
        if field.python_type is float and is_given:
            return f"({sql})::text"
        return f"{spell}(({sql})::{field.plain_type})"


def opened(field: Any, sealed: bytes | memoryview, connection: Any) -> Any:
    decrypt = catalog.function(connection, "aegis_decrypt")
    kind = catalog.reader(connection, field).type
    # Only a time with a zone needs its own type first, to come to the session's zone.
    casts = f"::{kind}" * (kind == "timestamp with time zone") + f"::{field.plain_type}"
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {decrypt}(%s::bytea, %s::text){casts}", [sealed, field.key])
        return cursor.fetchone()[0]
