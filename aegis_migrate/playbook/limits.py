"""Limits that are checked before a playbook is parsed, since parsing takes unbounded memory."""

import re
from pathlib import Path

from aegis_migrate.errors import UsageError

MAX_MEGABYTES = 2
MAX_KEY_PARTS = 8  # tomllib's memory grows with the square of this
MAX_TABLES = 50_000  # each dot in a key opens one, and so does each bracket

# The closing quotes are optional, so that no input makes this search twice.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*",
    re.DOTALL,
)
_DEEP_KEY = re.compile(rf"(?:\.[^.=,\n]*+){{{MAX_KEY_PARTS}}}")
SPLIT = "Check that this is the playbook. If it is, split its columns among several playbooks."


def check_depth(path: Path, text: str) -> None:
    bare = _STRING_OR_COMMENT.sub(lambda found: "\n" * found[0].count("\n"), text)
    if deep := _DEEP_KEY.search(bare):
        line = bare.count("\n", 0, deep.start()) + 1
        raise UsageError(
            f"{path}, line {line}: a dotted name has more than {MAX_KEY_PARTS} parts.",
            "No field is that deep. If this is a value, put it in quotes.",
        )
    if sum(map(bare.count, ".[{")) > MAX_TABLES:
        raise UsageError(f"{path} has more than {MAX_TABLES:,} tables and lists.", SPLIT)
