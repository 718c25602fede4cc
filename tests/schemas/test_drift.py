"""Other tools drop, rename and disable our objects. Each gate notices."""

import psycopg
import pytest

from schemas.helpers import BLOCKED, assert_says, column, decrypted, encrypted
from support.project import create_player

# What `pg_restore --disable-triggers` runs around its data.
RELOAD = "ALTER TABLE player DISABLE TRIGGER ALL; {}; ALTER TABLE player ENABLE TRIGGER ALL"


@pytest.mark.slow
def test_a_downgraded_trigger_shuts_each_gate_until_it_is_repaired(project):
    db = project.db
    create_player(db)
    for phase, command in enumerate(["dual-write", "backfill", "flip", "drop --yes"], start=1):
        project.to(phase)
        stale = f"UPDATE player SET pii = {encrypted('$$reloaded$$')} WHERE id = 1"
        db.conn.execute(RELOAD.format(stale if phase == 4 else "SELECT"))
        refusal = project.run(*command.split(), expect=BLOCKED)
        assert_says(refusal, "no longer ENABLE ALWAYS", "doctor --repair")
        project.run("doctor", "--repair", expect=None)
    assert project.refusal("drop", "--yes") == {"verify"}
    project.run("verify", "--repair", "--yes")
    project.run("drop", "--yes")
    assert db.one("SELECT p.pii_plain FROM player p WHERE id = 1") == "reloaded"


def test_a_missing_trigger_and_a_changed_reader_are_put_back(project):
    db = project.db
    create_player(db)
    project.to(2)
    before = project.schema()
    db.conn.execute("""
        DROP TRIGGER "~aegis_pii" ON player;
        CREATE OR REPLACE FUNCTION pii_plain(player) RETURNS text LANGUAGE sql AS 'SELECT NULL'""")
    assert_says(
        project.run("backfill", expect=BLOCKED),
        "is missing",
        "pii_plain of public.player was changed",
    )
    project.run("doctor", "--repair", expect=None)
    assert project.schema() == before


def test_a_frameworks_rename_or_drop_is_refused_and_never_fails_the_application(project):
    db = project.db
    db.conn.execute("CREATE SCHEMA app")
    create_player(db, table="app.player")
    project.write({"table": "app.player"})
    project.to(2)
    with pytest.raises(psycopg.errors.DependentObjectsStillExist):
        db.conn.execute("ALTER TABLE app.player DROP COLUMN pii_aegis")
    for rename, old, said in [
        ("ALTER TABLE app.player RENAME {} TO {}", "pii", "The column pii of"),
        ("ALTER TABLE app.player RENAME {} TO {}", "pii_aegis", "The column pii_aegis of"),
        ("ALTER TABLE app.{} RENAME TO {}", "player", "The table app.player was renamed"),
        ("ALTER SCHEMA {} RENAME TO {}", "app", "The table app.player was renamed"),
    ]:
        db.conn.execute(rename.format(old, "other"))
        assert_says(project.run("backfill", expect=BLOCKED), said)
        schema, table, legacy = ("other" if n == old else n for n in ("app", "player", "pii"))
        value = encrypted("'secret 1'")
        db.conn.execute(f"UPDATE {schema}.{table} SET {legacy} = {value} WHERE id = 1")
        db.conn.execute(rename.format("other", old))

    db.conn.execute("ALTER TABLE app.player DROP COLUMN pii_aegis CASCADE")
    assert_says(project.run("backfill", expect=BLOCKED), "rollback --to 0")
    project.back_to(0)
    plaintexts = column(db, f"SELECT {decrypted('pii')} FROM app.player ORDER BY id")
    assert plaintexts == [f"secret {n}" for n in range(1, 51)]


def test_only_a_table_that_is_gone_can_be_taken_out_of_the_playbook(project):
    create_player(project.db)
    create_player(project.db, table="staff")
    project.write({}, {"table": "staff"}).to(2)
    assert_says(project.write().run("backfill", expect=BLOCKED), "staff.pii is no longer in it")
    project.db.conn.execute("DROP TABLE staff CASCADE")
    refusal = project.write({}, {"table": "staff"}).run("backfill", expect=BLOCKED)
    assert_says(refusal, "take its columns out of the playbook")
    project.write().run("backfill")
    assert project.db.one("SELECT count(pii_aegis) FROM player") == 50
