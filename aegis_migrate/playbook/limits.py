"""Limits that are checked before a playbook is parsed, since parsing takes unbounded memory."""

from pathlib import Path

from aegis_migrate.errors import UsageError

MAX_MEGABYTES = 2
MAX_DOTS_IN_A_LINE = 500  # tomllib's memory grows with the square of a dotted name's length
MAX_MARKS = 100_000  # each dot or bracket may open a table
SPLIT = "Check that this is the playbook. If it is, split its columns among several playbooks."


def check_depth(path: Path, text: str) -> None:
    for number, line in enumerate(text.split("\n"), start=1):
        if line.count(".") > MAX_DOTS_IN_A_LINE:
            raise UsageError(
                f"{path}, line {number}: it has more than {MAX_DOTS_IN_A_LINE} dots.",
                "If it is a long list, spread it over several lines.",
            )
    if sum(map(text.count, ".[{")) > MAX_MARKS:
        raise UsageError(f"{path} has more than {MAX_MARKS:,} dots and brackets.", SPLIT)
