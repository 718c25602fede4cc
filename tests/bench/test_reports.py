"""Each benchmark, small, on the embedded server. Nothing here depends on speed."""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from aegis_migrate.ciphers import _native
from aegis_migrate.migration import runner
from aegis_migrate.sandbox.bench import backfill, eta, rig
from support.servers import VERSION

CHART = Path(__file__).parents[2] / "docs" / "chart.py"
SMALL = ("--rows", 200, "--postgres", VERSION)


def targets(figures):
    return {name: figure["target"] for name, figure in figures.items() if "target" in figure}


def assert_ratio(figures, ratio, of, to, scale=1):
    pairs = zip(figures[of]["samples"], figures[to]["samples"], strict=True)
    assert figures[ratio]["samples"] == pytest.approx([scale * a / b for a, b in pairs])


def chart_words(folder, report):
    (folder / "report.json").write_text(json.dumps(report))
    svg = subprocess.check_output([sys.executable, CHART, folder / "report.json"])
    return " ".join(ElementTree.fromstring(svg).itertext())


@pytest.mark.slow
@pytest.mark.usefixtures("cold_workers")  # it looks for them among its child processes
def test_backfill_has_a_figure_for_every_target(project):
    cases = [f"--case={name}" for name in backfill.CASES if name not in backfill._EMBEDDED_ONLY]
    report = project.run("bench", "backfill", *cases, *SMALL, "--runs", 1, "--json").json
    figures = report["figures"]
    assert report["postgres"]["fsync"] == "on"
    assert report["postgres"]["version"].startswith(str(VERSION))
    assert report["paths"]["s2k"] in _native.paths("s2k")
    assert targets(figures) == {
        "one_worker_gain": {"at_least": 2.7},
        "two_workers_gain": {"at_least": 4.5},
        "share_of_limit": {"at_least": 85},
        **({"cpu_share": {"at_most": 10}} if "baseline_cpu" in figures else {}),
        "aes256_gain": {"at_least": 4.5},
        "s2k1_share_of_copy": {"at_least": 50},
        "rebuild_share": {"at_least": 60},
        "scale_rate": {"at_least": 85},
        **{f"{case}_memory": {"at_most": 200} for case in ("scale_1", "scale_10", "large")},
        **{name: {"at_most": 2.3} for name in ("scale_10_growth", "growth")},
    }
    assert "baseline_cpu" in figures or "too little to count" in " ".join(report["notes"])
    assert_ratio(figures, "two_workers_gain", "two_workers", "baseline")
    assert_ratio(figures, "share_of_limit", "one_worker", "kernel", 100)
    assert_ratio(figures, "s2k1_share_of_copy", "s2k1_two_workers", "s2k1_copy", 100)
    assert 1.5 < figures["scale_10_growth"]["median"] < 3.2  # each row has a second value
    assert f"{figures['two_workers']['median']:,.0f}" in chart_words(project.folder, report)
    assert project.db.one("SELECT to_regnamespace('aegis')") is None  # AEGIS_MIGRATE_DSN's


@pytest.mark.soak
def test_the_wal_and_distance_cases_give_their_ratios(project):
    cases = [f"--case={name}" for name in ("distance", *backfill.WAL_CASES)]
    report = project.run("bench", "backfill", *cases, *SMALL, "--runs", 1, "--json").json
    figures = report["figures"]
    assert_ratio(figures, "distant_share", "distant", "nearby", 100)
    for case in ("six_indexes", "six_indexes_traffic"):
        assert_ratio(figures, f"{case}_wal_share", f"{case}_ours_wal", f"{case}_plain_wal", 100)
    assert_ratio(figures, "narrow_wal_share", "narrow_ours_wal", "narrow_other_wal", 100)
    assert sum(name.startswith("plan_") and name.endswith("_ratio") for name in figures) == 8


@pytest.mark.slow
def test_the_eta_case_says_when_a_back_fill_is_too_short_to_judge(project):
    report = project.run("bench", "backfill", "--case=eta", *SMALL, "--runs", 1, "--json").json
    assert report["figures"]["eta_backfill"]["label"].startswith("2,000 rows")
    assert ("eta_near" in report["figures"]) != ("too short" in " ".join(report["notes"]))


def test_an_eta_is_judged_against_the_time_that_was_left():
    looks = [(0, 0, None), (10, 0.2, 500), (20, 0.3, 100), (50, 0.5, 45), (60, 0.6, None)]
    looks += [(98, 0.99, 9), (100, 1, 0)]
    assert eta.errors([eta.Look(*look) for look in looks]) == pytest.approx([0.25, 0.1, 1])


