"""Typed access to a TOML table, with errors that give the line and never echo a value."""

import difflib
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aegis_migrate.errors import UsageError
from aegis_migrate.playbook import durations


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

    def wrong(self, name: str, expected: str) -> UsageError:
        return self.error(name, f"`{self.prefix}{name}` must be {expected}.")

    def allow(self, *known: str) -> None:
        for name in self.values:
            if name not in known:
                near = difflib.get_close_matches(name.lower(), known, n=1)
                hint = f"Did you mean `{near[0]}`?" if near else f"Known here: {', '.join(known)}."
                raise self.error(name, f"unknown field `{self.prefix}{name}`.", hint)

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
            raise self.wrong(name, f"one of {', '.join(choices)}")
        return value

    def whole(self, name: str, default: int, least: int, most: int) -> int:
        value = self.values.get(name, default)
        if type(value) is not int or not least <= value <= most:
            raise self.wrong(name, f"a whole number from {least} to {most:,}, without quotes")
        return value

    def positive(self, name: str) -> float | None:
        value = self.values.get(name)
        if value is not None and (type(value) not in (int, float) or not 0 < value < math.inf):
            raise self.wrong(name, "a number above 0, without quotes")
        return None if value is None else float(value)

    def duration(self, name: str, default: float) -> float:
        if name not in self:
            return default
        seconds = durations.parse(str(self.values[name]))
        if seconds is None:
            raise self.wrong(name, 'a duration with its unit, such as "200ms", "24h" or "1d"')
        return seconds

    def _line(self, name: str) -> int:
        """tomllib keeps no positions, so look for the name from this table's start."""
        key = re.compile(rf"""(^|[\s.{{,\[])["']?{re.escape(name)}["']?\s*[=.\]]""")
        for number in range(self.first_line, len(self.lines) if name else 0):
            if key.search(self.lines[number].split("#")[0]):
                return number
        return self.first_line
