"""One project's first year, under traffic. Each `apply` is killed at random instants first."""

import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import pytest

from day_two.helpers import NO_SECRET, born, create_tenant, found, tenants
from guard.helpers import outcome, problems
from support.ledger import Ledger

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
EMAIL = tenants(key="email")
UNIQUE = {"lookup": "caseless", "unique": True}


def apply_through_kills(project, chance, *columns):
    """Each attempt lives a little longer after its first step, until one gets to its end."""
    project.write(*columns)
    for attempt in range(40):
        running = project.start("apply", "--yes")
        running.stderr.readline()
        try:
            running.wait(chance.uniform(0, 0.1 * 1.6**attempt))
        except subprocess.TimeoutExpired:
            running.kill_group()
            continue
        running.finish()
        break
    assert "Already done" in project.run("apply").out
    assert not problems(project)
    return attempt


@contextmanager
def searching(db):
    """From the matcher's first instant, it finds a row whose value stands still."""
    done, conn, answers = Event(), db.connect(), []

    def search():
        while not done.wait(0.02):
            if conn.execute("SELECT to_regproc('pii_is')").fetchone()[0]:
                answers.append(outcome(conn, "SELECT id FROM player p WHERE pii_is(p, 'STILL')"))

    with ThreadPoolExecutor(1) as pool:
        searcher = pool.submit(search)
        try:
            yield
        finally:
            done.set()
        searcher.result()
    assert len(answers) > 10 and all(each == [(0,)] for each in answers)


def test_a_year(project, make_db, make_project, monkeypatch):
    monkeypatch.undo()  # the workers do keep keys
    db, chance = project.db, random.Random(1)
    ledger = Ledger(db.dsn, among="id > 0", pace=0.03).create(300, cheap=True)
    create_tenant(db, "tenant_a")
    history = project.dump("--schema-only")
    with ledger:
        project.write({}, EMAIL).to(3)
        ledger.deploy("new")
        project.see_old_readers_stop()
        project.to(5)
        project.run("keys", "forget-legacy", "--yes")
        del project.env["PII_PASSPHRASE"]
        db.conn.execute("INSERT INTO player VALUES (0, '', aegis_encrypt('still', 'pii'))")
        pii, email = NO_SECRET, EMAIL | NO_SECRET

        kills = apply_through_kills(project, chance, pii, email, born())
        db.conn.execute("UPDATE player SET pin_aegis = aegis_encrypt('4711', 'pin') WHERE id = 0")
        ledger.wait_for_traffic()
        ledger.check()

        columns = (pii | UNIQUE, email | UNIQUE, born())
        with searching(db):
            kills += apply_through_kills(project, chance, *columns)
        ledger.check()

        create_tenant(db, "tenant_b", rows=0)
        kills += apply_through_kills(project, chance, *columns)
        insert = "INSERT INTO tenant_b.customer VALUES (%s, aegis_encrypt(%s, 'email'))"
        emails = enumerate(["Ann@b", "bob@b", "ANN@b"])
        assert [outcome(db.conn, insert, each) for each in emails] == [None, None, "23505"]

        with searching(db):
            project.run("keys", "rotate", "pii", "--lookup", "--yes")
            project.run("keys", "reencrypt", "pii")
            for version in (1, 2):
                project.run("keys", "retire", "pii", version)
        ledger.wait_for_traffic()
    ledger.check()
    assert kills >= 6
    assert db.one("SELECT p.pin_plain FROM player p WHERE id = 0") == "4711"

    fresh = make_project(make_db())
    fresh.write(*columns)
    psql = [db.server.bin("psql"), "-qv", "ON_ERROR_STOP=1", "--dbname", fresh.db.dsn]
    subprocess.run(psql, input=history, text=True, check=True, capture_output=True)
    create_tenant(fresh.db, "tenant_b", rows=0)
    fresh.db.conn.execute(project.run("schema").out)
    for schema in ("public", "tenant_a", "tenant_b"):
        assert fresh.dump("-s", "-n", schema) == project.dump("-s", "-n", schema)

    project.run("keys", "dump", "--out", fresh.folder / "keys.dump")
    fresh.run("keys", "load", "keys.dump", "--yes")
    moved = project.dump("--data-only", "--table=tenant_b.customer")
    subprocess.run(psql, input=moved, text=True, check=True, capture_output=True)
    db.conn.execute("DROP SCHEMA tenant_b CASCADE")
    assert found(fresh.db, "ann@B", "email", "tenant_b.customer") == [0]
    assert outcome(fresh.db.conn, insert, (5, "BOB@b")) == "23505"
    for each in (project, fresh):
        each.run("apply", "--yes")
        each.run("verify")
        assert not problems(each)
