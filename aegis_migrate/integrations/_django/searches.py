"""The lookups that use the column's index: `exact`, `iexact` and `in`, with values.

In trigger mode, Django's own comparison decides, and the matcher only narrows the rows that it
looks at. In application mode, the process does both.
"""

# Django ships no type hints.
# mypy: allow-subclassing-any

import itertools
import math
import re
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
from aegis_migrate.integrations._django.reads import Stored
from aegis_migrate.integrations._django.trigger_mode import Plaintext, read_sql
from aegis_migrate.integrations._in_process import InProcess, needs_plaintext

# A comparison finds no row for a larger number, but a cast to the matcher's type would fail.
_LIMITS = {"smallint": 2**15, "integer": 2**31, "bigint": 2**63, "real": 10**38}
# `iexact` compares in upper case, and the matcher in lower case. These have two lower cases.
_TWINS = [("i", "\u0131"), ("\u03c3", "\u03c2"), ("\u03bc", "\u00b5"), ("ss", "\u00df")]
_LOWER_CASES = {it: twins for twins in _TWINS for it in (*twins, twins[0].upper())}
_MOST_SPELLINGS = 64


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
        if reader.type in _LIMITS and any(abs(each) >= _LIMITS[reader.type] for each in values):
            return "", []
        texts = list(map(_texts.to_text, values))
        if self.lookup_name == "iexact":
            texts = _spellings(texts[0]) if matcher.is_caseless else []
        row, call = common.row_sql(self.lhs, compiler, connection), quoted(*matcher.path)
        kind = reader.type.replace("%", "%%")
        if self.lookup_name != "in" or len(texts) == 1:
            calls = " OR ".join([f"{call}({row}.*, %s::text::{kind})"] * len(texts))
            return calls and f"({calls})", texts
        # The planner takes this list for short, and so uses the index wherever it can. Where it
        # can't, as before the flip, the second test lets it read each row only once.
        key, table = quoted(common.row_key(field)[0]), common.table_sql(field).replace("%", "%%")
        wanted = f"SELECT pg_catalog.unnest((SELECT %s::text[]::{kind}[])) LIMIT (SELECT NULL::int)"
        return (
            f"{row}.{key} = ANY (ARRAY(SELECT held.{key} FROM ({wanted}) wanted (value)"
            f" JOIN {table} held ON {call}(held.*, wanted.value)"
            f" AND {read_sql(field, 'held')} = wanted.value))",
            [texts],
        )

    def _in_process(self, values: list[Any], compiler: Any, connection: Any) -> Sql:
        if not values:
            raise EmptyResultSet
        field, ignore_case = self.lhs.target, self.lookup_name == "iexact"
        column, row_key = common.in_process(field, connection), common.row_key(field)
        name = self.lhs.namer(compiler, connection)
        sought = _sought(field, values, column)
        arrays = column.search_values(sought, row_key, common.runner(connection), ignore_case)
        params = []

        def bind(slot: str) -> str:
            params.append(arrays[slot])
            return "%s"

        found = column.search_sql(name, row_key, bind, ignore_case)
        # A comparison with NULL is unknown. In a filter the planner drops this arm.
        return f"({found} OR {column.is_null_sql(name)} AND NULL)", params


def _sought(field: Any, values: list[Any], column: InProcess) -> list[Any]:
    """The values as the column would hold them, without those that it can't hold."""
    if field.python_type in (str, int):
        return values
    if not column.target.source.is_in_the_clear:  # its writers chose each value's spelling
        raise needs_plaintext(common.label(field), "in a search, unless it is text or an integer")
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


def _spellings(text: str) -> list[str]:
    """The text with each choice of those lower cases. None at all if they are too many."""
    parts = re.split(f"({'|'.join(_LOWER_CASES)})", text)
    choices = [_LOWER_CASES.get(each, (each,)) for each in parts]
    if math.prod(map(len, choices)) > _MOST_SPELLINGS:
        return []
    return sorted({text, *map("".join, itertools.product(*choices))})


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
