"""A finished migration follows its column, and no key is retired from under a value."""

import subprocess

import pytest

from keys.helpers import key_events, printed, retired, rotate, versions_in
from support import wait_until
from support.ledger import PASSPHRASE
from support.project import create_player

REENCRYPT, RETIRE = ("keys", "reencrypt", "pii"), ("keys", "retire", "pii", 1)
RENAME = "ALTER TABLE player RENAME TO member;"
NEWCOMER = "CREATE TABLE player (LIKE member INCLUDING ALL);"
MOVE = "CREATE SCHEMA crm; ALTER TABLE player SET SCHEMA crm;"
VALUES = ["secret 1", "secret 2", "secret 3"]


def finish(project, column=None, marked=True, **options):
    create_player(project.db, 3)
    project.write(column or {}, **options).to(5)
    if not marked:  # as release 0.1.0 left it
        marker = project.db.one("SELECT stxname FROM pg_statistic_ext")
        project.db.conn.execute(f"DROP STATISTICS aegis_migrate.{marker}")
        project.db.conn.execute("UPDATE aegis_migrate.migrations SET notes = notes - 'marked'")


def restored(project, make_db, make_project):
    copy = make_project(make_db(server=project.db.server))
    psql = [project.db.server.bin("psql"), "--no-psqlrc", "--set=ON_ERROR_STOP=1", copy.db.dsn]
    subprocess.run(psql, input=project.dump(), text=True, check=True, capture_output=True)
    copy.playbook.write_text(project.playbook.read_text())
    return copy


def turn_over(project, key="pii"):
    rotate(project, name=key)
    assert "Moved 3 rows" in project.run("keys", "reencrypt", key).out
    project.run("keys", "retire", key, 1)


def plaintexts(db, expression, table):
    return db.one(f"SELECT array(SELECT {expression} FROM {table} t ORDER BY id)")


def assert_rolls_back(project, table):
    project.back_to(4)
    assert plaintexts(project.db, f"pgp_sym_decrypt(pii, '{PASSPHRASE}')", table) == VALUES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "table", "column", "marked"),
    [
        (RENAME + NEWCOMER, "public.member", {"reader": False}, True),
        (RENAME + NEWCOMER, "public.member", {}, False),
        (MOVE + "CREATE VIEW player AS TABLE crm.player", "crm.player", {"key": None}, True),
        (MOVE + "ALTER SCHEMA crm RENAME TO old", "old.player", {"reader": False}, False),
    ],
)
def test_every_command_follows_the_table(
    project, make_db, make_project, change, table, column, marked
):
    finish(project, column, marked)
    project.db.conn.execute(change)
    project = restored(project, make_db, make_project)
    db, key = project.db, column.get("key", "pii") or "public.player.pii"
    assert project.run("keys", "list", "--json").json["keys"][0]["columns"] == [
        f"{table}.pii_aegis"
    ]
    turn_over(project, key)
    project.run("verify")
    assert "as they should be" in project.run("doctor", expect=None).out

    project.write(column | {"table": table})
    assert project.status()["phase"] == 5
    project.run("reclaim", "--vacuum-full", "--yes")
    assert_rolls_back(project, table)
    db.conn.execute(f"UPDATE {table} SET pii_aegis = aegis_encrypt('new', '{key}') WHERE id = 1")
    assert plaintexts(db, f"pgp_sym_decrypt(pii, '{PASSPHRASE}')", table)[0] == "new"
    if "VIEW" in change:
        db.conn.execute("DROP VIEW player")
    project.write(column).back_to(0)
    assert db.one("SELECT count(*) FROM pg_proc WHERE proname = 'pii_plain'") == 0
    assert db.one("SELECT count(*) FROM pg_class WHERE relname ~ '_writes_'") == 0


@pytest.mark.slow
def test_a_column_is_followed_when_it_is_renamed_after_a_restore(project, make_db, make_project):
    finish(project)
    project = restored(project, make_db, make_project)
    project.db.conn.execute(RENAME + "ALTER TABLE member RENAME pii_aegis TO sealed")
    turn_over(project)
    report = project.run("doctor", expect=3)
    assert "reads sealed by its old name" in report.out
    project.run(*printed(report, "doctor --repair"), expect=None)
    assert plaintexts(project.db, "t.pii_plain", "member") == VALUES
    project.write({"table": "member", "new_column": "sealed"}).run("verify")
    project.back_to(0)
    assert plaintexts(project.db, f"pgp_sym_decrypt(pii, '{PASSPHRASE}')", "member") == VALUES


@pytest.mark.slow
def test_a_killed_reencrypt_goes_on_after_a_rename(project):
    finish(project)
    rotate(project)
    project.run("pause")
    running = project.start(*REENCRYPT)
    wait_until(
        lambda: project.db.one("SELECT true FROM aegis_migrate.chunks WHERE NOT done"), "a run"
    )
    running.kill_group()
    project.db.conn.execute(RENAME)
    project.run("resume")
    project.run(*REENCRYPT)
    assert versions_in(project.db, "member") == {2: 3}


