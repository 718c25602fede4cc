"""A table with INHERITS children moves together with them."""

import re
import subprocess

import psycopg
import pytest

from aegis_migrate.migration import proof
from support.ledger import PASSPHRASE
from support.project import create_player, legacy_plaintext, new_plaintext, write_legacy

INSERT = f"INSERT INTO {{}} (id, pii) VALUES (%s, pgp_sym_encrypt(%s, '{PASSPHRASE}'))"


@pytest.fixture
def family(project):
    """Row 1 is in the parent. Rows 2 to 4 are in a child, a grandchild and an adopted table."""
    db = project.db
    create_player(db, 1)
    db.conn.execute(
        """CREATE TABLE child (extra int) INHERITS (player);
        CREATE TABLE grandchild () INHERITS (child);
        CREATE TABLE adopted (pii bytea, note text, id bigint NOT NULL);
        ALTER TABLE adopted INHERIT player"""
    )
    for id, table in enumerate(["child", "grandchild", "adopted"], start=2):
        db.conn.execute(INSERT.format(table), (id, f"secret {id}"))
    return project


@pytest.mark.parametrize("mode", ["trigger", "application"])
def test_every_child_goes_through_five_phases_and_back(family, mode, monkeypatch):
    monkeypatch.setattr(proof, "APPLICATION_GRACE_SECONDS", 0.01)
    db = family.db
    family.write(dual_write=mode).to(3)
    write_legacy(db.conn, 3, "changed")
    if mode == "trigger":
        db.conn.execute("UPDATE adopted SET pii_aegis = aegis_encrypt('new', 'pii')")
        assert (new_plaintext(db, 3), legacy_plaintext(db, 4)) == ("changed", "new")
        assert db.one("SELECT g.pii_plain FROM grandchild g") == "changed"
    family.run("backfill")
    family.to(5)
    left = "SELECT count(*) FROM pg_attribute WHERE attname = %s"
    assert db.one(left, ("pii",)) == 0
    family.back_to(0)
    assert [legacy_plaintext(db, id) for id in (1, 2, 3)] == ["secret 1", "secret 2", "changed"]
    assert (
        db.one(left, ("pii_aegis",))
        == db.one("SELECT count(*) FROM pg_trigger WHERE tgname ~ '^~'")
        == 0
    )


@pytest.mark.parametrize("mode", ["trigger", "application"])
def test_a_child_that_is_added_mid_way_refuses_writes_until_it_is_repaired(project, mode):
    db, role = project.db, project.db.create_role()
    create_player(db, 1)
    db.conn.execute("ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC")
    project.write(dual_write=mode).to(4)
    db.conn.execute(f"""CREATE TABLE late () INHERITS (player);
        CREATE TABLE copy (LIKE player INCLUDING ALL); INSERT INTO copy TABLE player;
        CREATE TABLE adopted (LIKE player INCLUDING CONSTRAINTS);
        ALTER TABLE adopted INHERIT late; GRANT ALL ON player, late, adopted TO {role}""")
    writes = [
        f"INSERT INTO {table} (id, {name}) SELECT 2, {name} FROM ONLY player"
        for table in ("late", "adopted")
        for name in ("pii", "pii_aegis")
    ]
    for write in writes:
        with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="doctor --repair"):
            db.connect(role).execute(write)
    assert project.refusal("drop", "--yes") == {"drift"}
    project.run("doctor", "--repair", expect=None)
    for write in writes[::2]:
        db.connect(role).execute(write)
    project.back_to(0)
    opened = "SELECT array_agg(pgp_sym_decrypt(pii, %s)) FROM player"
    assert db.one(opened, (PASSPHRASE,)) == ["secret 1"] * 3
    assert db.one("SELECT count(*) FROM pg_constraint WHERE conname ~ '^aegis_pii'") == 0


@pytest.mark.slow
def test_a_repair_keeps_a_value_that_only_an_adopted_childs_new_column_has(family, make_db):
    db = family.db
    family.to(3)
    db.conn.execute("""CREATE TABLE late (LIKE player INCLUDING CONSTRAINTS);
        INSERT INTO late (id, pii_aegis) VALUES (6, aegis_encrypt('new', 'pii'));
        ALTER TABLE late INHERIT player""")
    family.run("doctor", "--repair")
    said = " ".join(family.run("verify", "--repair", "--yes", expect=3).text.split())
    keep = re.search(r"To keep it, (SET .*?'key'\)), with", said)[1]
    keep = keep.replace("col", "pii_aegis").replace("'key'", "'pii'")
    db.conn.execute(f"UPDATE player {keep} WHERE id = 6")
    family.run("verify")
    assert legacy_plaintext(db, 6) == "new"

    restored = make_db(server=db.server)
    psql = [db.server.bin("psql"), "-qv", "ON_ERROR_STOP=1", "--dbname", restored.dsn]
    subprocess.run(psql, input=family.dump(), text=True, check=True, capture_output=True)
    assert restored.one("SELECT count(pii_aegis) FROM player") == 5


def test_init_lists_the_parent_alone_and_a_second_parent_is_refused(family):
    db = family.db
    family.run("init", "-p", "found.toml", expect=None)
    assert (family.folder / "found.toml").read_text().count("[[columns]]") == 1
    assert "Name player" in family.write({"table": "child"}).run("plan", expect=3).text
    db.conn.execute("CREATE TABLE other (pii bytea); ALTER TABLE adopted INHERIT other")
    assert "make other a child of public.player" in family.write().run("plan", expect=3).text
    db.conn.execute(
        "ALTER TABLE other ADD id bigint NOT NULL, ADD note text; ALTER TABLE other INHERIT player"
    )
    family.to(5)


def test_a_reported_row_is_not_mistaken_for_another_childs(family):
    db = family.db
    db.conn.execute(
        """ALTER TABLE child ADD PRIMARY KEY (id);
        INSERT INTO child (id, pii) VALUES (1, 'junk')"""
    )
    family.to(2)
    family.run("backfill", expect=None)
    clause = "id = '1' AND tableoid = 'public.child'::regclass"
    for command in ("rejects", "verify"):
        assert clause in family.run(command, expect=None).text
    assert db.one(f"SELECT array_agg(pii) FROM player WHERE {clause}") == [b"junk"]
