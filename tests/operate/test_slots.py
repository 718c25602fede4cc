"""Replication slots and their consumers, on a server that limits what a slot may keep."""

import re
import signal
import subprocess
import time
from contextlib import closing

import psycopg
import pytest

from aegis_migrate.database.connection import Database
from aegis_migrate.engine.lag import Replicas
from support import wait_until
from support.project import create_player
from support.servers import need_embedded, running_server

pytestmark = pytest.mark.slow
IS_SAFE = "SELECT bool_and(wal_status IN ('reserved', 'extended')) FROM pg_replication_slots"
LOGICAL = "SELECT pg_create_logical_replication_slot('feed', 'pgoutput')"
PHYSICAL = "SELECT pg_create_physical_replication_slot('feed', true)"


@pytest.fixture(scope="module")
def own_server():
    with running_server() as server:
        yield server


@pytest.fixture
def project(own_server, make_db, make_project):
    project = make_project(make_db(server=own_server))
    limit(project.db, "32MB")
    yield project
    wait_until(lambda: not project.db.one("SELECT bool_or(active) FROM pg_replication_slots"))
    project.db.conn.execute("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")


def limit(db, size):
    db.conn.execute(f"ALTER SYSTEM SET max_slot_wal_keep_size = '{size}'")
    db.conn.execute("SELECT pg_reload_conf()")
    wait_until(lambda: db.one("SHOW max_slot_wal_keep_size") == size)


def raise_limit_as_told(db, remedy):
    limit(db, re.search(r"SET max_slot_wal_keep_size = '(\w+)'; SELECT pg_reload_conf", remedy)[1])


def create_heavy_player(db, rows):
    """Each update of a row logs 100 kB."""
    create_player(db, rows, "s2k-mode=1")
    db.conn.execute("""ALTER TABLE player ALTER note SET STORAGE EXTERNAL;
        UPDATE player SET note = repeat('x', 100000); ALTER TABLE player REPLICA IDENTITY FULL""")
    db.conn.execute("VACUUM ANALYZE player")


def start_slot(db, create):
    """At the start of a segment, so that it has 48 MB to go."""
    db.conn.execute("SELECT pg_switch_wal()")
    db.conn.execute("CHECKPOINT")
    db.conn.execute(create)


def use_wal(db, megabytes):
    db.conn.execute(f"SELECT pg_logical_emit_message(true, '', repeat('x', {megabytes} << 20))")


def findings(project, expect):
    return {f["name"]: f for f in project.run("plan", "--json", expect=expect).json["findings"]}


@pytest.mark.parametrize("create", [LOGICAL, PHYSICAL], ids=["logical", "physical"])
def test_workers_wait_before_an_idle_slot_is_lost(project, create):
    db = project.db
    create_heavy_player(db, 700)
    project.write(backfill={"workers": 2}).to(2)
    start_slot(db, create)
    plan = project.run("plan", "--json", expect=3).json
    found = findings(project, 3)["replication-slot"]
    began = db.one("SELECT pg_current_wal_insert_lsn()")

    backfill = project.start("backfill")
    wait_until(lambda: "replication slot: feed" in (project.status()["hold"] or ""), "the hold")
    time.sleep(0.5)
    db.conn.execute("CHECKPOINT")
    assert db.one(IS_SAFE) and 0 < db.one("SELECT count(pii_aegis) FROM player") < 700
    raise_limit_as_told(db, found["remedy"])
    backfill.finish()
    db.conn.execute("CHECKPOINT")
    assert db.one(IS_SAFE) and db.one("SELECT count(pii_aegis) FROM player") == 700
    written = db.one("SELECT (pg_current_wal_insert_lsn() - %s)::float8", (began,))
    assert plan["estimates"]["tables"][0]["wal_bytes"] == pytest.approx(written, rel=0.2)


def test_a_job_stops_when_even_waiting_could_lose_the_slot(project):
    db = project.db
    create_player(db)
    project.to(2)
    start_slot(db, PHYSICAL)
    use_wal(db, 45)
    refusal = project.run("backfill", expect=3).err
    assert db.one("SELECT count(pii_aegis) FROM player") == 0
    limit(db, "-1")
    assert findings(project, 0)["idle-slot"]["severity"] == "warning"
    limit(db, "32MB")
    db.conn.execute(re.search("`(SELECT pg_drop.*?)`", refusal)[1])
    project.to(3)


def test_an_index_and_a_rewrite_begin_only_if_all_their_wal_fits(project):
    db = project.db
    create_player(db, 100)
    db.conn.execute("""ALTER TABLE player ALTER note SET STORAGE EXTERNAL;
        UPDATE player SET note = repeat('x', 400000)""")
    project.write({"lookup": "exact"}, lock_wait="1s").to(3)
    (index,) = db.conn.execute(
        "SELECT indexrelid::regclass FROM pg_index"
        " WHERE indrelid = 'player'::regclass AND NOT indisprimary"
    ).fetchone()
    db.conn.execute(f"DROP INDEX {index}")
    start_slot(db, PHYSICAL)
    use_wal(db, 33)
    assert "replication slot feed" in project.run("flip", expect=3).err
    db.conn.execute("SELECT pg_drop_replication_slot('feed')")
    project.write({"lookup": "exact"}).to(5)

    start_slot(db, PHYSICAL)
    project.write({"lookup": "exact"}, lock_wait="1s")
    raise_limit_as_told(db, project.run("reclaim", "--vacuum-full", "--yes", expect=3).err)
    project.write({"lookup": "exact"}, lock_timeout="5s").run("reclaim", "--vacuum-full", "--yes")
    db.conn.execute("CHECKPOINT")
    assert db.one(IS_SAFE)


def test_a_standby_that_keeps_up_lets_the_work_through(project):
    db = project.db
    create_heavy_player(db, 500)
    project.to(2)
    limit(db, "-1")
    with db.server.standby() as standby, psycopg.connect(standby.dsn(), autocommit=True) as conn:
        db.conn.execute(PHYSICAL)
        conn.execute("ALTER SYSTEM SET primary_slot_name = feed")
        conn.execute("SELECT pg_reload_conf()")
        wait_until(
            lambda: db.one(
                "SELECT active AND restart_lsn = pg_current_wal_flush_lsn()"
                " FROM pg_replication_slots"
            ),
            "the standby",
        )
        limit(db, "32MB")
        assert findings(project, 0)["slot-waits"]["severity"] == "warning"
        project.to(3)
        assert db.one(IS_SAFE)


def test_a_consumer_that_reports_no_replay_is_behind_once_it_stops(project):
    need_embedded("run pg_receivewal")
    db = project.db
    db.conn.execute(PHYSICAL)
    command = [db.server.bin("pg_receivewal"), "-d", db.dsn, "-S", "feed", "-D", project.folder]
    with (
        subprocess.Popen([*command, "--synchronous"]) as consumer,
        Database(db.dsn) as ours,
        closing(Replicas([])) as replicas,
    ):

        def lag():
            return max(replicas.lags(ours).seconds.values(), default=-1)

        try:
            wait_until(lambda: lag() == 0, "the consumer")
            consumer.send_signal(signal.SIGSTOP)
            use_wal(db, 1)
            wait_until(lambda: lag() > 0.5, "the lag")
            assert db.one("SELECT replay_lsn FROM pg_stat_replication") is None
            consumer.send_signal(signal.SIGCONT)
            wait_until(lambda: lag() == 0, "the consumer")
        finally:
            consumer.kill()
