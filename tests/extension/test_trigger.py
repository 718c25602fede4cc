"""What the dual-write trigger makes of each kind of statement, going forward and in a rebuild."""

import time

import pytest

from extension.helpers import (
    MARKED,
    Pair,
    add_trigger,
    aegis,
    as_worker,
    notices,
    one,
    pgp,
    refusal,
)
from extension.keystore import PASSPHRASE, Keystore
from support import wait_until

each_mode = pytest.mark.parametrize("mode", ["closed", "open", "rebuild"])

X, OLD, UNFILLED, ERASED = ("x", "x"), ("old", "old"), ("old", None), (None, None)
CLOSED, UNCLEAR = "55000", "09000"

# An assignment, and what it makes of a filled and an unfilled row: while closed, then once open.
ASSIGNMENTS = [
    ("{source} = {source_x}", (X, X), (X, X)),
    ("{source} = NULL", (ERASED, ERASED), (ERASED, ERASED)),
    ("note = 'n'", (OLD, UNFILLED), (OLD, UNFILLED)),
    ("{source} = t.{source} || ''", (OLD, UNFILLED), (OLD, UNFILLED)),
    ("{copy} = {copy_x}", (CLOSED, CLOSED), (X, X)),
    ("{copy} = NULL", (CLOSED, CLOSED), (ERASED, UNCLEAR)),
    ("note = 'n', {copy} = DEFAULT", (CLOSED, CLOSED), (ERASED, UNCLEAR)),
    ("{copy} = coalesce(NULL, t.{copy})", (CLOSED, CLOSED), (OLD, UNCLEAR)),
    ("{source} = t.{source}, {copy} = t.{copy}", (OLD, UNFILLED), (OLD, UNFILLED)),
    ("{source} = {source_x}, {copy} = t.{copy}", (X, X), (X, X)),
    ("{source} = t.{source}, {copy} = {copy_x}", (CLOSED, CLOSED), (X, X)),
    ("{source} = t.{source}, {copy} = NULL", (OLD, UNFILLED), (UNCLEAR, UNFILLED)),
    ("{source} = {source_x}, {copy} = {copy_x}", (X, X), (X, X)),
    ("{source} = {source_x}, {copy} = {copy_y}", (X, X), (UNCLEAR, UNCLEAR)),
    ("{source} = {source_x}, {copy} = NULL", (X, X), (UNCLEAR, X)),
    ("{source} = {source_x}, {copy} = 'junk'", (X, X), (UNCLEAR, UNCLEAR)),
    ("{source} = NULL, {copy} = {copy_x}", (ERASED, ERASED), (UNCLEAR, UNCLEAR)),
    ("{source} = NULL, {copy} = NULL", (ERASED, ERASED), (ERASED, ERASED)),
]
STATEMENTS = [
    "UPDATE t SET %(set)s WHERE id = %(id)d",
    "WITH done AS (UPDATE t SET %(set)s WHERE id = %(id)d RETURNING id) SELECT FROM done",
    "INSERT INTO t (id) VALUES (%(id)d) ON CONFLICT (id) DO UPDATE SET %(set)s",
    "MERGE INTO t USING (SELECT) s ON id = %(id)d WHEN MATCHED THEN UPDATE SET %(set)s",
]


@each_mode
@pytest.mark.parametrize("partitioned", [False, True])
def test_updates(db, keys, mode, partitioned):
    pair = Pair(keys, mode, partitioned)
    for statement in STATEMENTS:
        for assignment, closed, opened in ASSIGNMENTS:
            found = [pair.outcome(statement % {"set": assignment, "id": id}, id) for id in (1, 2)]
            assert tuple(found) == (opened if mode == "open" else closed), (statement, assignment)


@each_mode
def test_inserts(db, keys, mode):
    pair = Pair(keys, mode)
    for values, expected in [
        ("{source_x}, NULL", X),
        ("NULL, {copy_x}", X if mode == "open" else CLOSED),
        ("{source_x}, {copy_y}", X),
        ("NULL, NULL", ERASED),
    ]:
        insert = "INSERT INTO t (id, {source}, {copy}) VALUES (3, %s)" % values  # noqa: UP031
        assert pair.outcome(insert, 3) == expected, values
    stored = db.one(pair.sql("SELECT {source_x}"))
    with db.conn.cursor().copy(pair.sql("COPY t (id, {source}) FROM STDIN")) as copy:
        copy.write_row((7, stored))
    assert pair.read(7) == X


