"""The metrics, read by Prometheus's parser, and the alert rules, by promtool."""

import json
import re
import signal
import socket
import subprocess
import time
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from aegis_migrate.reports.metrics import GAUGES, PREFIX
from aegis_migrate.sandbox.server import free_port
from support import need, wait_until

ROOT = Path(__file__).parents[2]
RULES = ROOT / "playbooks" / "alerts.yml"


def scrape(port, host="127.0.0.1"):
    connection = HTTPConnection(host, port, timeout=30)
    with suppress(ConnectionError):
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()
    return ""


def values(port):
    return {
        ":".join(
            [sample.name.removeprefix(PREFIX), *filter(None, [sample.labels.get("reason")])]
        ): sample.value
        for family in text_string_to_metric_families(scrape(port))
        for sample in family.samples
    }


def test_a_back_fill_and_a_watcher_serve_the_same_figures(filling):
    project = filling(2000)
    ours, watcher = free_port(), free_port()
    backfill = project.start(
        "backfill", "--max-rows-per-second", 20, "--metrics-port", ours, "--log-json"
    )
    watch = project.start("status", "--watch", "--metrics-port", watcher)
    wait_until(lambda: values(ours).get("rows_per_second"), "a rate")
    line = wait_until(lambda: "rows_done" in (it := json.loads(backfill.stderr.readline())) and it)
    assert (line["level"], line["job"], line["rows_total"]) == ("info", "fill", 2000)
    project.run("pause")
    for port in (ours, watcher):
        seen = wait_until(lambda: (it := values(port)).get("throttled:paused") and it)  # noqa: B023
        assert 0 < seen["rows_done"] < seen["rows_total"] == 2000
        assert (seen["phase"], seen["workers"], seen["rows_rejected"]) == (2, 1, 0)
        assert (seen["rate_limit_rows_per_second"], seen["throttled:replica_lag"]) == (20, 0)
        assert abs(seen["last_progress_timestamp_seconds"] - time.time()) < 120

    # Bound to loopback alone, the port is still free on any other address.
    with socket.socket() as other:
        other.bind(("127.0.0.2", ours))
    lint = subprocess.run(
        [need("promtool"), "check", "metrics"], input=scrape(ours), capture_output=True, text=True
    )
    # Its one complaint is of style: rows_total is a gauge, and is named as in `status --json`.
    assert [each.split()[0] for each in lint.stderr.splitlines()] == [PREFIX + "rows_total"]

    project.db.conn.execute("DELETE FROM aegis_migrate.version")
    wait_until(lambda: values(watcher) == {"database_up": 0}, "stale figures to go")
    watch.send_signal(signal.SIGTERM)
    watch.finish(0)


@pytest.mark.parametrize("command", [["backfill"], ["status", "--watch"]])
def test_a_busy_port_is_refused_before_any_work(filling, command):
    project = filling(5)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        result = project.run(*command, "--metrics-port", busy.getsockname()[1], expect=1)
    assert "Address already in use" in result.err and "--metrics-port" in result.err
    assert project.status()["activity"] is None


def test_metrics_need_watch(project):
    assert "--watch" in project.run("status", "--metrics-port", 9000, expect=2).err


@pytest.mark.parametrize(
    "arguments",
    [("check", "rules", RULES), ("test", "rules", Path(__file__).with_name("alerts.yml"))],
)
def test_promtool_accepts_the_rules_and_sees_them_fire(arguments):
    result = subprocess.run([need("promtool"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_rules_and_the_reference_name_real_metrics():
    assert set(re.findall(rf"{PREFIX}(\w+)", RULES.read_text())) <= set(GAUGES)
    assert all(f"`{PREFIX}{name}`" in (ROOT / "docs" / "cli.md").read_text() for name in GAUGES)
