"""Whatever holds a job up is named, with what ends the wait."""

import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from aegis_migrate.checks import workers
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation
from aegis_migrate.engine import scans
from aegis_migrate.engine.lag import Replicas
from aegis_migrate.playbook import parse
from support import wait_until
from support.logs import wait_for_log
from support.project import create_player


def follow(project, text):
    project.run(*shlex.split(re.search("`aegis-migrate (.*?)`", text)[1]))


@pytest.mark.slow
def test_each_later_job_names_the_back_fills_rate_limit(project):
    create_player(project.db)
    project.to(2)
    project.run("backfill", "--max-rows-per-second", 5000)
    with Database(project.db.dsn) as db:
        (finding,) = workers.findings(db, parse.load(project.playbook))
    assert "5,000 rows a second" in finding.message
    project.run("keys", "rotate", "pii")
    for job in ("flip", "keys reencrypt pii", "drop --yes", "verify", "rollback --yes"):
        said = project.run(*job.split()).err
        notice = re.search("A rate limit of 5,000 rows a second is in force.*", said)
        assert notice or job == "drop --yes", job
    follow(project, notice[0])
    assert "rate limit" not in project.run("verify").err


def test_a_forgotten_pause_names_the_command_for_its_own_playbook(project):
    create_player(project.db)
    project.to(2)
    project.run("backfill")
    project.run("pause")
    assert "still paused" in project.run("throttle", 0).out
    project.playbook.rename(project.folder / "other one.toml")
    flip = project.start("flip", "-p", "other one.toml")
    follow(project, wait_for_log(flip, "Waiting: paused.*\n")[0])
    flip.finish()


@pytest.mark.parametrize(
    ("statement", "said"),
    [
        ("LOCK player", "Waiting for a lock on public.player, held by pid {}"),
        ("LOCK player IN SHARE MODE", "Waiting for a lock on public.player, held by pid {}"),
        ("SELECT FROM player WHERE id = 7 FOR UPDATE", "Waiting for 1 row .* is pid {}"),
    ],
)
@pytest.mark.slow
def test_a_lock_in_the_way_is_named_with_its_holder(project, statement, said):
    db = project.db
    create_player(db)
    project.to(2)
    project.run("pause")
    backfill = project.start("backfill")
    wait_until(lambda: db.one("SELECT true FROM aegis_migrate.workers WHERE doing = 'paused'"))
    holder = db.connect(autocommit=False)
    holder.execute(statement)
    db.conn.execute("UPDATE aegis_migrate.controls SET paused = false")
    wait_for_log(backfill, said.format(holder.info.backend_pid))
    beat = "SELECT max(seen_at) FROM aegis_migrate.workers"
    last_beat = db.one(beat)
    wait_until(lambda: db.one(beat) > last_beat, "a heartbeat of the blocked worker")
    holder.commit()
    backfill.finish()
    assert db.one("SELECT count(pii_aegis) FROM player") == 50


def test_a_listed_replica_that_refuses_us_is_named(project, caplog):
    replicas = Replicas([project.db.server.dsn("no_such_database")])
    with Database(project.db.dsn) as db:
        assert replicas.lags(db).seconds == {}
    assert re.search("The lag of replica 1 is not watched.*no_such_database", caplog.text)


def test_a_read_of_the_whole_table_gives_way_to_ddl_and_starts_again(db):
    create_player(db)
    attempts = []

    def read(marker):
        attempts.append(marker)
        ours.execute(f"{marker} SELECT pg_sleep({600 if len(attempts) == 1 else 0}) FROM player")
        return ours.value("SELECT count(extra) FROM player")

    with Database(db.dsn) as ours, ThreadPoolExecutor(1) as thread:
        reading = thread.submit(scans.read_whole, ours, Relation("public", "player"), read)
        wait_until(lambda: db.one("SELECT true FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))
        db.conn.execute("ALTER TABLE player ADD extra int DEFAULT 1")
        assert reading.result() == 50
