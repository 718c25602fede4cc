"""The lookups that use the column's index: `exact`, `iexact` and `in`, with values.

In trigger mode, Django's own comparison decides, and the matcher only narrows the rows that it
looks at. In application mode, the process does both.
"""

# Django ships no type hints.
# mypy: allow-subclassing-any

from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from django.core.exceptions import EmptyResultSet
from django.db import DataError
from django.db.models import IntegerField, Lookup, Value
from django.db.models.lookups import Exact, IExact, In, IsNull
from django.db.models.sql.where import AND, OR, WhereNode

from aegis_migrate.integrations import _texts
from aegis_migrate.integrations._django import catalog, common
from aegis_migrate.integrations._django.common import Sql, quoted
from aegis_migrate.integrations._django.letters import Letters
from aegis_migrate.integrations._django.reads import Stored
from aegis_migrate.integrations._django.trigger_mode import Plaintext, read_sql
from aegis_migrate.integrations._in_process import InProcess, needs_plaintext
from aegis_migrate.integrations._matchers import Matcher
from aegis_migrate.schema.lookup_indexes import tag_sql

# A comparison finds no row for a number past these, but a cast to the matcher's type would fail.
_LIMITS = {"smallint": 2**15, "integer": 2**31, "bigint": 2**63, "real": 10**38}
_LEAST_REAL = 1e-37


class _Search(Lookup):
    def as_sql(self, compiler: Any, connection: Any) -> Any:
        values = self._values()
        if values is not None and isinstance(self.lhs, Stored):
            return self._in_process(values, compiler, connection)
        sql, params = super().as_sql(compiler, connection)
        # Elsewhere no index helps, and under GROUP BY there is no row to give the matcher.
        if values and isinstance(self.lhs, Plaintext) and _filters(compiler.query.where, self):
            found, texts = self._by_matcher(values, compiler, connection)
            if found:
                return f"({sql} AND {found})", [*params, *texts]
        return sql, params

    def _values(self) -> list[Any] | None:
        """None if the server computes any of them."""
        if not isinstance(self.lhs, common.Column):
            return None
        kind = self.lhs.target.python_type
        if not self.rhs_is_direct_value():
            is_value = isinstance(self.rhs, Value) and isinstance(self.rhs.value, kind)
            return [self.rhs.value] if is_value else None
        if self.lookup_name == "iexact":
            return [str(self.rhs)] if kind is str else None
        values = self.rhs if self.lookup_name == "in" else [self.rhs]
        if any(hasattr(each, "resolve_expression") for each in values):
            return None
        return [each for each in values if each is not None]

    def _by_matcher(self, values: list[Any], compiler: Any, connection: Any) -> Sql:
        field = self.lhs.target
        reader, matcher = catalog.reader(connection, field), catalog.matcher(connection, field)
        has_one_text = field.python_type is int and reader.category == "S"
        if not (matcher and self.lhs.alias and (field.takes(reader) or has_one_text)):
            return "", []
        limit = _LIMITS.get(reader.type)
        if limit and not all(_LEAST_REAL < abs(each) < limit for each in values if each):
            return "", []
        texts, ignore_case = list(map(_texts.to_text, values)), self.lookup_name == "iexact"
        row = common.row_sql(self.lhs, compiler, connection)
        found, given = _call(field, row, matcher, reader.type, texts)
        if not ignore_case and not (matcher.is_caseless and reader.collation):
            return found, [given]
        # The matcher puts the two sides in lower case, each by its own collation. So it may miss a
        # row that Django finds, and the tags bring those.
        if not matcher.is_caseless or reader.category != "S" or reader.type == "bpchar":
            return "", []
        if ignore_case:
            upper = Letters.of(connection).upper(texts[0])
            texts = Letters.of(connection, reader.collation).spellings(upper)
        tags = f"pg_catalog.unnest({catalog.function(connection, 'aegis_lookups')}(it, %s::text))"
        has_tag = (
            f"{tag_sql(f'{row}.{quoted(field.column)}')}"
            f" = ANY (ARRAY(SELECT {tags} FROM pg_catalog.unnest(%s::text[]) it))"
        )
        return (f"({found} OR {has_tag})", [given, field.key, texts]) if texts else ("", [])

    def _in_process(self, values: list[Any], compiler: Any, connection: Any) -> Sql:
        if not values:
            raise EmptyResultSet
        field, ignore_case = self.lhs.target, self.lookup_name == "iexact"
        column = common.in_process(field, connection, _ByUpper if ignore_case else InProcess)
        name, row_key = self.lhs.namer(compiler, connection), common.row_key(field)
        if isinstance(column, _ByUpper):
            sought = column.spellings(field, values[0], connection)
        else:
            sought = _sought(field, values, column)
        run, table = common.runner(connection), common.table_sql(field)
        with common.as_data_error():
            arrays = column.search_values(sought, row_key, run, ignore_case, table)
        params = []

        def bind(slot: str) -> str:
            params.append(arrays[slot])
            return "%s"

        found = column.search_sql(name, row_key, bind, ignore_case)
        # A comparison with NULL is unknown. In a filter the planner drops this arm.
        return f"({found} OR {column.is_null_sql(name)} AND NULL)", params


