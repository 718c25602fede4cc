"""A lookup's indexes and matcher through the phases, and the user's indexes that they replace."""

import re

import psycopg
import pytest

from aegis_migrate.integrations import Client
from aegis_migrate.migration import proof
from support import wait_until
from support.ledger import PASSPHRASE
from support.project import create_player, write_legacy, write_past_trigger

SSN = {"column": "ssn", "key": "ssn", "legacy.form": "raw"}
UNIQUE = {"lookup": "exact", "unique": True}
OURS = """SELECT count(*) FROM pg_index i JOIN pg_class c ON c.oid = indexrelid
    WHERE relname ~ '^aegis_' AND {}"""
PARTITIONED = """CREATE TABLE player (id int, tenant int, ssn bytea, UNIQUE (tenant, ssn))
        PARTITION BY LIST (tenant);
    CREATE TABLE player_0 PARTITION OF player FOR VALUES IN (0);
    CREATE TABLE player_1 PARTITION OF player FOR VALUES IN (1, 2) PARTITION BY LIST (tenant);
    CREATE TABLE player_1a PARTITION OF player_1 DEFAULT;
    CREATE INDEX by_ssn ON player USING hash (ssn)"""
PLAIN = """CREATE TABLE player (id int PRIMARY KEY, tenant int, ssn bytea UNIQUE);
    COMMENT ON CONSTRAINT player_ssn_key ON player IS 'one each';
    CREATE INDEX by_ssn ON player (ssn) WITH (fillfactor = 80) WHERE ssn IS NOT NULL"""


def raw(text):
    return f"encrypt(convert_to({text}, 'utf8'), '{PASSPHRASE}', 'aes')"


def create(db, ddl):
    db.conn.execute(ddl)
    value = raw("'n' || g")
    db.conn.execute(f"INSERT INTO player SELECT g, g % 2, {value} FROM generate_series(1, 40) g")


def users_indexes(db):
    return db.conn.execute("""SELECT pg_get_indexdef(indexrelid), indisvalid,
            pg_get_constraintdef(k.oid), obj_description(k.oid)
        FROM pg_index JOIN pg_class c ON c.oid = indexrelid
        LEFT JOIN pg_constraint k ON conindid = c.oid
        WHERE relname ~ '^(player|by_ssn)' AND pg_get_indexdef(c.oid) !~ 'aegis'
        ORDER BY 1""").fetchall()


def plan_of(db, query):
    with db.conn.transaction():
        db.conn.execute("SET LOCAL enable_seqscan = off")
        return "\n".join(row[0] for row in db.conn.execute(f"EXPLAIN {query}"))


def findings(project):
    found = project.run("plan", "--json", expect=None).json["findings"]
    return {each["name"]: f"{each['message']} {each['remedy']}" for each in found}


@pytest.mark.parametrize(
    ("ddl", "unique"), [(PLAIN, True), (PARTITIONED, ["tenant"])], ids=["table", "partitioned"]
)
def test_a_unique_raw_column_stays_unique_and_indexed_there_and_back(project, ddl, unique):
    db = project.db
    create(db, ddl)
    before = users_indexes(db)
    project.write(SSN | {"lookup": "exact", "unique": unique})
    search = "SELECT id FROM player p WHERE ssn_is(p, 'n7')"

    def check(*command, legacy="ssn", new=True):
        project.run(*command, "--yes")
        assert db.conn.execute(search).fetchall() == [(7,)]
        assert "Seq Scan" not in (plan := plan_of(db, search)) and "ssn_is" not in plan
        writes = {legacy: raw("'n7'"), new and "ssn_aegis": "aegis_encrypt('n7', 'ssn')"}
        for name in filter(None, writes):
            with pytest.raises(psycopg.errors.UniqueViolation):
                db.conn.execute(
                    f"INSERT INTO player (id, tenant, {name}) VALUES (99, 1, {writes[name]})"
                )

    check("run", "--to", 1, new=False)
    check("run", "--to", 4)
    check("drop", "--rehearse", legacy="ssn_dropping")
    check("drop", legacy=None)
    project.run("doctor")
    check("rollback", "--to", 4)
    assert users_indexes(db) == before
    check("rollback", "--to", 2, new=False)
    assert db.one(OURS.format("true")) == 0
    project.back_to(0)
    assert users_indexes(db) == before
    assert db.one("SELECT count(*) FROM pg_proc WHERE proname = 'ssn_is'") == 0


