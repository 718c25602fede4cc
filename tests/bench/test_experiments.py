"""Each experiment in benchmarks/, small. Nothing here depends on speed."""

import os

import pytest

from bench.helpers import SMALL, assert_ratio, targets
from benchmarks import eta, traffic
from benchmarks.__main__ import main
from support.project import create_player
from support.servers import VERSION


def measure(project, *arguments):
    return project.run(*arguments, "--json", main=main).json


@pytest.mark.slow
@pytest.mark.usefixtures("cold_workers")  # it looks for them among its child processes
def test_scale_memory_and_the_rebuild(project):
    cases = [f"--case={name}" for name in ("scale", "large-values", "rebuild")]
    figures = measure(project, "backfill", *cases, *SMALL, "--runs", 1)["figures"]
    assert targets(figures) == {
        "rebuild_share": {"at_least": 60},
        "scale_rate": {"at_least": 85},
        **{f"{case}_memory": {"at_most": 200} for case in ("scale_1", "scale_10", "large")},
        "scale_10_growth": {"at_most": 2.3},
    }
    assert 1.5 < figures["scale_10_growth"]["median"] < 3.2  # each row has a second value


@pytest.mark.soak
def test_the_wal_and_distance_cases_give_their_ratios(project):
    cases = [f"--case={name}" for name in ("distance", "wal-indexes", "wal-narrow", "wal-plan")]
    report = measure(project, "backfill", *cases, *SMALL, "--runs", 1)
    figures = report["figures"]
    assert_ratio(figures, "distant_share", "distant", "nearby", 100)
    for case in ("six_indexes", "six_indexes_traffic"):
        assert_ratio(figures, f"{case}_wal_share", f"{case}_ours_wal", f"{case}_plain_wal", 100)
    assert_ratio(figures, "narrow_wal_share", "narrow_ours_wal", "narrow_other_wal", 100)
    assert sum(name.startswith("plan_") and name.endswith("_ratio") for name in figures) == 8


@pytest.mark.slow
def test_the_eta_case_says_when_a_back_fill_is_too_short_to_judge(project):
    report = measure(project, "backfill", "--case=eta", *SMALL, "--runs", 1)
    assert report["figures"]["eta_backfill"]["label"].startswith("2,000 rows")
    assert ("eta_near" in report["figures"]) != ("too short" in " ".join(report["notes"]))


def test_an_eta_is_judged_against_the_time_that_was_left():
    looks = [(0, 0, None), (10, 0.2, 500), (20, 0.3, 100), (50, 0.5, 45), (60, 0.6, None)]
    looks += [(98, 0.99, 9), (100, 1, 0)]
    assert eta.errors([eta.Look(*look) for look in looks]) == pytest.approx([0.25, 0.1, 1])


@pytest.mark.slow
def test_locks_measures_each_phase_and_rollback(project):
    small = ("--partitions", 3, "--columns", 2, "--postgres", VERSION, "--runs", 1)
    figures = measure(project, "locks", *small)["figures"]
    waits = [each["median"] for each in figures.values() if "during" in each["label"]]
    assert len(waits) == 10
    allowed = 200 + 3 * figures["add_column"]["median"]
    assert figures["longest"]["median"] == pytest.approx(100 * max(waits) / allowed)


@pytest.mark.slow
def test_the_guard_is_compared_with_none_and_keeps_nothing_of_a_row(project):
    figures = measure(project, "guard", "--rows", 4000, "--postgres", VERSION, "--runs", 1)[
        "figures"
    ]
    for column in ("numeric", "email"):
        id = f"{column}_insert"
        assert_ratio(figures, id, f"{id}_guarded", f"{id}_bare", 100)
        assert figures[f"{column}_memory"]["met"]


@pytest.mark.soak
def test_apply_is_compared_with_reencrypt_and_with_fewer_schemas(project):
    small = ("--rows", 2000, "--schemas", 10, "--postgres", VERSION, "--runs", 1)
    figures = measure(project, "apply", *small)["figures"]
    assert_ratio(figures, "lookup_share", "apply", "reencrypt", 100)
    assert len(targets(figures)) == 9


@pytest.mark.slow
def test_traffic_beside_a_real_migration_and_with_no_superuser(project):
    db, owner = project.db, project.db.create_role("owner")
    create_player(db)
    db.conn.execute(
        f"""CREATE EXTENSION pg_aegis; ALTER TABLE player OWNER TO {owner};
        GRANT CREATE ON DATABASE {db.name} TO {owner}; GRANT CREATE ON SCHEMA public TO {owner}"""
    )
    project.env["AEGIS_MIGRATE_DSN"] = db.dsn_as(owner)
    project.env["PATH"] = f"{db.server.bin('pgbench').parent}{os.pathsep}{os.environ['PATH']}"
    project.to(2)
    before = project.dump()
    words = ("traffic", "--seconds", 0.1, "--clients", 1, "--rows", 200, "--runs", 1)
    figures = measure(project, *words, "--dsn", db.dsn_as(owner))["figures"]
    assert project.dump() == before
    for stage in traffic.STAGES:
        rate, untouched = figures[f"{stage.id}_rate"]["median"], figures["none_rate"]["median"]
        assert figures[f"{stage.id}_rate_share"]["median"] == pytest.approx(rate / untouched)
        assert figures[f"{stage.id}_p99"]["median"] > 0


def test_p99_counts_the_queries_that_touch_the_window():
    early, late = "0 0 900000 0 99 0", "0 0 900000 0 103 0"
    inside = [f"0 0 {n * 1000} 0 101 0" for n in range(1, 100)]
    straddling = "0 0 500000 0 102 0"
    load = traffic._load("\n".join([early, *inside, straddling, late]), 100, 101.9)
    assert (load.per_second, load.p99_ms) == (50, 99)
