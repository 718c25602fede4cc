"""The SQL that reads and searches a column in application mode.

The server sees only ciphertext, so the column may be selected, counted, tested for NULL and looked
up. Every other use would give a wrong answer with no error, and so is refused.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql import operators

from aegis_migrate.errors import UsageError
from aegis_migrate.integrations._following import Listed
from aegis_migrate.integrations._in_process import Name, needs_plaintext
from aegis_migrate.integrations.sqlalchemy import _internals
from aegis_migrate.integrations.sqlalchemy._following import Following, runner, table_name
from aegis_migrate.integrations.sqlalchemy._parameters import Given, ParameterCompiler
from aegis_migrate.integrations.sqlalchemy._type import (
    brings_collation,
    is_sealed,
    stored_form_selected,
)
from aegis_migrate.integrations.sqlalchemy._values import Converter, bind_processor

_IN_AN_EXPRESSION = "for ordering, grouping, LIKE, ranges, joins or functions"
# Whether each operator negates its test.
_NULL_TESTS = {operators.is_: False, operators.is_not: True}
_SEARCHES = {operators.eq: False, operators.in_op: False, operators.ne: True}
_SEARCHES |= {operators.not_in_op: True}
# In a fragment of SQL: a string, or else a name with the table's name that may stand before it.
_WORD = re.compile(r"""'[^']*'|(?<![:\w])(?:("[^"]+"|\w+)\.)?("[^"]+"|\w+)""")
_POSITION = re.compile(r"(?:^|,)\s*(\d+)(?=\s*(?:$|,|asc|desc|nulls))", re.IGNORECASE)


class _Opened(sa.types.UserDefinedType[Any]):
    """The type of a result column that the process opens."""

    cache_ok = False

    def __init__(self, following: Following, listed: Listed, converter: Converter) -> None:
        self.following, self.listed, self.converter = following, listed, converter

    def result_processor(self, dialect: sa.Dialect, coltype: object) -> Any:
        return lambda value: self.converter.value(value, self.following.column(self.listed))


