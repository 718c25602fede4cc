"""Publications of every shape, each with a real subscriber."""

import re
from contextlib import ExitStack

import pytest
from psycopg.sql import Literal

from schemas.helpers import BLOCKED, column, encrypted
from support import wait_until
from support.project import create_player

STATEMENT = r"(?:BEGIN|COMMIT|(?:ALTER|DROP|CREATE) (?:PUBLICATION|TABLE) [^;]*);"
PARTITIONED = """ALTER TABLE player RENAME TO rest;
    CREATE TABLE player (LIKE rest INCLUDING ALL) PARTITION BY RANGE (id);
    CREATE TABLE "Late Ones" PARTITION OF player FOR VALUES FROM (100) TO (200);
    ALTER TABLE player ATTACH PARTITION rest DEFAULT"""


@pytest.fixture
def subscribe(project, make_db):
    """Publishes `player` as `feed`, and gives another database that follows it."""
    db = project.db
    with ExitStack() as stack:

        def make(publication, prepare="SELECT"):
            other = make_db(server=db.server)
            for each, rows in ((db, 50), (other, 0)):
                create_player(each, rows)
                each.conn.execute(f"CREATE TABLE team (id int PRIMARY KEY, name text); {prepare}")
            db.conn.execute(f"CREATE PUBLICATION feed {publication}")
            # Within one server, CREATE SUBSCRIPTION would wait for itself to make the slot.
            db.conn.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", (db.name,))
            other.conn.execute(
                f"CREATE SUBSCRIPTION {db.name} CONNECTION {Literal(db.dsn).as_string()}"
                " PUBLICATION feed WITH (create_slot = false)"
            )
            stack.callback(other.conn.execute, f"DROP SUBSCRIPTION {db.name}")
            is_copied = "SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel"
            wait_until(lambda: other.one(is_copied), "the copy")
            return other

        yield make


def follow(db, remedy):
    statements = re.findall(STATEMENT, remedy)
    assert statements, remedy
    for statement in statements:
        db.conn.execute(statement)


def blocking(project):
    found = project.run("plan", "--json", expect=None).json["findings"]
    return [(each["name"], each["remedy"]) for each in found if each["blocks"]]


def prepare_subscriber(project, subscriber):
    for name, remedy in blocking(project):
        if name == "publication":
            follow(subscriber if "on every subscriber" in remedy else project.db, remedy)
    project.write(accept=["publication"])


def assert_receives(subscriber, db, columns, where="true"):
    query = f"SELECT ({columns})::text FROM player WHERE {where} ORDER BY id"
    assert db.one(f"SELECT count(*) FROM player WHERE ({columns}) IS NOT NULL") >= 50
    wait_until(lambda: column(subscriber, query) == column(db, query), "the subscriber")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("publication", "prepare", "has_gap"),
    [
        ("FOR TABLE player (id, pii)", "SELECT", True),
        (
            "FOR TABLE team, player (id, pii) WHERE (id > 10) WITH (publish = insert)",
            "SELECT",
            True,
        ),
        ("FOR TABLE player (id, pii) WITH (publish_via_partition_root)", PARTITIONED, True),
        ("FOR TABLES IN SCHEMA public WITH (publish = 'insert, delete')", PARTITIONED, True),
        ("FOR ALL TABLES", "SELECT", False),
    ],
    ids=["list", "filter", "root", "schema", "all"],
)
def test_the_remedies_leave_the_subscriber_with_every_value(
    project, subscribe, publication, prepare, has_gap
):
    db, subscriber = project.db, subscribe(publication, prepare)
    where = "id > 10" if "WHERE" in publication else "true"
    tables = "SELECT (tablename, rowfilter)::text FROM pg_publication_tables ORDER BY 1"
    published = column(db, tables)
    prepare_subscriber(project, subscriber)
    if has_gap:
        refusal = project.run("run", "--to", 3, "--yes", expect=BLOCKED)
        assert project.status()["phase"] == 1
        follow(db, refusal.err.split("Error:")[1])
    project.to(2)
    db.conn.execute(f"INSERT INTO player VALUES (101, '', {encrypted('$$late$$')})")
    project.to(4)
    assert_receives(subscriber, db, "id, pii, pii_aegis", where)
    assert "resend" not in project.run("history").out

    if "(id, pii)" in publication:
        follow(db, project.run("drop", "--yes", expect=BLOCKED).err)
    project.to(5)
    db.conn.execute("UPDATE player SET pii_aegis = aegis_encrypt('again', 'pii') WHERE id = 20")
    assert_receives(subscriber, db, "id, pii_aegis", where)
    assert column(db, tables) == published


