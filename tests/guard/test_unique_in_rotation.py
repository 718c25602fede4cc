"""`unique` holds at every instant, also while equal values have different tags."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from guard.helpers import outcome, plain
from support import wait_until

pytestmark = pytest.mark.usefixtures("no_waits")
ROTATE = ("keys", "rotate", "pii", "--lookup", "--yes")
SEALED = "aegis_encrypt(%(value)s, 'pii')"
INSERT = f"INSERT INTO player (team, pii_aegis) VALUES (%(team)s, {SEALED})"
UPSERT = f"{INSERT} ON CONFLICT ((substr(pii_aegis, 6, 16)), team) DO"
DUPLICATES = "SELECT p.pii_plain, team FROM player p GROUP BY 1, 2 HAVING count(*) > 1"


def migrate(project, phase, rows=3, partitioned=False, **fields):
    """Row n holds 'v<n>' in team 1. The role that it returns sees only its own rows."""
    db, app = project.db, project.db.create_role()
    db.conn.execute(
        f"""CREATE TABLE player (id serial, team int, pii text, author name DEFAULT current_user,
            visits int DEFAULT 0) {"PARTITION BY LIST (team)" * partitioned};
        {"CREATE TABLE one PARTITION OF player FOR VALUES IN (1);" * partitioned}
        {"CREATE TABLE rest PARTITION OF player DEFAULT;" * partitioned}
        INSERT INTO player (team, pii) SELECT 1, 'v' || n FROM generate_series(1, {rows}) n;
        GRANT ALL ON player, player_id_seq TO {app};
        ALTER TABLE player ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON player USING (author = current_user)"""
    )
    project.write(plain(lookup="exact", unique=["team"], roles=[app]), **fields).to(phase)
    return app


@pytest.mark.parametrize(("phase", "partitioned"), [(3, False), (4, True), (5, False), (5, True)])
def test_a_row_with_a_former_tag_is_met_by_every_kind_of_write(project, phase, partitioned):
    db = project.db
    conn = db.connect(migrate(project, phase, partitioned=partitioned))
    early = db.one("SELECT aegis_encrypt('new', 'pii')")
    conn.execute(INSERT, {"team": 2, "value": "v1"})
    project.run(*ROTATE)

    v2 = {"team": 1, "value": "v2"}
    assert outcome(conn, INSERT, v2) == "23505"  # row security hides the other row
    assert outcome(conn, f"UPDATE player SET team = 1, pii_aegis = {SEALED}", v2) == "23505"
    assert outcome(conn, "UPDATE player SET team = 1") == "23505"
    assert outcome(conn, f"{UPSERT} NOTHING RETURNING id", v2) == []
    if phase < 5:
        assert outcome(conn, "INSERT INTO player (team, pii) VALUES (1, 'v2')") == "23505"
    again = f"{UPSERT} UPDATE SET pii_aegis = excluded.pii_aegis RETURNING id"
    assert [outcome(db.conn, again, v2) for _ in range(2)] == [[(2,)]] * 2

    # A value that was sealed before the rotation gets the new tag.
    conn.execute("INSERT INTO player (team, pii_aegis) VALUES (1, %s)", [early])
    tag = "SELECT count(*) FROM player WHERE substr(pii_aegis, 6, 16) = aegis_lookup('new', 'pii')"
    assert db.one(tag) == 1
    # One statement frees a value, and takes it.
    db.conn.execute(
        """WITH gone AS (DELETE FROM player WHERE id = 3 RETURNING team)
        INSERT INTO player (team, pii_aegis) SELECT team, aegis_encrypt('v3', 'pii') FROM gone"""
    )
    assert outcome(conn, INSERT, {"team": None, "value": "v1"}) is None
    project.run("keys", "reencrypt", "pii")
    assert not db.conn.execute(DUPLICATES).fetchall()
    project.run("keys", "retire", "pii", 1)


def test_the_switch_outwaits_writers_but_not_readers(project):
    db = project.db
    app = migrate(project, 5)
    writer, reader, rival = (db.connect(app) for _ in range(3))
    reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM player")
    writer.execute("BEGIN")
    writer.execute(INSERT, late := {"team": 1, "value": "late"})
    rotation = project.start(*ROTATE)
    wait_until(lambda: db.one("SELECT true FROM pg_locks WHERE mode = 'ShareLock' AND NOT granted"))
    assert db.one("SELECT count(*) FROM aegis.keys WHERE name = 'pii' AND retired_at IS NULL") == 1
    writer.execute("COMMIT")
    rotation.finish()
    assert outcome(rival, INSERT, late) == "23505"
    assert outcome(reader, INSERT, late) == "23505"  # its snapshot has neither that row nor the key


def test_a_rotation_is_refused_where_unique_would_lapse(project):
    migrate(project, 2, quiet="1h")
    project.db.conn.execute("UPDATE player SET pii = pii, pii_aegis = pii_aegis")
    assert project.refusal("backfill") == {
        "saves-both"
    }  # the index stands, and the column is closed
    project.run(*ROTATE, expect=3)
    project.back_to(0)
    column = plain(lookup="exact", unique=True)
    project.write(column, dual_write="application").to(4)
    project.run(*ROTATE, expect=3)
    assert project.db.one("SELECT count(*) FROM aegis.keys WHERE name = 'pii'") == 1


def test_an_index_that_is_built_anew_in_a_rotation_shuts_the_flip(project):
    migrate(project, 3)
    project.run(*ROTATE)
    project.back_to(2)
    project.db.conn.execute("INSERT INTO player (team, pii) VALUES (1, 'v1')")
    project.to(3)
    assert project.refusal("flip") == {"unique"}
    assert project.status()["next_command"] == "aegis-migrate keys reencrypt pii"
    assert "v1" not in project.run("keys", "reencrypt", "pii", expect=3).text
    project.db.conn.execute("DELETE FROM player WHERE id = 1")
    project.run("keys", "reencrypt", "pii")
    project.run("flip")


WRITES = [
    INSERT,
    f"{UPSERT} NOTHING",
    f"{UPSERT} UPDATE SET visits = player.visits + 1",
    f"{UPSERT} UPDATE SET pii_aegis = excluded.pii_aegis",
    f"UPDATE player p SET pii_aegis = {SEALED} WHERE pii_is(p, %(other)s) AND team = %(team)s",
    "UPDATE player p SET team = 3 - team WHERE pii_is(p, %(value)s) AND team = %(team)s",
    "UPDATE player p SET visits = visits + 1 WHERE pii_is(p, %(value)s) AND team = %(team)s",
    "DELETE FROM player p WHERE pii_is(p, %(value)s) AND team = %(team)s",
]
# A duplicate, a row that the policy hides, and what concurrent transactions always risk.
EXPECTED = {"23505", "42501", "40001", "40P01"}


def race(conn, seed, values, stop):
    chance, seen = random.Random(seed), Counter()
    level = ("READ COMMITTED", "REPEATABLE READ")[seed % 2]
    while not stop.is_set():
        conn.execute(f"BEGIN ISOLATION LEVEL {level}")
        try:
            conn.execute("SELECT")
            stop.wait(0.2 * (chance.random() < 0.02))  # some snapshots are older than the switch
            for _ in range(chance.randint(1, 2)):
                value, other = (f"v{chance.randint(1, values)}" for _ in range(2))
                given = {"team": chance.randint(1, 2), "value": value, "other": other}
                conn.execute(chance.choice(WRITES), given)
            stop.wait(chance.random() * 0.005)
            conn.execute(chance.choice(["COMMIT"] * 5 + ["ROLLBACK"]))
            seen["done"] += 1
        except psycopg.Error as error:
            conn.execute("ROLLBACK")
            seen[error.sqlstate] += 1
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("phase", [4, 5])
def test_writers_race_for_the_same_values_through_rotations(project, phase):
    db, stop, values = project.db, threading.Event(), 60
    app = migrate(project, phase, rows=values, lock_timeout="1s")
    db.conn.execute(f"UPDATE player SET author = '{app}' WHERE id % 4 > 0")
    db.conn.execute(f"ALTER DATABASE {db.name} SET deadlock_timeout = '50ms'")
    watcher, duplicates = db.connect(), []

    def watch():
        while not stop.wait(0.01):
            duplicates.extend(watcher.execute(DUPLICATES))

    with ThreadPoolExecutor(5) as pool:
        writers = [pool.submit(race, db.connect(app), seed, values, stop) for seed in range(4)]
        watching = pool.submit(watch)
        try:
            for version in (1, 2, 3):
                project.run(*ROTATE)
                stop.wait(1)
                project.run("keys", "reencrypt", "pii")
                project.run("keys", "retire", "pii", version)
        finally:
            stop.set()
        watching.result()
    seen = sum((each.result() for each in writers), Counter())
    assert not duplicates
    assert set(seen) <= {"done", *EXPECTED} and seen["done"] > 100 and seen["23505"] > 20, seen
