"""Every private name of SQLAlchemy's that we use. pyproject.toml bounds SQLAlchemy's version."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy.sql import crud


def wrap_assignments(wrapper: Callable[..., Any]) -> None:
    """The one function that lists the columns of every kind of INSERT and UPDATE.

    SQLAlchemy has no public way to add one. The wrapper gets that function, then its arguments.
    """
    crud._get_crud_params = partial(wrapper, crud._get_crud_params)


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
