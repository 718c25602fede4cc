"""One fault in the middle of a back-fill under traffic. It finishes, and nothing is lost."""

import os
import signal
import subprocess

import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from support import wait_until
from support.ledger import Ledger
from support.project import create_player

ROWS = 1500
SLOW = {"workers": 2, "batch_rows": 25, "max_rows_per_second": 200}
DONE = "SELECT coalesce(sum(rows_done), 0) FROM aegis_migrate.chunks"
OURS = """FROM pg_stat_activity
    WHERE datname = current_database() AND application_name = 'aegis-migrate'"""


def begin(project, **options):
    """A ledger that is not yet running, on a table in phase 2."""
    ledger = Ledger(project.db.dsn, tolerate_disconnects=True, pace=0.03, **options)
    ledger.create(ROWS, cheap=True)
    project.write(backfill=SLOW).to(2)
    return ledger


def under_way(project):
    backfill = project.start("backfill")
    wait_until(lambda: project.db.one(DONE) >= 50)
    return backfill


def finish(project, ledger, *running):
    project.run("throttle", 0)
    results = [each.finish() for each in running]
    assert project.status()["phase"] == 3
    ledger.deploy("both")
    ledger.wait_for_traffic(20)
    ledger.check(may_lack=None)
    project.run("verify")
    return results


def worker_with_a_chunk(db):
    return wait_until(
        lambda: db.one(
            """SELECT pid FROM aegis_migrate.workers w
            JOIN aegis_migrate.chunks c ON c.worker = w.id
            WHERE NOT c.done AND c.rows_done = 0"""
        )
    )


def test_kill_9_then_the_same_command_repeats_no_finished_batch(project):
    db = project.db
    create_player(db, ROWS)
    project.write(backfill=SLOW).to(2)
    under_way(project).kill_group()
    wait_until(lambda: not db.one(f"SELECT count(*) {OURS}"))
    versions = "SELECT id, xmin::text FROM player WHERE pii_aegis IS NOT NULL"
    before = set(db.conn.execute(versions))
    assert len(before) == project.status()["rows_done"] < ROWS
    project.run("backfill", "--max-rows-per-second", 0)
    assert before < set(db.conn.execute(versions))
    assert project.status()["rows_done"] == ROWS
    project.run("verify")


@pytest.mark.slow
def test_no_worker_outlives_a_killed_command(project):
    create_player(project.db, ROWS)
    project.write(backfill=SLOW).to(2)
    under_way(project).kill()
    wait_until(lambda: not project.db.one(f"SELECT count(*) {OURS}"))
    assert project.db.one("SELECT count(worker) FROM aegis_migrate.chunks WHERE NOT done") == 0


@pytest.mark.slow
def test_a_killed_worker_is_replaced(project):
    with begin(project) as ledger:
        backfill = under_way(project)
        os.kill(worker_with_a_chunk(project.db), signal.SIGKILL)
        (result,) = finish(project, ledger, backfill)
    assert "killed by signal 9" in result.text


@pytest.mark.slow
def test_a_frozen_worker_is_replaced(project):
    with begin(project) as ledger:
        project.write(backfill=SLOW | {"workers": 1})
        backfill = under_way(project)
        os.kill(worker_with_a_chunk(project.db), signal.SIGSTOP)
        finish(project, ledger, backfill)


@pytest.mark.slow
def test_a_frozen_hosts_chunks_go_to_another_and_its_late_writes_do_no_harm(project):
    with begin(project) as ledger:
        frozen = under_way(project)
        os.killpg(frozen.pid, signal.SIGSTOP)
        finish(project, ledger, project.start("backfill"))
        os.killpg(frozen.pid, signal.SIGCONT)
        finish(project, ledger, frozen)


@pytest.mark.slow
def test_terminated_connections_come_back(project):
    db = project.db
    with begin(project) as ledger:
        backfill = under_way(project)
        for _ in range(3):
            done = db.one(DONE)
            db.conn.execute(f"SELECT pg_terminate_backend(pid) {OURS}")
            wait_until(lambda done=done: db.one(DONE) > done + 25)
        (result,) = finish(project, ledger, backfill)
    assert "Reconnecting" in result.text


@pytest.mark.slow
def test_an_immediate_restart_of_the_server(make_server, make_db, make_project):
    project = make_project(make_db(server=(server := make_server())))
    with begin(project) as ledger:
        backfill = under_way(project)
        server.restart("immediate")
        finish(project, ledger, backfill)
    assert ledger.disconnects


@pytest.mark.slow
def test_a_standby_is_promoted(make_server, make_db, make_project):
    project = make_project(db := make_db(server=(primary := make_server())))
    ledger = begin(project)
    with primary.standby() as standby:
        db.conn.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
        db.conn.execute("SELECT pg_reload_conf()")
        wait_until(lambda: db.one("SELECT sync_state FROM pg_stat_replication") == "sync")
        host = conninfo_to_dict(db.dsn)["host"]
        project.env["AEGIS_MIGRATE_DSN"] = ledger.dsn = make_conninfo(
            db.dsn,
            host=f"{host},{host}",
            port=f"{primary.port},{standby.port}",
            target_session_attrs="read-write",
        )
        with ledger:
            backfill = under_way(project)
            primary.stop("immediate")
            standby.promote()
            finish(project, ledger, backfill)
            ledger.deploy("new")
            project.to(5)
            ledger.check()


@pytest.mark.slow
def test_vacuum_full(project):
    with begin(project) as ledger:
        backfill = under_way(project)
        project.db.conn.execute("VACUUM FULL player")
        finish(project, ledger, backfill)


def test_a_rollback_stops_the_back_fill_for_good(project):
    with begin(project) as ledger:
        backfill = under_way(project)
        project.back_to(1)
        assert "rolled back" in backfill.finish(expect=1).text
        assert project.db.one("SELECT count(pii_aegis) FROM player") == 0
        ledger.check()


@pytest.mark.slow
def test_a_dump_taken_mid_way_restores_and_carries_on(project, make_db, make_project):
    create_player(project.db, ROWS)
    project.write(backfill=SLOW).to(2)
    under_way(project)
    copy = make_project(make_db(server=project.db.server))
    restore = [project.db.server.bin("psql"), "-qv", "ON_ERROR_STOP=1", "--dbname", copy.db.dsn]
    subprocess.run(restore, input=project.dump(), text=True, check=True)
    copy.write(backfill=SLOW).run("backfill", "--max-rows-per-second", 0)
    assert copy.run("verify", "--json").json["rows"] == 1500
