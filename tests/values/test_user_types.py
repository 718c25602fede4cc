"""Enums and domains: they can be altered during a migration, and a rebuild brings them back."""

import re

import psycopg
import pytest

from aegis_migrate.migration import proof
from schemas.helpers import BLOCKED, assert_says, column
from support.project import create_player, write_past_trigger

PLAIN = {"legacy.form": "plain", "legacy.secret": None}
RENAME = "ALTER TYPE mood RENAME VALUE '{}' TO '{}';"
# Each column holds the label 'sad' in row 1, at another depth.
MOODS = {
    "bare": ("mood", "'{}'"),
    "in_domain": ("feeling", "'{}'"),
    "in_array": ("feeling[]", "'{{{}}}'"),
    "in_range": ("moods", "'[{0},{0}]'"),
    "in_row": ("pair[]", "'{{\"({},1)\"}}'"),
}
LARGE_TABLE = """CREATE DOMAIN digits AS varchar(9)
        CONSTRAINT "only 0-9" CHECK (VALUE ~ '^[0-9]+$');
    COMMENT ON CONSTRAINT "only 0-9" ON DOMAIN digits IS 'it''s a PIN';
    CREATE DOMAIN pin AS digits CHECK (VALUE <> '0');
    CREATE TABLE player (filler char(900), pii pin COLLATE "C") WITH (fillfactor = 10);
    INSERT INTO player SELECT '', n::text FROM generate_series(1, 100) n"""
FILE = "SELECT pg_relation_filenode('player')"


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(proof, "APPLICATION_GRACE_SECONDS", 0.01)


def create_moods(project, *names, **options):
    columns = ", ".join(f"{name} {MOODS[name][0]}" for name in names)
    project.db.conn.execute(f"""CREATE TYPE mood AS ENUM ('sad', 'glad');
        CREATE DOMAIN feeling AS mood; CREATE TYPE moods AS RANGE (subtype = mood);
        CREATE TYPE pair AS (m mood, n int);
        CREATE TABLE player (id int PRIMARY KEY, {columns})""")
    for id, label in enumerate(["sad", "glad"], start=1):
        values = ", ".join(MOODS[name][1].format(label) for name in names)
        project.db.conn.execute(f"INSERT INTO player VALUES ({id}, {values})")
    return project.write(*(PLAIN | {"column": name} for name in names), **options)


def failed(project):
    listed = project.run("verify", "--json", expect=BLOCKED).json["failed"]
    return {(each["column"].rpartition(".")[2], each["row"]) for each in listed}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("bare", RENAME.format("sad", "blue")),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("in_array", RENAME.format("sad", "blue")),
                ("in_row", "ALTER TYPE pair DROP ATTRIBUTE n"),
                (
                    "in_range",
                    "".join(
                        RENAME.format(*pair)
                        for pair in [("sad", "x"), ("glad", "sad"), ("x", "glad")]
                    ),
                ),
            ]
        ),
    ],
)
def test_drop_verifies_again_after_the_type_is_altered(project, name, change):
    db = project.db
    create_moods(project, name).to(4)
    db.conn.execute(change)
    expected = column(db, f"SELECT {name}::text FROM player ORDER BY id")
    assert project.refusal("drop", "--yes") == {"verify"}
    project.run("verify", "--repair", "--yes")
    project.run("drop", "--yes")
    assert column(db, f"SELECT p.{name}_plain::text FROM player p ORDER BY id") == expected


@pytest.mark.slow
def test_a_value_that_a_later_check_refuses_holds_off_the_drop(project):
    db = project.db
    create_moods(project, "in_domain").to(4)
    db.conn.execute("ALTER DOMAIN feeling ADD CHECK (VALUE <> 'sad') NOT VALID")
    assert_says(project.run("drop", "--yes", expect=BLOCKED), "in_domain, id = '1'")
    db.conn.execute("""UPDATE player SET in_domain_aegis = aegis_encrypt('glad', 'pii')
        WHERE aegis_decrypt(in_domain_aegis, 'pii') = 'sad'""")
    project.run("drop", "--yes")
    db.conn.execute("ALTER DOMAIN feeling SET NOT NULL")
    assert_says(project.run("verify", expect=BLOCKED), "has come to refuse NULL")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["trigger", "application"])
def test_after_the_drop_verify_lists_what_the_type_refuses(project, mode):
    db = project.db
    create_moods(project, *MOODS, dual_write=mode).to(5)
    db.conn.execute(RENAME.format("sad", "blue"))
    assert failed(project) == {(name, "id = '1'") for name in MOODS}
    db.conn.execute(RENAME.format("blue", "sad"))
    project.run("verify")
    db.conn.execute("ALTER TYPE feeling RENAME TO other")
    project.run("verify", expect=BLOCKED if mode == "trigger" else 0)
    assert_says(project.run("rollback", "--yes", expect=BLOCKED), "Give it its name back")


def test_after_the_drop_verify_lists_bytes_that_are_no_text(project):
    create_player(project.db, 4)
    project.to(5)
    for id, value in enumerate([b"\xff", b"a\0", "é".encode()], start=1):
        seal = "pii_aegis = aegis_encrypt_bytea(%s, 'pii') WHERE id = %s"
        write_past_trigger(project.db, seal, (value, id))
    assert failed(project) == {("pii", "id = '1'"), ("pii", "id = '2'")}


def assert_checks_hold(db):
    for value in ("x", "0"):
        with pytest.raises(psycopg.errors.CheckViolation):
            db.conn.execute("UPDATE player SET pii = %s", (value,))
    assert db.one("SELECT sum(pii::int) FROM player") == 5050


def test_a_large_table_gets_its_domain_back_with_no_rewrite(project):
    db = project.db
    db.conn.execute(LARGE_TABLE)
    before = project.schema(), db.one(FILE)
    project.write(PLAIN, lock_timeout="5s").to(5)
    project.back_to(0)
    assert (project.schema(), db.one(FILE)) == before
    assert_checks_hold(db)


@pytest.mark.slow
def test_a_domain_that_cannot_be_validated_in_time_still_checks_each_write(project):
    db = project.db
    db.conn.execute(f"{LARGE_TABLE}; CREATE TABLE busy (pii pin)")
    before = project.schema()
    project.write(PLAIN, dual_write="application").to(5)
    writer = db.connect(autocommit=False)
    writer.execute("LOCK busy IN ROW EXCLUSIVE MODE")
    said = project.back_to(0).text
    writer.commit()
    assert_checks_hold(db)
    for statement in re.findall(r"ALTER DOMAIN .*?;", " ".join(said.split())):
        db.conn.execute(statement)
    assert project.schema() == before


@pytest.mark.slow
def test_a_domain_that_cannot_come_back_is_kept_in_force_and_wedges_nothing(project):
    db = project.db
    db.conn.execute(LARGE_TABLE)
    file = db.one(FILE)
    project.write(PLAIN).to(5)
    db.conn.execute("ALTER DOMAIN pin SET DEFAULT '1'")
    assert_says(project.back_to(4), "base type of public.pin")
    assert_checks_hold(db)
    assert db.one("SELECT sum(p.pii_plain::int) FROM player p") == 5050
    project.run("drop", "--yes")
    db.conn.execute("ALTER DOMAIN pin DROP DEFAULT")
    project.back_to(0)
    assert db.one("SELECT pg_typeof(pii)::text FROM player") == "pin"
    assert db.one(FILE) == file
