"""PostgreSQL's own input, assignment and output for the types that application mode can seal.

Each function takes a value's text and the type's modifiers. It gives the text that the column
would then hold, under `plain.TEXT_SETTINGS`, or raises ValueError or ArithmeticError. It may
refuse a rare spelling that PostgreSQL reads, but reads none in another way.
"""

import datetime as dt
import ipaddress
import json
import math
import re
import struct
from collections.abc import Callable
from decimal import MAX_PREC, ROUND_DOWN, ROUND_HALF_EVEN, ROUND_HALF_UP, ROUND_UP, Context, Decimal
from functools import partial
from typing import Any
from uuid import UUID

from aegis_migrate.integrations._texts import to_text

_EXACT = Context(MAX_PREC, ROUND_HALF_UP)
_NUMBER = r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d{1,6})?|inf|infinity)|nan"
_DATE = r"\d{4}-\d\d-\d\d"
_TIME = r"\d\d:\d\d(:\d\d(\.\d{1,6})?)?"
_ZONE = r"(Z|[+-](0\d|1[0-5])(:[0-5]\d){0,2})"
_EPOCH = dt.datetime(2000, 1, 1)
_MICROSECOND = dt.timedelta(microseconds=1)


def _shaped(pattern: str, text: str) -> str:
    """Python's parsers read more than PostgreSQL's, such as other scripts' digits."""
    if not re.fullmatch(pattern, text := text.strip(" \t\n\r"), re.ASCII | re.IGNORECASE):
        raise ValueError
    return text


def _varchar(text: str, length: int | None = None) -> str:
    if length and text[length:].strip(" "):
        raise OverflowError
    return text[:length]


def _char(text: str, length: int = 0) -> str:
    return _varchar(text, length or None).ljust(length)


def _boolean(text: str) -> str:
    word = _shaped("t|true|y|yes|on|1|f|false|n|no|off|0", text).lower()
    return "t" if word in ("t", "true", "y", "yes", "on", "1") else "f"


def _integer(bits: int, text: str) -> str:
    if not -(2 ** (bits - 1)) <= (value := int(_shaped(r"[+-]?\d+", text))) < 2 ** (bits - 1):
        raise OverflowError
    return str(value)


def _numeric(text: str, precision: int | None = None, scale: int = 0) -> str:
    value = Decimal(_shaped(_NUMBER, text))
    if not value.is_finite():
        if precision and value.is_infinite():
            raise OverflowError
        return str(value)
    if precision:
        value = value.quantize(Decimal((0, (1,), -scale)), context=_EXACT)
    whole_digits = precision - scale if precision else 131_072
    if (value and value.adjusted() >= whole_digits) or int(value.as_tuple().exponent) < -16_383:
        raise OverflowError
    return f"{value or value.copy_abs():f}"


def _float(layout: str, text: str) -> str:
    """The fewest digits that are nearer to the value than to a neighbour. `repr` allows a tie."""
    given = Decimal(_shaped(_NUMBER, text))
    packed = struct.pack(layout, float(given))
    (value,) = struct.unpack(layout, packed)
    if (math.isinf(value) and given.is_finite()) or (given and not value):
        raise OverflowError
    if not value or not math.isfinite(value):
        return to_text(value).removesuffix(".0")
    exact, bits = Decimal(value), int.from_bytes(packed)
    inner, outer = (struct.unpack(layout, (bits + n).to_bytes(len(packed)))[0] for n in (-1, 1))
    gaps = {True: abs(value - inner), False: abs(value - (inner if math.isinf(outer) else outer))}
    fewest = len(Decimal(repr(value)).normalize(_EXACT).as_tuple().digits) if layout == ">d" else 1
    shortest = next(
        near
        for digits in range(fewest, 18)
        for way in (ROUND_HALF_EVEN, ROUND_DOWN, ROUND_UP)
        for near in [Context(digits, way).normalize(exact)]
        if _EXACT.multiply(_EXACT.subtract(near, exact).copy_abs(), 2)
        < Decimal(gaps[near.copy_abs() < exact.copy_abs()])
    )
    if -4 <= (exponent := shortest.adjusted()) < (15 if layout == ">d" else 6):
        return f"{shortest:f}"
    return f"{shortest.scaleb(-exponent, _EXACT):f}e{exponent:+03d}"


