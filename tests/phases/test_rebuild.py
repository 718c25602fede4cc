"""A forgotten reader of the legacy column keeps failing until a rebuild has every value."""

import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from aegis_migrate.integrations import Client
from aegis_migrate.locking import ddl, footprint
from aegis_migrate.migration import proof
from schemas.helpers import BLOCKED, column, encrypted
from support.project import create_player, legacy_plaintext

TABLE = '"odd one".player'
EMAIL = {"table": TABLE, "column": "hash", "key": "email", "legacy.form": "plain"}
EMAIL |= {"legacy.secret": None, "lookup": "exact", "unique": ["id"]}


@pytest.fixture(params=["trigger", "application"])
def mode(request, monkeypatch):
    monkeypatch.setattr(proof, "APPLICATION_GRACE_SECONDS", 0.01)
    return request.param


def watch_reader(db, monkeypatch, *queries):
    """What each query gives after each of our transactions with DDL. None is a failure."""
    run, seen = ddl.run, []

    def run_and_read(*args):
        run(*args)
        for query in queries:
            try:
                seen.append(db.one(query))
            except psycopg.errors.UndefinedColumn:
                seen.append(None)

    monkeypatch.setattr(ddl, "run", run_and_read)
    return seen


def stop_half_way(project, table="player"):
    project.db.conn.execute(f"ALTER TABLE {table} ADD CONSTRAINT stop CHECK (id <> 3) NOT VALID")
    project.run("rollback", "--yes", expect=BLOCKED)
    project.db.conn.execute(f"ALTER TABLE {table} DROP CONSTRAINT stop")


@pytest.mark.slow
def test_the_columns_come_back_whole_with_their_indexes(project, mode, monkeypatch):
    db = project.db
    # The column is named like the method of its index.
    db.conn.execute(f"""CREATE SCHEMA "odd one";
        CREATE TABLE {TABLE} (id int, pii bytea NOT NULL, hash text, UNIQUE (hash, id))
            PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF {TABLE} FOR VALUES FROM (0) TO (3);
        CREATE TABLE high PARTITION OF {TABLE} DEFAULT;
        CREATE INDEX by_hash ON {TABLE} USING hash (hash) WHERE hash IS NOT NULL;
        INSERT INTO {TABLE} SELECT n, {encrypted("'x'")}, n FROM generate_series(1, 6) n""")
    schemas = ('--schema="odd one"',)
    before = project.schema(*schemas)
    project.write({"table": TABLE}, EMAIL, dual_write=mode).to(5)
    monkeypatch.setattr(footprint, "RELATIONS_PER_TRANSACTION", 1)
    counts = (f"SELECT count({name}) FROM {TABLE}" for name in ("pii", "hash"))
    seen = watch_reader(db, monkeypatch, *counts)
    stop_half_way(project, TABLE)
    assert set(seen) == {None}
    assert project.status()["activity"] == "rebuild"
    project.run("drop", "--rehearse", "--yes", expect=BLOCKED)
    project.back_to(0)
    assert set(seen) == {None, 6}
    assert project.schema(*schemas) == before


def test_drop_gives_up_a_rebuild_and_a_taken_name_stops_one(project, mode):
    db = project.db
    create_player(db, 5)
    project.write(dual_write=mode).to(5)
    dropped = project.schema()
    stop_half_way(project)
    db.conn.execute("ALTER TABLE player ADD pii int")
    assert "Rename that column" in project.run("rollback", "--yes", expect=BLOCKED).text
    db.conn.execute("ALTER TABLE player DROP pii")
    project.run("drop", "--yes")
    assert project.schema() == dropped
    db.conn.execute("ALTER TABLE player ADD pii_dropping int")
    assert "Rename that column" in project.run("rollback", "--yes", expect=BLOCKED).text
    db.conn.execute("ALTER TABLE player RENAME pii_dropping TO other")
    project.back_to(4)
    assert legacy_plaintext(db, 3) == "secret 3"


@pytest.mark.slow
def test_an_application_that_never_pauses_is_told_to_write_both(project, monkeypatch):
    """Until then, each of its writes empties the private column again."""
    monkeypatch.setattr(proof, "APPLICATION_GRACE_SECONDS", 0.01)
    db, done = project.db, threading.Event()
    create_player(db, 5)
    project.write(dual_write="application").to(5)

    def write(conn, client):
        while not done.wait(0.002):
            sealed = client.encrypt("busy", "pii")
            with conn.transaction():
                conn.execute("LOCK player IN ROW EXCLUSIVE MODE")  # so the flag is never stale
                flag = conn.execute("SELECT writes FROM aegis_migrate.migrations").fetchone()[0]
                legacy = f", pii = {encrypted(repr('busy'))}" * (flag == "both")
                conn.execute(f"UPDATE player SET pii_aegis = %s {legacy} WHERE id = 1", (sealed,))

    with Client.from_playbook(project.playbook, db.dsn) as client, ThreadPoolExecutor() as pool:
        writer = pool.submit(write, db.connect(), client)
        try:
            project.back_to(4)
        finally:
            done.set()
        writer.result()
    assert column(db, "SELECT id FROM player WHERE pii IS NULL") == []
    assert legacy_plaintext(db, 1) == "busy"
