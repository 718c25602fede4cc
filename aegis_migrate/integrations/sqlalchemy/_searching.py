"""Lets a comparison with values use the lookup's index, in trigger mode.

The comparison stays as it is, and decides. The matcher only narrows the rows that it reads.
"""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql import operators, visitors
from sqlalchemy.sql.compiler import SQLCompiler

from aegis_migrate.errors import UsageError
from aegis_migrate.integrations._matchers import Matcher, Reader
from aegis_migrate.integrations.sqlalchemy import _catalog, _internals, _trigger_mode
from aegis_migrate.integrations.sqlalchemy._catalog import Stored
from aegis_migrate.integrations.sqlalchemy._following import asking
from aegis_migrate.integrations.sqlalchemy._reading import ReadingCompiler, origins, stored_column
from aegis_migrate.integrations.sqlalchemy._trigger_mode import is_read_as_text, type_sql
from aegis_migrate.integrations.sqlalchemy._type import (
    Lookup,
    brings_collation,
    is_binary,
    is_citext,
    is_sealed,
    underlying,
)

_BITS = {"smallint": 15, "integer": 31, "bigint": 63}


@dataclass(frozen=True)
class _Search:
    column: Any  # the table's own
    matcher: Matcher
    compiler: SQLCompiler

    @classmethod
    def of(cls, column: Any, compiler: SQLCompiler) -> "_Search | None":
        matcher = None if column is None else Stored(column, compiler).matcher
        return cls(column, matcher, compiler) if matcher else None

    @property
    def finds_all(self) -> bool:
        """True if the matcher finds each row that `=` on the model's type does."""
        plain, compiler = self.column.type.plain, self.compiler
        stored, reader = underlying(plain, compiler.dialect), self._reader
        if is_citext(stored) or reader.type.endswith("citext"):
            return self.matcher.is_caseless
        # It lowers its two sides under two collations, which may disagree on one and the same text.
        if self.matcher.is_caseless and Stored(self.column, compiler).has_collation:
            return False
        # A lookup key from an earlier release gives 1.5 and 1.50 two tags, and so it does -0 and 0.
        is_scaled = reader.type == "numeric" and getattr(stored, "scale", None) is not None
        if reader.type in ("numeric", "real", "double precision") and not is_scaled:
            return _catalog.share_tag(compiler, self.column.type.key, "0", "-0.0")
        if not _trigger_mode.holds_text(reader):
            return "." not in reader.type or isinstance(stored, sa.Enum)
        if collation := type_sql(plain, compiler)[1]:
            return not _catalog.is_loose(compiler, collation)
        if is_binary(plain, compiler.dialect):
            return reader.type == "bytea"
        return isinstance(stored, sa.String | sa.Integer)  # only these have one text for a value

    def call(self, row: str, value: str) -> str:
        name = _trigger_mode.on_row(self.matcher.name, self.column, self.compiler)
        return f"{name}({row}*, {self._argument(value)})"

    def among(self, row: str, values: str) -> str:
        """It finds the rows by a join, and names them by their key, so it may stand under OR."""
        table, preparer = self.column.table, self.compiler.preparer
        keys = [preparer.quote(each.name) for each in table.primary_key]
        read = _trigger_mode.reader_sql(self.column, "held.", self.compiler)
        sides = [read, self._argument("wanted.value")]
        if self.matcher.is_caseless and self.matcher.argument_type != "bytea":
            sides = [f'pg_catalog.lower(CAST({it} AS text) COLLATE "default")' for it in sides]
        # The planner takes a list that it can't see for short, and so uses the index if it can.
        # Before the flip it can't, and the second test lets it read each row only once.
        found = (
            f"SELECT {', '.join(f'held.{key}' for key in keys)}"
            f" FROM pg_catalog.unnest((SELECT {values})) wanted (value)"
            f" JOIN {preparer.format_table(table)} held"
            f" ON {self.call('held.', 'wanted.value')} AND {' = '.join(sides)}"
        )
        rows = f"ARRAY({found})" if len(keys) == 1 else found
        return f"({', '.join(row + key for key in keys)}) = ANY ({rows})"

    @property
    def _reader(self) -> Reader:
        return _trigger_mode.reader_of(self.column, self.compiler)

    def _argument(self, value: str) -> str:
        plain, compiler, kind = self.column.type.plain, self.compiler, self.matcher.argument_type
        if kind in _BITS or isinstance(underlying(plain, compiler.dialect), sa.Integer):
            # A number that is out of range is in no row, and 7.0 must be spelt as 7.
            limit, whole = 2 ** _BITS.get(kind, 63), f"CAST({value} AS bigint)"
            value = f"CASE WHEN {value} BETWEEN {-limit} AND {limit - 1} THEN {whole} END"
        if kind == "bytea" and not is_binary(plain, compiler.dialect):
            return f"pg_catalog.convert_to(CAST({value} AS text), 'UTF8')"
        if "." in kind and not is_read_as_text(plain, compiler):  # it may be one tenant's own
            return f"CAST({value} AS {type_sql(plain, compiler)[0]})"
        value = f"CAST({value} AS {_trigger_mode.escaped(kind, compiler)})"
        # SQLAlchemy gives a parameter the model's collation, which the reader may lack.
        is_collated = self._reader.category == "S" and type_sql(plain, compiler)[1]
        return f'{value} COLLATE "default"' if is_collated else value


