"""A Python value as the plaintext that is sealed, and back, where no server can cast it."""

from decimal import MAX_PREC, ROUND_HALF_UP, Context, Decimal
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.base import PGDialect
from sqlalchemy.types import TypeEngine

from aegis_migrate.errors import UsageError
from aegis_migrate.integrations import _texts
from aegis_migrate.integrations._in_process import InProcess

# With no driver, a type's processors do only the type's own work, as for an enum or JSON.
_DIALECT: Any = PGDialect()  # type: ignore[no-untyped-call]
_DIALECT.supports_native_decimal = True
# The first that fits says what the type's processors give and take.
_KINDS: dict[type[TypeEngine[Any]], type] = {
    sa.JSON: str,
    sa.Enum: str,
    sa.Uuid: UUID,
    sa.Float: float,
    sa.Numeric: Decimal,
}
_ROUNDING = Context(MAX_PREC, ROUND_HALF_UP)


class Converter:
    def __init__(self, plain: TypeEngine[Any]) -> None:
        stored = plain.dialect_impl(_DIALECT)
        while isinstance(stored, sa.TypeDecorator):
            stored = stored.impl_instance
        self._kind = _kind_of(stored)
        self._scale = getattr(stored, "scale", None) if self._kind is Decimal else None
        self._bind = plain.dialect_impl(_DIALECT).bind_processor(_DIALECT)
        self._result = plain.dialect_impl(_DIALECT).result_processor(_DIALECT, None)
        # Only these have one text for each value, and so one tag.
        self.has_one_text = isinstance(stored, sa.String | sa.Integer)

    def plaintext(self, value: Any) -> Any:
        """Text, or bytes for a binary type, or None."""
        value = self._bind(value) if self._bind else value
        if value is None or (self._kind is bytes and isinstance(value, bytes | memoryview)):
            return value
        text = _texts.to_text(value)
        try:
            value = _texts.from_text(text, self._kind)
        except UsageError:
            raise UsageError(
                f"A value for an AegisType column is not a valid {self._kind.__name__}.",
                "Check the column's plain type, or the value.",
            ) from None
        if self._scale is not None and value.is_finite():
            value = value.quantize(Decimal(1).scaleb(-self._scale), context=_ROUNDING)
        return _texts.to_text(value)

    def value(self, selected: bytes | None, column: InProcess) -> Any:
        value: Any = None
        if selected is not None and self._kind is bytes:
            value = column.open(selected)
        elif selected is not None:
            value = _texts.from_text(column.open_text(selected), self._kind)
        return self._result(value) if self._result else value


def _kind_of(stored: TypeEngine[Any]) -> type:
    kind = next((kind for base, kind in _KINDS.items() if isinstance(stored, base)), None)
    try:
        kind = kind or stored.python_type
    except NotImplementedError:
        kind = object
    if kind not in (*_texts.TYPES, bytes):
        raise UsageError(
            f"In application mode, AegisType can't convert values of {stored.compile(_DIALECT)}.",
            "Wrap Text in a TypeDecorator that converts them, and give that as the plain type.",
        )
    return kind
