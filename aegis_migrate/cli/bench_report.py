"""A benchmark's report, as text."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from aegis_migrate.sandbox.bench.figures import Figure, Report


def lines(report: Report) -> Iterator[str]:
    yield from _heading(report.setting)
    if listed := [figure for figure in report.figures if not figure.table]:
        yield ""
        yield from _aligned([["", "Median", "Range"], *map(_row, listed)])
    for title in dict.fromkeys(figure.table for figure in report.figures if figure.table):
        yield ""
        yield from _grid(title, [figure for figure in report.figures if figure.table == title])
    yield ""
    for note in report.notes:
        yield textwrap.fill(note, 100, initial_indent="- ", subsequent_indent="  ")


def _heading(setting: dict[str, Any]) -> Iterator[str]:
    def paths(of: dict[str, Any]) -> str:
        return "paths " + ", ".join(f"{name}={path}" for name, path in of["paths"].items())

    yield f"This host: {setting['cpu']}, {setting['cores']} cores; {paths(setting)}"
    if server := setting.get("postgres"):
        kind = "embedded" if server["embedded"] else "yours"
        about = f"PostgreSQL {server['version']} ({kind}), fsync {server['fsync']}"
        yield f"Server:    {about}; {paths(server)}"
    rows = f", on {setting['rows']:,} rows" if "rows" in setting else ""
    yield f"Runs:      {setting['runs']}{rows}; each ratio is taken within a run"


def _number(value: float) -> str:
    return (
        f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.{1 if abs(value) >= 9.995 else 2}f}"
    )


def _with_unit(number: str, unit: str) -> str:
    return f"{number}{'' if unit in ('x', '%') else ' '}{unit}"


def _row(figure: Figure) -> list[str]:
    spread = f"{_number(min(figure.samples))} to {_number(max(figure.samples))}"
    return [figure.label, _with_unit(_number(figure.median), figure.unit), spread]


def _grid(title: str, figures: Sequence[Figure]) -> Iterator[str]:
    units = {figure.column: figure.unit for figure in figures}
    rows: dict[str, list[str]] = {}
    for figure in figures:
        rows.setdefault(figure.label, []).append(_cell(figure))
    has_spread = len(figures[0].samples) > 1
    yield title + (" (median, and half the range)" if has_spread else "")
    body = [[label, *cells] for label, cells in rows.items()]
    yield from _aligned([["", *units], ["", *units.values()], *body])


def _cell(figure: Figure) -> str:
    if len(figure.samples) == 1:
        return _number(figure.median)
    spread = (max(figure.samples) - min(figure.samples)) / 2 / figure.median
    return f"{_number(figure.median)} {f'+-{spread:.0%}':>5}"


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for label, *cells in rows:
        padded = (cell.rjust(width) for cell, width in zip(cells, widths, strict=True))
        yield "  ".join([label.ljust(first), *padded]).rstrip()
