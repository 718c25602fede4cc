"""With --dsn, a benchmark leaves the user's database as it found it."""

import signal

import pytest

from aegis_migrate.sandbox.bench.scratch import SCHEMA
from support import wait_until

SIZES = ("sql", "--case", "size")


def arguments(project, *words, dsn=None):
    return "bench", *words, "--rows", 200, "--runs", 1, "--dsn", dsn or project.db.dsn


@pytest.mark.slow
def test_backfill_in_a_database_that_has_nothing_of_ours(project):
    before = project.dump()
    out = project.run(*arguments(project, "backfill")).out
    assert project.dump() == before
    assert "Database CPU is left out: the server is not the embedded one." in out
    assert "Two workers / baseline" in out


def start_and_wait(project):
    project.env["TMPDIR"] = str(project.folder)  # a killed benchmark leaves its playbook there
    running = project.start(*arguments(project, "sql", "--case", "trigger"), "--runs", 100)
    assert any("Run 2 of" in line for line in running.stderr)
    return running


@pytest.mark.slow
def test_an_interrupt_cleans_up(project):
    before, running = project.dump(), start_and_wait(project)
    running.send_signal(signal.SIGTERM)
    assert "Stopped" in running.finish(expect=1).err
    assert project.dump() == before


@pytest.mark.slow
def test_one_runs_at_a_time_and_the_next_clears_what_a_killed_one_left(project):
    before, running = project.dump(), start_and_wait(project)
    assert "Another benchmark" in project.run(*arguments(project, *SIZES), expect=3).err
    running.kill_group()
    others = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
    wait_until(lambda: project.db.one(f"{others} AND application_name = 'aegis-migrate'") == 0)
    assert SCHEMA in project.dump()
    project.run(*arguments(project, *SIZES))
    assert project.dump() == before


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        (f"CREATE SCHEMA {SCHEMA} CREATE TABLE mine ()", "no benchmark made it"),
        ("CREATE PUBLICATION everything FOR ALL TABLES", "would stop its subscribers"),
        ("DROP EXTENSION pgcrypto", "no pgcrypto"),
        (None, "lacks the root key"),
    ],
)
def test_refusals_change_nothing(project, setup, message):
    if setup:
        project.db.conn.execute(setup)
    else:
        (project.folder / "root.key").write_text("00" * 32)
    before = project.dump()
    assert message in project.run(*arguments(project, *SIZES), expect=3).err
    assert project.dump() == before
