"""Reads a file that the user names. It may be a pipe or a device, and may never end."""

import io
import re
from pathlib import Path

from aegis_migrate.errors import UsageError

# What a page, a terminal or a word processor leaves in pasted text.
_PASTED = {
    "```|~~~": "a code fence. Remove the lines that came with the pasted text",
    "[\u00a0\u2000-\u200d\u202f\u2060\u3000\ufeff]": "a no-break or invisible space. Retype it",
    "[\u2018\u2019\u201c\u201d]": "curly quotes. Replace them with straight ones",
    "\x1b": "a terminal's colour codes. Remove them",
}


def read(path: Path, megabytes: int, remedy: str) -> bytes:
    limit = megabytes * 1_000_000
    with path.open("rb") as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise UsageError(f"{path} is larger than the limit of {megabytes} MB.", remedy)
    return content


def text(content: bytes, origin: object) -> str:
    """UTF-8, with or without its mark, and with any line ends. Errors never quote it."""
    try:
        found = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        at, cause = error.start + len(content) - len(error.object), "not UTF-8"
    else:
        at, cause = content.find(0), "not UTF-8 text: it has a zero byte, as UTF-16 does"
        if at < 0:
            return found
    line = content.count(b"\n", 0, at) + 1
    raise UsageError(f"{origin}, line {line}: {cause}.", "Save it as UTF-8.")


def pasted(lines: str, first_line: int = 1) -> str:
    """The first thing in the text that came from pasting it, with its remedy. It may be none."""
    found = [(m.start(), said) for mark, said in _PASTED.items() if (m := re.search(mark, lines))]
    if not found:
        return ""
    at, said = min(found)
    line = first_line + lines.count("\n", 0, at)
    return f"Line {line} has {said}."
