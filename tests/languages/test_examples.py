"""The files in examples/ agree with pg_aegis, on keys that `add-columns` made."""

import secrets
from contextlib import closing

import psycopg
import pytest

from aegis_migrate.ciphers.envelope import CIPHERS
from aegis_migrate.database import connection
from aegis_migrate.keys import editing
from aegis_migrate.keys.keyring import Keyring
from support.ledger import PASSPHRASE
from support.project import Project, create_player
from support.servers import Database

# A key's name goes into its wrap, so one of them is not ASCII.
KEYS = {"pii": "aegis-128l", "clé": "aegis-256", "compact": "aegis-128l-compact"}
FORMATS = {"pii": 1, "clé": 3}
TEXTS = ["alice@example.com", "", "0", "\ufeffZoë, 李雷 🙂", "x" * 32, "long " * 4000]
CASES = [(text, aad) for text in TEXTS for aad in (b"", b"player 7\x00\xff")]

CHANGED = "The value was changed, or has other associated data."
OTHER_KEY = "No loaded version of this key sealed the value."

both_formats = pytest.mark.parametrize("key", FORMATS, ids=["0x01", "0x03"])


def add_version(db, key, roles):
    keyring = Keyring([db.server.root_key])
    with connection.Database(db.dsn) as ours, editing.editing(ours, keyring):
        editing.add_version(ours, keyring, key, CIPHERS[KEYS[key]], roles)


@pytest.fixture(scope="module")
def project(server, tmp_path_factory):
    """Tables in phase 3, each named after its key. Each key has three roles, `pii` two versions."""
    db = Database(server)
    roles = [db.create_role(prefix) for prefix in ("app", "Zoë's, reports", "batch")]
    with closing(Project(tmp_path_factory.mktemp("project"), db)) as project:
        for key in KEYS:
            create_player(db, rows=3, table=key)
        project.write(
            *(
                {"table": f"public.{key}", "key": key, "cipher": cipher, "roles": roles}
                for key, cipher in KEYS.items()
            )
        )
        for command in ("add-columns", "dual-write", "backfill"):
            project.run(command)
        add_version(db, "pii", roles)
        assert db.one("SELECT min(cardinality(roles)) FROM aegis.keys WHERE format < 128") == 3
        yield project
    db.drop()


@pytest.fixture
def db(project):
    """The project's database, in a transaction that is rolled back."""
    with project.db.conn.transaction(force_rollback=True):
        yield project.db


def seal(db, text, key, aad=b""):
    return db.one("SELECT aegis_encrypt_aad(%s, %s, %s)", (text, key, aad))


@pytest.mark.slow
@both_formats
def test_it_opens_our_values(example, db, key):
    migrated = db.one(f"SELECT pii_aegis FROM {key} WHERE id = 2")
    binary = db.one("SELECT aegis_encrypt_bytea(%s, %s::text)", (bytes(range(256)), key))
    values = [(migrated, b""), (binary, b""), *((seal(db, t, key, aad), aad) for t, aad in CASES)]
    assert {value[0] for value, _ in values} == {FORMATS[key]}
    opened = example(key, [("decrypt", value, aad) for value, aad in values])
    assert opened == [b"secret 2", bytes(range(256)), *(text.encode() for text, _ in CASES)]


@both_formats
def test_we_open_its_values(example, db, key):
    values = example(key, [("encrypt", text.encode(), aad) for text, aad in CASES])
    for value, (text, aad) in zip(values, CASES, strict=True):
        assert value[0] == FORMATS[key]
        assert db.one("SELECT aegis_decrypt_aad(%s, %s, %s)", (value, key, aad)) == text
    assert len({value[5:21] for value in values}) == len(values), "a nonce came twice"

    db.conn.execute(f"UPDATE {key} SET pii_aegis = %s WHERE id = 1", [values[0]])
    legacy = db.one(f"SELECT pgp_sym_decrypt(pii, %s) FROM {key} WHERE id = 1", [PASSPHRASE])
    assert legacy == TEXTS[0]

    changed = values[0][:-1] + bytes([values[0][-1] ^ 1])
    with pytest.raises(psycopg.errors.ExternalRoutineInvocationException):
        db.one("SELECT aegis_decrypt(%s, %s)", (changed, key))


@both_formats
def test_it_refuses_a_value_that_is_changed_or_cut_anywhere(example, db, key):
    value = seal(db, "secret", key, b"aad")
    positions = range(len(value))
    changed = [value[:at] + bytes([value[at] ^ 1]) + value[at + 1 :] for at in positions]
    cut = [value[:at] for at in positions]
    calls = [("decrypt", bad, b"aad") for bad in changed + cut]
    calls += [("decrypt", value, b""), ("decrypt", seal(db, "secret", "compact"), b"")]
    by_position = [OTHER_KEY if at < 5 else CHANGED for at in positions]
    assert example(key, calls) == [*by_position, *by_position, CHANGED, OTHER_KEY]


def test_it_finds_the_root_key_by_fingerprint(example, db):
    calls, other = [("decrypt", seal(db, "secret", "pii"), b"")], secrets.token_bytes(32)
    wanted = db.one("SELECT min(root_fingerprint) FROM aegis.keys")
    assert example("pii", calls, roots=[other, db.server.root_key]) == [b"secret"]
    assert example("pii", calls, roots=[other]) == [f"The root key {wanted} is missing."]


def test_it_refuses_a_key_whose_roles_were_edited(example, db):
    db.conn.execute("UPDATE aegis.keys SET roles = roles[1:2] WHERE name = 'pii'")
    assert example("pii", [("encrypt", b"secret", b"")]) == [CHANGED]


def test_it_refuses_a_retired_key(example, db):
    db.conn.execute("UPDATE aegis.keys SET retired_at = now() WHERE name = 'pii'")
    assert example("pii", [("encrypt", b"secret", b"")]) == ["No active data key has this name."]


def test_it_says_that_libsodium_lacks_the_compact_format(example, db):
    calls = [("encrypt", b"secret", b""), ("decrypt", seal(db, "secret", "compact"), b"")]
    assert example("compact", calls) == ["libsodium takes only aegis-128l and aegis-256."] * 2


def test_it_opens_old_versions_and_seals_with_the_newest(example, db):
    ids = db.one("SELECT array_agg(id ORDER BY version) FROM aegis.keys WHERE name = 'pii'")
    old = db.one("SELECT pii_aegis FROM pii WHERE id = 3")
    opened, new = example("pii", [("decrypt", old, b""), ("encrypt", b"new", b"")])
    assert opened == b"secret 3"
    assert [int.from_bytes(value[1:5]) for value in (old, new)] == ids
