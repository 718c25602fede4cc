"""`keys dump` and `keys load` let rows move between databases."""

import codecs
import json

import psycopg
import pytest

from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.integrations import Client
from aegis_migrate.keys import dump_file, root, rows
from day_two.helpers import apply, born, found
from keys.helpers import key_events, key_rows, kill_before_commit, rotate, sqlstate, versions_in
from support.project import create_player

UNIQUE = {"lookup": "caseless", "unique": True}
APPLICATION = {"dual_write": "application"}
INSERT = "INSERT INTO player (id, pii_aegis) VALUES (%s, aegis_encrypt(%s, 'pii'))"


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr("aegis_migrate.keyadmin.waits.REFRESH_SECONDS", 0.0)
    monkeypatch.setattr("aegis_migrate.keyadmin.waits.CUT_OFF_SECONDS", 0.0)


@pytest.fixture
def other(make_db, make_project):
    return make_project(make_db())


def dumped(project):
    path = project.folder / f"{len(list(project.folder.iterdir()))}.keys"
    project.run("keys", "dump", "--out", path)
    return path


def load(source, target, expect=0):
    return target.run("keys", "load", dumped(source), "--yes", expect=expect)


def copy_rows(source, target, where="true"):
    query = f"COPY (SELECT id, pii_aegis FROM player WHERE {where}) TO STDOUT"
    with source.db.conn.cursor().copy(query) as out:
        data = b"".join(out)
    with target.db.conn.cursor().copy("COPY player (id, pii_aegis) FROM STDIN") as into:
        into.write(data)


def sealed_table(project, column, **options):
    project.db.conn.execute("CREATE TABLE IF NOT EXISTS player (id int PRIMARY KEY)")
    return apply(project, born("pii", "text", **column), **options)


def versions(project):
    (key,) = project.run("keys", "list", "--json").json["keys"]
    return {each["version"]: (each["id"], each["status"]) for each in key["versions"]}


@pytest.mark.parametrize("phase", [5, pytest.param(4, marks=pytest.mark.slow)])
def test_rows_move_and_are_found_and_stay_unique(project, other, phase):
    for each, count in ((project, 5), (other, 1)):
        create_player(each.db, count)
        each.write(UNIQUE).to(phase)
    db, ((own_id, _),) = other.db, versions(other).values()
    with pytest.raises(psycopg.Error, match="not sealed under"):
        copy_rows(project, other, "id > 1")
    load(project, other)
    assert versions(other) == {2: (versions(project)[1][0], "active"), 3: (own_id, "newest")}
    copy_rows(project, other, "id > 1")
    assert db.one("SELECT p.pii_plain FROM player p WHERE id = 4") == "secret 4"
    assert [found(db, f"SECRET {n}") for n in (1, 4)] == [[1], [4]]
    assert sqlstate(db.conn, INSERT, (9, "Secret 4")) == "23505"
    db.conn.execute("UPDATE player SET id = 0 WHERE id = 1")
    with pytest.raises(psycopg.errors.UniqueViolation):
        copy_rows(project, other, "id = 1")
    other.run("doctor")
    other.run("keys", "reencrypt", "pii")
    other.run("keys", "retire", "pii", 2)
    assert versions_in(db) == {3: 5}
    before, again = key_rows(db), load(project, other)
    assert "Already done" in again.out and "keys retire pii 2 --undo" in again.err
    assert key_rows(db) == before and key_events(db).count("keys load") == 1


@pytest.mark.parametrize(
    ("theirs", "ours"), [({}, UNIQUE), ({"lookup": "exact"}, UNIQUE), (UNIQUE, {})]
)
def test_the_guard_gives_moved_rows_this_databases_lookup(project, other, theirs, ours):
    sealed_table(project, theirs)
    sealed_table(other, ours)
    project.db.conn.execute(INSERT, (1, "Ann"))
    load(project, other)
    copy_rows(project, other)
    assert versions_in(other.db) == {3: 1}
    assert not ours or found(other.db, "ANN") == [1]
    other.run("doctor")


def test_application_mode_refuses_what_would_be_wrong_and_its_remedy_works(project, other):
    write = "INSERT INTO player VALUES (%s, %s)"
    sealed_table(project, UNIQUE, **APPLICATION)
    with Client.from_playbook(project.playbook, project.db.dsn) as client:
        project.db.conn.execute(write, (1, client.encrypt("Ann", "pii")))
    for column, cause in (({}, "searches would be wrong"), (UNIQUE, "take `unique` out")):
        sealed_table(other, column, **APPLICATION)
        before = key_rows(other.db)
        assert cause in load(project, other, expect=3).err
        assert key_rows(other.db) == before
    sealed_table(other, {"lookup": "caseless"}, **APPLICATION)
    load(project, other)
    copy_rows(project, other)
    with Client.from_playbook(other.playbook, other.db.dsn) as client:
        search = "SELECT pii_aegis FROM player WHERE substr(pii_aegis, 6, 16) = ANY (%s)"
        assert client.decrypt(other.db.one(search, (client.lookups("ANN", "pii"),)), "pii") == "Ann"
        sealed_table(other, UNIQUE, **APPLICATION)
        assert sqlstate(other.db.conn, write, (2, client.encrypt("ann", "pii"))) == "23505"


