import re
import shlex
from contextlib import contextmanager

import psycopg
import pytest

from aegis_migrate.keys import root
from support import wait_until

TOKEN, PIN = "production", "7391-pin"
READ = "SELECT aegis_decrypt(pii_aegis, 'pii') FROM player WHERE id = 1"


def rotate(project, *options, name="pii"):
    """Rotate as if a minute ago, so that no command waits for clients to notice."""
    project.run("keys", "rotate", name, *options)
    age(project.db, "1 minute")


def printed(result, start):
    """The arguments of the command that a remedy gives."""
    return shlex.split(re.search(f"`aegis-migrate ({start}[^`]*)`", result.text)[1])


def age(db, interval):
    db.conn.execute("UPDATE aegis.keys SET created_at = created_at - %s::interval", (interval,))


def versions_in(db, table="player"):
    """How many values each key version has sealed."""
    return dict(
        db.conn.execute(
            f"""SELECT k.version, count(*) FROM {table} JOIN aegis.keys k
            ON position(substr(int8send(k.id), 5) IN pii_aegis) IN (2, 3) GROUP BY 1"""
        )
    )


def key_rows(db):
    return db.conn.execute("SELECT * FROM aegis.keys ORDER BY id").fetchall()


def retired(db):
    """The versions of keys. A legacy record is retired too, with its column."""
    return db.one(
        "SELECT array(SELECT version FROM aegis.keys WHERE retired_at IS NOT NULL AND format < 128)"
    )


def key_events(db):
    return db.one(
        "SELECT array(SELECT event FROM aegis_migrate.history WHERE event ~ '^keys' ORDER BY id)"
    )


def keys_in(path):
    return root.parse(path.read_bytes(), "the test's file")


def sqlstate(conn, query, params=None):
    with pytest.raises(psycopg.Error) as raised:
        conn.execute(query, params)
    return raised.value.sqlstate


def reader_role(db, privileges="SELECT"):
    role = db.create_role()
    db.conn.execute(f"GRANT {privileges} ON player TO {role}")
    return role


@contextmanager
def held_before_commit(project, *command):
    """Start a command, and hold it where it has made its change and has yet to commit."""
    db = project.db
    db.conn.execute(
        """CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql
           AS 'BEGIN PERFORM pg_advisory_xact_lock(7); RETURN NEW; END';
           CREATE TRIGGER hold BEFORE INSERT ON aegis_migrate.history
           FOR EACH ROW EXECUTE FUNCTION hold();
           SELECT pg_advisory_lock(7)"""
    )
    process = project.start(*command)
    waiting = """SELECT true FROM pg_locks JOIN pg_database d ON d.oid = database
                 WHERE objid = 7 AND NOT granted AND datname = current_database()"""
    wait_until(lambda: process.poll() is not None or db.one(waiting), "the command's change")
    assert process.poll() is None, process.finish(expect=None).text
    try:
        yield process
    finally:
        db.conn.execute("SELECT pg_advisory_unlock(7)")
        db.conn.execute("DROP FUNCTION hold CASCADE")


def kill_before_commit(project, *command):
    before = key_rows(project.db)
    with held_before_commit(project, *command) as process:
        process.kill_group()
    assert key_rows(project.db) == before
