"""What the modules here share: a field's names in SQL, and its column in application mode."""

# Django ships no type hints.
# mypy: allow-subclassing-any

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from django.conf import settings
from django.db import DataError
from django.db.models.expressions import Col
from psycopg import pq
from psycopg.conninfo import make_conninfo

from aegis_migrate.database.quoting import ident
from aegis_migrate.errors import UsageError
from aegis_migrate.integrations import _following, _schema
from aegis_migrate.integrations._column_type import ValueRefused
from aegis_migrate.integrations._in_process import InProcess
from aegis_migrate.schema import names

Sql = tuple[str, list[Any]]
USUAL_PLAYBOOK = "aegis-migrate.toml"
_OF_LIBPQ = {each.keyword.decode() for each in pq.Conninfo.get_defaults()} - {"password"}


class Column(Col):
    """One of our fields in a query. Its type is Django's own field, and its lookups are ours."""

    def get_lookup(self, name: str) -> Any:
        return self.target.get_lookup(name)

    def get_transform(self, name: str) -> Any:
        return self.target.get_transform(name)


def playbook_paths() -> Sequence[_schema.PlaybookPath]:
    paths = getattr(settings, "AEGIS_PLAYBOOKS", ())
    if not isinstance(paths, list | tuple):
        raise UsageError(
            "The setting AEGIS_PLAYBOOKS is not a list.",
            'Write it as AEGIS_PLAYBOOKS = ["aegis-migrate.toml"].',
        )
    return paths


def find_among(paths: Sequence[_schema.PlaybookPath], field: Any) -> _following.Listed | None:
    """None in trigger mode. Tenants' columns that move together are alike, so the first serves."""
    schema, name = names.split_table(table_sql(field))
    found = [each for it in paths for each in _following.find_all(it, schema, name, field.column)]
    if len({(it.playbook.name, replace(it.column, table="")) for it in found}) > 1:
        raise UsageError(
            f"The playbooks list {label(field)} in several schemas, in different ways.",
            "List all of them in one playbook, alike but for `table`. Or name the schema in "
            "`db_table`.",
        )
    return next(iter(found), None)


def is_ours(field: Any) -> bool:
    return hasattr(field, "legacy_column")


def is_in_process(field: Any) -> bool:
    return getattr(field, "listed", None) is not None


def in_process(field: Any, connection: Any, kind: type[InProcess] = InProcess) -> InProcess:
    known = vars(connection).setdefault("_aegis_dsns", {})
    place = tuple(connection.settings_dict[each] for each in ("HOST", "PORT", "NAME", "USER"))
    if place not in known:  # a test runner changes the NAME
        given = connection.get_connection_params().items()
        known[place] = make_conninfo(**{name: it for name, it in given if name in _OF_LIBPQ})
    # A backend may make a short-lived token for each connection.
    follower = field.listed.follower(known[place], partial(_password, connection))
    column = kind(follower, field.listed.column)
    column.require_key(field.key)
    return column


def _password(connection: Any) -> str | None:
    password: str | None = connection.get_connection_params().get("password")
    return password


@contextmanager
def as_data_error() -> Iterator[None]:
    """A value that the column's type refuses is raised as the server's refusal would be."""
    try:
        yield
    except ValueRefused as refusal:
        raise DataError(str(refusal)) from None


def label(field: Any) -> str:
    return f"{field.model._meta.label}.{field.name}"


def quoted(*parts: str) -> str:
    return ident(*parts).replace("%", "%%")


def table_sql(field: Any) -> str:
    table: str = field.model._meta.db_table
    return table if table[0] == table[-1] == '"' else f'"{table}"'


def row_key(field: Any) -> list[str]:
    """The columns of the primary key."""
    meta = field.model._meta
    return [each.column for each in getattr(meta, "pk_fields", [meta.pk])]


def row_sql(column: Any, compiler: Any, connection: Any) -> str:
    """The table's name or alias, spelt as this version of Django spells it."""
    sql: str = Col.as_sql(column, compiler, connection)[0]
    return sql.removesuffix(f".{connection.ops.quote_name(column.target.column)}")


def runner(connection: Any) -> _schema.Run:
    def run(statement: str) -> Any:
        with connection.cursor() as cursor:
            cursor.execute(statement)
            return cursor.fetchone() if cursor.description else None

    return run
