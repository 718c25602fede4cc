import pytest

from keys.helpers import READ, key_events, rotate, sqlstate, versions_in
from support.project import create_player, write_past_trigger


def test_every_migration_with_the_key_is_covered(project):
    db = project.db
    for table, key, phase in (("coach", "pii", 3), ("fan", "other", 3), ("early", "pii", 1)):
        create_player(db, 20, table=table)
        project.write({"table": table, "key": key}, name=table).to(phase)
    create_player(db)
    project.write().to(3)
    assert "one version" in project.run("keys", "reencrypt", "pii").out
    rotate(project)
    rotate(project, "--cipher", "aegis-256")
    result = project.run("keys", "reencrypt", "pii")
    assert "Moved 70 rows to version 3" in result.out and "keys retire pii 2" in result.out
    assert [versions_in(db, table) for table in ("player", "coach", "fan")] == [
        {3: 50},
        {3: 20},
        {1: 20},
    ]
    assert key_events(db).count("keys reencrypt") == 2
    project.run("verify")


@pytest.mark.slow
def test_rejects_are_reported_and_kept_values_move(project):
    db = project.db
    create_player(db)
    db.conn.execute("UPDATE player SET pii = 'not a message' WHERE id = 50")
    project.run("run", "--yes", expect=None)
    project.run("rejects", "keep", "--yes")
    project.to(5)
    write_past_trigger(db, "pii_aegis = aegis_encrypt_aad('x', 'pii', '7') WHERE id = 7")
    rotate(project)
    result = project.run("keys", "reencrypt", "pii", expect=3)
    assert "id = '7'" in result.out and "associated data" in result.err
    assert versions_in(db) == {1: 1, 2: 49}
    assert "1 value in public.player" in project.run("keys", "retire", "pii", 1, expect=3).text
    db.conn.execute("UPDATE player SET pii_aegis = aegis_encrypt('x', 'pii') WHERE id = 7")
    project.run("keys", "retire", "pii", 1)
    project.back_to(4)
    assert db.one("SELECT pii FROM player WHERE id = 50") == b"not a message"


def test_a_trigger_that_would_fire_stops_it(migrated):
    migrated.db.conn.execute(
        """CREATE TRIGGER audit BEFORE UPDATE ON player
           FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger();
           ALTER TABLE player ENABLE ALWAYS TRIGGER audit"""
    )
    rotate(migrated)
    assert migrated.refusal("keys", "reencrypt", "pii") == {"user-triggers"}
    assert versions_in(migrated.db) == {1: 50}


@pytest.mark.slow
def test_years_after_drop_with_the_legacy_secrets_forgotten(migrated):
    db = migrated.db
    assert "phase 2" in migrated.run("keys", "forget-legacy", "--yes", expect=3).text
    migrated.to(5)
    db.conn.execute("UPDATE aegis_migrate.migrations SET activity = 'rebuild'")
    assert "rebuild in progress" in migrated.run("keys", "forget-legacy", "--yes", expect=3).text
    db.conn.execute("UPDATE aegis_migrate.migrations SET activity = NULL")
    create_player(db, 5, table="coach")
    migrated.write({"table": "coach"}, name="coach").to(1)
    migrated.write()
    del migrated.env["PII_PASSPHRASE"]
    revision = "SELECT revision FROM aegis_migrate.migrations WHERE name = 'player-pii'"
    before = db.one(revision)

    refused = migrated.run("keys", "forget-legacy", stdin="y\n", expect=1)
    assert "ends the rollback of `drop`" in refused.err
    migrated.run("keys", "forget-legacy", stdin="player-pii\n")
    assert "Already done" in migrated.run("keys", "forget-legacy").out
    assert migrated.run("keys", "list", "--json").json["legacy_records"] == [
        "legacy:public.coach.pii"
    ]
    assert db.one(revision) == before + 1  # which stops a rollback that was just beginning
    assert "forgotten" in migrated.run("rollback", "--yes", expect=3).text

    old_copy = db.one("SELECT pii_aegis FROM player WHERE id = 1")
    rotate(migrated)
    migrated.run("keys", "reencrypt", "pii")
    migrated.run("keys", "retire", "pii", 1)
    assert versions_in(db) == {2: 50} and db.one(READ) == "secret 1"
    assert sqlstate(db.conn, "SELECT aegis_decrypt(%s, 'pii')", (old_copy,)) == "55000"
    migrated.run("keys", "retire", "pii", 1, "--undo")
    assert db.one("SELECT aegis_decrypt(%s, 'pii')", (old_copy,)) == "secret 1"


def test_in_application_mode_with_no_extension(project):
    db = project.db
    create_player(db)
    project.write(dual_write="application").to(3)
    rotate(project)
    project.run("keys", "reencrypt", "pii")
    project.run("keys", "retire", "pii", 1)
    assert versions_in(db) == {2: 50}
    project.run("verify")