class ReadingCompiler(ParameterCompiler):
    _passed: Any = None  # the one element that may be compiled as it is stored

    def converter(self, column: Any) -> Converter:
        return Converter(column.type.plain, self.dialect, column)

    def row_names(self, column: sa.ColumnClause[Any], **options: Any) -> Name:
        """Names other columns of the row that this one is in."""
        quote, options["add_to_result_map"] = self.preparer.quote, None
        row = super().visit_column(column, **options).removesuffix(quote(column.name))
        return lambda name: row + quote(name)

    def visit_column(self, column: Any, *arguments: Any, **options: Any) -> Any:
        query = self.stack[-1]["selectable"] if self.stack else None
        # DDL has no query. The type itself checks what a raw one gives.
        if not is_sealed(column) or query is None or isinstance(query, sa.TextualSelect):
            return super().visit_column(column, *arguments, **options)
        if column is not self._passed:
            raise refusal(column, _IN_AN_EXPRESSION)
        sql = super().visit_column(column, *arguments, **options)
        if (stored := stored_column(column)) is None:
            return sql  # a subquery has selected it already
        sql = self.compiled_for(stored)[1].select_sql(self.row_names(column, **options))
        # In a CTE, RETURNING gives a column no label, and the query around it asks by name.
        is_bare = options.get("within_columns_clause") and not options.get("within_label_clause")
        return f"{sql} AS {self.preparer.quote(column.name)}" if is_bare else sql

    def selected(self, select: Any, column: Any, gives_result: bool, sql: Callable[[], str]) -> str:
        if not is_sealed(column):
            return sql()
        if select is not None and _internals.is_distinct_without_on(select):
            _require_row_key(select, column, "with DISTINCT")
        outer = self.result_type
        if gives_result and (origin := next(origins(column), None)) is not None:
            listed, _ = self.compiled_for(origin)
            self.result_type = _Opened(self.following, listed, self.converter(origin))
        with self._passing(column):
            labelled = sql()
        self.result_type = outer
        return labelled

    def visit_label(self, label: Any, *arguments: Any, **options: Any) -> Any:
        if is_sealed(label) and options.get("render_label_as_label") is label:
            raise refusal(label, _IN_AN_EXPRESSION)
        return super().visit_label(label, *arguments, **options)

    def visit_grouping(self, grouping: Any, *arguments: Any, **options: Any) -> Any:
        is_subquery = isinstance(grouping, sa.ScalarSelect)
        if is_subquery and is_sealed(grouping) and grouping is not self._passed:
            raise refusal(grouping, _IN_AN_EXPRESSION)
        return super().visit_grouping(grouping, *arguments, **options)

    def visit_unary(self, unary: Any, *arguments: Any, **options: Any) -> Any:
        with self._passing(unary.element if unary.operator is operators.exists else None):
            return super().visit_unary(unary, *arguments, **options)

    def visit_function(self, func: Any, *arguments: Any, **options: Any) -> Any:
        counted = next(iter(func.clauses), None) if func.name.lower() == "count" else None
        options["within_label_clause"] = True
        with self._passing(counted):
            return super().visit_function(func, *arguments, **options)

    def visit_textual_select(self, taf: Any, *arguments: Any, **options: Any) -> Any:
        if self.stack and any(map(is_sealed, taf.selected_columns)):
            raise stored_form_selected()
        return super().visit_textual_select(taf, *arguments, **options)

    def visit_textclause(self, textclause: Any, *arguments: Any, **options: Any) -> Any:
        """A fragment that names a stored column, or orders by its place, would use ciphertext."""
        entry: Any = self.stack[-1] if self.stack else {}
        query, text = entry.get("selectable"), textclause.text
        words = {tuple(map(_name, each)) for each in _WORD.findall(text)}
        for source in entry.get("correlate_froms", ()):
            for column in filter(is_sealed, getattr(source, "c", ())):
                names = [column.name]
                if (stored := stored_column(column)) is not None:
                    names.append(self.compiled_for(stored)[1].target.column)
                rows = ("", getattr(source, "name", ""))
                if any((row, name) in words for row in rows for name in names):
                    raise refusal(column, "in a text() fragment")
        if any(each is textclause for each in _internals.sorting(query)):
            for place, column in enumerate(query.selected_columns, 1):
                if is_sealed(column) and str(place) in _POSITION.findall(text):
                    raise refusal(column, _IN_AN_EXPRESSION)
        return super().visit_textclause(textclause, *arguments, **options)

    def visit_compound_select(self, cs: Any, *arguments: Any, **options: Any) -> Any:
        for columns in zip(*(each.selected_columns for each in cs.selects), strict=False):
            sealed = [each for each in columns if is_sealed(each)]
            if not sealed:
                continue
            if cs.keyword.value != "UNION ALL":
                for select, column in zip(cs.selects, columns, strict=True):
                    _require_row_key(select, column, f"with {cs.keyword.value}")
            # Whatever stands in one place is opened as the first query's column is.
            found = {self.compiled_for(each)[0] for it in sealed for each in origins(it)}
            others = [each for each in columns[1:] if not isinstance(_bare(each), sa.Null)]
            if len(found) > 1 or not all(map(is_sealed, (columns[0], *others))):
                raise refusal(sealed[0], "in one place of a UNION with another column")
        return super().visit_compound_select(cs, *arguments, **options)

    def visit_binary(self, binary: Any, *arguments: Any, **options: Any) -> Any:
        column, other, operator = _bare(binary.left), binary.right, binary.operator
        if operator in (operators.eq, operators.ne) and isinstance(column, sa.BindParameter):
            column, other = _bare(other), binary.left
        if not is_sealed(column) or (operator in _NULL_TESTS and not self.stack):  # as in DDL
            return super().visit_binary(binary, *arguments, **options)
        if isinstance(other, sa.True_ | sa.False_):
            other = sa.literal(isinstance(other, sa.True_))
        if operator in _NULL_TESTS and isinstance(other, sa.Null):
            sql, is_negated = self.is_null_sql(column, **options), _NULL_TESTS[operator]
        elif operator in _SEARCHES and isinstance(other, sa.BindParameter):
            sql, is_negated = self.search_sql(column, other, **options), _SEARCHES[operator]
        else:
            raise refusal(column, _IN_AN_EXPRESSION)
        return f"(NOT {sql})" if is_negated else sql

    def is_null_sql(self, column: Any, **options: Any) -> str:
        if (stored := stored_column(column)) is not None:
            return self.compiled_for(stored)[1].is_null_sql(self.row_names(column, **options))
        with self._passing(column):
            return f"({self.process(column, **options | {'add_to_result_map': None})} IS NULL)"

    def search_sql(self, column: Any, bind: Any, as_listed: bool = False, **options: Any) -> str:
        """True if the column has the parameter's value, or one of a list, and NULL as in SQL."""
        if (stored := stored_column(column)) is None:
            raise refusal(column, "in a search outside the subquery that selects it")
        is_returned = options.get("within_columns_clause") and self.stack[-1]["selectable"].is_dml
        if is_returned or (column.table.name == "excluded" and column.table is not stored.table):
            # A search names the rows that held the value before the statement began.
            raise refusal(column, "in a search of `excluded`, or in RETURNING")
        if not isinstance(bind, sa.BindParameter) or brings_collation(bind, column):
            raise refusal(column, _IN_AN_EXPRESSION)
        row_key = [each.name for each in getattr(stored.table, "primary_key", ())]
        if not row_key:
            raise UsageError(
                f"In application mode, a search of {stored} needs the table's primary key.",
                "Declare it in the Table.",
            )
        listed, compiled = self.compiled_for(stored)
        ignore_case = as_listed and compiled.target.lookup == "caseless"
        converter, table = self.converter(stored), table_name(stored.table)
        converter.require_equality(compiled, ignore_case, self)
        source, is_list, search = self.withhold(bind, **options), bind.expanding, object()

        process = bind_processor(bind.type, self.dialect)

        def plaintexts(given: Given) -> list[Any]:
            value = given.values[source]
            return list(map(process, value if is_list else [value]))

        def array(slot: str, given: Given) -> list[Any]:
            if search not in given.shared:
                connection = given.execution.connection() if given.execution else None
                assert connection is not None
                running, values = self.running(listed), plaintexts(given)
                sought = (converter.sought(each, running) for each in values if each is not None)
                given.shared[search] = running.search_values(
                    [*chain(*sought)], row_key, runner(connection), ignore_case, table
                )
            return list(given.shared[search][slot])

        def is_unknown(given: Given) -> bool | None:
            """None leaves it to the row: a comparison with a NULL there is unknown."""
            wanted = plaintexts(given)
            return (None in wanted or None) if wanted else False

        name = self.row_names(column, **options)
        # GROUP BY needs the very parameters that the same test has among the selected columns.
        if (test := (listed, name(column.name), source, ignore_case)) not in self.searches:
            found = compiled.search_sql(
                name, row_key, lambda slot: self.made(partial(array, slot), **options), ignore_case
            )
            unknown = f"CAST({self.made(is_unknown, **options)} AS boolean)"
            is_null = f"COALESCE({unknown}, {compiled.is_null_sql(name)})"
            # The second arm matters only under NOT. Elsewhere the planner drops it.
            self.searches[test] = f"({found} OR {is_null} AND NULL)"
        return self.searches[test]

    @contextmanager
    def _passing(self, element: Any) -> Iterator[None]:
        while isinstance(element, sa.Label):
            element = element.element
        outer, self._passed = self._passed, element
        try:
            yield
        finally:
            self._passed = outer


