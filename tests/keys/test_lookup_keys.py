"""Lookup tags through the key commands, `verify`, kept values and the rebuild."""

import os
import subprocess

import psycopg
import pytest

from aegis_migrate.ciphers import lookup
from aegis_migrate.ciphers.envelope import SealingKey
from aegis_migrate.database import connection
from aegis_migrate.integrations import Client
from aegis_migrate.keyadmin import waits
from aegis_migrate.keys.keyring import Keyring
from keys.helpers import age, key_rows, retired, rotate, sqlstate
from support import wait_until
from support.project import create_player, write_past_trigger

FIND = """SELECT array(SELECT id FROM player
    WHERE substr(pii_aegis, 6, 16) = ANY (aegis_lookups(%s, 'pii')) ORDER BY id)"""
INSERT = "INSERT INTO player (id, pii_aegis) VALUES (%s, aegis_encrypt(%s, 'pii'))"


@pytest.fixture
def tagged(project):
    create_player(project.db, 10)
    return project.write({"lookup": "caseless", "unique": True})


def tag(db):
    return db.one("SELECT aegis_lookup('a', 'pii')")


def test_a_key_keeps_the_lookup_that_it_was_made_with(project):
    project.run("keys", "create", "pii", "--lookup", "exact")
    project.run("keys", "create", "other")
    assert "Already done" in project.run("keys", "create", "pii", "--lookup", "exact").out
    before = key_rows(project.db)
    for command, code, words in [
        ("create pii --lookup caseless", 3, "exists already, with exact lookup"),
        ("create other --lookup exact", 3, "exists already, with no lookup"),
        ("create new --lookup upper", 2, "exact, caseless"),
        ("rotate other --lookup --yes", 3, "has no lookup"),
        ("rotate pii --lookup", 2, "Draw a new lookup key?"),
    ]:
        assert words in " ".join(project.run("keys", *command.split(), expect=code).text.split())
    assert key_rows(project.db) == before

    project.run("keys", "rotate", "pii", "--cipher", "aegis-256")
    assert "pii, with exact lookup, for" in project.run("keys", "list").out
    listed = project.run("keys", "list", "--json").json["keys"]
    assert {key["name"]: key["lookup"] for key in listed} == {"other": None, "pii": "exact"}


def test_clients_search_by_a_new_lookup_key_before_anyone_seals_with_it(project):
    db = project.db
    db.conn.execute("CREATE EXTENSION pg_aegis")
    project.run("keys", "create", "pii", "--lookup", "exact")
    first = tag(db)
    rotation = project.start("keys", "rotate", "pii", "--lookup", "--yes")
    wait_until(lambda: db.one("SELECT count(*) FROM aegis.keys") == 2, "the new version")
    rotation.kill_group()
    assert (retired(db), tag(db)) == ([2], first)

    with Client(db.dsn, db.server.root_key) as client:
        assert client.lookup("a", "pii") == first
        assert len(client.lookups("a", "pii")) == 2
    project.run("keys", "retire", "pii", 2, "--undo", expect=3)  # only a rotation puts it to use
    project.run("keys", "rotate", "pii")
    assert tag(db) == first


def lapse_of_unique(project):
    """Whether `doctor` warns of it, and whether `status` names the command that ends it."""
    checks = project.run("doctor", "--json", expect=None).json["checks"]
    return (
        any((each["name"], each["status"]) == ("unique", "warning") for each in checks),
        "keys reencrypt pii" in project.status()["next_command"],
    )


def test_rotations_keep_every_row_found(tagged, monkeypatch):
    monkeypatch.setattr(waits, "REFRESH_SECONDS", 0.0)
    db = tagged.db
    tagged.to(3)
    first = tag(db)
    rotate(tagged, "--cipher", "aegis-256")
    assert tag(db) == first
    assert sqlstate(db.conn, INSERT, (11, "SECRET 3")) == "23505"
    assert lapse_of_unique(tagged) == (False, False)

    tagged.run("keys", "rotate", "pii", "--lookup", stdin="y\n")
    assert tag(db) != first
    assert db.one(FIND, ["Secret 3"]) == [3]
    assert lapse_of_unique(tagged) == (False, False)
    tagged.run("keys", "reencrypt", "pii")
    age(db, "1 minute")
    for version in (1, 2):
        tagged.run("keys", "retire", "pii", version)
    assert db.one("SELECT aegis_lookups('a', 'pii')") == [tag(db)]
    assert db.one(FIND, ["Secret 3"]) == [3]
    assert sqlstate(db.conn, INSERT, (11, "SECRET 3")) == "23505"


