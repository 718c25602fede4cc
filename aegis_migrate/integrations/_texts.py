"""Python values as the text that is sealed, which is PostgreSQL's own for their type, and back."""

import datetime as dt
import ipaddress
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any
from uuid import UUID

from aegis_migrate.errors import UsageError

_BOOLEANS = {"t": True, "true": True, "f": False, "false": False}
_PARSERS: dict[type, Callable[[str], Any]] = {
    str: str,
    bool: _BOOLEANS.__getitem__,
    int: int,
    float: float,
    Decimal: Decimal,
    UUID: UUID,
    dt.date: dt.date.fromisoformat,
    dt.datetime: dt.datetime.fromisoformat,
    dt.time: dt.time.fromisoformat,
}
TYPES = tuple(_PARSERS)
_ADDRESSES = (
    ipaddress.IPv4Address | ipaddress.IPv6Address | ipaddress.IPv4Network | ipaddress.IPv6Network
)
_MOST_DIGITS = 200_000  # more than a numeric holds
_NOT_FINITE = {"inf": "Infinity", "-inf": "-Infinity", "nan": "NaN"}


def to_text(value: Any) -> str:
    """A time with a zone is given in UTC, so that equal values have one text."""
    match value:
        case str():
            return str.__str__(value)  # a member of an enum stands for its value
        case bool():
            return str(value).lower()
        case int():
            return int.__repr__(value)
        case float():
            return _NOT_FINITE.get(float.__repr__(value), float.__repr__(value))
        case Decimal():
            return f"{value:f}" if abs(value.adjusted()) < _MOST_DIGITS else str(value)
        case dt.datetime():
            return _trimmed((value.astimezone(dt.UTC) if value.tzinfo else value).isoformat(" "))
        case dt.time():
            return _trimmed(value.isoformat())
        case dt.date() | UUID():
            return str(value)
    if isinstance(value, _ADDRESSES):
        return str(value)
    raise UsageError(
        f"A value of type {type(value).__name__} can't be sealed.", "Convert it to text first."
    )


def _trimmed(text: str) -> str:
    """PostgreSQL leaves out the zeros that end a fraction, and an offset's zero minutes."""
    return re.sub(r"([+-]\d\d):00$", r"\1", re.sub(r"(\.\d*[1-9])0+\b", r"\1", text))


def from_text(text: str, kind: type) -> Any:
    try:
        return _PARSERS[kind](text)
    except (ValueError, ArithmeticError, KeyError):
        pass  # raised below, since this error holds the plaintext
    raise UsageError(
        f"A stored value is not a valid {kind.__name__}.", "Check the field's type, or the value."
    )