@compiles(sa.BinaryExpression, "postgresql")
def _add_matcher(binary: sa.BinaryExpression[Any], compiler: SQLCompiler, **options: Any) -> str:
    return _compared(binary, binary, compiler, options)


def _compared(binary: Any, test: Any, compiler: SQLCompiler, options: Any) -> str:
    """`test` is what stands for the comparison in the statement."""
    sql: str = compiler.visit_binary(binary, **options)  # type: ignore[no-untyped-call]
    column, bind = binary.left, binary.right
    column = column.clause if isinstance(column, sa.TypeCoerce) else column
    if not (is_sealed(column) and isinstance(bind, sa.BindParameter)):
        return sql
    if binary.operator not in (operators.eq, operators.in_op) or brings_collation(bind, column):
        return sql
    search = _search_at(test, column, compiler, options)
    if not (search and search.finds_all):
        return sql
    row = _trigger_mode.row_sql(column, compiler, **options | {"add_to_result_map": None})
    if not bind.expanding:
        narrowed = search.call(row, compiler.process(bind, **options))
    elif search.column.table.primary_key and not options.get("literal_binds"):
        narrowed = search.among(row, _as_array(bind, compiler))
    else:
        return sql
    # The second arm matters only under NOT. Elsewhere the planner drops it, and uses the index.
    return f"({sql} AND {narrowed} OR ({sql}) IS NULL AND NULL)"


@compiles(Lookup)
def _look_up(call: Lookup, compiler: SQLCompiler, **options: Any) -> str:
    column, value = call.clauses
    if isinstance(compiler, ReadingCompiler):
        return compiler.search_sql(column, value, as_listed=True, **options)
    if asking(compiler) is None:  # the statement is only being printed
        return f"{call.name}{compiler.process(call.clause_expr, **options)}"
    searches = [_Search.of(each, compiler) for each in origins(column)]
    kinds = {each and each.matcher.is_caseless for each in searches}
    if kinds == {False}:
        return f"({_compared(column == value, call, compiler, options)})"
    if kinds != {True}:
        raise UsageError(
            f"lookup() finds no matcher for {column}.",
            "It needs a `lookup` in the playbook. Otherwise, compare with ==.",
        )
    if search := _search_at(call, column, compiler, options):
        row = _trigger_mode.row_sql(column, compiler, **options | {"add_to_result_map": None})
        return search.call(row, compiler.process(value, **options))
    lowered = [sa.func.lower(sa.cast(each, sa.Text)) for each in (column, value)]
    return f"({compiler.process(lowered[0] == lowered[1], **options)})"


def _search_at(test: Any, column: Any, compiler: SQLCompiler, options: Any) -> _Search | None:
    if isinstance(compiler, ReadingCompiler) or not options.get("include_table", True):
        return None
    return _Search.of(stored_column(column), compiler) if _is_filter(test, compiler) else None


def _is_filter(test: Any, compiler: SQLCompiler) -> bool:
    """False where the test sees a group, or a row that the statement has just written."""
    statements: list[Any] = [entry["selectable"] for entry in compiler.stack]
    if not statements or statements[-1].is_insert:
        return False
    late = (part for each in statements for part in _internals.parts_after_rows(each))
    return not any(each is test for part in late for each in visitors.iterate(part))


def _as_array(bind: sa.BindParameter[Any], compiler: SQLCompiler) -> str:
    """An expanding parameter's values, by way of a second one, since ARRAY[] can't be empty."""
    source, name = compiler.bind_names[bind], f"aegis_list_{len(compiler.binds)}"
    construct = compiler.construct_params

    def construct_params(*arguments: Any, **options: Any) -> Any:
        values = construct(*arguments, **options)
        return {**values, name: values.get(source) or [None]}

    vars(compiler)["construct_params"] = construct_params
    listed = compiler.process(sa.bindparam(name, None, bind.type, expanding=True))
    return f"ARRAY[{listed[1:-1]}]"
