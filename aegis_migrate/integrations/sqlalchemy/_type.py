"""The column type. It says what a statement means, and each mode's compiler gives that its SQL."""

from operator import eq, ne
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import BYTEA
from sqlalchemy.sql import operators
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import TypeEngine

from aegis_migrate.errors import UsageError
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
        self.plain = _without_length(plain() if isinstance(plain, type) else plain)
        self.reader = reader

    def __repr__(self) -> str:
        return f"AegisType({self.key!r}, sa.{self.plain!r}, reader={self.reader!r})"

    @property
    def python_type(self) -> type[Any]:
        return self.plain.python_type

    class Comparator(sa.TypeDecorator.Comparator[Any]):
        """Operators work on the plain type, so that what is compared is not sealed."""

        def operate(self, op: Any, *other: Any, **options: Any) -> Any:
            # SQLAlchemy finds a column in its own sets by ==, which must see the column itself.
            if op in (eq, ne) and not isinstance(other[0], sa.BindParameter):
                return super().operate(op, *other, **options)
            compared = op(self._plain(), *other, **options)
            if op is operators.in_op and _are_values(other[0]):
                matches = (Matches(self.expr, sa.literal(each)) for each in other[0])
                return sa.and_(compared, sa.or_(*matches))
            return compared

        def reverse_operate(self, op: Any, other: Any, **options: Any) -> Any:
            return op(other, self._plain(), **options)

        def lookup(self, value: Any) -> sa.ColumnElement[bool]:
            """Compares as the playbook's `lookup` does, and so ignores case if that is caseless."""
            return Lookup(
                self.expr, value if isinstance(value, sa.BindParameter) else sa.literal(value)
            )

        def _plain(self) -> sa.ColumnElement[Any]:
            kind: Any = self.type
            return sa.type_coerce(self.expr, kind.plain)

    comparator_factory = Comparator

    def coerce_compared_value(self, op: Any, value: Any) -> Any:
        return self.plain.coerce_compared_value(op, value)

    def bind_expression(self, bindvalue: Any) -> sa.ColumnElement[Any]:
        return Encrypt(self, _cast(sa.type_coerce(bindvalue, self.plain), self.plain))

    def column_expression(self, column: Any) -> sa.ColumnElement[Any]:
        return sa.type_coerce(column, Selected(self.plain))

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


def is_binary(plain: TypeEngine[Any], dialect: sa.Dialect) -> bool:
    stored = plain.dialect_impl(dialect)
    while isinstance(stored, sa.TypeDecorator):
        stored = stored.impl_instance
    return isinstance(getattr(stored, "data_type", stored), sa.LargeBinary)  # a domain has that


def stored_form_selected() -> UsageError:
    return UsageError(
        "A raw query selects the stored form of an AegisType column, and not its plaintext.",
        "Leave the column out, or build the query with select(). In trigger mode, you can also "
        "select the reader under the column's name, as in `p.email_plain AS email_aegis`.",
    )


class Encrypt(FunctionElement[Any]):
    """It is made while a statement is compiled, so it is in no cache key."""

    name = "aegis_encrypt"
    inherit_cache = True

    def __init__(self, kind: AegisType, value: sa.ColumnElement[Any]) -> None:
        # In the SQL's text, since a bound parameter would be repeated for each row of a batch.
        super().__init__(value, sa.cast(sa.literal_column(_string(kind.key), sa.Text), sa.Text))
        self.kind = kind


class Matches(FunctionElement[bool]):
    """A call of the column's matcher. It is just `true` for a column with no lookup."""

    name = "aegis_matches"
    inherit_cache = True


class Lookup(FunctionElement[bool]):
    name = "aegis_lookup"
    type = sa.Boolean()
    inherit_cache = True


def _are_values(given: object) -> bool:
    if not isinstance(given, list | tuple | set | frozenset):
        return False
    return bool(given) and all(type(each) in (str, int) for each in given)


def _string(text: str) -> str:
    """A literal with no character that a driver could take for a placeholder."""
    if text.replace("_", "").replace(".", "").replace("-", "").isalnum():
        return f"'{text}'"
    return "E'" + "".join(f"\\U{ord(character):08x}" for character in text) + "'"


def _without_length(plain: TypeEngine[Any]) -> TypeEngine[Any]:
    """A cast to varchar(n) cuts text short with no error, and SQLAlchemy 2.0.0 casts parameters."""
    if isinstance(plain, sa.TypeDecorator):
        if (stored := _without_length(plain.impl_instance)) is not plain.impl_instance:
            plain = plain.copy()
            vars(plain).update(impl=stored, impl_instance=stored)
    elif isinstance(plain, sa.String) and plain.length and not isinstance(plain, _FIXED):
        plain = plain.copy()
        plain.length = None
    return plain


def _cast(value: sa.ColumnElement[Any], plain: TypeEngine[Any]) -> sa.ColumnElement[Any]:
    return value if isinstance(plain, sa.String) else sa.cast(value, plain)


@sa.event.listens_for(sa.Column, "after_parent_attach")
def _attach(column: sa.Column[Any], table: sa.Table) -> None:
    if not isinstance(kind := column.type, AegisType):
        return
    column.type = kind = kind.copy()  # several columns may share one
    kind.column = column
    # Nothing in the database would stop AEGIS values from going into the legacy column.
    if not kind.reader and not str(column.name).endswith(names.NEW_COLUMN_SUFFIX):
        raise UsageError(
            f"AegisType is for the new column, and {table.name}.{column.name} is not named so.",
            f'Name it, as in mapped_column("{names.new_column(column.name)}", AegisType(...)). '
            "If the playbook has another new_column, give `reader=` too.",
        )
