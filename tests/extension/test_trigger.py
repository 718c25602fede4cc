"""What the dual-write trigger makes of each kind of statement, going forward and in a rebuild."""

import time

import pytest

from extension.helpers import Pair, add_trigger, aegis, as_worker, notices, one, pgp, refusal
from extension.keystore import PASSPHRASE, Keystore
from support import wait_until

both_modes = pytest.mark.parametrize("mode", ["forward", "rebuild"])

X, OLD, UNFILLED, ERASED = ("x", "x"), ("old", "old"), ("old", None), (None, None)

# An assignment, what it makes of a row with both columns, and of one that has no copy yet.
ASSIGNMENTS = [
    ("{source} = {source_x}", X, X),
    ("{source} = {source_x}, {copy} = {copy_y}", X, X),
    ("{source} = {source_x}, {copy} = NULL", X, X),
    ("{source} = {source_x}, {copy} = 'junk'", X, X),
    ("{source} = NULL", ERASED, ERASED),
    ("{source} = NULL, {copy} = {copy_x}", ERASED, ERASED),
    ("{copy} = {copy_x}", X, X),
    ("{copy} = {copy_x}, {source} = t.{source}", X, X),
    ("{copy} = NULL", ERASED, ERASED),
    ("note = 'n', {copy} = DEFAULT", ERASED, ERASED),
    ("{copy} = NULL, {source} = t.{source}", OLD, OLD),
    ("note = 'n'", OLD, UNFILLED),
    ("{source} = t.{source} || ''", OLD, UNFILLED),
    ("{copy} = t.{copy}", OLD, UNFILLED),
    (
        "note = 'n', {copy} = coalesce(nullif(t.id::text, t.id::text)::bytea, t.{copy})",
        OLD,
        UNFILLED,
    ),
]
STATEMENTS = [
    "UPDATE t SET %s",
    "UPDATE t SET %s FROM generate_series(1, 2) n WHERE id = n",
    "WITH done AS (UPDATE t SET %s RETURNING id) SELECT count(*) FROM done",
    "INSERT INTO t (id) VALUES (1), (2) ON CONFLICT (id) DO UPDATE SET %s",
    "MERGE INTO t USING generate_series(1, 2) n ON id = n WHEN MATCHED THEN UPDATE SET %s",
    """MERGE INTO t USING generate_series(1, 2) n ON id = n
       WHEN MATCHED AND n > 2 THEN UPDATE SET legacy = NULL, sealed = NULL
       WHEN MATCHED AND n <= 2 THEN UPDATE SET %s
       WHEN MATCHED THEN UPDATE SET sealed = NULL, legacy = NULL""",
]


@both_modes
@pytest.mark.parametrize("partitioned", [False, True])
def test_updates(db, keys, mode, partitioned):
    pair = Pair(keys, mode, partitioned)
    for statement in STATEMENTS:
        for assignment, *expected in ASSIGNMENTS:
            with db.conn.transaction(force_rollback=True):
                pair.run(statement % assignment)
                assert [pair.read(1), pair.read(2)] == expected, statement % assignment


@both_modes
def test_inserts(db, keys, mode):
    pair = Pair(keys, mode)
    pair.run(
        """INSERT INTO t (id, {source}, {copy}) VALUES (3, {source_x}, NULL), (4, NULL, {copy_x}),
           (5, {source_x}, {copy_y}), (6, NULL, NULL)"""
    )
    stored = db.one(pair.sql("SELECT {source_x}"))
    with db.conn.cursor().copy(pair.sql("COPY t (id, {source}) FROM STDIN")) as copy:
        copy.write_row((7, stored))
    assert [pair.read(id) for id in range(3, 8)] == [X, X, X, ERASED, X]


@both_modes
def test_what_changes_neither_column_leaves_their_bytes(db, keys, mode):
    pair = Pair(keys, mode)
    before = db.one("SELECT legacy || sealed FROM t WHERE id = 1")
    pair.run("UPDATE t SET legacy = legacy || '', sealed = sealed || ''")
    assert db.one("SELECT legacy || sealed FROM t WHERE id = 1") == before

    as_worker(db.conn, pair.sql("UPDATE t SET {copy} = NULL"))
    assert pair.read(1) == UNFILLED


def test_a_sessions_first_statement_can_erase(db, keys):
    pair = Pair(keys)
    db.connect().execute("DO $$ BEGIN UPDATE t SET sealed = NULL WHERE id = 2; END $$")
    assert pair.read(2) == ERASED


def test_an_unclear_null_raises(db, keys):
    pair = Pair(keys)
    update = "UPDATE t SET sealed = CASE WHEN note = 'erase' THEN NULL ELSE sealed END"
    assert "09000: cannot tell" in refusal(db.conn, update)

    several = "UPDATE t SET (sealed, note) = (SELECT coalesce(NULL, t.sealed), 'n') WHERE id = 2"
    assert "09000: cannot tell" in refusal(db.conn, several)

    merge = """MERGE INTO t USING (VALUES (2)) given (n) ON id = n
               WHEN MATCHED AND random() < 0 THEN UPDATE SET sealed = NULL
               WHEN MATCHED THEN UPDATE SET note = 'n'"""
    if db.server.version < 17:
        assert "09000: cannot tell" in refusal(db.conn, merge)
    else:
        db.conn.execute(merge)
    assert pair.read(2) == UNFILLED


@both_modes
def test_rows_that_move_between_partitions(db, keys, mode):
    pair = Pair(keys, mode, partitioned=True)
    for assignment, expected in [
        ("note = 'n'", OLD),
        ("{copy} = {copy_x}", X),
        ("{copy} = NULL", ERASED),
    ]:
        with db.conn.transaction(force_rollback=True):
            pair.run(f"UPDATE t SET id = id + 100, {assignment}")
            assert [pair.read(101), pair.read(102)] == [expected, expected]


@both_modes
def test_a_bad_value_fails_only_a_write_to_the_copy(db, keys, mode):
    pair = Pair(keys, mode)
    other = keys.add("other").seal(b"a")
    warnings = notices(db.conn)
    bad_values = [b"junk", b"", other, b"\0" + pair.key.seal(b"kept")]
    for bad in bad_values:
        assert refusal(db.conn, pair.sql("UPDATE t SET {copy} = %s"), [bad]).startswith("39000")
        with db.conn.transaction(force_rollback=True):
            update = pair.sql("UPDATE t SET {source} = %s RETURNING {source}, {copy}")
            assert db.conn.execute(update, [bad]).fetchall() == [(bad, None)] * 2
    assert len(warnings) == len(bad_values)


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
    assert [pair.read(1), pair.read(2)] == [("x", None)] * 2
    log = db.server.log_path.read_bytes()[log_start:].decode()
    assert "left NULL" in log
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


@both_modes
def test_the_sequences_note_which_column_was_written(db, keys, mode):
    Pair(keys, mode)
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