@pytest.mark.slow
def test_a_wrong_result_gives_no_figure(project, monkeypatch):
    def seal_something_else(session, to, advance=runner.advance):
        advance(session, to)
        if to == 3:
            wrong = f"aegis_encrypt('other', '{session.targets[0].key}')"
            session.db.execute(f"UPDATE {rig.COPY} SET {rig.NEW} = {wrong}")

    monkeypatch.setattr(backfill.runner, "advance", seal_something_else)
    result = project.run("bench", "backfill", "--case", "table-size", *SMALL, expect=1)
    assert "200 of 200 rows filled, 200 wrong" in result.err
    assert result.out == ""


@pytest.mark.slow
def test_sql(project):
    report = project.run("bench", "sql", *SMALL, "--runs", 2, "--json").json
    figures = report["figures"]
    assert targets(figures) == {
        "insert_gain": {"at_least": 20},
        "select_gain": {"at_least": 100},
        "trigger_bulk_share": {"at_most": 60},
        "trigger_single_share": {"at_most": 60},
        "lookup_flipped_planned": {"at_most": 2},
        "lookup_flipped_prepared": {"at_most": 2},
        "lookup_dropped_planned": {"at_most": 2},
        "lookup_dropped_prepared": {"at_most": 2},
        "insert_tags": {"at_most": 2},
    }
    assert len(figures["select_gain"]["samples"]) == 2
    assert_ratio(figures, "select_gain", "select_aegis", "select_pgcrypto")
    assert_ratio(figures, "insert_gain_s2k1", "insert_aegis", "insert_s2k1")
    assert_ratio(figures, "trigger_bulk_share", "trigger_bulk", "decrypt", 100)
    for size in (24, 144, 240):
        plain, compact, wide = (
            figures[f"size_{name}_{size}"]["median"]
            for name in ("unencrypted", "aegis-128l-compact", "aegis-256")
        )
        assert 200 * size / 1e6 < plain <= compact <= wide
    assert "SELECT, decrypting" in chart_words(project.folder, report)


@pytest.mark.parametrize("size", [24, 144, 240])
def test_values_are_json_of_the_stated_size(db, size):
    for number in (1, 9_999_999):
        value = db.one(f"SELECT {rig.plaintext(size, str(number))}")
        assert (len(value.encode()), json.loads(value)["id"]) == (size, number)


def test_ciphers_lists_every_cipher_and_path(project):
    chosen = [_native.current_path(primitive) for primitive in ("aes", "s2k")]
    out = project.run("bench", "ciphers", "--rows", 32, "--runs", 2, "--seconds", 0.001).out
    names = [
        *(f"AEGIS-{kind}, {path}" for kind in ("128L", "256") for path in _native.paths("aes")),
        *(f"AES-{bits}-{mode}" for bits in (128, 192, 256) for mode in ("GCM", "CBC", "CTR")),
        *("ChaCha20-Poly1305", "AEGIS-128L, pyaegis"),
    ]
    for name in names:
        assert re.search(rf"(?m)^{name}( +[\d,.]+ +\+-[\d,]+%){{5}}$", out), name
    assert re.findall(r"Key derivation: (\S+)", out) == _native.paths("s2k")
    assert re.search(r"(?m)^Ours / libaegis +[\d.,]+% +[\d.,]+ to [\d.,]+$", out)
    assert [_native.current_path(primitive) for primitive in ("aes", "s2k")] == chosen


def test_ciphers_names_the_extra_that_it_lacks(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography.hazmat.primitives.ciphers", None)
    assert "`bench` extra" in project.run("bench", "ciphers", expect=1).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--postgres", 14), "PostgreSQL 14 is not supported"),
        (("--postgres", 16, "--dsn", "dbname=unused"), "Give one of them"),
        (("--dsn", "dbname=unused", "-p", "absent.toml"), "Can't read the playbook"),
    ],
)
def test_bad_usage(project, arguments, message):
    assert message in project.run("bench", "sql", *arguments, expect=2).err


@pytest.mark.slow
def test_locks_measures_each_phase_and_rollback(project):
    small = ("--partitions", 3, "--columns", 2, "--postgres", VERSION, "--runs", 1)
    figures = project.run("bench", "locks", *small, "--json").json["figures"]
    waits = [each["median"] for each in figures.values() if "during" in each["label"]]
    assert len(waits) == 10
    allowed = 200 + 3 * figures["add_column"]["median"]
    assert figures["longest"]["median"] == pytest.approx(100 * max(waits) / allowed)
