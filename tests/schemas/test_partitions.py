"""Partitioned tables: any layout, rows that move, and partitions that come and go."""

import pytest

from schemas.helpers import BLOCKED, assert_says, decrypted, encrypted
from support import wait_until

VALUE = encrypted("'secret ' || n")


@pytest.fixture
def db(db):
    db.conn.execute(f"""
        CREATE TABLE player (id int, region int, pii bytea NOT NULL, PRIMARY KEY (id, region))
            PARTITION BY LIST (region);
        CREATE TABLE plain PARTITION OF player FOR VALUES IN (0);
        CREATE SCHEMA archive;
        CREATE TABLE archive.shuffled
            (gone int, pii bytea NOT NULL, region int NOT NULL, id int NOT NULL);
        ALTER TABLE archive.shuffled DROP gone;
        ALTER TABLE player ATTACH PARTITION archive.shuffled FOR VALUES IN (1);
        CREATE TABLE nested PARTITION OF player FOR VALUES IN (2) PARTITION BY HASH (id);
        CREATE TABLE nested_0 PARTITION OF nested FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE nested_1 PARTITION OF nested FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        INSERT INTO player SELECT n, n % 3, {VALUE} FROM generate_series(1, 300) n""")
    return db


def whole_rows(db, plaintext):
    return db.one(f"SELECT count(*) FROM player p WHERE {plaintext} = 'secret ' || id")


def test_rows_move_between_partitions_of_any_layout_during_the_back_fill(project, db):
    project.write(backfill={"batch_rows": 10, "max_rows_per_second": 300})
    project.to(2)
    db.conn.execute("CREATE TABLE later PARTITION OF player DEFAULT")
    backfill = project.start("backfill")
    wait_until(lambda: db.one("SELECT count(pii_aegis) FROM player"), "the first batch")
    for n in range(1, 301, 2):
        db.conn.execute("UPDATE player SET region = (region + 1) %% 4 WHERE id = %s", (n,))
    backfill.finish()
    project.write()
    db.conn.execute(
        "INSERT INTO player (id, region, pii_aegis) VALUES (0, 1, aegis_encrypt('secret 0', 'pii'))"
    )
    assert whole_rows(db, decrypted("pii")) == 301
    project.to(5)
    assert whole_rows(db, "p.pii_plain") == 301
    project.back_to(0)
    assert whole_rows(db, decrypted("pii")) == 301


def test_a_partition_changed_while_detached_is_verified_again_before_the_drop(project, db):
    project.to(4)
    db.conn.execute(f"""
        ALTER TABLE player DETACH PARTITION plain;
        UPDATE plain SET pii = {encrypted("'changed'")} WHERE id = 3;
        ALTER TABLE player ATTACH PARTITION plain FOR VALUES IN (0)""")
    refusal = project.run("drop", "--yes", expect=BLOCKED)
    assert_says(refusal, "id = '3' AND region = '0': the two plaintexts differ", "verify --repair")
    project.run("verify", "--repair", "--yes")
    project.run("drop", "--yes")
    assert db.one("SELECT p.pii_plain FROM player p WHERE id = 3") == "changed"
    assert whole_rows(db, "p.pii_plain") == 299


def test_a_trigger_of_one_partition_is_named_with_that_partition(project, db):
    db.conn.execute("""
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''fired''; END';
        CREATE TRIGGER own AFTER UPDATE ON nested_1 FOR EACH ROW EXECUTE FUNCTION refuse();
        CREATE TRIGGER never AFTER UPDATE ON player EXECUTE FUNCTION refuse();
        ALTER TABLE nested_1 ENABLE ALWAYS TRIGGER own;
        ALTER TABLE player ENABLE ALWAYS TRIGGER never""")
    refusal = project.run("add-columns", expect=BLOCKED)
    assert_says(refusal, "ALTER TABLE nested_1 ENABLE TRIGGER own;")
    assert "never" not in refusal.text
