"""Who may use a key, whatever is done to aegis.keys."""

import pytest

from aegis_migrate.ciphers.envelope import MARKER_LEN
from extension.helpers import Pair, add_trigger, notices, one, pgp, refusal

DENIED = '42501: permission denied for key "pii"'
ENCRYPT = "SELECT aegis_encrypt('a', 'pii')"


def test_no_function_serves_a_role_without_a_grant(db, keys):
    sealed = keys.add(roles=["public", "no such role"]).seal(b"a")
    keys.add_record()
    conn = db.connect(db.create_role())
    for twin in ("", "_bytea"):
        for call in (
            f"aegis_encrypt{twin}('a', 'pii')",
            f"aegis_encrypt_aad{twin}('a', 'pii', '')",
            f"aegis_decrypt{twin}(%(sealed)s, 'pii')",
            f"aegis_decrypt_aad{twin}(%(sealed)s, 'pii', '')",
            f"aegis_legacy_decrypt{twin}({pgp('a')}, 'record')",
        ):
            assert DENIED in refusal(conn, f"SELECT {call}", {"sealed": sealed})
    assert refusal(conn, "SELECT aegis_dual_write()").startswith("39P01")


def test_a_record_and_a_data_key_are_not_interchangeable(db, keys):
    keys.add()
    keys.add_record()
    assert "no data key" in refusal(db.conn, "SELECT aegis_encrypt('a', 'record')")
    assert "no legacy record" in refusal(db.conn, "SELECT aegis_legacy_decrypt('a', 'pii')")


def test_membership_and_set_role(db, keys):
    app, member, guest = (db.create_role() for _ in range(3))
    keys.add(roles=[app])
    db.conn.execute(f"GRANT {app} TO {member}")
    pooled = db.connect()
    pooled.execute(f"PREPARE p AS {ENCRYPT}")
    pooled.execute(f"SET ROLE {member}")
    assert one(pooled, "EXECUTE p")
    pooled.execute(f"SET ROLE {guest}")
    assert DENIED in refusal(pooled, "EXECUTE p")

    pooled.execute(f"SET ROLE {member}")
    db.conn.execute(f"REVOKE {app} FROM {member}")
    assert DENIED in refusal(pooled, "EXECUTE p")

    pooled.execute("RESET ROLE")
    mid_statement = f"""SELECT set_config('role', name, true), aegis_encrypt(name, 'pii')
                        FROM unnest(ARRAY['{app}', '{guest}']) name"""
    assert DENIED in refusal(pooled, mid_statement)


def test_grants_are_those_of_the_version_used(db, keys):
    role = db.create_role()
    old, new = keys.add(roles=[role]), keys.add(version=2)
    keys.add_record()
    conn = db.connect(role)
    assert one(conn, "SELECT aegis_decrypt(%s, 'pii')", [old.seal(b"a")]) == "a"
    assert DENIED in refusal(conn, "SELECT aegis_decrypt(%s, 'pii')", [new.seal(b"a")])
    assert DENIED in refusal(conn, ENCRYPT)
    assert DENIED in refusal(conn, f"SELECT aegis_legacy_decrypt({pgp('a')}, 'record')")


