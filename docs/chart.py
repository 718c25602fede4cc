"""Draws the chart of docs/performance.md from the benchmarks' JSON.

python docs/chart.py backfill.json sql.json > docs/performance.svg
"""

import json
import sys
from html import escape
from pathlib import Path

WIDTH, LEFT, BAR_WIDTH, ROW_HEIGHT = 800, 190, 400, 26
INK, FAINT, THEIRS, OURS = "#1f2328", "#59636e", "#afb8c1", "#0969da"

# A panel's bars: the figure, its label, and for one of ours the figure of its gain.
PANELS = {
    "Back-fill": [
        ("baseline", "One UPDATE in SQL", None),
        ("one_worker", "One worker", "one_worker_gain"),
        ("two_workers", "Two workers", "two_workers_gain"),
    ],
    **{
        title: [
            (f"{verb}_pgcrypto", "pgcrypto", None),
            (f"{verb}_s2k1", "pgcrypto, s2k-mode=1", None),
            (f"{verb}_aegis", "AEGIS-128L", f"{verb}_gain"),
        ]
        for verb, title in (("insert", "INSERT, encrypting"), ("select", "SELECT, decrypting"))
    },
}


def text(x, y, words, more=""):
    return f'<text x="{x:.0f}" y="{y}" {more}>{escape(words)}</text>'


def panel(title, bars, figures, top):
    yield text(16, top + 18, f"{title}, in rows a second", 'font-weight="600"')
    scale = BAR_WIDTH / max(figures[name]["max"] for name, _, _ in bars)
    for row, (name, label, gain) in enumerate(bars, start=1):
        figure, y = figures[name], top + row * ROW_HEIGHT
        low, high = (LEFT + figure[end] * scale for end in ("min", "max"))
        value = f"{figure['median']:,.0f}"
        value += f" ({figures[gain]['median']:,.1f} times)" if gain else ""
        yield text(LEFT - 10, y + 15, label, 'text-anchor="end"')
        yield (
            f'<rect x="{LEFT}" y="{y + 2}" width="{max(1, figure["median"] * scale):.1f}"'
            f' height="18" fill="{OURS if gain else THEIRS}"/>'
        )
        yield f'<path d="M{low:.1f} {y + 11}H{high:.1f}" stroke="{INK}"/>'
        yield text(high + 8, y + 15, value)


def chart(reports):
    figures = {name: figure for report in reports for name, figure in report["figures"].items()}
    shapes, top, drawn = [], 8, []
    for title, bars in PANELS.items():
        if all(name in figures for name, _, _ in bars):
            shapes += panel(title, bars, figures, top)
            top += (len(bars) + 1) * ROW_HEIGHT + 12
            drawn += [report for report in reports if bars[0][0] in report["figures"]]
    if not drawn:
        sys.exit("Nothing to draw. Give the --json output of `bench backfill` or `bench sql`.")
    settings = dict.fromkeys(
        f"{each['cpu']}, {each['cores']} cores, PostgreSQL {each['postgres']['version']}, "
        f"{each['rows']:,} rows, {each['runs']} runs."
        for each in drawn
    )
    for line in (*settings, "A bar is the median, and a line the range. Each panel has its scale."):
        top += 16
        shapes.append(text(16, top, line, f'font-size="11" fill="{FAINT}"'))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{top + 14}"'
            f' viewBox="0 0 {WIDTH} {top + 14}" font-family="sans-serif" font-size="13"'
            f' fill="{INK}" role="img">',
            "<title>Rows a second with pgcrypto and with AEGIS</title>",
            '<rect width="100%" height="100%" fill="#fff"/>',
            *shapes,
            "</svg>",
        ]
    )


def load(name):
    try:
        report = json.loads(Path(name).read_text())
    except (OSError, ValueError) as error:
        sys.exit(f"Can't read {name}: {error}.")
    if not isinstance(report, dict) or "figures" not in report:
        sys.exit(f"{name} is not the --json output of a benchmark.")
    return report


if __name__ == "__main__":
    print(chart([load(name) for name in sys.argv[1:]]))
