"""The column type. It says what a statement means, and each mode's compiler gives that its SQL."""

from functools import partial
from operator import eq, ne
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import BYTEA
from sqlalchemy.sql import operators
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import TypeEngine

from aegis_migrate.errors import UsageError
from aegis_migrate.integrations.sqlalchemy import _internals
from aegis_migrate.schema import names

BYTEA_OID = 17  # every driver reports a result's types by OID
_FIXED = (sa.Enum, sa.CHAR, sa.NCHAR)  # with no length, `char` holds one character


class AegisType(sa.TypeDecorator[Any]):
    """For the new column. `plain` is the plaintext's type; `key` and `reader` the playbook's."""

    impl = BYTEA
    cache_ok = True
    column: sa.Column[Any] | None = None  # once it is in a table

    def __init__(
        self,
        key: str,
        plain: TypeEngine[Any] | type[TypeEngine[Any]] = sa.Text,
        reader: str | None = None,
    ) -> None:
        super().__init__()
        self.key = key
        self.plain = without_length(plain() if isinstance(plain, type) else plain)
        self.reader = reader
        self.should_evaluate_none = self.plain.should_evaluate_none
        self.hashable = self.plain.hashable

    def __repr__(self) -> str:
        return f"AegisType({self.key!r}, sa.{self.plain!r}, reader={self.reader!r})"

    @property
    def python_type(self) -> type[Any]:
        kind: type[Any] = self.plain.python_type
        return kind

    class Comparator(sa.TypeDecorator.Comparator[Any]):
        """Operators work on the plain type, so that what is compared is not sealed."""

        def operate(self, op: Any, *other: Any, **options: Any) -> Any:
            # SQLAlchemy finds a column in its own sets by ==, which must see the column itself.
            is_column = op in (eq, ne) and isinstance(other[0], sa.ColumnElement)
            if is_column and hash(other[0]) == hash(self.expr):
                return super().operate(op, *other, **options)
            result = op(plain := self._plain(), *other, **options)
            # The ORM can evaluate a comparison in Python only if it has the column itself.
            if isinstance(result, sa.BinaryExpression) and operators.is_comparison(result.operator):
                result.left = self.expr if result.left is plain else result.left
            return result

        def __getattr__(self, name: str) -> Any:
            """The plain type's own operators, such as `has_key`."""
            if name.startswith("_") or name in ("expr", "type"):
                raise AttributeError(name)
            return getattr(self._plain().comparator, name)

        def reverse_operate(self, op: Any, other: Any, **options: Any) -> Any:
            return op(other, self._plain(), **options)

        def lookup(self, value: Any) -> sa.ColumnElement[bool]:
            """Compares as the playbook's `lookup` does, and so ignores case if that is caseless."""
            is_sql = isinstance(value, sa.ClauseElement) or hasattr(value, "__clause_element__")
            kind = self.type.coerce_compared_value(operators.eq, value)
            return Lookup(self.expr, value if is_sql else sa.literal(value, kind))

        def _plain(self) -> sa.ColumnElement[Any]:
            kind: Any = self.type
            return sa.type_coerce(self.expr, kind.plain)

    class TextComparator(Comparator, sa.types.Concatenable.Comparator[Any]):
        """By this class, `+` on another operand knows that it is to concatenate."""

    @property
    def comparator_factory(self) -> Any:  # type: ignore[override]
        plain = sa.type_coerce(sa.null(), self.plain).comparator
        is_text = isinstance(plain, sa.types.Concatenable.Comparator)
        return self.TextComparator if is_text else self.Comparator

    def coerce_compared_value(self, op: Any, value: Any) -> Any:
        return self.plain.coerce_compared_value(op, value)

    def bind_expression(self, bindvalue: Any) -> sa.ColumnElement[Any]:
        value = sa.type_coerce(bindvalue, self.plain)
        wrapped = self.plain.bind_expression(value)
        return Plaintext(self, value if wrapped is None else wrapped)

    def bind_processor(self, dialect: sa.Dialect) -> Any:
        """Only a list of tuples gets here, since it alone goes round `bind_expression`."""
        return self.plain.dialect_impl(dialect).bind_processor(dialect)

    def compare_values(self, x: Any, y: Any) -> bool:
        return bool(self.plain.compare_values(x, y))

    def column_expression(self, column: Any) -> sa.ColumnElement[Any]:
        wrapped = self.plain.column_expression(sa.type_coerce(column, self.plain))
        return sa.type_coerce(column, Selected(self.plain)) if wrapped is None else wrapped

    def result_processor(self, dialect: sa.Dialect, coltype: Any) -> Any:
        """Only a raw query gets here, since it alone goes round `column_expression`."""
        return Selected(self.plain, is_raw=True).result_processor(dialect, coltype)