def test_duplicates_are_listed_by_row_and_shut_the_flip(project):
    db = project.db
    create_player(db)
    write_legacy(db.conn, 9, "SECRET 3")
    project.write({"lookup": "caseless", "unique": True})
    assert "2 of 50 sampled rows" in findings(project)["duplicates"]
    filled, refused = project.to(3), project.run("flip", expect=3)
    for said in (filled.text, refused.text):
        assert "id = '3'; id = '9'" in said
        assert "secret 3" not in said.lower()
    assert db.one(OURS.format("NOT indisvalid")) == 0
    write_legacy(db.conn, 9, "another")
    project.run("flip")
    assert db.one("SELECT id FROM player p WHERE pii_is(p, 'Secret 3')") == 3
    with pytest.raises(psycopg.errors.UniqueViolation), db.conn.cursor() as cursor:
        sealed = db.one("SELECT aegis_encrypt('ANOTHER', 'pii')")
        with cursor.copy("COPY player (id, pii_aegis) FROM STDIN") as copy:
            copy.write_row((99, sealed))
    db.conn.execute("""INSERT INTO player (id, pii_aegis) SELECT 99, aegis_encrypt('ANOTHER', 'pii')
        ON CONFLICT ((substr(pii_aegis, 6, 16))) DO UPDATE SET note = 'met'""")
    assert db.one("SELECT array_agg(id) FROM player WHERE note = 'met'") == [9]


def test_a_build_shows_in_status_gives_way_and_is_begun_again_after_a_kill(project):
    db = project.db
    create_player(db)
    project.write(UNIQUE).to(2)
    building = "SELECT pid FROM pg_stat_progress_create_index WHERE datname = current_database()"
    report = db.connect()
    with report.transaction():  # a concurrent build outwaits this snapshot
        report.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        report.execute("SELECT 1")
        backfill = project.start("backfill")
        wait_until(lambda: db.conn.execute(f"{building} AND phase ~ 'old snap'").rowcount, "a wait")
        (shown,) = project.status()["index_builds"]
        assert (shown["table"], shown["waiting_for_pid"]) == ("player", report.info.backend_pid)
        write_legacy(db.conn, 1, "writes pass")
        db.conn.execute("SET lock_timeout = '20s'; ALTER TABLE player ADD level int")
        wait_until(lambda: db.conn.execute(f"{building} AND phase ~ 'old snap'").rowcount, "more")
        backfill.kill_group()
        wait_until(lambda: not db.conn.execute(building).rowcount, "the server to end the build")
    assert db.one(OURS.format("NOT indisvalid")) == 1
    assert "half-built" in project.run("backfill").text
    assert (db.one(OURS.format("indisvalid")), db.one(OURS.format("true"))) == (2, 2)


def test_drift_is_found_and_repaired_also_after_a_rename(project):
    db = project.db
    create_player(db)
    project.write(UNIQUE).to(4)
    index = db.one("SELECT relname FROM pg_class WHERE relname ~ '^aegis_.*_lookup$'")
    db.conn.execute(f"DROP INDEX {index}; DROP FUNCTION pii_is")
    said = project.run("drop", "--yes", expect=3).text
    assert index in said and "matcher pii_is" in said
    project.run("doctor", "--repair")
    project.to(5)
    db.conn.execute(
        "ALTER TABLE player RENAME pii_aegis TO sealed; ALTER TABLE player RENAME TO p2"
    )
    project.run("doctor", "--repair")
    search = "SELECT id FROM p2 p WHERE pii_is(p, 'secret 4')"
    assert db.one(search) == 4
    assert index in plan_of(db, search)


