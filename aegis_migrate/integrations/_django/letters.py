"""Django's `iexact` compares by the server's upper(), and a tag by Unicode's case folding.

So a search tries each spelling that has the same upper case and another tag, such as `ß` for `ss`.
"""

from collections import deque
from typing import Any

from aegis_migrate.integrations._django import catalog
from aegis_migrate.schema import equality

_MOST_LETTERS = 100_000  # in all the spellings of one text
_known: dict[tuple[str, ...], "Letters"] = {}


class Letters:
    """What upper() does under one collation."""

    def __init__(self, changes: list[list[str]]) -> None:
        self._upper = str.maketrans(dict(changes))
        self._lower: dict[str, list[str]] = {}
        for letter, upper in changes:
            if letter.casefold() != upper.casefold() or len(letter.casefold()) > 1:
                self._lower.setdefault(upper, []).append(letter)

    @classmethod
    def of(cls, connection: Any, collation: str | None = None, kind: str = "text") -> "Letters":
        """For this collation, or else for that of the type. A process asks only once."""
        value = f"NULL::{kind}::text" + (f" COLLATE {collation}" if collation else "")
        place = (*(connection.settings_dict[each] for each in ("HOST", "PORT", "NAME")), value)
        if place not in _known:
            ask = f"SELECT pg_catalog.pg_collation_for({value})"
            changed = equality.CHANGED.format("upper", catalog.run(connection, ask)[0])
            ask = f"SELECT ARRAY(SELECT ARRAY[one, other] FROM ({changed}) changed (one, other))"
            _known[place] = cls(catalog.run(connection, ask)[0])
        return _known[place]

    def upper(self, text: str) -> str:
        return text.translate(self._upper)

    def spellings(self, upper: str) -> list[str]:
        """One for each tag that a text with this upper case may have. None if they are too many."""
        heads = deque([[""]], maxlen=3)  # a letter's upper case is up to three letters long
        for end, last in enumerate(upper, 1):
            found = [head + last for head in heads[-1]]
            for size in range(1, len(heads) + 1):
                letters = self._lower.get(upper[end - size : end], ())
                found += [head + letter for letter in letters for head in heads[-size]]
            if len(found) * end > _MOST_LETTERS:
                return []
            heads.append(found)
        return heads[-1]