@pytest.mark.slow
def test_what_a_changed_publication_left_out_is_sent_again(project, subscribe):
    db, subscriber = project.db, subscribe("FOR TABLE player")
    prepare_subscriber(project, subscriber)
    project.to(2)
    project.write(accept=["publication"], backfill={"max_rows_per_second": 4})
    backfill = project.start("backfill")
    wait_until(lambda: project.status()["rows_done"], "the first rows")
    db.conn.execute("ALTER PUBLICATION feed SET TABLE player (id, pii)")
    db.conn.execute(f"UPDATE player SET pii = {encrypted('$$changed$$')} WHERE id = 50")
    wait_until(lambda: "feed leaves out pii_aegis" in (project.status()["hold"] or ""), "the hold")
    follow(db, dict(blocking(project))["publication-gap"])
    project.run("throttle", 0)
    backfill.finish()
    assert_receives(subscriber, db, "id, pii, pii_aegis")

    project.write(accept=["publication"])
    db.conn.execute("ALTER PUBLICATION feed SET (publish = insert)")
    db.conn.execute(f"UPDATE player SET pii = {encrypted('$$unsent$$')} WHERE id = 7")
    follow(db, project.run("flip", expect=BLOCKED).err)
    project.run("backfill")
    assert_receives(subscriber, db, "id, pii, pii_aegis")

    follow(db, project.run("rollback", "--to", 0, "--yes", expect=BLOCKED).err)
    project.back_to(0)


@pytest.mark.slow
@pytest.mark.parametrize("columns", ["", "(id, pii, pii_aegis)"])
def test_a_rehearsal_and_a_rebuild_wait_for_the_subscribers(project, subscribe, columns):
    db, subscriber = project.db, subscribe("FOR TABLE player")
    prepare_subscriber(project, subscriber)
    project.to(1)
    db.conn.execute(f"ALTER PUBLICATION feed SET TABLE player {columns}")
    project.to(4)
    assert_receives(subscriber, db, "id, pii, pii_aegis")
    refusal = project.run("drop", "--rehearse", "--yes", expect=BLOCKED).err
    project.write(accept=["publication", "private-column"]).run("drop", "--rehearse", "--yes")
    follow(subscriber, refusal)
    db.conn.execute("UPDATE player SET pii_aegis = aegis_encrypt('again', 'pii') WHERE id = 2")
    assert_receives(subscriber, db, "id, pii_dropping, pii_aegis")
    if columns:
        follow(db, project.run("drop", "--yes", expect=BLOCKED).err)
    project.to(5)

    project.write(accept=["publication"])
    before, after = project.run("rollback", "--yes", expect=BLOCKED).err.split("After that rename")
    follow(subscriber, before)
    project.write(accept=["publication", "private-column"])
    if columns:
        refusal = project.run("rollback", "--to", 4, "--yes", expect=BLOCKED).err
        db.conn.execute("UPDATE player SET pii_aegis = aegis_encrypt('unsent', 'pii') WHERE id = 3")
        follow(db, refusal)
    project.back_to(4)
    sent = column(db, "SELECT pii FROM player ORDER BY id")
    wait_until(lambda: column(subscriber, "SELECT pii_dropping FROM player ORDER BY id") == sent)
    follow(subscriber, after)
    db.conn.execute(f"UPDATE player SET pii = {encrypted('$$changed$$')} WHERE id = 1")
    assert_receives(subscriber, db, "id, pii, pii_aegis")


def test_only_a_publication_that_can_do_harm_blocks(project):
    db = project.db
    create_player(db, 5)
    db.conn.execute("CREATE TABLE keyless (id int)")
    project.write(accept=["publication"])
    for publication, expected, words in [
        ("player (id, note) WITH (publish = insert)", [], ""),
        ("player WHERE (id > 3)", [], ""),
        ("player WITH (publish = delete)", [], ""),
        ("player WHERE (note = 'a')", ["replica-identity"], "row filter"),
        ("player (note)", ["replica-identity"], "column list"),
        ("player, keyless WITH (publish = insert)", ["publication-gap"], "give each of keyless"),
        ("player WHERE (pii IS NULL)", ["replica-identity", "dependent"], "by other columns"),
    ]:
        db.conn.execute(f"CREATE PUBLICATION feed FOR TABLE {publication}")
        found = dict(blocking(project))
        assert sorted(found) == sorted(expected) and words in str(found), publication
        db.conn.execute("DROP PUBLICATION feed")


def test_a_subscriber_is_not_migrated(subscribe, make_project):
    assert "subscription" in dict(blocking(make_project(subscribe("FOR TABLE player"))))
