"""SQL that uses a plain column without naming it: by its position, or in a whole row."""

import re

import pytest

from schemas.helpers import BLOCKED, assert_says, column, rows

TABLE = """CREATE TABLE t (id int PRIMARY KEY, ssn text, note text);
    INSERT INTO t (id, ssn) VALUES (1, '111-11-1111'), (2, '222-22-2222'), (3, '333-33-3333')"""
SSN = {"table": "t", "column": "ssn", "legacy.form": "plain", "legacy.secret": None}
INSERT = "INSERT INTO t VALUES ({}, '123-45-6789', NULL)"


@pytest.fixture
def project(project):
    project.db.conn.execute(TABLE)
    project.db.track_statements()
    return project.write(SSN)


def blocking(project):
    found = project.run("plan", "--json", expect=None).json["findings"]
    return {each["name"] for each in found if each["severity"] in ("risk", "blocker")}


def clear_entries(db, refusal):
    for number in re.findall(r"queryid (-?\d+)", refusal.text):
        db.conn.execute(f"SELECT pg_stat_statements_reset(0, 0, {number})")


@pytest.mark.slow
def test_an_insert_by_position_blocks_the_drop_unless_it_is_a_seed(project, db):
    db.conn.execute("INSERT INTO t VALUES (4)")
    db.conn.execute("INSERT INTO t VALUES (5)")
    db.conn.execute(INSERT.format(6))
    assert blocking(project) == set()
    if db.conn.info.server_version >= 170000:  # which records when it first ran
        assert blocking(project.write(SSN, quiet="1h")) == {"positional-sql"}
    db.conn.execute(INSERT.format(7))
    assert blocking(project.write(SSN)) == {"positional-sql"}
    project.to(4)
    clear_entries(db, project.run("drop", "--yes", expect=BLOCKED))
    assert blocking(project) == set()
    assert column(db, "SELECT ssn FROM t WHERE id = 7") == ["123-45-6789"]


@pytest.mark.slow
@pytest.mark.parametrize("values, rebuilt", [("NULL, NULL", False), ("NULL", True)])
def test_a_rollback_that_would_swap_an_inserts_values_is_refused(project, db, values, rebuilt):
    project.to(5)
    for number in (7, 8):
        db.conn.execute(f"INSERT INTO t VALUES ({number}, {values})")
    if rebuilt:
        assert_says(project.back_to(4), "last in its table")
    refusal = project.run("rollback", "--to", 0, "--yes", expect=BLOCKED)
    assert "positional-sql" in refusal.refused_by
    assert project.status()["phase"] == (4 if rebuilt else 5)
    clear_entries(db, refusal)
    project.back_to(0)
    assert rows(db, "SELECT * FROM t WHERE id = 1") == [(1, None, "111-11-1111")]


def archiving(*statements):
    return f"""CREATE OR REPLACE FUNCTION archive() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN {"; ".join(statements)}; RETURN OLD; END $$;
        CREATE OR REPLACE TRIGGER archive AFTER DELETE ON t
        FOR EACH ROW EXECUTE FUNCTION archive()"""


def columns_left(project):
    found = project.run("leftovers", "--json", expect=BLOCKED).json["left"]
    return {each["name"].removeprefix("public.") for each in found if each["kind"] == "column"}


@pytest.mark.slow
def test_an_archive_keeps_getting_the_value_and_its_plaintext_is_a_leftover(project, db):
    whole = [
        "INSERT INTO t_archive SELECT (jsonb_populate_record(NULL::t_archive, to_jsonb(OLD))).*",
        "INSERT INTO log VALUES (to_jsonb(OLD))",
    ]
    db.conn.execute(f"""CREATE TABLE t_archive (at date, LIKE t); CREATE TABLE log (entry jsonb);
        CREATE TABLE gone (social text);
        {archiving(*whole, "INSERT INTO gone VALUES (OLD.ssn)")}; DELETE FROM t WHERE id = 1""")
    assert blocking(project) == {"copy-by-name", "dependent", "plaintext-copy"}
    project.write(SSN, accept=["plaintext-copy"]).to(4)
    db.conn.execute(archiving(*whole))
    for rehearse in (["--rehearse"], []):
        assert project.refusal("drop", "--yes", *rehearse) == {"copy-by-name"}
    db.conn.execute("ALTER TABLE t_archive ADD ssn_aegis bytea")
    project.to(5)
    db.conn.execute("DELETE FROM t WHERE id = 2")
    archived = "SELECT coalesce(ssn, aegis_decrypt(ssn_aegis, 'pii')) FROM t_archive ORDER BY id"
    assert column(db, archived) == ["111-11-1111", "222-22-2222"]

    assert columns_left(project) == {"t_archive.ssn", "log.entry", "gone.social"}
    # An earlier release remembered none, and then the trigger still shows two.
    db.conn.execute("UPDATE aegis_migrate.migrations SET notes = notes - 'clear_copies'")
    assert columns_left(project) == {"t_archive.ssn", "log.entry"}
    db.conn.execute("UPDATE t_archive SET ssn = NULL; UPDATE log SET entry = entry - 'ssn'")
    assert columns_left(project) == set()