def _call(field: Any, row: str, matcher: Matcher, kind: str, texts: list[str]) -> tuple[str, Any]:
    """The SQL that asks the matcher for any of these texts, and its one parameter."""
    call, kind = quoted(*matcher.path), kind.replace("%", "%%")
    if len(texts) == 1:
        return f"{call}({row}.*, %s::text::{kind})", texts[0]
    # The planner takes this list for short, and so uses the index wherever it can. Where it
    # can't, as before the flip, the second test lets it read each row only once.
    key, table = quoted(common.row_key(field)[0]), common.table_sql(field).replace("%", "%%")
    wanted = f"SELECT pg_catalog.unnest((SELECT %s::text[]::{kind}[])) LIMIT (SELECT NULL::int)"
    return (
        f"{row}.{key} = ANY (ARRAY(SELECT held.{key} FROM ({wanted}) wanted (value)"
        f" JOIN {table} held ON {call}(held.*, wanted.value)"
        f" AND {read_sql(field, 'held')} = wanted.value))",
        texts,
    )


class _ByUpper(InProcess):
    """For `iexact`: the tags only narrow the rows, and their upper case decides."""

    _is_wanted: Callable[[str], bool]

    def spellings(self, field: Any, text: str, connection: Any) -> list[str]:
        letters = Letters.of(connection, self.target.collation, self.target.plaintext_type)
        wanted, padding = Letters.of(connection).upper(text), " " * (self.type.kind == "character")
        self._is_wanted = lambda held: letters.upper(held.rstrip(padding)) == wanted
        if not (found := letters.spellings(wanted)):
            raise needs_plaintext(common.label(field), "in `iexact` with so many spellings")
        return found

    def _tag_decides(self, ignore_case: bool) -> bool:
        return False

    def _candidates(self, *args: Any) -> list[tuple[str, bytes]]:
        return [it for it in super()._candidates(*args) if self._is_wanted(self.open_text(it[1]))]


def _sought(field: Any, values: list[Any], column: InProcess) -> list[Any]:
    """The values as the column would hold them, without those that it can't hold."""
    if field.python_type in (str, int):
        return values
    if not column.target.source.is_in_the_clear:  # its writers chose each value's spelling
        raise needs_plaintext(common.label(field), "in a search, unless it is text or an integer")
    if column.type.kind == "real" and len(values) > 1:  # the server may round those of a list
        raise needs_plaintext(common.label(field), "with a list, since its type is real")
    sought = []
    for value in values:
        with suppress(DataError):
            held = field.for_column(value, column)
            sought += [held] if held == value or not isinstance(value, Decimal) else []
    return sought


def _filters(node: Any, lookup: Any) -> bool:
    """True if the lookup goes to the WHERE clause, and only the rows that pass it count."""
    if not isinstance(node, WhereNode):
        return node is lookup
    is_later = node.contains_aggregate or node.contains_over_clause
    is_plain = not node.negated and (
        node.connector == AND or (node.connector == OR and not is_later)
    )
    return is_plain and any(_filters(each, lookup) for each in node.children)


class _Exact(_Search, Exact):
    pass


class _IntegerExact(_Search, IntegerField.get_lookups()["exact"]):  # type: ignore[misc]
    pass


class _IExact(_Search, IExact):
    pass


class _In(_Search, In):
    pass


class _IsNull(IsNull):
    def as_sql(self, compiler: Any, connection: Any) -> Any:
        if not isinstance(self.lhs, Stored) or not isinstance(self.rhs, bool):
            return super().as_sql(compiler, connection)
        column = common.in_process(self.lhs.target, connection)
        sql = column.is_null_sql(self.lhs.namer(compiler, connection))
        return sql if self.rhs else f"NOT {sql}", []


# In place of each of Django's own lookups.
OURS = {each.__bases__[-1]: each for each in (_IntegerExact, _Exact, _IExact, _In, _IsNull)}
