"""Every private name of SQLAlchemy's that we use. pyproject.toml bounds SQLAlchemy's version."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy.dialects.postgresql.base import PGDialect
from sqlalchemy.sql import crud


def wrap_assignments(wrapper: Callable[..., Any]) -> None:
    """The one function that lists the columns of every kind of INSERT and UPDATE.

    SQLAlchemy has no public way to add one. The wrapper gets that function, then its arguments.
    """
    crud._get_crud_params = partial(wrapper, crud._get_crud_params)


# `use_playbook` puts the driver's own compiler behind ours. Most of its methods have no types.
_DriverCompiler: Any = object


class Compiler(_DriverCompiler):  # type: ignore[misc]
    """Hands three private steps of compiling to methods that our subclasses define."""

    result_type: Any = None  # while it is set, it replaces the type of a result's column

    def _label_select_column(
        self, select: Any, column: Any, gives_result: bool, *arguments: Any, **options: Any
    ) -> Any:
        label = partial(super()._label_select_column, select, column, gives_result, *arguments)
        return self.selected(select, column, gives_result, partial(label, **options))

    def _add_to_result_map(self, keyname: str, name: str, objects: Any, type_: Any) -> None:
        super()._add_to_result_map(keyname, name, objects, self.result_type or type_)

    def _process_numeric(self) -> None:
        """PostgreSQL refuses a numbered parameter that the statement does not use."""
        everything: Any = self.bind_names
        self.bind_names: dict[Any, str] = self.sent()
        super()._process_numeric()
        self.bind_names = everything


def copy_of(clause: Any) -> Any:
    return clause._clone()


def with_type(bind: Any, kind: Any) -> Any:
    """A copy of an untyped parameter that keeps its place in a cached statement."""
    return bind._with_binary_element_type(kind)


def selected_entities(query: Any) -> Any:
    return query._raw_columns


def is_distinct_without_on(select: Any) -> bool:
    has_on = select._distinct_on or getattr(select, "_pre_columns_clause", None) is not None
    return bool(select._distinct and not has_on)


def sorting(statement: Any) -> tuple[Any, ...]:
    """What it orders and groups by."""
    order, group = (getattr(statement, f"_{it}_by_clauses", ()) for it in ("order", "group"))
    return (*order, *group)


def parts_after_rows(statement: Any) -> tuple[Any, ...]:
    """The clauses that see a SELECT's groups, or the rows that another statement has written."""
    if getattr(statement, "_group_by_clauses", ()) and hasattr(statement, "_having_criteria"):
        return (*statement._raw_columns, *statement._having_criteria, *sorting(statement))
    return tuple(getattr(statement, "_returning", ()))


def without_driver(dialect: Any) -> Any:
    """With this one, a type's processors do only the type's own work, as for an enum or JSON."""
    if "aegis_bare" not in vars(dialect):
        dialect.aegis_bare = bare = PGDialect()  # type: ignore[no-untyped-call]
        bare.supports_native_decimal = True
        bare._json_serializer = dialect._json_serializer
        bare._json_deserializer = dialect._json_deserializer
    return dialect.aegis_bare


def gives_addresses(dialect: Any) -> bool:
    """True if the driver gives an `inet` as an object of `ipaddress`, and not as text."""
    is_native = getattr(dialect, "_native_inet_types", None)
    return dialect.driver != "psycopg2" and is_native is not False


def type_in_revision(kind: Any, autogen_context: Any) -> str:
    """Alembic's own code for a type, with its imports."""
    from alembic.autogenerate import render

    return render._repr_type(kind, autogen_context)