@each_mode
def test_what_changes_neither_column_leaves_their_bytes(db, keys, mode):
    pair = Pair(keys, mode)
    before = db.one("SELECT legacy || sealed FROM t WHERE id = 1")
    pair.run("UPDATE t SET legacy = legacy || '', sealed = sealed || ''")
    assert db.one("SELECT legacy || sealed FROM t WHERE id = 1") == before

    as_worker(db.conn, pair.sql("UPDATE t SET {copy} = NULL"))
    assert pair.read(1) == UNFILLED


@each_mode
def test_rows_that_move_between_partitions(db, keys, mode):
    pair = Pair(keys, mode, partitioned=True)
    move = "UPDATE t SET id = id + 100, %s WHERE id = %d"
    assert pair.outcome(move % ("note = 'n'", 1), 101) == OLD
    assert pair.outcome(move % ("note = 'n'", 2), 102) == OLD
    assert pair.outcome(move % ("{source} = {source_x}", 2), 102) == X
    assert pair.outcome(move % ("{copy} = {copy_x}", 1), 101) == (X if mode == "open" else CLOSED)
    assert pair.outcome(move % ("{copy} = NULL", 1), 101) == (ERASED if mode == "open" else CLOSED)


@each_mode
def test_a_bad_value_fails_only_a_write_to_the_copy(db, keys, mode):
    pair = Pair(keys, mode)
    other = keys.add("other").seal(b"a")
    warnings = notices(db.conn)
    bad_values = [b"junk", b"", other, b"\0" + pair.key.seal(b"kept")]
    for bad in bad_values:
        refused = refusal(db.conn, pair.sql("UPDATE t SET {copy} = %s"), [bad])
        assert refused.startswith("39000" if mode == "open" else CLOSED)
        with db.conn.transaction(force_rollback=True):
            update = pair.sql("UPDATE t SET {source} = %s RETURNING {source}, length({copy})")
            left = 21 if mode == "open" else None
            assert db.conn.execute(update, [bad]).fetchall() == [(bad, left)] * 2
    assert len(warnings) == len(bad_values)


def test_a_marker_does_not_open_and_is_no_value_to_copy(db, keys):
    Pair(keys)
    db.conn.execute("UPDATE t SET legacy = 'junk' WHERE id = 2")
    marker = "(SELECT sealed FROM t WHERE id = 2)"
    for statement in [
        f"SELECT aegis_decrypt({marker}, 'pii')",
        f"UPDATE t SET sealed = {marker} WHERE id = 1",
        f"UPDATE t SET legacy = legacy, sealed = {marker} WHERE id = 1",
        f"INSERT INTO t (id, sealed) VALUES (3, {marker})",
    ]:
        assert refusal(db.conn, statement).startswith("39000"), statement
    db.conn.execute("UPDATE t SET sealed = coalesce(NULL, sealed) WHERE id = 2")
    assert db.one("SELECT legacy FROM t WHERE id = 2") == b"junk"
    db.conn.execute("UPDATE t SET sealed = NULL WHERE id = 2")
    assert db.one("SELECT legacy FROM t WHERE id = 2") is None


@pytest.mark.parametrize(
    "fault",
    [
        "SET pg_aegis.key_file = ''",
        "DELETE FROM aegis.keys WHERE name = 'pii'",
        "UPDATE aegis.keys SET retired_at = now()",
        "DROP SCHEMA aegis CASCADE",
    ],
)
def test_a_missing_key_never_fails_a_legacy_write(db, keys, fault):
    pair = Pair(keys)
    db.conn.execute(fault)
    log_start = db.server.log_path.stat().st_size
    db.conn.execute(f"UPDATE t SET legacy = {pgp('x')}")
    assert [pair.read(1), pair.read(2)] == [("x", MARKED)] * 2
    log = db.server.log_path.read_bytes()[log_start:].decode()
    assert "marked as not converted" in log
    assert PASSPHRASE not in log


def test_a_cancel_is_not_swallowed(db, keys):
    pair = Pair(keys)
    db.connect().execute("BEGIN; LOCK aegis.keys")
    db.conn.execute("SET statement_timeout = '100ms'")
    assert refusal(db.conn, f"UPDATE t SET legacy = {pgp('x')}").startswith("57014")
    db.conn.execute("RESET statement_timeout")
    assert pair.read(1) == OLD


