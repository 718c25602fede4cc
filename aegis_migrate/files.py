"""Reads a file that the user names. It may be a pipe or a device, and may never end."""

from pathlib import Path

from aegis_migrate.errors import UsageError


def read(path: Path, megabytes: int, remedy: str) -> bytes:
    limit = megabytes * 1_000_000
    with path.open("rb") as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise UsageError(f"{path} is larger than the limit of {megabytes} MB.", remedy)
    return content
