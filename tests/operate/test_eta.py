"""The progress that `status --watch --json` reports under traffic, and its ETA."""

import json
from itertools import pairwise

import pytest

from support import ballast
from support.ledger import Ledger


@pytest.mark.slow
def test_rows_done_never_goes_back_or_passes_the_total_even_through_the_verify(project):
    ledger = Ledger(project.db.dsn).create(300, cheap=True)
    ballast.add(project.db, 3000, "s2k-count=1024")
    project.write(backfill={"workers": 2, "max_rows_per_second": 1000}).to(2)
    watch, looks = project.start("status", "--watch", "--json"), []
    with ledger:
        command = project.start("run", "--yes")
        while command.poll() is None:
            looks.append(json.loads(watch.stdout.readline()))
        command.finish()
        ledger.wait_for_traffic(1)
    looks.append(project.status())
    for before, after in pairwise(looks):
        assert before["rows_done"] <= after["rows_done"] <= after["rows_total"]
    assert looks[-1]["rows_done"] == looks[-1]["rows_total"] >= 3000
    assert any(0 < look["rows_done"] < look["rows_total"] and look["eta_seconds"] for look in looks)


def test_the_eta_of_a_long_job_does_not_follow_a_short_dip(filling, look):
    project = filling(10)
    project.run("backfill")
    project.db.conn.execute("""
        UPDATE aegis_migrate.runs SET finished_at = NULL, round = 0;
        UPDATE aegis_migrate.tallies SET rows_done = 10500, rows_total = 110500;
        INSERT INTO aegis_migrate.workers SELECT id, id, 'host', 1, 'working', 0, now()
        FROM aegis_migrate.runs;
        INSERT INTO aegis_migrate.chunks
            (run, round, id, table_name, leaf_schema, leaf_name, after_tid, end_page)
        SELECT id, 0, 0, 'public.player', 'public', 'player', '(0,0)', 1 FROM aegis_migrate.runs;
        DELETE FROM aegis_migrate.samples;
        INSERT INTO aegis_migrate.samples
        SELECT id, -age, 'public.player', now() - age * interval '1 second',
            10500 - 50 * least(age, 30) - 100 * greatest(age - 30, 0)
        FROM aegis_migrate.runs, generate_series(1, 119) age""")
    seen = look()
    assert seen.rows_per_second == pytest.approx(50, rel=0.1)
    assert seen.eta_seconds == pytest.approx(100_000 / 86, rel=0.1)

    # The total was an estimate: with an empty queue, only the sweep is left.
    project.db.conn.execute("""UPDATE aegis_migrate.chunks SET done = true;
        UPDATE aegis_migrate.runs SET closing_seconds = 60, progress_at = now();
        UPDATE aegis_migrate.workers SET seen_at = now()""")
    assert 50 < look().eta_seconds <= 60
    assert "looking for any left" in str(look())
