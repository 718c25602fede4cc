"""Where root keys come from, and what is said when they don't."""

import secrets
import threading

import pytest
from psycopg import sql

from aegis_migrate.sandbox import account
from extension.helpers import one, refusal
from extension.keystore import Keystore, fingerprint

ROUND_TRIP = "SELECT aegis_decrypt(aegis_encrypt('a', 'pii'), 'pii')"


def configure(db, **settings):
    for name, value in settings.items():
        db.conn.execute("SELECT set_config(%s, %s, false)", [f"pg_aegis.{name}", str(value)])


def problem(db):
    return db.one("SELECT aegis_status()")["problem"]


@pytest.fixture
def path(db, keys):
    """A key file for this session alone, which does not exist yet."""
    keys.add()
    path = db.server.folder / f"{db.name}.keys"
    configure(db, key_file=path)
    return path


def test_any_role_may_see_the_status(db, keys):
    status = one(db.connect(db.create_role()), "SELECT aegis_status()")
    assert status.pop("aes")
    assert status.pop("s2k")
    assert status == {
        "version": "1.2",
        "root_fingerprints": [fingerprint(keys.root)],
        "key_source": "file",
        "problem": None,
    }


def test_a_file_as_people_save_it(db, keys, path):
    other = secrets.token_bytes(32)
    text = f"\ufeff# keys\r\n\r\n{other.hex()} # old\r\n  {keys.root.hex().upper()}"
    account.write_private(path, text)
    assert db.one(ROUND_TRIP) == "a"
    found = db.one("SELECT aegis_status()")["root_fingerprints"]
    assert found == [fingerprint(other), fingerprint(keys.root)]


def test_a_bad_file_is_explained(db, keys, path):
    assert "No such file" in problem(db)
    good = keys.root.hex()
    for text, expected in [
        ("# none\n", "holds no key"),
        (f"\n{good[:-1]}\n", "line 2 of key file"),
        (f"{good}g", "line 1 of key file"),
        ("\0".join(good), "not plain text"),
        ("#" * 70_000, "longer than"),
        (f"{good}\n" * 65, "more than 64 keys"),
    ]:
        account.write_private(path, text)
        error = refusal(db.conn, ROUND_TRIP)
        assert expected in error
        assert good[:20] not in error

    account.write_private(path, good)
    for mode in (0o604, 0o640):
        path.chmod(mode)
        assert "open to other users" in problem(db)

    inside = db.server.data_directory / path.name
    account.write_private(inside, good)
    path.unlink()
    path.symlink_to(inside)
    assert "inside the data directory" in problem(db)
    inside.unlink()


def test_a_wrong_root_key_is_named_by_fingerprint(db, keys, path):
    other = secrets.token_bytes(32)
    account.write_private(path, other.hex())
    error = refusal(db.conn, ROUND_TRIP)
    assert f"needs root key {fingerprint(keys.root)}" in error
    assert f"holds only {fingerprint(other)}" in error

    configure(db, key_file="")
    assert "none of pg_aegis.key_file" in refusal(db.conn, ROUND_TRIP)
    assert db.one("SELECT aegis_status()")["key_source"] is None


@pytest.mark.parametrize("source", ["file", "command"])
def test_an_open_session_follows_a_rewrap(db, keys, path, source):
    if source == "command":
        configure(db, key_file="", key_command=f"cat {path}")
    account.write_private(path, keys.root.hex())
    key = keys.add()
    assert db.one(ROUND_TRIP) == "a"

    keys.root = secrets.token_bytes(32)
    account.write_private(path, keys.root.hex())
    keys.add(key=key)
    assert db.one("SELECT aegis_decrypt(%s, 'pii')", [key.seal(b"b")]) == "b"


@pytest.mark.parametrize("ending", ["true", "exit 3"])
def test_a_command_is_not_run_for_each_statement(db, keys, path, ending):
    account.write_private(path, "")
    command = f"echo run >> {path}; echo {keys.root.hex()}; {ending}"
    configure(db, key_file="", key_command=command)
    for _ in range(3):
        if ending == "true":
            assert (db.one(ROUND_TRIP), problem(db)) == ("a", None)
        else:
            assert "exit code 3" in refusal(db.conn, ROUND_TRIP)
            assert "exit code 3" in problem(db)
    assert path.read_text() == "run\n"


def test_a_command_that_hangs_or_babbles_is_ended(db, path):
    configure(db, key_file="", key_command="sleep 600", key_command_timeout="50ms")
    assert "did not finish within" in problem(db)

    configure(db, key_command="yes", key_command_timeout="10min")
    assert "longer than" in problem(db)

    configure(db, key_command="sleep 601")
    threading.Timer(0.5, db.conn.cancel).start()
    assert refusal(db.conn, ROUND_TRIP).startswith("57014")

    db.conn.execute("SET statement_timeout = '2s'")
    assert "did not finish within 1000 ms" in problem(db)


def test_the_variable(make_server, make_db):
    root = secrets.token_bytes(32)
    settings, environment = {"pg_aegis.key_file": None}, {"PG_AEGIS_KEY": root.hex()}
    db = make_db(server=make_server(settings=settings, environment=environment))
    keys = Keystore(db)
    keys.root = root
    keys.add()
    assert db.one(ROUND_TRIP) == "a"
    assert db.one("SELECT aegis_status()")["key_source"] == "env"


def test_only_a_superuser_chooses_the_source(db, keys, path):
    account.write_private(path, "")
    role, command = db.create_role(), f"echo run >> {path}"

    early = db.connect(role)
    early.execute("SET pg_aegis.key_file = ''")
    early.execute(sql.SQL("SET pg_aegis.key_command = {}").format(command))
    assert one(early, "SELECT aegis_status()")["key_source"] == "file"
    assert refusal(early, "SET pg_aegis.key_command = 'true'").startswith("42501")

    escaped = command.replace(" ", "\\ ")
    at_start = db.connect(role, options=f"-c pg_aegis.key_file= -c pg_aegis.key_command={escaped}")
    assert one(at_start, "SELECT aegis_status()")["key_source"] != "command"
    assert path.read_text() == ""