class Selected(sa.TypeDecorator[Any]):
    """The type of a selected plaintext. It refuses what a raw query took from a stored column."""

    impl = sa.Text
    cache_ok = True

    def __init__(self, plain: TypeEngine[Any], is_raw: bool = False) -> None:
        super().__init__()
        self.plain = plain
        self.is_raw = is_raw

    def result_processor(self, dialect: sa.Dialect, coltype: Any) -> Any:
        if coltype == BYTEA_OID and (self.is_raw or not is_binary(self.plain, dialect)):
            raise stored_form_selected()
        return self.plain.dialect_impl(dialect).result_processor(dialect, coltype)


def is_sealed(element: Any) -> bool:
    return isinstance(getattr(element, "type", None), AegisType)


def underlying(plain: TypeEngine[Any], dialect: sa.Dialect) -> Any:
    """The model's type without its decorators, variants and domains."""
    stored: Any = plain.dialect_impl(_internals.without_driver(dialect))
    while isinstance(stored, sa.TypeDecorator) or hasattr(stored, "data_type"):
        stored = stored.impl_instance if isinstance(stored, sa.TypeDecorator) else stored.data_type
    return stored


def is_binary(plain: TypeEngine[Any], dialect: sa.Dialect) -> bool:
    return isinstance(underlying(plain, dialect), sa.LargeBinary)


def brings_collation(bind: Any, column: Any) -> bool:
    """True for a parameter that is compared under another collation than the column's."""
    given = getattr(bind.type, "collation", None)
    return given not in (None, getattr(column.type.plain, "collation", None))


def is_citext(stored: TypeEngine[Any]) -> bool:
    """SQLAlchemy has had the class only since 2.0.7."""
    return getattr(stored, "__visit_name__", "") == "CITEXT"


def stored_form_selected() -> UsageError:
    return UsageError(
        "A raw query selects the stored form of an AegisType column, and not its plaintext.",
        "Leave the column out, or build the query with select(). In trigger mode, you can also "
        "select the reader under the column's name, as in `p.email_plain AS email_aegis`.",
    )


class Plaintext(FunctionElement[Any]):
    """A parameter of our type. It is made in compiling, so it is in no cache key."""

    name = "aegis_plaintext"
    inherit_cache = True

    def __init__(self, kind: AegisType, value: sa.ColumnElement[Any]) -> None:
        super().__init__(value)
        self.kind = kind


class Lookup(FunctionElement[bool]):
    name = "aegis_lookup"
    type = sa.Boolean()
    inherit_cache = True


def without_length(plain: Any) -> Any:
    """A cast to varchar(n) cuts text short with no error, and SQLAlchemy casts parameters."""
    if isinstance(plain, sa.TypeDecorator):
        if (stored := without_length(plain.impl_instance)) is not plain.impl_instance:
            plain = plain.copy()
            vars(plain).update(impl=stored, impl_instance=stored)
    elif isinstance(plain, sa.String) and plain.length and not isinstance(plain, _FIXED):
        plain = plain.copy()
        plain.length = None
    return plain


@sa.event.listens_for(sa.Column, "after_parent_attach")
def _attach(column: sa.Column[Any], table: sa.Table) -> None:
    if not isinstance(kind := column.type, AegisType):
        return
    column.type = kind = kind.copy()  # several columns may share one
    kind.column = column
    if isinstance(kind.plain, sa.Enum) and isinstance(table, sa.Table):
        sa.event.listen(table, "before_create", partial(_create_enum, kind.plain))
    # Nothing in the database would stop AEGIS values from going into the legacy column.
    if not kind.reader and not str(column.name).endswith(names.NEW_COLUMN_SUFFIX):
        raise UsageError(
            f"AegisType is for the new column, and {table.name}.{column.name} is not named so.",
            f'Name it, as in mapped_column("{names.new_column(column.name)}", AegisType(...)). '
            "If the playbook has another new_column, give `reader=` too.",
        )


def _create_enum(plain: sa.Enum, _: sa.Table, connection: sa.Connection, **__: Any) -> None:
    """As for an ordinary column. The type gives the labels their order."""
    plain.create(connection, checkfirst=True)
