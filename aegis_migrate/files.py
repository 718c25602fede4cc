"""Reads a file that the user names. It may be a pipe or a device, and may never end."""

import io
from pathlib import Path

from aegis_migrate.errors import UsageError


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
        at = error.start + len(content) - len(error.object)
    else:
        if (at := content.find(0)) < 0:  # UTF-16 with no mark is valid UTF-8, but has zero bytes
            return found
    line = content.count(b"\n", 0, at) + 1
    raise UsageError(f"{origin}, line {line}: not UTF-8 text.", "Save it as UTF-8.")
