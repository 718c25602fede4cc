"""Marks a statement that `rewrite` has made to run only while the legacy column exists."""

import re

_BEGIN, _END = "/* aegis-migrate: until the drop */ ", " /* aegis-migrate: end */"
_MARKED = re.compile(f"{re.escape(_BEGIN)}.*?{re.escape(_END)}", re.DOTALL)


def mark(statement: str) -> str:
    return f"{_BEGIN}{statement}{_END}"


def marks(text_before: str) -> bool:
    return text_before.endswith(_BEGIN)


def left_out(body: str) -> str:
    """A function's body without such statements. Its lines keep their numbers."""
    return _MARKED.sub(lambda found: "\n" * found[0].count("\n"), body)
