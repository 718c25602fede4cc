"""Sizes as PostgreSQL writes them: "20MB" is 20 times 1024 times 1024 bytes."""

import re

_UNITS = {"kB": 2**10, "MB": 2**20, "GB": 2**30, "TB": 2**40}
_SIZE = re.compile(rf"([0-9]{{1,9}}(?:\.[0-9]{{1,9}})?) ?({'|'.join(_UNITS)})")


def parse(text: str) -> int | None:
    found = _SIZE.fullmatch(text.strip())
    return round(float(found[1]) * _UNITS[found[2]]) if found else None


def show(size: float) -> str:
    unit = next((name for name in reversed(_UNITS) if size >= _UNITS[name]), "kB")
    return f"{size / _UNITS[unit]:.1f}".removesuffix(".0") + f" {unit}"
