"""The progress that `status --watch --json` reports under traffic, against what then happened."""

import json
import os
from datetime import datetime
from itertools import pairwise

import pytest

from support import ballast
from support.ledger import Ledger


def watch_a_back_fill(project, rows, *, cheap, **tuning):
    """Every look, and the back-fill's end by the same clock."""
    ledger = Ledger(project.db.dsn).create(300, cheap=True)
    ballast.add(project.db, rows, "s2k-count=1024" if cheap else "")
    project.write(backfill=tuning).to(2)
    watch, looks = project.start("status", "--watch", "--json"), []
    with ledger:
        ledger.deploy("both")
        command = project.start("run", "--yes")
        while command.poll() is None:
            looks.append(json.loads(watch.stdout.readline()))
        command.finish()
        ledger.wait_for_traffic(1)
    looks.append(project.status())
    for before, after in pairwise(looks):
        assert before["rows_done"] <= after["rows_done"] <= after["rows_total"]
    assert looks[-1]["rows_done"] == looks[-1]["rows_total"] >= rows
    return looks, project.db.one("SELECT at FROM aegis_migrate.history WHERE event = 'backfill'")


def test_rows_done_never_goes_back_or_passes_the_total_even_through_the_verify(project):
    looks, _ = watch_a_back_fill(project, 3000, cheap=True, workers=2, max_rows_per_second=1000)
    assert any(0 < look["rows_done"] < look["rows_total"] and look["eta_seconds"] for look in looks)


@pytest.mark.soak
def test_the_eta_is_within_a_fifth_from_a_quarter_of_the_way_on(project):
    rows = int(os.environ.get("AEGIS_TEST_ROWS", 1_000_000))
    looks, ended = watch_a_back_fill(project, rows, cheap=False, workers=2)
    errors = []
    print(f"\n{'done':>5} {'ETA':>8} {'truth':>8} {'error':>6}")
    for look in looks:
        truth = (ended - datetime.fromisoformat(look["time"])).total_seconds()
        share = look["rows_done"] / max(1, look["rows_total"])
        if share >= 0.25 and truth > 0:
            eta = look["eta_seconds"]
            print(f"{share:5.0%} {eta:7.1f}s {truth:7.1f}s {eta / truth - 1:+6.0%}")
            if truth >= 3:  # below that, a fifth is less than the time between two samples
                errors.append(abs(eta / truth - 1))
    print(f"{rows:,} rows: the worst of {len(errors)} ETAs was off by {max(errors):.0%}")
    assert max(errors) <= 0.2
