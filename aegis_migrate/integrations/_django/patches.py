"""Every change that we make to Django's own classes. pyproject.toml bounds Django's version.

Django lets a field neither write two columns nor see where a query uses it. Its public ways, a
database backend or a manager of ours, would have every user change their settings or models. Each
wrapper here leaves a query alone unless it has one of our fields.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.models.expressions import Ref
from django.db.models.query import RawModelIterable, RawQuerySet
from django.db.models.sql import Query
from django.db.models.sql.compiler import SQLCompiler, SQLInsertCompiler, SQLUpdateCompiler

from aegis_migrate.integrations._django import catalog, migrating, raw, reads, trigger_mode, writes


@cache
def for_either_mode() -> None:
    _wrap(Query, "sql_with_params", catalog.wrap_print)
    _wrap(Query, "get_group_by_cols", trigger_mode.wrap_group_by)
    _wrap(SQLInsertCompiler, "as_sql", writes.wrap_insert)
    _wrap(RawQuerySet, "resolve_model_init_order", raw.wrap_init_order)
    _wrap(RawModelIterable, "__iter__", raw.wrap_iterate)
    _wrap(BaseDatabaseSchemaEditor, "alter_field", migrating.wrap_alter_field)
    _wrap(BaseDatabaseSchemaEditor, "remove_field", migrating.wrap_remove_field)
    _wrap(BaseDatabaseSchemaEditor, "effective_default", migrating.wrap_effective_default)


@cache
def for_application_mode() -> None:
    Ref.as_postgresql = reads.ref_as_postgresql  # the public hook for a vendor's SQL
    _wrap(SQLCompiler, "get_select", reads.wrap_get_select)
    _wrap(SQLCompiler, "get_converters", reads.wrap_get_converters)
    _wrap(SQLCompiler, "as_sql", reads.wrap_as_sql)
    _wrap(SQLUpdateCompiler, "as_sql", writes.wrap_update)


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """The wrapper is called with Django's own method, and then with that method's arguments."""
    original = getattr(owner, name)

    @wraps(original)
    def method(*args: Any, **options: Any) -> Any:
        return wrapper(original, *args, **options)

    setattr(owner, name, method)
