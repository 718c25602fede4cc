"""A new version or a revocation is seen at the next statement, everywhere."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from extension.helpers import one, refusal
from support import wait_until

ENCRYPT = "SELECT aegis_encrypt('a', 'pii')"
DECRYPT = "SELECT aegis_decrypt(%s, 'pii')"


@pytest.mark.parametrize("begin", ["RESET ALL", "BEGIN ISOLATION LEVEL REPEATABLE READ"])
def test_open_sessions(db, keys, begin):
    role = db.create_role()
    old = keys.add(roles=[role])
    conn = db.connect(role, prepare_threshold=0)
    conn.execute(begin)
    sealed = one(conn, ENCRYPT)
    assert old.open(sealed) == b"a"

    new = keys.add(version=2, roles=[role])
    assert new.open(one(conn, ENCRYPT)) == b"a"
    assert one(conn, DECRYPT, [sealed]) == "a"

    keys.add(key=old)
    assert refusal(conn, DECRYPT, [sealed]).startswith("42501")


def test_a_retired_version_neither_seals_nor_opens(db, keys):
    old, new = keys.add(), keys.add(version=2)
    db.conn.execute("UPDATE aegis.keys SET retired_at = now() WHERE version = 2")
    assert old.open(db.one(ENCRYPT)) == b"a"
    assert "keys retire pii 2 --undo" in refusal(db.conn, DECRYPT, [new.seal(b"a")])

    db.conn.execute("UPDATE aegis.keys SET retired_at = now()")
    assert "55000: version 2" in refusal(db.conn, ENCRYPT)
    db.conn.execute("UPDATE aegis.keys SET retired_at = NULL")
    assert db.one(DECRYPT, [new.seal(b"a")]) == "a"


def test_a_cursor_sees_a_revocation_at_its_next_fetch(db, keys):
    role = db.create_role()
    key = keys.add(roles=[role])
    conn = db.connect(role)
    conn.execute(f"BEGIN; DECLARE c CURSOR FOR {ENCRYPT} FROM generate_series(1, 2); FETCH c")
    keys.add(key=key)
    assert refusal(conn, "FETCH c").startswith("42501")


def run_across(db, query, change):
    """Make a change while the query waits for advisory lock 1, and return the query's rows."""
    conn = db.connect()
    db.conn.execute("SELECT pg_advisory_lock(1)")
    with ThreadPoolExecutor(1) as pool:
        rows = pool.submit(lambda: conn.execute(query).fetchall())
        try:
            wait_until(lambda: db.one("SELECT pg_blocking_pids(%s)", [conn.info.backend_pid]))
            change()
        finally:
            db.conn.execute("SELECT pg_advisory_unlock(1)")
        return [value for (value, *_) in rows.result()]


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read"])
def test_inside_a_long_plpgsql_call(db, keys, isolation):
    old = keys.add()
    new = old._replace(id=old.id ^ 1)
    db.conn.execute(
        f"""ALTER DATABASE {db.name} SET default_transaction_isolation = '{isolation}';
            CREATE FUNCTION twice() RETURNS SETOF bytea LANGUAGE plpgsql AS $$ BEGIN
                FOR i IN 1..2 LOOP
                    RETURN NEXT aegis_encrypt('a', 'pii');
                    PERFORM pg_advisory_xact_lock(1), pg_sleep(0.11);
                END LOOP;
            END $$"""
    )
    first, second = run_across(db, "SELECT twice()", lambda: keys.add(version=2, key=new))
    assert (old.open(first), new.open(second)) == (b"a", b"a")


def test_a_statement_keeps_its_keys_but_learns_of_new_ones(db, keys):
    old = keys.add()
    new = old._replace(id=old.id ^ 1)
    wait = "pg_advisory_xact_lock(1)"
    values = ", ".join(f"('\\x{key.seal(b'a').hex()}'::bytea)" for key in (old, new))
    query = f"SELECT aegis_decrypt(v, 'pii'), {wait} FROM (VALUES {values}) given (v)"
    assert run_across(db, query, lambda: keys.add(version=2, key=new)) == ["a", "a"]

    query = f"{ENCRYPT}, {wait} FROM generate_series(1, 2)"
    sealed = run_across(db, query, lambda: keys.add(version=3))
    assert [new.open(value) for value in sealed] == [b"a", b"a"]


def test_parallel_workers(db, keys):
    role = db.create_role()
    keys.add(roles=[role])
    keys.add_record(unencrypted="any")
    conn = db.connect(role)
    force = "debug_parallel_query" if db.server.version >= 16 else "force_parallel_mode"
    conn.execute(f"SET {force} = on; BEGIN ISOLATION LEVEL REPEATABLE READ")
    assert one(conn, f"EXPLAIN (ANALYZE, FORMAT JSON) {ENCRYPT}")[0]["Plan"]["Workers Launched"]

    # pgcrypto raises on these, in a process that can't start a subtransaction.
    legacy = "SELECT min(aegis_legacy_decrypt(n::text, 'record')) FROM generate_series(1, 3) n"
    assert one(conn, legacy) == "1"

    new = keys.add(version=2, roles=[role])
    assert new.open(one(conn, ENCRYPT)) == b"a"
    keys.add(version=2, key=new)
    assert refusal(conn, ENCRYPT).startswith("42501")


def test_a_hot_standby(db, keys):
    role = db.create_role()
    keys.add(roles=[role])
    with (
        db.server.standby() as standby,
        psycopg.connect(standby.dsn(db.name, role), autocommit=True) as conn,
    ):

        def catch_up():
            position = db.one("SELECT pg_current_wal_lsn()")
            wait_until(lambda: one(conn, "SELECT pg_last_wal_replay_lsn() >= %s", [position]))

        conn.execute(f"BEGIN ISOLATION LEVEL REPEATABLE READ; {ENCRYPT}")
        new = keys.add(version=2, roles=[role])
        catch_up()
        assert one(conn, DECRYPT, [new.seal(b"a")]) == "a"
        keys.add(version=2, key=new)
        catch_up()
        assert refusal(conn, DECRYPT, [new.seal(b"a")]).startswith("42501")