def test_an_unchanged_large_value_is_not_fetched(db, keys):
    Pair(keys)
    db.conn.execute(f"UPDATE t SET legacy = pgp_sym_encrypt(repeat('x', 100000), '{PASSPHRASE}')")
    conn = db.connect()
    conn.execute("BEGIN; UPDATE t SET note = 'n'")
    fetched = (
        "SELECT pg_stat_get_xact_blocks_fetched(reltoastrelid) FROM pg_class WHERE relname = 't'"
    )
    assert one(conn, fetched) == 0
    conn.execute("SELECT md5(legacy) FROM t")
    assert one(conn, fetched) > 0


def test_renames_and_earlier_triggers(db, keys):
    key = Pair(keys).key
    db.conn.execute(
        f"""ALTER TABLE t RENAME TO u; ALTER TABLE u RENAME legacy TO renamed;
            CREATE FUNCTION encrypt_note() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN NEW.renamed = pgp_sym_encrypt(NEW.note, '{PASSPHRASE}'); RETURN NEW; END $$;
            CREATE TRIGGER z BEFORE UPDATE ON u FOR EACH ROW EXECUTE FUNCTION encrypt_note()"""
    )
    assert key.open(db.one("UPDATE u SET note = 'n' RETURNING sealed")) == b"n"


def test_a_trigger_without_its_when_clause_is_refused(db, keys):
    db.conn.execute(
        """CREATE TABLE t (id int); CREATE TRIGGER z BEFORE INSERT ON t FOR EACH ROW
           EXECUTE FUNCTION aegis_dual_write('record', 'forward', 'a', 'b')"""
    )
    assert refusal(db.conn, "INSERT INTO t VALUES (1)").startswith("39P01")


def test_the_sequences_note_which_column_was_written(db, keys):
    Pair(keys)
    role = db.create_role()
    keys.add(version=2, roles=[role])
    db.conn.execute(f"GRANT ALL ON t TO {role}")
    conn = db.connect(role)
    names = ("legacy_writes", "new_writes")
    for assignment, expected in [
        (f"legacy = {pgp('x')}", ["legacy_writes"]),
        (f"sealed = {aegis('y')}", ["new_writes"]),
        (f"legacy = {pgp('z')}, sealed = {aegis('z')}", []),
        ("note = 'n'", []),
        ("sealed = NULL", ["new_writes"]),
    ]:
        db.conn.execute("DROP SCHEMA IF EXISTS aegis_migrate CASCADE; CREATE SCHEMA aegis_migrate")
        db.conn.execute(";".join(f"CREATE SEQUENCE aegis_migrate.{name}" for name in names))
        start = int(time.time() * 1000)
        conn.execute(f"UPDATE t SET {assignment}")
        times = {name: db.one(f"SELECT last_value FROM aegis_migrate.{name}") for name in names}
        assert [name for name in names if start <= times[name] <= time.time() * 1000] == expected


def test_a_sequence_that_cannot_be_set_fails_no_write(db, keys):
    pair = Pair(keys)
    db.conn.execute(
        "CREATE SCHEMA aegis_migrate; CREATE SEQUENCE aegis_migrate.legacy_writes AS int"
    )
    db.conn.execute(f"UPDATE t SET legacy = {pgp('x')}")
    assert pair.read(1) == X


def test_replication_does_not_erase_a_large_unchanged_value(make_db):
    publisher, subscriber = make_db(), make_db()
    table = "CREATE TABLE t (id int PRIMARY KEY, note text, legacy bytea, sealed bytea)"
    publisher.conn.execute(f"{table}; CREATE PUBLICATION p FOR TABLE t")
    publisher.conn.execute("SELECT pg_create_logical_replication_slot('s', 'pgoutput')")
    subscriber.conn.execute(table)
    keys = Keystore(subscriber)
    key = keys.add()
    keys.add_record()
    add_trigger(subscriber.conn)
    subscriber.conn.execute(
        f"""CREATE SUBSCRIPTION s CONNECTION '{publisher.dsn}' PUBLICATION p
            WITH (create_slot = false, copy_data = false)"""
    )

    publisher.conn.execute(f"INSERT INTO t VALUES (1, '', {pgp('x' * 20000)})")
    publisher.conn.execute("UPDATE t SET note = 'n'")
    wait_until(lambda: subscriber.one("SELECT note = 'n' FROM t"))
    assert key.open(subscriber.one("SELECT sealed FROM t")) == b"x" * 20000

    publisher.conn.execute("UPDATE t SET legacy = NULL")
    wait_until(lambda: subscriber.one("SELECT num_nulls(legacy, sealed) = 2 FROM t"))
    subscriber.conn.execute("DROP SUBSCRIPTION s")
