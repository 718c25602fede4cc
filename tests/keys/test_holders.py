"""`keys retire` finds a version's values wherever they are, and its remedies move them."""

import re

import pytest

from keys.helpers import printed, retired, rotate, versions_in
from support.project import create_player

REENCRYPT, RETIRE = ("keys", "reencrypt", "pii"), ("keys", "retire", "pii", 1)


@pytest.fixture
def by_hand(project):
    """A column as docs/sql.md makes one, in a database with no migration."""
    project.run("keys", "create", "pii", "--lookup", "caseless")
    project.db.conn.execute(
        """CREATE EXTENSION pg_aegis; CREATE TABLE subscriber (email bytea);
        CREATE UNIQUE INDEX ON subscriber (substr(email, 6, 16));
        INSERT INTO subscriber VALUES (aegis_encrypt('Alice@example.com', 'pii'))"""
    )
    return project


def held(result):
    return {
        place: int(count) for count, place in re.findall(r"(\d+) values? in (.*)\.", result.err)
    }


def test_a_column_that_was_made_by_hand(by_hand):
    db = by_hand.db
    rotate(by_hand)
    assert held(by_hand.run(*RETIRE, expect=3)) == {"public.subscriber.email": 1}
    refusal = by_hand.run(*REENCRYPT, expect=3)
    assert "keys retire" not in refusal.text
    assert "keys retire pii 1" in by_hand.run(*printed(refusal, "keys reencrypt")).out
    by_hand.run(*RETIRE)
    assert db.one("SELECT aegis_decrypt(email, 'pii') FROM subscriber") == "Alice@example.com"
    create_player(db, 2)
    by_hand.write({"lookup": "caseless"}).to(3)
    assert versions_in(db) == {2: 2}


def test_a_database_that_a_framework_made(project):
    project.run("keys", "create", "pii")
    project.db.conn.execute(
        """CREATE EXTENSION pg_aegis;
        CREATE TABLE player AS SELECT 1 AS id, aegis_encrypt('x', 'pii') AS pii_aegis"""
    )
    rotate(project)
    project.run(*REENCRYPT)
    project.run(*RETIRE)
    assert versions_in(project.db) == {2: 1}


def test_every_kind_of_holder_is_found_and_other_bytes_are_not(by_hand):
    db = by_hand.db
    db.conn.execute(
        """CREATE DOMAIN blob AS bytea; CREATE DOMAIN secret AS blob;
        CREATE TABLE "Odd one" AS SELECT email::secret AS "a b", email AS c FROM subscriber;
        CREATE TABLE parted (v bytea, g bytea GENERATED ALWAYS AS (v) STORED, n int)
            PARTITION BY LIST (n);
        CREATE TABLE part PARTITION OF parted DEFAULT;
        INSERT INTO parted (v) TABLE subscriber;
        CREATE TABLE parent (v bytea); CREATE TABLE child (w bytea) INHERITS (parent);
        INSERT INTO child SELECT email, email FROM subscriber;
        CREATE TABLE nested AS SELECT ARRAY[NULL, email::secret] AS a, ARRAY[s] AS r
            FROM subscriber s;
        CREATE MATERIALIZED VIEW seen AS TABLE subscriber;
        CREATE MATERIALIZED VIEW unfilled AS TABLE subscriber WITH NO DATA;
        CREATE TABLE noise AS SELECT unnest(ARRAY[substr(email, 1, 68), set_byte(email, 0, 2),
            set_byte(email, 4, 255 - get_byte(email, 4)), '', NULL]) FROM subscriber"""
    )
    rotate(by_hand)
    updated = ['"Odd one"."a b"', '"Odd one".c', "parted.v", "parted.g", "child.v", "child.w"]
    left = ["nested.a", "nested.r", "seen.email"]
    places = [*updated, "subscriber.email", *left]
    assert held(by_hand.run(*RETIRE, expect=3)) == {f"public.{each}": 1 for each in places}
    refusal = by_hand.run(*REENCRYPT, "--copies", expect=3)
    assert held(refusal) == {f"public.{each}": 1 for each in left}
    db.conn.execute(re.search("`(REFRESH.*)`", refusal.err)[1])
    by_hand.run(*RETIRE, "--leave", "public.nested", "--yes")
    assert db.one("""SELECT aegis_decrypt("a b", 'pii') FROM "Odd one" """) == "Alice@example.com"


def test_the_owner_searches_past_forced_row_security_with_the_bypass(project):
    db, owner = project.db, project.db.create_role()
    db.conn.execute(
        f"""GRANT CREATE ON SCHEMA public TO {owner};
        GRANT CREATE ON DATABASE {db.conn.info.dbname} TO {owner}"""
    )
    project.env["AEGIS_MIGRATE_DSN"] = db.dsn_as(owner)
    project.run("keys", "create", "pii")
    db.conn.execute(
        f"""CREATE EXTENSION pg_aegis; CREATE TABLE t AS SELECT aegis_encrypt('x', 'pii') AS v;
        ALTER TABLE t OWNER TO {owner}, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY"""
    )
    rotate(project)
    assert "could not be searched" in project.run(*RETIRE, expect=3).err
    project.write(backfill={"bypass": "owner"})
    assert held(project.run(*RETIRE, expect=3)) == {"public.t.v": 1}
    project.run(*REENCRYPT, "--copies")
    project.run(*RETIRE)
    assert db.one("SELECT count(*) FROM pg_policy") == 0


def test_what_cannot_be_searched_counts_until_it_is_left(by_hand):
    db, role = by_hand.db, by_hand.db.create_role()
    rotate(by_hand)
    db.conn.execute(
        f"""TRUNCATE subscriber; CREATE TABLE closed (v bytea); CREATE TABLE unrelated (v text);
        CREATE SCHEMA hidden; CREATE TABLE hidden.t (v bytea);
        CREATE FOREIGN DATA WRAPPER nothing; CREATE SERVER nowhere FOREIGN DATA WRAPPER nothing;
        CREATE TABLE parted (n int, v bytea) PARTITION BY LIST (n);
        CREATE TABLE near PARTITION OF parted DEFAULT;
        CREATE FOREIGN TABLE far PARTITION OF parted FOR VALUES IN (1) SERVER nowhere;
        GRANT ALL ON subscriber, near, aegis.keys TO {role};
        GRANT ALL ON ALL TABLES IN SCHEMA aegis_migrate TO {role};
        ALTER TABLE subscriber ENABLE ROW LEVEL SECURITY"""
    )
    by_hand.env["AEGIS_MIGRATE_DSN"] = db.dsn_as(role)
    tables = ["hidden.t", "public.closed", "public.far", "public.subscriber"]
    for command in (REENCRYPT, RETIRE):
        assert re.findall("`--leave (.*?)`", by_hand.run(*command, expect=3).err) == tables
    leave = [f"--leave={table}" for table in tables]
    by_hand.run(*RETIRE, *leave[1:], "--yes", expect=3)
    assert retired(db) == []
    by_hand.run(*RETIRE, *leave, "--yes")
    assert retired(db) == [1]
