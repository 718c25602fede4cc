"""The guard of application mode: what a column's type takes, spells and holds equal."""

import codecs
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from aegis_migrate.database import plain, user_types
from aegis_migrate.database.connection import Database
from aegis_migrate.errors import UsageError
from aegis_migrate.integrations._client import encoded
from aegis_migrate.integrations._spellings import SPELLINGS
from aegis_migrate.integrations._texts import to_text

_MODIFIERS = re.compile(r"\(([\d,-]+)\)")
_FLOATS = ("real", "double precision")
_PADDED = ("character", "bpchar")
_LABELS = """SELECT ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid)
    FROM pg_type t WHERE t.oid = to_regtype($1) AND typtype = 'e'"""
_IS_LOOSE = """SELECT NOT collisdeterministic FROM pg_collation WHERE oid = COALESCE(
    to_regcollation($1), (SELECT typcollation FROM pg_type WHERE oid = to_regtype($2)))"""


class ValueRefused(UsageError):
    """The column's type does not take a value."""


@dataclass(frozen=True)
class ColumnType:
    column: str  # for messages
    name: str  # as `format_type` gives it, and for a domain that of its base type
    encoding: str = "UTF8"  # the database's
    labels: tuple[str, ...] | None = None  # an enum's
    is_loose: bool = False  # its collation takes different texts for equal

    def __post_init__(self) -> None:
        if self.labels is None and self.kind not in (*SPELLINGS, "bytea"):
            raise _needs_server(self.column, f"The type {self.name}")

    @classmethod
    def read(cls, db: Database, column: str, name: str, collation: str | None) -> "ColumnType":
        is_loose = bool(("." in name or collation) and db.value(_IS_LOOSE, collation, name))
        if "." not in name or not user_types.exists(db, name):
            return cls(column, name, db.encoding, None, is_loose)
        if user_types.domain_checks(db, name):
            raise _needs_server(column, f"A CHECK of the domain {name}")
        name = plain.base_type(db, name)
        labels = db.value(_LABELS, name)
        return cls(column, name, db.encoding, None if labels is None else tuple(labels), is_loose)

    @property
    def kind(self) -> str:
        return "citext" if self.name.endswith(".citext") else _MODIFIERS.sub("", self.name)

    def assigned(self, value: Any) -> bytes:
        """The plaintext that the back-fill would seal, had the column been assigned this value."""
        if isinstance(value, float) and self.kind == "numeric":
            value = f"{value:.15g}"
        return self._spelt(value, self._modifiers)

    def sought(self, value: Any) -> list[bytes]:
        """The plaintexts that `=` takes for this value. There are none if it does not fit."""
        if self.kind in _PADDED and isinstance(value, str):
            value = value.rstrip(" ")
        try:
            held = self._spelt(value, self._modifiers)
        except _OutOfRange:
            return []
        # The server compares a `real` with a double.
        is_rounded = self.kind == "real" and not _is_single(float(to_text(value)))
        if is_rounded or self.compared(held) != self.compared(value):
            return []
        return [b"0", b"-0"] if self.kind in _FLOATS and not float(held) else [held]

    def compared(self, value: Any) -> object:
        """Equal for equal values, however they are spelt."""
        text = self._spelt(value, ())
        if self.kind in ("numeric", *_FLOATS) and text != b"NaN":
            return Decimal(text.decode())
        return text.rstrip(b" ") if self.kind in _PADDED else text

    def require_equality(self, ignore_case: bool, share_tag: Callable[[str, str], bool]) -> None:
        """Raises unless a search by tags finds all that `=`, or a search without case, finds."""
        remedy = "Compare the values in Python."
        if self.kind == "citext" or self.is_loose:
            is_right = ignore_case and not self.is_loose
            remedy = remedy if self.is_loose else "Search it without case: `lookup` or `iexact`."
        elif self.kind == "numeric" and not self._modifiers:
            is_right = share_tag("1.5", "1.50")
        else:
            is_right = self.kind not in ("json", "jsonb") and self.name != "bpchar"
        if not is_right:
            what = "its collation" if self.is_loose else self.name
            raise UsageError(
                f"In application mode, the lookup of {self.column} can't compare as {what} does.",
                remedy,
            )

    @property
    def _modifiers(self) -> tuple[int, ...]:
        found = _MODIFIERS.search(self.name) if self.labels is None else None
        return tuple(map(int, found[1].split(","))) if found else ()

    def _spelt(self, value: Any, modifiers: tuple[int, ...]) -> bytes:
        is_binary = isinstance(value, bytes | bytearray | memoryview)
        given = encoded(value if is_binary else to_text(value))
        if self.kind == "bytea" and is_binary:
            return given
        refusal = ValueRefused
        try:
            return self._through_type(given, modifiers)
        except ArithmeticError:  # raised below, since these errors hold the plaintext
            refusal = _OutOfRange
        except (ValueError, RecursionError):
            pass
        if refusal is _OutOfRange:
            raise refusal(f"A value for {self.column} is too long or too large for {self.name}.")
        raise refusal(f"A value for {self.column} is not a valid {self.name}.", self._rules)

    def _through_type(self, given: bytes, modifiers: tuple[int, ...]) -> bytes:
        # SQL_ASCII counts bytes for a length.
        codec = "latin-1" if self.encoding == "SQL_ASCII" and "json" not in self.kind else "utf-8"
        text = given.decode(codec)
        if "\0" in text or (self.labels is not None and given.decode() not in self.labels):
            raise ValueError
        if self.kind == "bytea":
            return given
        if self.labels is None:
            text = SPELLINGS[self.kind](text, *modifiers)
        with suppress(LookupError):
            codecs.encode(text, self.encoding.replace("WIN", "cp").replace("KOI8", "koi8_"))
        return text.encode(codec)

    @property
    def _rules(self) -> str:
        if self.kind.startswith(("date", "time")):
            zone = {"with": ", with a zone", "without": ", with no zone"}
            return f"Give it in ISO form{zone.get([*self.kind.split(), ''][1], '')}."
        return f"Text must have no NUL, and must fit the database's encoding, {self.encoding}."


class _OutOfRange(ValueRefused):
    pass


def _is_single(value: float) -> bool:
    return value != value or struct.unpack("f", struct.pack("f", value))[0] == value


def _needs_server(column: str, what: str) -> UsageError:
    return UsageError(
        f"{what} needs the server to judge a value, so in application mode the ORM types can't "
        f"serve {column}.",
        "Use the client and your own SQL for this column, as docs/applications.md shows.",
    )
