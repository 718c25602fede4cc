"""Writes that race a worker, meet another trigger, or reach a table that was renamed."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from extension.helpers import Pair, add_trigger, aegis, one, pgp, refusal, use_version
from extension.keystore import PASSPHRASE, QUICK
from support import wait_until

X, OLD, UNFILLED, ERASED = ("x", "x"), ("old", "old"), ("old", None), (None, None)


@pytest.mark.parametrize("mode", ["forward", "rebuild"])
@pytest.mark.parametrize("version", [1, 2])
def test_the_hints_remedies_work(db, keys, mode, version):
    pair = Pair(keys, mode)
    use_version(db.conn, version)
    unclear = pair.sql("UPDATE t SET {copy} = (SELECT o.{copy} FROM t o WHERE o.id = t.id)")
    hint = refusal(db.conn, unclear).split(" / ")[-1]
    remedies = re.findall(r'("\w+") to (NULL|aegis_encrypt\(.*?\))', hint)
    assert len(remedies) == (2 if mode == "forward" else 1)
    for column, value in remedies:
        with db.conn.transaction(force_rollback=True):
            db.conn.execute(f"UPDATE t SET {column} = {value.replace('key_name', repr('pii'))}")
            assert [pair.read(1), pair.read(2)] == [ERASED, ERASED]
            pair.run("UPDATE t SET {copy} = NULL")  # there is nothing left to lose
            db.conn.execute(unclear)


def test_parameters_mean_the_same_in_custom_and_generic_plans(db, keys):
    pair = Pair(keys)
    use_version(db.conn, 2)
    for plan in ("force_custom_plan", "force_generic_plan"):
        db.conn.execute(f"SET plan_cache_mode = {plan}")
        for value, expected in [
            ("aegis_encrypt($1, 'pii')", ERASED),
            ("aegis_encrypt(lower($1)::int::text, 'pii')", ERASED),
            ("coalesce($1::bytea, sealed)", UNFILLED),
            ("$1::bytea", None),
            ("aegis_encrypt(aegis_decrypt($1::bytea, 'pii') || '!', 'pii')", None),
        ]:
            db.conn.execute(f"DEALLOCATE ALL; PREPARE s(text) AS UPDATE t SET sealed = {value}")
            with db.conn.transaction(force_rollback=True):
                if expected is None:
                    assert refusal(db.conn, "EXECUTE s(NULL)").startswith("09000"), (plan, value)
                else:
                    db.conn.execute("EXECUTE s(NULL)")
                    assert pair.read(2) == expected, (plan, value)


def test_version_2_refuses_what_takes_an_unfilled_row_for_an_empty_one(db, keys):
    pair = Pair(keys)
    use_version(db.conn, 2)
    for statement in [
        "UPDATE t SET sealed = o.sealed FROM t o WHERE o.id = 2 AND t.id = 1",
        f"UPDATE t SET sealed = {aegis('x')} WHERE sealed IS NULL",
        "UPDATE t SET sealed = aegis_encrypt(NULL, 'pii') WHERE sealed IS NULL",
    ]:
        assert refusal(db.conn, statement).startswith("09000"), statement
    db.conn.execute(
        """INSERT INTO t (id, sealed) VALUES (1, aegis_encrypt('x', 'pii')),
           (2, aegis_encrypt(NULL, 'pii'))
           ON CONFLICT (id) DO UPDATE SET sealed = excluded.sealed"""
    )
    assert [pair.read(1), pair.read(2)] == [X, ERASED]


def test_a_null_that_was_read_just_before_a_worker_filled_the_row_erases_nothing(db, keys):
    pair, worker, writer = Pair(keys), db.connect(), db.connect()
    worker.execute("BEGIN; SET LOCAL aegis_migrate.worker = on")
    worker.execute(f"UPDATE t SET sealed = {aegis('old')} WHERE id = 2")
    update = "UPDATE t SET sealed = o.sealed FROM t o WHERE o.id = t.id AND t.id = 2"
    blocked = f"SELECT pg_blocking_pids({writer.info.backend_pid}) <> '{{}}'"
    with ThreadPoolExecutor() as pool:
        refused = pool.submit(refusal, writer, update)
        wait_until(lambda: db.one(blocked))
        worker.execute("COMMIT")
        assert refused.result().startswith("09000")
    assert pair.read(2) == OLD


def test_the_library_works_under_the_sql_objects_of_1_0(db, keys):
    db.conn.execute("DROP EXTENSION pg_aegis; CREATE EXTENSION pg_aegis VERSION '1.0'")
    pair = Pair(keys)
    nulls = "SELECT num_nulls(aegis_decrypt(sealed, NULL), aegis_decrypt(NULL, 'pii')) FROM t"
    for upgrade in ("SELECT", "ALTER EXTENSION pg_aegis UPDATE"):
        db.conn.execute(upgrade)
        pair.run("UPDATE t SET sealed = {copy_x} WHERE id = 1")
        assert (pair.read(1), db.one(f"{nulls} WHERE id = 1")) == (X, 2)
    assert db.one("SELECT extversion FROM pg_extension WHERE extname = 'pg_aegis'") == "1.1"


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
    for statement in [saved_whole, *(statement for statement, _ in writes)]:
        for id in (1, 2):
            found = refusal(db.conn, statement.format(id))
            assert found.startswith("09000: the statement wrote"), statement

    db.conn.execute(f"INSERT INTO t (id, sealed) VALUES (3, {aegis('x')})")
    db.conn.execute(f"INSERT INTO t VALUES (4, NULL, NULL, {aegis('x')})")
    with db.conn.cursor().copy("COPY t (id, sealed) FROM STDIN") as copy:
        copy.write_row((5, pair.key.seal(b"x")))
    assert [pair.read(id) for id in (3, 4, 5)] == [X] * 3

    # A write to the legacy column, or to neither, gets the trigger's value.
    db.conn.execute(f"UPDATE t SET legacy = {pgp('z')}, sealed = {aegis('z')} WHERE id = 3")
    db.conn.execute("UPDATE t SET sealed = coalesce(NULL, sealed) WHERE id = 4")
    db.conn.execute(f"INSERT INTO t VALUES (6, NULL, {pgp('z')}, {aegis('z')})")
    assert [pair.read(id) for id in (3, 4, 6)] == [("y", "y")] * 3

    add_assigning_trigger(db.conn, pgp("y"), re.search(r"fire only on (.*?),", found)[1])
    for statement, expected in writes:
        with db.conn.transaction(force_rollback=True):
            db.conn.execute(statement.format(2))
            assert pair.read(2) == expected, statement


def test_an_earlier_trigger_may_write_the_same_value(db, keys):
    pair = Pair(keys)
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
