"""Faults at any point of the way there and back, under the ledger's traffic."""

import os
import random
import subprocess
import time

import pytest

from support.ledger import Ledger
from support.pgbouncer import pgbouncer

# Each move, the phase that it ends in, and the application that is deployed for it.
THERE_AND_BACK = [
    (["add-columns"], 1, "old"),
    (["dual-write"], 2, "old"),
    (["backfill"], 3, "old"),
    (["flip"], 4, "both"),
    (["drop", "--yes"], 5, "new"),
    (["rollback", "--to", 4, "--yes"], 4, "new"),
    (["rollback", "--to", 3, "--yes"], 3, "both"),
    (["rollback", "--to", 2, "--yes"], 2, "old"),
    (["rollback", "--to", 1, "--yes"], 1, "old"),
    (["rollback", "--to", 0, "--yes"], 0, "old"),
]


def travel(project, ledger, move):
    with ledger:
        for command, phase, version in THERE_AND_BACK:
            ledger.deploy(version)
            if command[0] == "drop":
                project.see_old_readers_stop()
            move(command)
            assert project.status()["phase"] == phase
            ledger.wait_for_traffic(15)
            ledger.check(may_lack=None if phase >= 3 else "pii_aegis")


def kill_at_random(project, seed, kills):
    chance = random.Random(seed)
    ledger = Ledger(project.db.dsn, seed=seed, pace=0.03).create(300, cheap=True)
    project.write(backfill={"workers": 2, "batch_rows": 20})

    def move(command):
        for _ in range(kills):
            process = project.start(*command)
            # Each step announces itself, so this lands inside a step and not in the start-up.
            for _ in range(chance.choice([1, 1, 1, 2, 2, 3, 4, 5, 6])):
                process.stderr.readline()
            time.sleep(chance.choice([0, 0.003, 0.01, 0.03, 0.3]) * chance.random())
            if process.poll() is None:
                chance.choice([process.kill, process.kill_group])()
            process.wait()
            ledger.wait_for_traffic(3)
        project.run(*command)

    travel(project, ledger, move)


@pytest.mark.slow
def test_kill_9_at_random_instants(project):
    kill_at_random(project, seed=1, kills=2)


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(2, 2 + int(os.environ.get("AEGIS_SOAK_SEEDS", "20"))))
def test_kill_9_at_many_random_instants(project, seed):
    kill_at_random(project, seed, kills=4)


@pytest.mark.slow
def test_two_operators_at_once(project):
    def move(command):
        for process in [project.start(*command), project.start(*command)]:
            process.finish()

    travel(project, Ledger(project.db.dsn, pace=0.03).create(300, cheap=True), move)
    events = [entry["event"] for entry in project.run("history", "--json").json]
    for once in ("add-columns", "dual-write", "backfill", "flip", "drop", "rollback drop"):
        assert events.count(once) == 1


@pytest.mark.slow
def test_everything_through_pgbouncer(project):
    settings = "SELECT name, setting FROM pg_settings WHERE source = 'session'"
    with pgbouncer(project.db) as dsn:
        project.write(backfill={"workers": 2, "batch_rows": 50}).env["AEGIS_MIGRATE_DSN"] = dsn
        ledger = Ledger(dsn, pace=0.03).create(300, cheap=True)
        travel(project, ledger, lambda command: project.run(*command))
        with ledger.connect() as conn:
            for _ in range(8):  # round robin: each server connection in turn
                left = {name for name, _ in conn.execute(settings)}
                assert left <= {"application_name", "client_encoding", "transaction_isolation"}
                assert not conn.execute("SELECT FROM pg_class WHERE relpersistence = 't'").rowcount
    assert (
        project.db.one(
            "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND database ="
            " (SELECT oid FROM pg_database WHERE datname = current_database())"
        )
        == 0
    )


@pytest.mark.slow
def test_a_dump_of_each_phase_restores_and_carries_on(project, make_db, make_project, tmp_path):
    server, archive = project.db.server, tmp_path / "archive"
    ledger = Ledger(project.db.dsn, pace=0.03).create(200, cheap=True)
    for command, phase, version in THERE_AND_BACK[:6]:
        ledger.deploy(version)
        with ledger:
            if command[0] == "drop":
                project.see_old_readers_stop()
            project.run(*command)
            ledger.wait_for_traffic(15)
        project.dump("--format=custom", f"--file={archive}")
        project = make_project(make_db(server=server))
        restore = [server.bin("pg_restore"), "--exit-on-error", "--dbname", project.db.dsn, archive]
        subprocess.run(restore, check=True)
        ledger.dsn = project.db.dsn
        assert project.status()["phase"] == phase
        with ledger:
            ledger.wait_for_traffic(15)
            ledger.check()
