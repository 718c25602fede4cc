"""Typed access to a TOML table, with errors that give the line and never echo a value."""

import difflib
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aegis_migrate.errors import UsageError
from aegis_migrate.playbook import durations, sizes

# Each table's fields, by the prefix that errors give them.
KNOWN = {
    "": ("version", "name", "accept", "keys", "defaults", "columns", "backfill", "cutover"),
    "keys.": ("root",),
    "columns.": (
        "schemas",
        "table",
        "column",
        "type",
        "key",
        "roles",
        "cipher",
        "new_column",
        "reader",
        "lookup",
        "unique",
        "legacy",
    ),
    "columns.legacy.": (
        "secret",
        "password",
        "form",
        "storage",
        "options",
        "iv",
        "unencrypted",
        "plaintext",
        "prefix",
        "secret_by",
    ),
    "backfill.": (
        "workers",
        "batch_rows",
        "max_rows_per_second",
        "max_replica_lag",
        "max_wal_per_second",
        "max_archive_lag",
        "bypass",
    ),
    "cutover.": ("soak", "quiet", "lock_timeout", "lock_wait", "replicas", "dual_write"),
}
_SEARCHED_CHARACTERS = 1000  # of each line, when looking for a field
_PLACES = {
    "": "at the top, above the first [section]",
    "columns.": "under [[columns]]",
    "columns.legacy.": "under [[columns]], as `legacy.{}`",
}


@dataclass(frozen=True)
class Fields:
    values: dict[str, Any]
    path: Path
    lines: list[str]
    prefix: str = ""
    first_line: int = 0

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def error(self, name: str, cause: str, remedy: str = "") -> UsageError:
        return UsageError(f"{self.path}, line {self._line(name) + 1}: {cause}", remedy)

    def wrong(self, name: str, expected: str, remedy: str = "") -> UsageError:
        return self.error(name, f"`{self.prefix}{name}` must be {expected}.", remedy)

    def allow(self, *known: str) -> None:
        """Refuses any other field. By default, the known ones are this table's in `KNOWN`."""
        known = known or KNOWN[self.prefix]
        for name in self.values:
            if name in known:
                continue
            homes = [prefix for prefix, names in KNOWN.items() if name in names]
            if homes:
                place = _PLACES.get(homes[0], f"under [{homes[0][:-1]}]").format(name)
                raise self.error(name, f"`{name}` is in the wrong place.", f"It belongs {place}.")
            if near := nearest(name, known):
                raise self.error(name, f"unknown field `{self.prefix}{name}`.", near)
            # A pasted secret that ends in = reads as a field's name.
            label = f" `{self.prefix}{name}`" if re.fullmatch(r"[a-z_-]{1,20}", name) else ""
            raise self.error(name, f"unknown field{label}.", f"Known here: {', '.join(known)}.")

    def require(self, name: str, example: str) -> None:
        if name not in self.values:
            raise self.error("", f"`{self.prefix}{name}` is missing.", f"Add it: {example}")

    def child(self, name: str, values: Any, first_line: int | None = None) -> "Fields":
        if not isinstance(values, dict):
            raise self.wrong(name, "a table")
        line = self._line(name) if first_line is None else first_line
        return Fields(values, self.path, self.lines, f"{self.prefix}{name}.", line)

    def table(self, name: str) -> "Fields":
        return self.child(name, self.values.get(name, {}))

    def text(self, name: str, default: str = "") -> str:
        value = self.values.get(name, default)
        if not isinstance(value, str) or "\0" in value or (name in self and not value.strip()):
            raise self.wrong(name, "a string in quotes, not empty")
        return value

    def texts(self, name: str) -> tuple[str, ...]:
        value = self.values.get(name, [])
        items = [value] if isinstance(value, str) else value
        if not isinstance(items, list) or not all(
            isinstance(each, str) and each and "\0" not in each for each in items
        ):
            raise self.wrong(name, 'a list of strings, such as ["a", "b"]')
        return tuple(items)

    def choice(self, name: str, choices: Collection[str], default: str) -> str:
        value = self.text(name, default).strip().lower()
        if name in self and value not in choices:
            raise self.wrong(name, f"one of {', '.join(choices)}", nearest(value, choices))
        return value

    def whole(self, name: str, default: int, least: int, most: int) -> int:
        value = self.values.get(name, default)
        if type(value) is not int or not least <= value <= most:
            raise self.wrong(name, f"a whole number from {least} to {most:,}, without quotes")
        return value

    def positive(self, name: str) -> float | None:
        value = self.values.get(name)
        if value is not None and (type(value) not in (int, float) or not 0 < value <= 1e9):
            raise self.wrong(name, "a number above 0 and up to 1e9, without quotes")
        return None if value is None else float(value)

    def duration(self, name: str, default: float) -> float:
        if name not in self:
            return default
        value = self.values[name]
        is_zero = type(value) is int and value == 0
        seconds = durations.parse(value) if isinstance(value, str) else 0.0 if is_zero else None
        if seconds is None:
            raise self.wrong(name, 'a duration with its unit, such as "200ms", "24h" or "1d"')
        return seconds

    def size(self, name: str) -> int | None:
        """In bytes. As with a duration, 0 needs no unit."""
        if name not in self:
            return None
        value = self.values[name]
        if type(value) in (int, str) and str(value) == "0":
            return 0
        size = sizes.parse(value) if isinstance(value, str) else None
        if size is None or not 1024 <= size <= 2**50:
            raise self.wrong(name, '0, or a size with its unit, such as "500kB", "20MB" or "4GB"')
        return size

    def _line(self, name: str) -> int:
        """tomllib keeps no positions, so look for the name from this table's start."""
        key = re.compile(rf"""(^|[\s.{{,\[])["']?{re.escape(name)}["']?\s*[=.\]]""")
        numbers = range(len(self.lines) if name else 0)
        for number in sorted(numbers, key=lambda n: n < self.first_line):  # then in [defaults]
            if key.search(_without_values(self.lines[number][:_SEARCHED_CHARACTERS])):
                return number
        return self.first_line


def nearest(given: str, known: Collection[str]) -> str:
    near = difflib.get_close_matches(given.lower(), known, n=1)
    return f"Did you mean `{near[0]}`?" if near else ""


def _without_values(line: str) -> str:
    """Leaves the line's keys: a string that is no key, and a comment, could hold anything."""
    strings = r"""(?:"(?:[^"\\]|\\.)*"|'[^']*')"""
    return re.sub(rf"({strings})(\s*[=.])?|#.*", lambda m: m[0] if m[2] else "", line)
