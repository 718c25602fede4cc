"""`status`: once, as JSON, and watched."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import need, wait_until
from support.project import create_player, write_past_trigger

CLI_REFERENCE = Path(__file__).parents[2] / "docs" / "cli.md"


def test_json_follows_the_phases_and_every_field_is_documented(project):
    create_player(project.db, 30)
    project.db.conn.execute("UPDATE player SET pii = 'garbage' WHERE id = 1")
    project.write(soak="1h")
    untouched = project.status()
    assert (untouched["phase"], untouched["reads"], untouched["rows_done"]) == (0, "legacy", 0)
    assert untouched["next_command"] == "aegis-migrate add-columns"
    assert project.db.one("SELECT to_regnamespace('aegis_migrate')") is None

    project.to(2)
    project.run("backfill")
    filled = project.status()
    assert (filled["rows_done"], filled["rows_rejected"], filled["rows_total"]) == (29, 1, 30)
    assert filled["tables"][0]["table"] == "public.player"
    assert (filled["eta_seconds"], filled["next_command"]) == (0, "aegis-migrate rejects")

    project.db.conn.execute("DELETE FROM player WHERE id = 1")
    project.run("flip")
    soaking = project.status()
    assert (soaking["phase"], soaking["reads"]) == (4, "aegis")
    assert 3000 < soaking["soak_seconds_left"] <= 3600
    gates = {gate["name"]: gate["open"] for gate in soaking["gates"]}
    assert gates == {"verify": True, "quiet": True, "soak": False, "readers": True}
    assert re.search(r"soak: .* of the 1h soak are left", project.run("status").out)

    section = CLI_REFERENCE.read_text().split("## `status --json`")[1].split("\n## ")[0]
    assert re.findall(r"^\| `(\w+)`", section, re.MULTILINE) == list(soaking) == list(untouched)


def test_any_role_may_look_with_no_key(project):
    project.db.conn.execute("CREATE SCHEMA closed")
    create_player(project.db, 20, table="closed.player")
    project.write({"table": "closed.player"}).to(4)
    (project.folder / "root.key").unlink()
    role = project.db.create_role()
    project.env = {"AEGIS_MIGRATE_DSN": project.db.dsn_as(role)}
    seen = project.status()
    assert (seen["phase"], seen["rows_done"]) == (4, 20)
    assert "Gates" in project.run("status").out
    project.db.conn.execute(f"GRANT USAGE ON SCHEMA closed TO {role}")
    assert len(project.status()["gates"]) == 4
    assert "flip" in project.run("history").out


def test_it_reads_no_row_of_the_table_and_names_who_blocks_the_workers(filling):
    project = filling(50)
    blocker = project.db.connect(application_name="nightly-report")
    project.run("pause")
    backfill = project.start("backfill")
    wait_until(lambda: project.status()["workers"], "a worker")
    with blocker.transaction():
        blocker.execute("LOCK TABLE player")
        project.run("resume")
        blocked = wait_until(lambda: project.status()["blocked"], "the blocker's name")
    assert f"pid {blocker.info.backend_pid}" in blocked and "nightly-report" in blocked
    backfill.finish()
    assert project.status()["blocked"] is None


@pytest.mark.slow
def test_it_names_who_keeps_a_step_from_its_lock(project):
    create_player(project.db)
    project.to(1)
    reader = project.db.connect()
    with reader.transaction():
        reader.execute("TABLE player")
        step = project.start("dual-write")
        pid = f"pid {reader.info.backend_pid}"
        wait_until(lambda: pid in (project.status()["blocked"] or ""), "the blocker's name")
        wait_until(lambda: pid in project.run("status").out, "the same in words")
    step.finish()
    assert project.status()["blocked"] is None


@pytest.mark.slow
def test_watch_outlives_its_connection_and_ends_well_on_ctrl_c(filling, make_db):
    project = filling(10)
    as_json, as_text = (project.start("status", "--watch", *more) for more in (["--json"], []))
    assert json.loads(as_json.stdout.readline())["phase"] == 2
    assert "player-pii is in phase 2" in as_text.stdout.readline()

    admin = make_db().conn
    admin.execute(f"ALTER DATABASE {project.db.name} ALLOW_CONNECTIONS false")
    admin.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s",
        (project.db.name,),
    )
    for watch in (as_json, as_text):
        assert "Trying again" in watch.stderr.readline()
    admin.execute(f"ALTER DATABASE {project.db.name} ALLOW_CONNECTIONS true")
    project.run("backfill")
    wait_until(lambda: json.loads(as_json.stdout.readline())["phase"] == 3)
    wait_until(lambda: "10 of 10 rows, finished" in as_text.stdout.readline())
    for watch in (as_json, as_text):
        watch.send_signal(signal.SIGINT)
        assert "\x1b" not in watch.finish(0).text


def test_the_dashboard_on_a_terminal_with_and_without_colour(filling, tmp_path):
    project = filling(10)
    project.run("pause")
    command = [need("tmux"), "-u", "-f", os.devnull, "-S", tmp_path / "s"]
    environment = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | project.env

    def tmux(*args):
        options = {"cwd": project.folder, "env": environment, "capture_output": True}
        return subprocess.run([*command, *args], text=True, check=True, **options).stdout

    watch = shlex.join([sys.executable, "-m", "aegis_migrate", "status", "--watch"])
    try:
        for name, prefix in (("colour", ""), ("plain", "NO_COLOR=1")):
            line = f"trap : INT; {prefix} {watch}; echo code $?; cat"
            tmux("new-session", "-d", "-s", name, "-x", "80", "-y", "24", "sh", "-c", line)
        for name in ("colour", "plain"):
            capture = ("capture-pane", "-ep", "-t", name)
            wait_until(lambda: "aegis-migrate resume" in tmux(*capture), "the dashboard")  # noqa: B023
            assert ("\x1b[33m" in tmux(*capture)) == (name == "colour")
        tmux("send-keys", "-t", "plain", "C-c")
        wait_until(lambda: "code 0" in tmux(*capture), "the exit code")
    finally:
        tmux("kill-server")


@pytest.mark.parametrize("command", [["status"], ["status", "--watch"]])
def test_a_wrong_connection_is_an_error_at_once(project, command):
    result = project.run(*command, "--dsn", project.db.server.dsn("absent"), expect=1)
    assert "Can't connect" in result.err


def test_an_unfinished_rebuild_is_shown_in_place_of_the_back_fill(project):
    create_player(project.db, 10)
    project.to(5)
    write_past_trigger(
        project.db, "pii_aegis = overlay(pii_aegis PLACING 'damaged' FROM 30) WHERE id = 1"
    )
    project.run("rollback", "--to", 4, "--yes", expect=3)
    seen = project.status()
    assert (seen["job"], seen["rows_done"], seen["rows_rejected"]) == ("rebuild", 9, 1)
    # This is what a kill leaves if it comes before the first row.
    project.db.conn.execute("DELETE FROM aegis_migrate.runs WHERE job = 'rebuild'")
    seen = project.status()
    assert (seen["activity"], seen["job"], seen["rows_done"]) == ("rebuild", None, 0)
    assert "Back-fill" not in project.run("status").out


def test_it_names_the_lost_table_of_a_finished_migration(project):
    create_player(project.db, 10)
    project.to(5)
    assert project.status()["missing_tables"] == []
    project.db.conn.execute("CREATE TABLE gamer AS TABLE player; DROP TABLE player CASCADE")
    assert project.status()["missing_tables"][0]["table"] == "public.player"
    shown = project.run("status").out
    assert "public.player was renamed or dropped" in shown and "keys locate" in shown
    project.write({"table": "gamer", "new_column": "pii_aegis"}).run("keys", "locate", "--yes")
    assert project.status()["missing_tables"] == []


@pytest.mark.slow
def test_a_tenant_that_is_dropped_in_the_soak_is_named_and_can_be_left_out(project):
    db, columns = project.db, [{"table": f"{schema}.player"} for schema in "ab"]
    for schema in "ab":
        db.conn.execute(f"CREATE SCHEMA {schema}")
        create_player(db, 5, table=f"{schema}.player")
    db.track_statements()
    project.write(*columns).to(4)
    db.conn.execute("DROP SCHEMA b CASCADE")
    (missing,) = project.status()["missing_tables"]
    assert missing["table"] == "b.player" and "out of the playbook" in missing["remedy"]
    assert "b.player was renamed or dropped" in project.run("status").out
    for command in (
        *("plan", "doctor", "rejects", "rewrite", "verify", "drop --dry-run"),
        *("drop --rehearse --dry-run", "run --to 5 --dry-run", "rejects keep --yes"),
    ):
        assert "b.player was renamed" in project.run(*command.split(), expect=3).text, command

    project.write(columns[0])
    assert project.status()["missing_tables"] == []
    project.run("doctor")
    project.to(5)
    project.back_to(4)
    project.to(5)
    project.run("keys", "forget-legacy", "--yes")
    assert db.one("SELECT array_agg(name ORDER BY format) FROM aegis.keys") == [
        "pii",
        "guard:a.player.pii",
    ]