def test_plan_names_what_is_in_the_way_and_its_remedies_work(project):
    db = project.db
    create(db, PARTITIONED)
    assert (
        'lookup = "exact" and unique = ["tenant"]' in project.write(SSN).run("plan", expect=3).text
    )
    assert 'unique = ["tenant"]' in findings(project.write(SSN | UNIQUE))["unique-columns"]
    project.write(SSN | {"lookup": "exact", "unique": ["tenant", "gone"]})
    assert "does not exist" in findings(project)["unique-columns"]
    project.write(SSN).to(1)
    project.write(SSN | {"lookup": "exact", "unique": ["tenant"]})
    assert "lookup was None" in project.run("plan", expect=3).text
    project.write(SSN).back_to(0)
    project.write(SSN | {"lookup": "exact", "unique": ["tenant"]})
    assert "with no lookup" in findings(project)["lookup-key"]
    project.write(SSN | {"lookup": "exact", "unique": ["tenant"], "key": "ssn-2"})
    assert {"lookup", "replaced-index"} <= set(findings(project))
    project.run("plan")
    db.conn.execute(f"""ALTER TABLE player DROP CONSTRAINT player_tenant_ssn_key;
        UPDATE player SET ssn = {raw("(id % 3)::text")}""")
    project.write(SSN | {"lookup": "exact", "key": "ssn-2"})
    assert "few-values" not in findings(project)  # the legacy column shows as much


def test_a_row_with_no_new_value_is_found_after_the_flip_and_children_are_indexed(project):
    db = project.db
    create_player(db)
    db.conn.execute("""CREATE TABLE child () INHERITS (player);
        INSERT INTO child SELECT id + 100, note, pii FROM player WHERE id = 3""")
    assert "children" in findings(project.write(UNIQUE))["unique-columns"]
    project.write({"lookup": "exact"}).to(4)
    write_past_trigger(db, "pii_aegis = NULL WHERE id < 5")
    search = "SELECT array_agg(id ORDER BY id) FROM player p WHERE pii_is(p, 'secret 3')"
    assert db.one(search) == [3, 103]
    assert db.one("SELECT count(*) FROM player p WHERE NOT pii_is(p, 'secret 3')") == 49
    assert "Seq Scan" not in plan_of(db, search)
    project.back_to(2)
    assert db.one(OURS.format("true")) == 0


def test_application_mode_searches_with_the_clients_tags(project, monkeypatch):
    monkeypatch.setattr(proof, "APPLICATION_GRACE_SECONDS", 0.01)
    db = project.db
    create(db, PLAIN)
    before = users_indexes(db)
    project.write(SSN | UNIQUE, dual_write="application").to(5)
    assert db.one("SELECT count(*) FROM pg_extension WHERE extname = 'pg_aegis'") == 0
    with Client.from_playbook(project.playbook, db.dsn) as client:
        search = "SELECT id FROM player WHERE substr(ssn_aegis, 6, 16) = ANY (%s)"
        assert db.one(search, (client.lookups("n7", "ssn"),)) == 7
        with pytest.raises(psycopg.errors.UniqueViolation):
            insert = "INSERT INTO player (id, ssn_aegis) VALUES (99, %s)"
            db.conn.execute(insert, (client.encrypt("n7", "ssn"),))
    project.back_to(0)
    assert users_indexes(db) == before


def test_the_planner_expects_few_unfilled_rows_in_a_column_with_many_nulls(project):
    db = project.db
    create_player(db, rows=200)
    db.conn.execute("INSERT INTO player SELECT generate_series(201, 400)")
    project.write(UNIQUE).to(4)
    plan = plan_of(db, "SELECT id FROM player p WHERE pii_is(p, 'secret 3')")
    assert re.search(r"_unfilled .* rows=1 ", plan), plan


def test_a_caseless_lookup_replaces_an_index_on_lower_of_a_plain_column(project):
    db = project.db
    db.conn.execute("""CREATE TABLE player (id int PRIMARY KEY, pii varchar(80));
        CREATE UNIQUE INDEX player_lower ON player (lower(pii));
        INSERT INTO player SELECT g, 'User ' || g FROM generate_series(1, 40) g""")
    before, plain = users_indexes(db), {"legacy.form": "plain", "legacy.secret": None}
    assert 'lookup = "caseless"' in findings(project.write(plain | UNIQUE))["dependent"]
    assert "lookup-scan" not in findings(project.write(plain | UNIQUE | {"lookup": "caseless"}))
    search = "SELECT id FROM player p WHERE pii_is(p, 'USER 7')"
    for command in (["run", "--to", 4], ["drop", "--rehearse"], ["drop"], ["rollback"]):
        project.run(*command, "--yes")
        assert db.one(search) == 7
        assert "Seq Scan" not in plan_of(db, search)
    assert users_indexes(db) == before
