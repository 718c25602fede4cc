"""A Python value as the plaintext that is sealed, and back, where no server can cast it."""

import datetime as dt
import ipaddress
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import CIDR, INET, JSONB
from sqlalchemy.types import TypeEngine

from aegis_migrate.database.quoting import ident
from aegis_migrate.errors import UsageError
from aegis_migrate.integrations import _texts
from aegis_migrate.integrations._column_type import ColumnType
from aegis_migrate.integrations._in_process import InProcess
from aegis_migrate.integrations.sqlalchemy import _catalog, _internals
from aegis_migrate.integrations.sqlalchemy._following import executing
from aegis_migrate.integrations.sqlalchemy._type import is_binary, is_citext, underlying

# The first that fits gives PostgreSQL's name for the type, and what its processors give and take.
_KINDS: dict[type[TypeEngine[Any]], tuple[str, type]] = {
    JSONB: ("jsonb", str),
    sa.JSON: ("json", str),
    sa.String: ("text", str),
    sa.Boolean: ("boolean", bool),
    sa.SmallInteger: ("smallint", int),
    sa.BigInteger: ("bigint", int),
    sa.Integer: ("integer", int),
    sa.REAL: ("real", float),
    sa.Float: ("double precision", float),
    sa.Numeric: ("numeric", Decimal),
    sa.Uuid: ("uuid", UUID),
    sa.DateTime: ("timestamp", dt.datetime),
    sa.Date: ("date", dt.date),
    sa.Time: ("time", dt.time),
    INET: ("inet", str),
    CIDR: ("cidr", str),
    sa.LargeBinary: ("bytea", bytes),
}
_TEXTS = ("text", "character varying", "character", "bpchar", "bytea")


def bind_processor(kind: TypeEngine[Any], dialect: sa.Dialect) -> Callable[[Any], Any]:
    """Gives what a parameter of this type would hand to the driver."""
    bare = _internals.without_driver(dialect)
    return kind.dialect_impl(bare).bind_processor(bare) or (lambda value: value)


class Converter:
    def __init__(self, plain: TypeEngine[Any], dialect: sa.Dialect, column: object) -> None:
        bare = _internals.without_driver(dialect)
        stored = underlying(plain, bare)
        found = (each for base, each in _KINDS.items() if isinstance(stored, base))
        name, self._kind = next(found, ("", object))
        probe: Any = sa.bindparam("probe")
        if not name or any(
            each is not None
            for each in (plain.bind_expression(probe), plain.column_expression(probe))
        ):
            raise UsageError(
                f"In application mode, AegisType can't convert the {plain!r} of {column}.",
                "Wrap Text in a TypeDecorator that converts in Python, and give that as its type.",
            )
        self._declared = ColumnType(str(column), _with_modifiers(name, stored))
        self._bind = bind_processor(plain, dialect)
        self._result = plain.dialect_impl(bare).result_processor(bare, None)
        self._has_addresses = name in ("inet", "cidr") and _internals.gives_addresses(dialect)
        self._has_one_text = isinstance(stored, sa.String | sa.Integer) or is_binary(plain, bare)
        self._collation: str = getattr(stored, "collation", "")

    def text(self, value: Any) -> str:
        """What a cast to text gives, and nothing for a NULL."""
        value = self._bind(value)
        return "" if value is None else self._text(self._declared.assigned(value))

    def assigned(self, value: Any, column: InProcess) -> Any:
        """For `column` to seal. Where that holds any text, the model's type is the judge."""
        value = _in_zone_of(self._bind(value), self._declared)
        if value is None or not self._judges(column):
            return _in_zone_of(value, column.type)
        return self._text(self._declared.assigned(value))

    def sought(self, value: Any, column: InProcess) -> list[Any]:
        """The same for a search, from a result of `bind_processor`."""
        value = _in_zone_of(value, self._declared)
        if not self._judges(column):
            return [_in_zone_of(value, column.type)]
        return list(map(self._text, self._declared.sought(value)))

    def require_equality(self, column: InProcess, ignore_case: bool, compiler: Any) -> None:
        is_loose = bool(self._collation) and _catalog.is_loose(compiler, ident(self._collation))
        if self._judges(column) or is_loose:
            replace(self._declared, is_loose=is_loose).require_equality(ignore_case, str.__eq__)
        # The old version may have spelt a value in any way. A fresh database has only ours.
        is_fresh = column.type.kind == "bytea" and column.target.source.is_in_the_clear
        if self._judges(column) and not (self._has_one_text or is_fresh):
            raise UsageError(
                f"{column.target} holds text, in which a {self._declared.kind} can be spelt in "
                "several ways, so application mode can't search it.",
                "Compare the values in Python.",
            )

    def value(self, selected: bytes | None, column: InProcess) -> Any:
        value: Any = None
        if selected is not None and self._kind is bytes:
            value = column.open(selected)
        elif selected is not None:
            value = _texts.from_text(column.open_text(selected), self._kind)
        if value is not None and self._has_addresses:
            value = _address(self._declared.assigned(value).decode(), self._declared.kind)
        return self._result(value) if self._result else value

    def _text(self, spelt: bytes) -> str:
        return _texts.to_text(spelt == b"t") if self._kind is bool else spelt.decode()

    def _judges(self, column: InProcess) -> bool:
        return column.type.kind in _TEXTS and self._declared.kind not in ("text", "bytea")


def _with_modifiers(name: str, stored: Any) -> str:
    precision = getattr(stored, "precision", None)
    if is_citext(stored):
        return "public.citext"
    if name == "double precision" and precision and precision <= 24:
        return "real"
    if name == "numeric" and precision:
        return f"numeric({precision},{stored.scale or 0})"
    if name in ("time", "timestamp"):
        digits = "" if precision is None else f"({precision})"
        return f"{name}{digits} with{'' if stored.timezone else 'out'} time zone"
    return name


def _address(text: str, kind: str) -> object:
    if kind == "cidr":
        return ipaddress.ip_network(text)
    return ipaddress.ip_interface(text) if "/" in text else ipaddress.ip_address(text)


def _in_zone_of(value: Any, kind: ColumnType) -> Any:
    """Gives a moment a zone, or takes it away, as the server would in this session."""
    if not (isinstance(value, dt.datetime) and kind.kind.startswith("timestamp")):
        return value
    if bool(value.tzinfo) != ("without" in kind.kind) or not (zone := _session_zone()):
        return value
    if value.tzinfo:
        return value.astimezone(zone).replace(tzinfo=None)
    # Where the clocks change, PostgreSQL takes the later moment.
    return max(value.replace(tzinfo=zone, fold=fold).astimezone(dt.UTC) for fold in (0, 1))


def _session_zone() -> dt.tzinfo | None:
    """None if the driver does not tell, or Python does not know it. The value is then refused."""
    execution = executing.get()
    connection = execution.connection() if execution else None
    with suppress(AttributeError, KeyError, ValueError):
        driver: Any = connection.connection.driver_connection  # type: ignore[union-attr]
        if hasattr(driver, "get_settings"):  # asyncpg
            return ZoneInfo(driver.get_settings().TimeZone)
        return ZoneInfo(driver.info.parameter_status("TimeZone"))
    return None