def _address(is_network: bool, text: str) -> str:
    found = ipaddress.ip_interface(_shaped(r"[\da-f:.]+(/(0|[1-9]\d*))?", text))
    address, length = found.ip, found.network.prefixlen
    if is_network and address != found.network.network_address:
        raise ValueError
    shown, number = str(address), int(address)
    if address.version == 6 and number >> 16 and number >> 32 in (0, 0xFFFF):
        shown = f"::{'ffff:' if number >> 32 else ''}{ipaddress.IPv4Address(number % 2**32)}"
    return shown if length == address.max_prefixlen and not is_network else f"{shown}/{length}"


def _uuid(text: str) -> str:
    if not re.fullmatch(r"([0-9a-fA-F]{4}-?){7}[0-9a-fA-F]{4}", text):
        raise ValueError
    return str(UUID(text))


def _date(text: str) -> str:
    return to_text(dt.date.fromisoformat(_shaped(_DATE, text)))


def _rounded(moment: dt.datetime, digits: int) -> dt.datetime:
    """PostgreSQL rounds a half away from its epoch."""
    ticks, step = (moment - _EPOCH) // _MICROSECOND, 10 ** (6 - digits)
    size = (abs(ticks) + step // 2) // step * step
    return _EPOCH + _MICROSECOND * int(size if ticks > 0 else -size)


def _time(zone: str, text: str, digits: int = 6) -> str:
    given = dt.time.fromisoformat(_shaped(_TIME + zone, text))
    moment = _rounded(dt.datetime.combine(_EPOCH, given, None), digits)
    shown = to_text(moment.time().replace(tzinfo=given.tzinfo))
    return shown if moment.day == 1 else f"24{shown[2:]}"


def _timestamp(text: str, digits: int = 6) -> str:
    given = dt.datetime.fromisoformat(_shaped(f"{_DATE}([ T]{_TIME})?", text))
    return to_text(_rounded(given, digits))


def _timestamptz(text: str, digits: int = 6) -> str:
    given = dt.datetime.fromisoformat(_shaped(f"{_DATE}[ T]{_TIME}{_ZONE}", text))
    return f"{to_text(_rounded(given.astimezone(dt.UTC).replace(tzinfo=None), digits))}+00"


def _parsed_json(text: str) -> Any:
    def refuse(_: str) -> None:
        raise ValueError

    return json.loads(text, parse_int=Decimal, parse_float=Decimal, parse_constant=refuse)


def _json(text: str) -> str:
    _parsed_json(text)
    return text


def _jsonb_of(value: Any) -> str:
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: (len(key.encode()), key.encode()))
        return f"{{{', '.join(f'{_jsonb_of(key)}: {_jsonb_of(value[key])}' for key in keys)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_jsonb_of, value))}]"
    if isinstance(value, str) and b"\0" in value.encode():
        raise ValueError
    if isinstance(value, Decimal):
        return _numeric(str(value))
    return json.dumps(value, ensure_ascii=False)


# By the name that `format_type` gives, without its modifiers.
SPELLINGS: dict[str, Callable[..., str]] = {
    "text": _varchar,
    "citext": _varchar,
    "character varying": _varchar,
    "character": _char,
    "bpchar": _char,
    "boolean": _boolean,
    "smallint": partial(_integer, 16),
    "integer": partial(_integer, 32),
    "bigint": partial(_integer, 64),
    "numeric": _numeric,
    "real": partial(_float, ">f"),
    "double precision": partial(_float, ">d"),
    "inet": partial(_address, False),
    "cidr": partial(_address, True),
    "uuid": _uuid,
    "date": _date,
    "time without time zone": partial(_time, ""),
    "time with time zone": partial(_time, _ZONE),
    "timestamp without time zone": _timestamp,
    "timestamp with time zone": _timestamptz,
    "json": _json,
    "jsonb": lambda text: _jsonb_of(_parsed_json(text)),
}
