"""Columns that have a `type`, and never had a legacy column."""

import pytest

from aegis_migrate.integrations import Client
from day_two.helpers import apply, born, found
from guard.helpers import outcome, problems
from support.project import create_player, legacy_plaintext

SET_PIN = "UPDATE player SET pin_aegis = aegis_encrypt(%s, 'pin') WHERE id = %s"


@pytest.fixture(autouse=True)
def player(project):
    create_player(project.db, 5)


def test_it_behaves_as_a_column_of_its_type(project):
    db = project.db
    project.write(born(lookup="caseless", unique=True))
    plan = project.run("plan", "--json").json
    assert (len(plan["changes"]), plan["next"]) == (1, "aegis-migrate apply")
    assert project.status()["next_command"] == "aegis-migrate apply"
    before = project.dump()
    assert "ADD COLUMN" in project.run("apply", "--dry-run").out
    assert project.dump() == before
    assert project.run("run", "--yes", expect=3)

    apply(project, born(lookup="caseless", unique=True))
    writes = [("Abc", 1), ("aBC", 2), ("too long!", 3)]
    assert [outcome(db.conn, SET_PIN, each) for each in writes] == [None, "23505", "22001"]
    assert found(db, "ABC", "pin") == [1]
    assert db.one("SELECT p.pin_plain FROM player p WHERE id = 1") == "Abc"
    status = project.status()
    assert (status["phase"], status["next_command"]) == (5, None)
    assert project.run("verify", "--json").json["rows"] == 1
    project.run("rollback", "--yes", expect=3)
    project.run("plan")


def test_the_keys_commands_cover_it(project):
    apply(project, born())
    project.db.conn.execute(SET_PIN, ("1234", 1))
    project.run("keys", "rotate", "pin")
    project.run("keys", "retire", "pin", 1, expect=3)
    project.run("keys", "reencrypt", "pin")
    project.run("keys", "retire", "pin", 1)
    assert project.db.one("SELECT p.pin_plain FROM player p WHERE id = 1") == "1234"
    (key,) = project.run("keys", "list", "--json").json["keys"]
    assert key["columns"] == ["public.player.pin_aegis"]


@pytest.mark.parametrize("phase", [0, 2, 5])
def test_no_phase_of_the_migration_beside_it_touches_it(project, phase):
    db, clerk = project.db, project.db.create_role()
    if phase:
        project.to(phase)
    apply(project, {}, born(key="pii", roles=[clerk]))
    assert project.status()["phase"] == phase
    db.conn.execute("UPDATE player SET pin_aegis = aegis_encrypt('1234', 'pii')")
    project.to(5)
    project.back_to(0)
    assert legacy_plaintext(db, 1) == "secret 1"
    db.conn.execute(f"GRANT SELECT ON player TO {clerk}")
    assert outcome(db.connect(clerk), "SELECT DISTINCT p.pin_plain FROM player p") == [("1234",)]
    assert not problems(project)


def test_in_application_mode(project):
    apply(project, born(lookup="exact", unique=True), dual_write="application")
    with Client.from_playbook(project.playbook, project.db.dsn) as client:
        assert client.flags().reads == "aegis"
        update = "UPDATE player SET pin_aegis = %s WHERE id = %s"
        writes = [(client.encrypt("1", "pin"), 1), (client.encrypt("1", "pin"), 2), (b"clear", 3)]
    assert [outcome(project.db.conn, update, each) for each in writes] == [None, "23505", "23514"]
    assert not project.db.one("SELECT true FROM pg_extension WHERE extname = 'pg_aegis'")


def test_a_column_that_was_made_by_hand_is_taken_over(project):
    db = project.db
    for key in ("pin", "other"):
        project.run("keys", "create", key, "--lookup", "exact")
    db.conn.execute(
        """CREATE EXTENSION pg_aegis; ALTER TABLE player ADD pin_aegis bytea;
        CREATE UNIQUE INDEX ON player (substr(pin_aegis, 6, 16));
        UPDATE player SET pin_aegis = aegis_encrypt(repeat('1', 2 * id::int), 'pin')"""
    )
    column = born(lookup="exact", unique=True)
    assert apply(project, column | {"key": "other"}, expect=3).refused_by == {"other-key"}
    for _ in range(2):
        assert "id = '5'" in apply(project, column, expect=3).text  # it has ten characters
    db.conn.execute(SET_PIN, ("2", 5))
    apply(project, column)
    assert db.one("SELECT count(*) FROM pg_index WHERE indrelid = 'player'::regclass") == 2
    assert found(db, "1111", "pin") == [2]


@pytest.mark.parametrize(
    ("column", "code"),
    [
        (born(type="varchar(8); DROP TABLE player"), 2),
        (born(type="nonesuch"), 2),
        (born(type="text NOT NULL"), 2),
        (born(type="record"), 2),
        (born() | {"legacy.form": "plain"}, 2),
        (born(type="player"), 3),
        (born("note"), 3),
        (born(type="jsonb", lookup="exact"), 3),
        (born(lookup="exact", unique=["nonesuch"]), 3),
        (born(roles=["nonesuch"]), 3),
    ],
)
def test_what_cannot_be_made_is_refused_and_changes_nothing(project, column, code):
    before = project.dump()
    apply(project, column, expect=code)
    assert project.dump() == before


def test_it_is_never_dropped_and_is_forgotten_once_its_owner_drops_it(project):
    apply(project, born(), born("code"))
    for edit in (born("code", "text"), born("code", key="new"), born("code", reader="other")):
        apply(project, born(), edit, expect=3)
    remedy = apply(project, born(), expect=3).err.split("run: ")[1].split(";")[0]
    project.db.conn.execute(remedy)
    apply(project, born())
    assert project.db.one("SELECT count(*) FROM aegis.keys WHERE format = 130") == 1
    apply(project, born(), born("code", "date"))


def test_missing_objects_are_put_back(project):
    db, column = project.db, born(lookup="exact", unique=True)
    apply(project, column)
    whole = project.schema()
    index = db.one("SELECT oid::regclass::text FROM pg_class WHERE relname ~ '_lookup$'")
    db.conn.execute(
        f"""DROP FUNCTION pin_is; DROP INDEX {index}; DROP TRIGGER "~aegis-guard_pin" ON player"""
    )
    assert set(problems(project)) == {"drift", "guard"}
    apply(project, column)
    assert project.schema() == whole
