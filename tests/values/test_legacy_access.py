"""The legacy secret on the server gives nobody more than their grants do."""

import psycopg
import pytest

from schemas.helpers import BLOCKED, column, encrypted
from support.ledger import PASSPHRASE
from support.project import create_player

KEY = f"'{PASSPHRASE}'"
RAW = {"legacy.form": "raw"}


@pytest.fixture
def project(project):
    project.always_accepted = []
    return project


def risks(project):
    found = project.run("plan", "--json", expect=None).json["findings"]
    return {each["name"] for each in found if each["severity"] == "risk"}


def test_another_column_under_the_same_secret_blocks(project, db):
    create_player(db, 3)
    app, support = db.create_role(), db.create_role()
    db.conn.execute(f"""CREATE SCHEMA hr; CREATE TABLE hr.other AS
        SELECT {encrypted("'a'", "another")} AS pii, sha256('a') AS hash""")
    assert risks(project.write({"roles": [app]})) == set()

    db.conn.execute(f"""CREATE TABLE hr.staff AS SELECT armor({encrypted("'a'")}) AS pii""")
    assert risks(project) == {"shared-secret"}
    staff = {"table": "hr.staff", "key": "staff", "roles": [app], "legacy.storage": "armor"}
    assert risks(project.write({"roles": [app]}, staff)) == set()
    assert risks(project.write({"roles": [app, support]}, staff)) == {"shared-secret"}
    project.write({"roles": []}).to(1)
    project.write({"roles": [app]}).run("dual-write", expect=BLOCKED)


def test_a_grant_by_command_has_the_risks_of_one_by_playbook(project, db):
    create_player(db, 3)
    app, anon = db.create_role(), db.create_role("anon")
    project.write().to(1)
    create_player(db, 3, table="staff")
    assert "public.staff.pii" in project.run("keys", "grant", "pii", app, expect=BLOCKED).text
    project.write(accept=["shared-secret:public.player.pii"]).run("keys", "grant", "pii", app)
    for command in (("grant", "pii", anon), ("create", "other", "--role", anon)):
        assert project.refusal("keys", *command) == {"open-role"}
    assert anon not in project.run("keys", "list").text


def test_another_raw_column_under_the_same_key_blocks(project, db):
    values = "SELECT encrypt(('secret ' || n)::bytea, {}, 'aes') pii FROM generate_series(1, 9) n"
    db.conn.execute(f"CREATE TABLE player AS {values.format(KEY)}")
    db.conn.execute(f"""CREATE TABLE other AS {values.format("'another'")}""")
    assert risks(project.write(RAW | {"roles": [db.create_role()]})) == set()
    db.conn.execute(f"CREATE TABLE staff AS {values.format(KEY)}")
    assert risks(project) == {"shared-secret"}


@pytest.mark.slow
def test_after_the_drop_the_secret_opens_nothing(project, db):
    create_player(db, 3)
    app = db.create_role()
    db.conn.execute(f"GRANT SELECT ON player TO {app}")
    call = f"""SELECT aegis_legacy_decrypt({encrypted("'a'")}, 'legacy:public.player.pii')"""
    project.write({"roles": [app]}).to(5)
    with db.connect(app) as conn:
        with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
            conn.execute(call)
        project.back_to(3)
        read = conn.execute("SELECT p.pii_plain FROM player p WHERE id = 1")
        assert read.fetchone() == ("secret 1",)


@pytest.mark.slow
def test_a_writer_without_the_key_learns_nothing_of_a_raw_values_padding(project, db):
    def value(text):
        return f"encrypt('{text}', {KEY}, 'aes')"

    app, intake = db.create_role(), db.create_role()
    db.conn.execute(f"""CREATE TABLE player AS SELECT 0 AS id, {value("a")} AS pii;
        GRANT ALL ON player TO {app}, {intake}""")
    assert risks(project.write(RAW | {"roles": [app]})) == {"padding-oracle"}
    assert risks(project.write(RAW | {"roles": [app, intake]})) == set()
    db.conn.execute(f"REVOKE INSERT, UPDATE ON player FROM {intake}")
    project.write(RAW | {"roles": [app]})

    def seen_by_writer(stored):
        with db.connect(intake) as conn, conn.transaction(force_rollback=True):
            said = []
            conn.add_notice_handler(lambda each: said.append(each.message_primary))
            seen = "length(pii_aegis), substr(pii_aegis, 1, 5)"
            insert = f"INSERT INTO player VALUES (1, {stored}) RETURNING {seen}"
            return conn.execute(insert).fetchone(), said

    for phase in (2, 3):
        project.to(phase)
        db.conn.execute(f"GRANT INSERT ON player TO {intake}")  # after every check
        assert seen_by_writer(value("b")) == seen_by_writer("sha256('crafted')")
        with db.connect(intake) as conn:
            conn.execute(f"INSERT INTO player VALUES ({phase}, {value('b')})")
        db.conn.execute(f"REVOKE INSERT ON player FROM {intake}")

    db.conn.execute(f"GRANT INSERT ON player TO {intake}")
    project.write(RAW | {"roles": [app]}, accept=["padding-oracle"]).run("backfill")
    with db.connect(intake) as conn:
        conn.execute(f"INSERT INTO player VALUES (4, {value('c')})")
    sealed = "SELECT aegis_decrypt(pii_aegis, 'pii') FROM player ORDER BY id"
    assert column(db, sealed) == ["a", "b", "b", "c"]