@pytest.mark.slow
def test_application_mode_follows_too(project, monkeypatch):
    monkeypatch.setattr("aegis_migrate.migration.proof.APPLICATION_GRACE_SECONDS", 0.0)
    finish(project, dual_write="application")
    project.db.conn.execute(RENAME + NEWCOMER)
    turn_over(project)
    assert_rolls_back(project, "member")


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [NEWCOMER, "ALTER TABLE member DROP CONSTRAINT aegis_pii_format"]
)
def test_the_playbook_settles_what_the_catalog_can_not(project, change):
    db = project.db
    finish(project, {"reader": False}, marked=False)
    db.conn.execute(RENAME + change)
    rotate(project)
    assert "keys retire" not in project.run(*REENCRYPT, expect=3).text
    refusal = project.run(*RETIRE, "--yes", expect=3)

    db.conn.execute("CREATE TABLE stranger AS SELECT 'other bytes'::bytea AS pii_aegis")
    project.write({"reader": False, "table": "stranger"})
    assert "not sealed under the key pii" in project.run(*REENCRYPT, expect=3).text
    project.write({"reader": False, "table": "member"}).run(*printed(refusal, "keys locate"))
    db.conn.execute("ALTER TABLE member RENAME TO person")
    project.run(*REENCRYPT)
    project.run(*RETIRE)
    assert versions_in(db, "person") == {2: 3}
    assert "keys locate" in key_events(db)


def test_a_copy_does_not_stand_in_for_a_dropped_table(project):
    finish(project, {"reader": False})
    project.db.conn.execute("CREATE TABLE spare (LIKE player INCLUDING ALL); DROP TABLE player")
    project.db.conn.execute("CREATE TABLE player (pii_aegis bytea)")
    for command in (["verify"], ["reclaim", "--vacuum-full", "--yes"]):
        assert project.refusal(*command) == {"drift"}
    assert "renamed or dropped" in project.run("keys", "list").err


@pytest.mark.slow
def test_a_table_with_the_old_name_can_be_migrated_too(project, make_project):
    db, second = project.db, make_project(project.db)
    finish(project)
    db.conn.execute(RENAME + "ALTER INDEX player_pkey RENAME TO member_pkey")
    db.conn.execute("CREATE TABLE player AS SELECT 1 AS id, pgp_sym_encrypt('x', 'other') AS pii")
    second.env["PII_PASSPHRASE"] = "other"
    second.write(name="second").to(2)
    assert_rolls_back(project, "member")
    assert plaintexts(db, "t.pii_plain", "player") == ["x"]


@pytest.mark.slow
def test_values_in_other_tables_hold_a_version(project):
    db = project.db
    create_player(db, 3, table="source")
    db.conn.execute("""
        CREATE TABLE player (LIKE source) PARTITION BY RANGE (id);
        CREATE TABLE early PARTITION OF player FOR VALUES FROM (0) TO (3);
        CREATE TABLE late PARTITION OF player DEFAULT;
        INSERT INTO player TABLE source""")
    project.to(5)
    db.conn.execute("""
        ALTER TABLE player DETACH PARTITION early; ALTER TABLE player RENAME TO member;
        CREATE TABLE archive AS TABLE member; CREATE TABLE scrap AS TABLE member""")
    rotate(project)
    assert "2 values in public.early.pii_aegis" in project.run(*RETIRE, "--yes", expect=3).text
    refusal = project.run(*REENCRYPT, expect=3)
    assert "keys retire" not in refusal.text and "--leave public.scrap" in refusal.text
    assert (versions_in(db, "early"), versions_in(db, "archive")) == ({2: 2}, {1: 1})
    project.run(*printed(refusal, "keys reencrypt"), "--leave", "public.scrap")
    assert "public.scrap" in project.run(*RETIRE, expect=3).text
    project.run(*RETIRE, "--leave", "public.scrap", "--yes")
    assert plaintexts(db, "aegis_decrypt(pii_aegis, 'pii')", "archive") == ["secret 3"]


@pytest.mark.parametrize(
    "obstacle",
    [
        "REVOKE ALL ON player FROM {role}",
        "ALTER TABLE player ENABLE ROW LEVEL SECURITY",
        "CREATE SCHEMA hidden; ALTER TABLE player SET SCHEMA hidden",
        "CREATE TABLE archive AS TABLE player",
    ],
)
def test_a_column_that_can_not_be_read_stops_the_turn_over(migrated, obstacle):
    db, role = migrated.db, migrated.db.create_role()
    rotate(migrated)
    db.conn.execute(
        f"""GRANT ALL ON player, aegis.keys TO {role};
        GRANT ALL ON ALL TABLES IN SCHEMA aegis_migrate TO {role}; {obstacle.format(role=role)}"""
    )
    migrated.env["AEGIS_MIGRATE_DSN"] = db.dsn_as(role)
    for command in (REENCRYPT, (*RETIRE, "--yes")):
        result = migrated.run(*command, expect=None)
        assert result.code and "keys retire" not in result.text, result.text
    assert retired(db) == []