def test_a_new_database_takes_the_keys_as_they_are(project, other):
    kept, gone = project.db.create_role(), project.db.create_role()
    sealed_table(project, UNIQUE | {"roles": [kept, gone]}, **APPLICATION)
    rotate(project)
    project.run("keys", "retire", "pii", 1)
    project.db.conn.execute(f"ALTER ROLE {gone} RENAME TO {gone}_x")
    try:
        load(project, other)
    finally:
        project.db.conn.execute(f"ALTER ROLE {gone}_x RENAME TO {gone}")
    assert {tuple(row[4]) for row in key_rows(other.db)} == {(kept,)}
    sealed_table(other, UNIQUE, **APPLICATION)
    assert versions(other) == versions(project)


def test_the_targets_grants_root_key_and_announced_version_stay(project, other):
    theirs, ours, own_root = project.db.create_role(), other.db.create_role(), root.generate()
    (other.folder / "root.key").write_bytes(root.as_text([own_root]))
    for each, role in ((project, theirs), (other, ours)):
        each.run("keys", "create", "pii", "--role", role)
        rotate(each)
        rotate(each)
        each.db.conn.execute("UPDATE aegis.keys SET retired_at = now() WHERE version <> 2")
    source, before = versions(project), versions(other)
    assert root.fingerprint(project.db.server.root_key) in load(project, other, expect=3).err
    assert versions(other) == before
    (other.folder / "root.key").write_bytes(root.as_text([project.db.server.root_key, own_root]))
    load(project, other)
    assert versions(other) == {
        1: before[1],
        4: source[1],
        5: (source[2][0], "active"),
        6: before[2],
        7: before[3],
    }
    assert {(*row[4], row[5]) for row in key_rows(other.db)} == {(ours, root.fingerprint(own_root))}
    rotate(other)  # which unwraps every version


def test_an_id_that_another_key_has_is_refused(project, other, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rows, "new_id", lambda _: 7)
        for each in (project, other):
            each.run("keys", "create", "pii")
    project.run("keys", "create", "first")
    before = key_rows(other.db)
    assert "the id 7" in load(project, other, expect=3).err
    assert key_rows(other.db) == before
    rotate(project)
    project.run("keys", "retire", "pii", 1)
    assert "left out" in load(project, other).err
    assert len(key_rows(other.db)) == 3


def test_it_asks_and_is_whole_or_nothing(project, other):
    assert "no data keys" in project.run("keys", "dump", "--out", "none", expect=3).err
    create_player(project.db, 0)
    project.to(1)
    other.run("keys", "create", "pii")
    path, before = dumped(project), key_rows(other.db)
    content = path.read_bytes()
    assert path.stat().st_mode & 0o777 == 0o600
    assert "never overwritten" in project.run("keys", "dump", "--out", path, expect=1).err
    assert path.read_bytes() == content
    assert "becomes version 2" in other.run("keys", "load", path, stdin="n\n", expect=1).err
    kill_before_commit(other, "keys", "load", path, "--yes")
    path.write_bytes(content[:-9])
    assert "cut short" in other.run("keys", "load", path, "--yes", expect=2).err
    assert "limit" in other.run("keys", "load", "/dev/zero", expect=2).err
    assert key_rows(other.db) == before
    path.write_bytes(codecs.BOM_UTF8 + content.replace(b"\n", b" \r\n\r\n"))
    other.run("keys", "load", path, stdin="y\n")
    assert [row[1] for row in key_rows(other.db)] == ["pii", "pii"]  # and no legacy record


def test_no_damage_goes_unnoticed(project):
    project.run("keys", "create", "pii")
    path, key = dumped(project), project.db.server.root_key
    whole, roots = path.read_bytes(), {root.fingerprint(key): key}
    assert len(dump_file.read(path, roots)) == 1
    identity = whole[: whole.rindex(b":") + 1]
    later = rows.wrapping_key(key).seal(json.dumps({"keys": [], "more": []}).encode(), identity)
    damaged = [identity + later.hex().encode() + b"\n", whole * 2]
    for at, byte in enumerate(whole):
        damaged += [whole[:at], whole[:at] + whole[at + 1 :]]
        damaged += [whole[:at] + bytes([byte ^ bit]) + whole[at + 1 :] for bit in (1, 32, 128)]
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(AegisMigrateError):
            dump_file.read(path, roots)


def test_a_duplicate_in_a_column_made_by_hand_is_listed(project, other):
    for id, each in enumerate((project, other)):
        each.run("keys", "create", "pii", "--lookup", "exact")
        each.db.conn.execute(
            """CREATE EXTENSION pg_aegis; CREATE TABLE player (id int PRIMARY KEY, pii_aegis bytea);
            CREATE UNIQUE INDEX ON player (substr(pii_aegis, 6, 16))"""
        )
        each.db.conn.execute(INSERT, (id, "Ann"))
    other.write({"table": "elsewhere"})
    assert "lookup tags differ" in load(project, other).out
    copy_rows(project, other)
    assert "id = '0'" in other.run("keys", "reencrypt", "pii", "--copies", expect=3).out
    other.run("keys", "retire", "pii", 2, expect=3)
