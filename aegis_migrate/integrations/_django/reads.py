"""In application mode, a query may select a field, test it for NULL, or look a value up.

Any other use would work on ciphertext and give a wrong answer, so it raises.
"""

# Django ships no type hints.
# mypy: allow-subclassing-any

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from django.db.models import Expression, Subquery, Value
from django.db.models.expressions import Col
from django.db.models.sql import Query

from aegis_migrate.integrations._django import common
from aegis_migrate.integrations._django.common import Sql
from aegis_migrate.integrations._in_process import Name, needs_plaintext

# The fields that the SELECT list being compiled has named so far. None outside such a list.
_named = ContextVar[list[Any] | None]("named", default=None)
# The SELECT list of each part of the UNION, INTERSECT or EXCEPT being compiled. None outside one.
_parts = ContextVar[list[list[Any]] | None]("parts", default=None)


class Stored(common.Column):
    """The value as it is stored, which the field's converter opens."""

    def as_sql(self, compiler: Any, connection: Any) -> Sql:
        _note_use(self.target)
        column = common.in_process(self.target, connection)
        return column.select_sql(self.namer(compiler, connection)), []

    def namer(self, compiler: Any, connection: Any) -> Name:
        if self.alias is None:
            raise needs_plaintext(common.label(self.target), "in a constraint or an index")
        row = common.row_sql(self, compiler, connection)
        return lambda name: f"{row}.{common.quoted(name)}"


def _note_use(field: Any) -> None:
    if (named := _named.get()) is None:
        raise needs_plaintext(common.label(field), "to filter, order, group or compute")
    named.append(field)


def _selected_field(expression: Any) -> Any:
    """The field, if this is just its value, or a subquery that selects just its value."""
    if isinstance(expression, Stored):
        return expression.target
    if isinstance(expression, Subquery):
        # Other SQL around the query, such as ARRAY(…), computes with the value.
        template = expression.extra.get("template", expression.template)
        is_bare = template == Subquery.template and type(expression).as_sql is Subquery.as_sql
        return _selected_field(expression.query) if is_bare else None
    if isinstance(expression, Query):
        selected = (*expression.select, *expression.annotation_select.values())
        return next(filter(None, map(_selected_field, selected)), None)
    return None


class _Opened(Expression):
    """Opens a subquery's value, whatever `output_field` the subquery was given."""

    def __init__(self, subquery: Any) -> None:
        super().__init__(subquery.output_field)
        self.field_inside = _selected_field(subquery)

    def get_db_converters(self, connection: Any) -> Any:
        return self.field_inside.get_db_converters(connection) + super().get_db_converters(
            connection
        )


def wrap_get_converters(original: Callable[..., Any], compiler: Any, expressions: Any) -> Any:
    def opened(each: Any) -> Any:
        return _Opened(each) if not isinstance(each, Col) and _selected_field(each) else each

    return original(compiler, list(map(opened, expressions)))


def wrap_get_select(
    original: Callable[..., Any], compiler: Any, with_col_aliases: bool = False
) -> Any:
    named: list[Any] = []
    token = _named.set(named)
    try:
        result = original(compiler, with_col_aliases=with_col_aliases)
    finally:
        _named.reset(token)
    if named:
        _check_select(compiler.query, [each[0] for each in result[0]], named, with_col_aliases)
    return result


def _check_select(query: Any, selected: list[Any], named: list[Any], is_derived: bool) -> None:
    """`is_derived` is true in a FROM or a UNION, where the query around it goes through a Ref."""
    fields = list(filter(None, map(_selected_field, selected)))
    if len(named) > len(fields):
        culprit = next((it for it in named if named.count(it) > fields.count(it)), named[0])
        raise needs_plaintext(common.label(culprit), "in a function or an aggregate")
    if query.distinct and not query.distinct_fields:
        for each in filter(_selected_field, selected):
            if not any(_is_key_of(each, other) for other in selected):
                raise needs_plaintext(common.label(_selected_field(each)), "to tell rows apart")
    if query.subquery and not is_derived:
        for field in fields:
            _note_use(field)


def _is_key_of(value: Any, other: Any) -> bool:
    """Beside its row's primary key, a value does not decide which rows are equal."""
    are_columns = isinstance(value, Col) and isinstance(other, Col)
    return are_columns and other.target.primary_key and other.alias == value.alias


def wrap_as_sql(
    original: Callable[..., Any],
    compiler: Any,
    with_limits: bool = True,
    with_col_aliases: bool = False,
) -> Any:
    query, outer = compiler.query, _parts.get()
    if outer is None and not query.combinator:
        return original(compiler, with_limits, with_col_aliases)
    parts: list[list[Any]] = []
    token = _parts.set(parts if query.combinator else None)
    try:
        result = original(compiler, with_limits, with_col_aliases)
    finally:
        _parts.reset(token)
    parts.insert(0, [each[0] for each in compiler.select])
    if outer is not None and with_col_aliases:
        outer += parts
    if query.combinator:
        _check_parts(parts, query.combinator_all)
        if query.subquery and not with_col_aliases:
            for field in filter(None, map(_selected_field, parts[0])):
                _note_use(field)
    return result


def _check_parts(parts: list[list[Any]], keeps_all: bool) -> None:
    places = list(zip(*parts, strict=False))
    for place in places:
        if not (field := next(filter(None, map(_selected_field, place)), None)):
            continue
        # Whatever stands in one place is opened as the first query's column is.
        filled = [n for n, it in enumerate(place) if not (n and _is_null(it))]
        if any(getattr(_selected_field(place[n]), "listed", 0) is not field.listed for n in filled):
            raise needs_plaintext(common.label(field), "in one place of a union with another field")
        keys = (it for it in places if not [n for n in filled if not _is_key_of(place[n], it[n])])
        if not keeps_all and not any(keys):
            raise needs_plaintext(common.label(field), "to tell rows apart")


def _is_null(expression: Any) -> bool:
    return isinstance(expression, Value) and expression.value is None


def ref_as_postgresql(ref: Any, compiler: Any, connection: Any) -> Any:
    if field := _selected_field(ref.source):
        raise needs_plaintext(common.label(field), "to filter, order, group or compute")
    return ref.as_sql(compiler, connection)
