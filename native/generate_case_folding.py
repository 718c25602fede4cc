"""Writes the table of `caseless` for the C core and the examples, from Unicode's CaseFolding.txt.

    python native/generate_case_folding.py /usr/share/unicode/CaseFolding.txt

Stored tags depend on the table, so it never changes. A later Unicode needs a new normaliser.
"""

import json
import sys
from pathlib import Path

VERSION = "15.0.0"
ROOT = Path(__file__).parent.parent
HEADER = """\
/*
 * Simple case folding, from Unicode {version}'s CaseFolding.txt (c) Unicode, Inc.
 * Written by generate_case_folding.py. Stored tags depend on it: never change it.
 */
static const fold_run fold_runs[] = {{
{rows}
}};
"""


def simple_foldings(text: str) -> list[tuple[int, int]]:
    """The mappings of status C and S."""
    if not text.startswith(f"# CaseFolding-{VERSION}.txt"):
        sys.exit(f"This is not the CaseFolding.txt of Unicode {VERSION}.")
    lines = [line.split("; ") for line in text.splitlines() if line and line[0] != "#"]
    return [(int(code, 16), int(to, 16)) for code, status, to, _ in lines if status in "CS"]


def as_runs(foldings: list[tuple[int, int]]) -> list[list[int]]:
    """Each is first, last, step and offset: every step-th code point moves by the offset."""
    runs: list[list[int]] = []
    for code, folded in foldings:
        first, last, step, offset = runs[-1] if runs else (0, 0, 0, 0)
        if folded - code == offset and code - last in ((1, 2) if first == last else (step,)):
            runs[-1] = [first, code, code - last, offset]
        else:
            runs.append([code, code, 1, folded - code])
    return runs


def in_lines(items: list[str], indent: str) -> str:
    return ",\n".join(indent + ", ".join(items[at : at + 4]) for at in range(0, len(items), 4))


if __name__ == "__main__":
    runs = as_runs(simple_foldings(Path(sys.argv[1]).read_text(encoding="utf-8")))
    rows = in_lines(["{{0x{:04x}, 0x{:04x}, {}, {}}}".format(*run) for run in runs], "\t")
    (ROOT / "native/core/case_folding.h").write_text(HEADER.format(version=VERSION, rows=rows))
    rows = in_lines([json.dumps(run) for run in runs], "  ")
    (ROOT / "examples/case-folding.json").write_text(
        f'{{"unicode": "{VERSION}", "runs": [\n{rows}\n]}}\n'
    )