def stored_column(column: Any) -> sa.ColumnClause[Any] | None:
    """The table's own column, if this is that or an alias's. None for a subquery's."""
    source = column.table if isinstance(column, sa.ColumnClause) else None
    while isinstance(source, sa.Alias | sa.TableSample):
        source = source.element
    return source.c[column.key] if isinstance(source, sa.TableClause) else None


def origins(element: Any) -> Iterator[sa.ColumnClause[Any]]:
    """The tables' columns that a selected value comes from."""
    element = _bare(element)
    if isinstance(element, sa.ScalarSelect):
        yield from origins(element.element.selected_columns[0])
    elif (stored := stored_column(element)) is not None:
        yield from [stored] * is_sealed(stored)
    elif isinstance(element, sa.ColumnClause):
        for base in element.base_columns - {element}:
            yield from origins(base)


def refusal(element: Any, use: str) -> UsageError:
    return needs_plaintext(next(origins(element), "A column of AegisType"), use)


def _bare(element: Any) -> Any:
    """Without its labels, and without the plain type that AegisType's operators give it."""
    while isinstance(element, sa.Label | sa.TypeCoerce):
        element = element.element if isinstance(element, sa.Label) else element.clause
    return element


def _name(word: str) -> str:
    return word[1:-1] if word.startswith('"') else word.lower()


def _require_row_key(select: Any, column: Any, use: str) -> None:
    """Equal plaintexts are stored differently, so only the copies of one row compare as equal."""
    row_key = set(getattr(getattr(_bare(column), "table", None), "primary_key", ()))
    if not row_key or not row_key <= set(map(_bare, select.selected_columns)):
        raise refusal(column, f"{use}, unless its table's primary key is selected too")