def store_with_wrong_tag(db, id):
    with connection.Database(db.dsn) as ours:
        key = Keyring([db.server.root_key]).refresh(ours).newest("pii")
    wrong = SealingKey(key.id, key.format, key.secret, lookup.new_key("caseless"))
    with db.conn.transaction():
        db.conn.execute("SET LOCAL aegis_migrate.worker = on")
        sealed = wrong.seal(f"secret {id}".encode())
        db.conn.execute("UPDATE player SET pii_aegis = %s WHERE id = %s", (sealed, id))


@pytest.mark.slow
def test_verify_finds_a_wrong_tag_before_and_after_the_drop(tagged):
    db, wrong = tagged.db, {"the lookup tag is wrong": 1}
    tagged.to(3)
    store_with_wrong_tag(db, 4)
    assert tagged.run("verify", "--json", expect=3).json["causes"] == wrong
    tagged.run("verify", "--repair", "--yes")
    assert db.one(FIND, ["secret 4"]) == [4]

    tagged.to(5)
    store_with_wrong_tag(db, 5)
    assert tagged.run("verify", "--json", expect=3).json["causes"] == wrong
    db.conn.execute("UPDATE player SET pii_aegis = aegis_encrypt('secret 5', 'pii') WHERE id = 5")
    tagged.run("verify")
    untagged = b"\x01" + os.urandom(80)
    with pytest.raises(psycopg.errors.CheckViolation):
        write_past_trigger(db, "pii_aegis = %s", [untagged])


@pytest.mark.slow
def test_equal_kept_values_neither_collide_nor_match(tagged):
    db = tagged.db
    db.conn.execute("UPDATE player SET pii = 'junk' WHERE id < 3")
    tagged.to(2)
    tagged.run("backfill", expect=None)
    tagged.run("rejects", "keep", "--yes")
    tagged.to(4)
    rotate(tagged)
    tagged.run("keys", "reencrypt", "pii")
    kept = db.one("SELECT array(SELECT pii_aegis FROM player WHERE id < 3)")
    assert [value[:2] for value in kept] == [b"\x00\x01"] * 2
    assert kept[0][5:21] != kept[1][5:21]
    assert db.one(FIND, ["junk"]) == []

    tagged.to(5)
    tagged.back_to(4)
    assert db.one("SELECT array(SELECT pii FROM player WHERE id < 3)") == [b"junk"] * 2
    assert db.one(FIND, ["SECRET 7"]) == [7]
    tagged.run("verify")


@pytest.mark.slow
def test_tags_outlast_a_restore_and_a_new_root_key(tagged, make_server, make_db, make_project):
    tagged.to(4)
    server = make_server()
    restored = make_project(make_db(server=server)).write({"lookup": "caseless", "unique": True})
    psql = [server.bin("psql"), "--no-psqlrc", "--set=ON_ERROR_STOP=1", restored.db.dsn]
    subprocess.run(psql, input=tagged.dump(), text=True, check=True, capture_output=True)
    keys = [server.root_key.hex(), tagged.db.server.root_key.hex()]
    (restored.folder / "root.key").write_text("\n".join(keys))
    restored.run("keys", "export", "--add", server.key_file)
    restored.run("keys", "rewrap", "--yes")

    assert key_rows(restored.db) != key_rows(tagged.db)
    assert tag(restored.db) == tag(tagged.db)
    assert restored.db.one("SELECT id FROM player p WHERE pii_is(p, 'SECRET 3')") == 3
    assert sqlstate(restored.db.conn, INSERT, (11, "SECRET 3")) == "23505"
    restored.run("verify")
