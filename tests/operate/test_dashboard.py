"""What is drawn from a snapshot, and the rate that it shows."""

from datetime import UTC, datetime

import pytest
from rich.cells import cell_len

from aegis_migrate.migration.overrides import Gate
from aegis_migrate.reports import dashboard
from aegis_migrate.reports.progress import Progress, TableProgress, WorkerView, rate
from aegis_migrate.reports.snapshot import Snapshot
from aegis_migrate.schema.state import Activity, State


def crowded(tables, workers, hosts):
    counts = {"rows_done": 10**8, "rows_total": 10**9, "rows_rejected": 12_345}
    moving = {"rows_per_second": 123_456.0, "trend": [float(n % 9) for n in range(120)]}
    return Snapshot(
        at=datetime.now(UTC),
        state=State("player-pii", phase=4, activity=Activity.DROP),
        progress=Progress(
            job="fill",
            tables=[
                TableProgress(table=f't{n}."{"顧客" * 15}\x1b[2J"', **counts, **moving)
                if n == tables - 1
                else TableProgress(table=f"t{n}", **counts)
                for n in range(tables)
            ],
            workers=[
                WorkerView(f"{'pod-' * 12}{n % hosts}", n, "working", 10**8) for n in range(workers)
            ],
            hold="replica lag: walreceiver at 10.0.0.7 is 12s behind (max_replica_lag is 10s)",
            rate_limit=200_000.0,
            **counts,
            **moving,
        ),
        verify=None,
        replica_lags={f"standby {n}": float(n) for n in range(9)},
        blocked="a lock on public.player, held by pid 4242 (app, nightly-report, active) " * 3,
        soak_seconds_left=60.0,
        gates=[Gate(name, False, "why " * 40) for name in ("a", "b", "c", "d", "last")],
        next_command="aegis-migrate drop",
    )


@pytest.mark.parametrize("size", [(1, 1, 1), (3, 8, 2), (40, 2, 1), (40, 256, 64)])
def test_it_fits_80_by_24_and_keeps_what_matters(size):
    text = dashboard.draw(crowded(*size), 80, 24).plain
    assert len(text.splitlines()) <= 24
    assert max(map(cell_len, text.splitlines())) <= 80
    busiest = f"t{size[0] - 1}."
    for wanted in ("5 drop", busiest, f"{size[1]} worker", "12s", "standby 8", "4242", "last"):
        assert wanted in text
    assert text.splitlines()[-1].startswith("Next")
    assert "\x1b" not in text


def test_without_a_screen_nothing_is_left_out():
    text = dashboard.draw(crowded(40, 256, 64)).plain
    assert text.count(" pid ") == 256 + 3
    assert all(f"\nt{n}" in text for n in range(40))


@pytest.mark.parametrize(("width", "height"), [(20, 5), (1, 1), (200, 60)])
def test_other_screens_and_encodings(width, height):
    text = dashboard.draw(crowded(40, 9, 3), width, height, encoding="ascii").plain
    assert text.isascii() and len(text.splitlines()) <= height
    assert max(map(len, text.splitlines())) <= width


@pytest.mark.parametrize(
    ("rows_by_second", "expected"),
    [
        ([100 * n for n in range(61)], 100),
        ([0] * 20 + [100 * n for n in range(11)], 100),  # it began late
        ([0, 500, *[1000] * 12, 1100, 1200, 1300], 100),  # a pause
        ([0, 500, 1000, *[None] * 12, 1000, 1100, 1200], 100),  # no command was running
        ([0, 200, 200, 400, 400, 600, 600], 100),  # short stalls are part of the rate
        ([0, 500, *[1000] * 12], 0),
    ],
)
def test_the_rate_is_that_of_the_work_since_its_last_break(rows_by_second, expected):
    *earlier, now = rows_by_second
    samples = [(len(earlier) - n, rows) for n, rows in enumerate(earlier) if rows is not None]
    assert rate(samples, now) == pytest.approx(expected)
