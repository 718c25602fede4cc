"""Writes that race a worker, meet another trigger, or reach a table that was renamed."""

import re

import pytest

from extension.helpers import Pair, add_trigger, aegis, as_worker, one, pgp, refusal
from extension.keystore import PASSPHRASE, QUICK

X, OLD, UNFILLED, ERASED = ("x", "x"), ("old", "old"), ("old", None), (None, None)


def test_a_null_that_was_read_before_a_worker_filled_the_row_erases_nothing(db, keys):
    pair = Pair(keys, "closed")
    loaded = db.one("SELECT sealed FROM t WHERE id = 2")
    as_worker(db.conn, f"UPDATE t SET sealed = {aegis('old')} WHERE id = 2")
    assert refusal(db.conn, "UPDATE t SET sealed = %s WHERE id = 2", [loaded]).startswith("55000")
    db.conn.execute("UPDATE t SET legacy = legacy, sealed = %s WHERE id = 2", [loaded])
    assert pair.read(2) == OLD


def test_a_model_that_saves_both_columns_twice_loses_no_write(db, keys):
    pair = Pair(keys)
    loaded = db.one("SELECT legacy FROM t WHERE id = 1")
    save = "UPDATE t SET legacy = %s, sealed = {} WHERE id = 1"
    db.conn.execute(save.format(aegis("x")), [loaded])
    assert refusal(db.conn, save.format(aegis("y")), [loaded]).startswith("09000")
    assert pair.read(1) == X


def test_a_role_without_the_key_saves_a_loaded_copy_and_learns_nothing_of_it(db, keys):
    pair, role = Pair(keys), db.create_role()
    db.conn.execute(f"GRANT ALL ON t TO {role}")
    for guess in ("x", "y"):
        save = f"UPDATE t SET legacy = {pgp(guess)}, sealed = %s WHERE id = 1"
        db.connect(role).execute(save, [pair.key.seal(b"x")])
        assert pair.read(1) == (guess, guess)


def add_assigning_trigger(conn, value, events="INSERT OR UPDATE"):
    conn.execute(
        f"""CREATE OR REPLACE FUNCTION assign() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN NEW.legacy := {value}; RETURN NEW; END $$;
            CREATE OR REPLACE TRIGGER assign BEFORE {events} ON t
            FOR EACH ROW EXECUTE FUNCTION assign()"""
    )


@pytest.mark.parametrize("partitioned", [False, True])
def test_an_earlier_trigger_swallows_no_write_to_the_new_column(db, keys, partitioned):
    pair = Pair(keys, partitioned=partitioned)
    add_assigning_trigger(db.conn, pgp("y"))
    writes = [
        (statement % value, expected)
        for value, expected in [(aegis("x"), X), ("aegis_encrypt(NULL, 'pii')", ERASED)]
        for statement in [
            "UPDATE t SET sealed = %s WHERE id = {}",
            "INSERT INTO t (id) VALUES ({}) ON CONFLICT (id) DO UPDATE SET sealed = %s",
            "MERGE INTO t USING (SELECT) s ON id = {} WHEN MATCHED THEN UPDATE SET sealed = %s",
        ]
    ]
    saved_whole = f"UPDATE t SET legacy = legacy, sealed = {aegis('x')} WHERE id = {{}}"
    inserted = f"INSERT INTO t (id, sealed) VALUES (10 + {{}}, {aegis('x')})"
    for statement in [saved_whole, inserted, *(statement for statement, _ in writes)]:
        found = refusal(db.conn, statement.format(1))
        assert found.startswith("09000"), statement

    # A write to the legacy column, or to neither, gets the trigger's value.
    db.conn.execute(f"UPDATE t SET legacy = {pgp('z')} WHERE id = 2")
    db.conn.execute("UPDATE t SET sealed = coalesce(NULL, sealed) WHERE id = 1")
    db.conn.execute(f"INSERT INTO t (id, legacy) VALUES (6, {pgp('z')})")
    assert [pair.read(id) for id in (1, 2, 6)] == [("y", "y")] * 3

    add_assigning_trigger(db.conn, pgp("y"), re.search(r"fire only on (.*?),", found)[1])
    for statement, expected in writes:
        with db.conn.transaction(force_rollback=True):
            db.conn.execute(statement.format(2))
            assert pair.read(2) == expected, statement


def test_an_earlier_trigger_may_write_the_same_value(db, keys):
    pair = Pair(keys)
    as_worker(db.conn, f"UPDATE t SET sealed = {aegis('old')}")
    same = f"pgp_sym_encrypt(aegis_decrypt(NEW.sealed, 'pii'), '{PASSPHRASE}', '{QUICK}')"
    add_assigning_trigger(db.conn, same)
    db.conn.execute("UPDATE t SET sealed = aegis_encrypt(CASE id WHEN 1 THEN 'x' END, 'pii')")
    assert [pair.read(1), pair.read(2)] == [X, ERASED]


@pytest.mark.parametrize("partitioned", [False, True])
def test_a_renamed_table_keeps_its_record_whatever_takes_its_name(db, keys, partitioned):
    pair = Pair(keys, partitioned=partitioned)
    db.conn.execute("ALTER TABLE t RENAME TO renamed")
    for successor in ("VIEW t AS SELECT * FROM renamed", "SEQUENCE t", "TABLE t (LIKE renamed)"):
        with db.conn.transaction(force_rollback=True):
            db.conn.execute(f"CREATE {successor}; UPDATE renamed SET sealed = {aegis('x')}")
            assert pair.read(2, "renamed") == X

    db.conn.execute("CREATE TABLE t (LIKE renamed)")
    add_trigger(db.conn)
    insert = f"INSERT INTO t (id, sealed) VALUES (1, {aegis('x')})"
    assert "belongs to another table" in refusal(db.conn, insert)
    db.conn.execute(f"UPDATE renamed SET sealed = {aegis('x')}")
    assert pair.read(2, "renamed") == X


def test_after_a_restore_the_recorded_oid_serves_no_other_table(db, keys):
    pair = Pair(keys)
    db.conn.execute(
        """DROP TRIGGER "~aegis_pii" ON t; ALTER TABLE t RENAME TO other;
           CREATE TABLE t (LIKE other)"""
    )
    add_trigger(db.conn)
    add_trigger(db.conn, table="other")
    assert "belongs to another table" in refusal(db.conn, f"UPDATE other SET sealed = {aegis('x')}")
    assert one(db.conn, f"INSERT INTO t (id, sealed) VALUES (3, {aegis('x')}) RETURNING id") == 3
    assert pair.read(3) == X