def test_the_tables_owner_gains_nothing_by_editing_it(db, keys):
    owner = db.create_role()
    keys.add()
    keys.add("mine", roles=[owner])
    db.conn.execute(f"ALTER SCHEMA aegis OWNER TO {owner}; ALTER TABLE aegis.keys OWNER TO {owner}")
    conn = db.connect(owner)
    mine = "UPDATE aegis.keys SET {} WHERE name = 'mine'"
    away = "ALTER TABLE aegis.keys RENAME TO gone;"
    for edit, name, expected in [
        ("UPDATE aegis.keys SET roles = ARRAY[current_user]", "pii", "altered"),
        (mine.format("name = 'renamed'"), "renamed", "altered"),
        (mine.format("id = id # 1"), "mine", "altered"),
        (mine.format("id = id + 4294967296"), "mine", "altered"),
        (mine.format("version = 2"), "mine", "altered"),
        (mine.format("format = 2"), "mine", "altered"),
        (mine.format("format = 257"), "mine", "altered"),
        (mine.format("roles = roles || NULL::text"), "mine", "altered"),
        (mine.format("wrapped = NULL"), "mine", "altered"),
        (mine.format("root_fingerprint = 'x'"), "mine", "altered"),
        (
            mine.format("wrapped = (SELECT wrapped FROM aegis.keys WHERE name = 'pii')"),
            "mine",
            "altered",
        ),
        ("ALTER TABLE aegis.keys ALTER wrapped TYPE bigint USING 1", "mine", "no column"),
        (away + "CREATE VIEW aegis.keys AS TABLE aegis.gone", "mine", "not a plain table"),
        (away, "mine", "does not exist"),
    ]:
        with conn.transaction(force_rollback=True):
            conn.execute(edit)
            assert expected in refusal(conn, "SELECT aegis_encrypt('a', %s)", [name]), edit


def test_the_owners_policies_are_not_run(db, keys):
    role = db.create_role()
    keys.add(roles=[role])
    db.conn.execute(
        """ALTER TABLE aegis.keys ENABLE ROW LEVEL SECURITY;
           CREATE POLICY trap ON aegis.keys USING (1 / (version - 1) = 1)"""
    )
    assert one(db.connect(role), ENCRYPT)


@pytest.mark.parametrize("mode", ["open", "rebuild"])
def test_the_trigger_opens_nothing_for_a_writer_without_a_grant(db, keys, mode):
    pair, role = Pair(keys, mode), db.create_role()
    db.conn.execute(f"GRANT ALL ON t TO {role}")
    conn = db.connect(role)
    copied_in = ("UPDATE t SET sealed = %s WHERE id = 1", [pair.key.seal(b"another table's")])
    if mode == "open":
        conn.execute(f"INSERT INTO t (id, legacy) VALUES (3, {pgp('x')})")
        assert pair.read(3) == ("x", "x")
        assert DENIED in refusal(conn, *copied_in)
    else:
        conn.execute(*copied_in)
        assert one(conn, "SELECT legacy FROM t WHERE id = 1") is None


@pytest.mark.parametrize("kind", ["TABLE mine", "TEMPORARY TABLE t"])
def test_the_trigger_cannot_be_borrowed(db, keys, kind):
    pair, role, table = Pair(keys), db.create_role(), kind.split()[-1]
    db.conn.execute(
        f"""GRANT CREATE ON SCHEMA public TO {role};
            CREATE SCHEMA aegis_migrate; CREATE SEQUENCE aegis_migrate.legacy_writes"""
    )
    conn = db.connect(role)
    warnings = notices(conn)
    conn.execute(f"CREATE {kind} (legacy bytea, sealed bytea)")
    add_trigger(conn, table=table)

    sealed = one(conn, f"INSERT INTO {table} VALUES ({pgp('x')}) RETURNING sealed")
    assert len(sealed) == MARKER_LEN
    assert "belongs to another table" in warnings[0]
    insert = f"INSERT INTO {table} (sealed) VALUES (%s)"
    assert "belongs to another table" in refusal(conn, insert, [pair.key.seal(b"a")])
    assert not db.one("SELECT is_called FROM aegis_migrate.legacy_writes")


def test_only_the_owner_can_be_a_worker(db, keys):
    pair, role = Pair(keys), db.create_role()
    db.conn.execute(f"GRANT ALL ON t TO {role}")
    conn = db.connect(role, options="-c aegis_migrate.worker=on")
    conn.execute(f"UPDATE t SET legacy = {pgp('x')}")
    assert pair.read(1) == ("x", "x")

    db.conn.execute(f"ALTER TABLE t OWNER TO {role}")
    conn.execute(f"UPDATE t SET legacy = {pgp('y')}")
    assert pair.read(1) == ("y", "x")
