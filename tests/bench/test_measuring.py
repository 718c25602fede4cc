"""The arithmetic and the instruments."""

import subprocess
import sys

import pytest

from aegis_migrate.ciphers import _native
from aegis_migrate.cli import bench, bench_report
from aegis_migrate.sandbox.bench import backfill, ciphers, host, sql
from aegis_migrate.sandbox.bench.figures import Report, Target, turns


def test_a_ratio_is_taken_within_each_run_and_judged_by_its_median():
    report = Report("example", {**host.describe(), "runs": 3})
    ours = report.add("ours", "Ours", "rows/s", [10, 40, 90])
    theirs = report.add("theirs", "Theirs", "rows/s", [10, 5, 30])
    report.add_ratio("gain", "Gain", "x", ours, theirs, Target(3.5))
    report.add_ratio("share", "Share", "%", theirs, ours, Target(at_most=50))
    lines = [" ".join(line.split()) for line in bench_report.lines(report)]
    assert "Gain 3.00x 1.00 to 8.00" in lines  # the medians' ratio is 4
    assert "Share 33.3% 12.5 to 100" in lines
    assert [each["met"] for each in report.to_json()["figures"].values() if "met" in each] == [
        False,
        True,
    ]


def test_each_run_begins_with_another_side():
    assert "".join(name for _, name in turns("abc", 4)) == "abcbcacababc"


def test_the_command_line_offers_every_case():
    assert list(bench.BackfillCase) == list(backfill.CASES)
    assert list(bench.SqlCase) == list(sql.CASES)


def test_the_made_up_messages_have_pgcryptos_header_and_counts(db):
    real = [db.one("SELECT pgp_sym_encrypt('', 'passphrase')") for _ in range(100)]
    ours = [ciphers._message(number) for number in range(32)]
    assert {(m[:6], m[14], m[15]) for m in real} <= {(m[:6], m[14], m[15]) for m in ours}
    assert _native.pgp_open(ours, b"passphrase")[1] == [b""] * 32


@pytest.mark.skipif(not host.can_list_children(), reason="/proc does not list children")
def test_cpu_time_includes_living_and_reaped_children():
    burn = "import time\nwhile time.process_time() < 0.15: pass"
    stay = f"{burn}\nprint(flush=True)\ninput()"
    parent = (
        "import subprocess, sys\n"
        f"subprocess.run([sys.executable, '-S', '-c', {burn!r}])\n"
        f"subprocess.run([sys.executable, '-S', '-c', {stay!r}])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", parent], **pipes) as process:
        process.stdout.readline()
        seconds = host.tree_cpu_seconds(process.pid)
        process.communicate(b"\n")
    assert seconds >= 0.25
