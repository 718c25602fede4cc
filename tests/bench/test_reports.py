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
from aegis_migrate.sandbox.bench import backfill, rig
from bench.helpers import SMALL, assert_ratio, targets
from support.servers import VERSION

CHART = Path(__file__).parents[2] / "docs" / "chart.py"


def chart_words(folder, report):
    (folder / "report.json").write_text(json.dumps(report))
    svg = subprocess.check_output([sys.executable, CHART, folder / "report.json"])
    return " ".join(ElementTree.fromstring(svg).itertext())


@pytest.mark.slow
def test_backfill_has_a_figure_for_every_target(project):
    report = project.run("bench", "backfill", "--full", *SMALL, "--runs", 1, "--json").json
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
        "growth": {"at_most": 2.3},
    }
    assert "baseline_cpu" in figures or "too little to count" in " ".join(report["notes"])
    assert_ratio(figures, "two_workers_gain", "two_workers", "baseline")
    assert_ratio(figures, "share_of_limit", "one_worker", "kernel", 100)
    assert_ratio(figures, "s2k1_share_of_copy", "s2k1_two_workers", "s2k1_copy", 100)
    assert f"{figures['two_workers']['median']:,.0f}" in chart_words(project.folder, report)
    assert project.db.one("SELECT to_regnamespace('aegis')") is None  # AEGIS_MIGRATE_DSN's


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
