"""A version is not retired from under anyone who still uses it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from aegis_migrate.database.connection import Database
from aegis_migrate.keyadmin import holders, waits
from keys.helpers import READ, held_before_commit, key_events, printed, retired, rotate
from support import wait_until
from support.project import create_player

RETIRE = ("keys", "retire", "pii", 1)
WRITE = "INSERT INTO player (id, pii_aegis) VALUES (99, %s)"


@pytest.fixture
def ready(project):
    """An open column in an empty table."""
    create_player(project.db, 0)
    project.to(3)
    return project


def sealed(db):
    return db.one("SELECT aegis_encrypt('late', 'pii')")


@pytest.mark.parametrize("prepared", [False, True])
def test_a_write_that_is_not_committed_yet(make_server, make_db, make_project, prepared):
    project = make_project(make_db(server=make_server(settings={"max_prepared_transactions": 1})))
    create_player(project.db, 0)
    project.to(3)
    writer = project.db.connect()
    writer.execute("BEGIN")
    writer.execute("INSERT INTO player (id, pii_aegis) VALUES (1, aegis_encrypt('late', 'pii'))")
    writer.execute("PREPARE TRANSACTION 'late'" if prepared else "SHOW jit")
    rotate(project.write(lock_wait="300ms"))
    assert "Gave up" in project.run(*RETIRE, expect=3).text
    writer.execute("COMMIT PREPARED 'late'" if prepared else "COMMIT")
    assert "still in use" in project.write().run(*RETIRE, expect=3).text
    assert key_events(project.db) == ["keys rotate"]


def test_an_old_snapshot_goes_on_reading(migrated):
    rotate(migrated.write(lock_wait="300ms"))
    reader = migrated.db.connect()
    reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    migrated.run("keys", "reencrypt", "pii")
    assert f"pid {reader.info.backend_pid}" in migrated.run(*RETIRE, expect=3).text
    assert reader.execute(READ).fetchone() == ("secret 1",)
    reader.execute("COMMIT")
    migrated.write().run(*RETIRE)
    assert "Already done" in migrated.run(*RETIRE).out
    assert retired(migrated.db) == [1]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["trigger", "application"])
def test_clients_get_time_to_see_the_new_version(project, monkeypatch, mode):
    monkeypatch.setattr(waits, "REFRESH_SECONDS", 1.0 if mode == "trigger" else 0.0)
    monkeypatch.setattr(waits, "CUT_OFF_SECONDS", 0.0 if mode == "trigger" else 1.0)
    create_player(project.db, 0)
    project.write(dual_write=mode).to(2)
    project.run("keys", "rotate", "pii")
    project.run(*RETIRE)
    gap = "SELECT max(retired_at) - max(created_at) >= '1s' FROM aegis.keys WHERE name = 'pii'"
    assert project.db.one(gap)


def test_a_value_that_slips_in_undoes_it(ready):
    stale = sealed(ready.db)
    rotate(ready)
    with held_before_commit(ready, *RETIRE) as process:
        ready.db.conn.execute(WRITE, (stale,))
    assert "was undone" in process.finish(expect=3).text
    assert retired(ready.db) == []
    assert key_events(ready.db)[-2:] == ["keys retire", "keys retire --undo"]


def test_a_second_run_reports_values_but_revives_nothing(ready):
    stale = sealed(ready.db)
    rotate(ready)
    ready.run(*RETIRE)
    ready.db.conn.execute("SET aegis_migrate.worker = on")  # as a restore would, with no trigger
    ready.db.conn.execute(WRITE, (stale,))
    assert "--undo" in ready.run(*RETIRE, expect=3).text
    assert retired(ready.db) == [1]


@pytest.mark.slow
def test_a_backfill_from_before_the_rotation_starts_afresh(project):
    db = project.db
    create_player(db)
    project.to(2)
    project.run("pause")
    backfill = project.start("backfill")
    old_run = wait_until(lambda: db.one("SELECT run FROM aegis_migrate.workers"), "a worker")
    db.conn.execute("UPDATE aegis_migrate.runs SET started_at = now() - interval '1 hour'")
    rotate(project)
    project.run(*RETIRE)
    assert not db.one("SELECT true FROM aegis_migrate.runs WHERE id = %s", (old_run,))
    project.run("resume")
    backfill.finish()
    assert db.one("SELECT count(aegis_decrypt(pii_aegis, 'pii')) FROM player") == 50


def test_a_table_that_is_gone_must_be_declared_dropped(ready):
    assert "in its place" in ready.run("keys", "locate", "--dropped", "player", expect=2).text
    ready.db.conn.execute("DROP TABLE player CASCADE")
    rotate(ready)
    skipped = ready.run("keys", "reencrypt", "pii", expect=3)
    assert "renamed or dropped" in skipped.err and "keys retire" not in skipped.text
    refusal = ready.run(*RETIRE, "--yes", expect=3)
    assert "can't be checked" in refusal.err
    assert retired(ready.db) == []
    ready.run(*printed(refusal, "keys locate --dropped"), "--yes")
    ready.run(*RETIRE)
    assert retired(ready.db) == [1]
    assert key_events(ready.db)[-2:] == ["keys locate --dropped", "keys retire"]


def test_row_security_hides_no_value(ready):
    db = ready.db
    owner = db.create_role()
    db.conn.execute(WRITE, (sealed(db),))
    rotate(ready)
    db.conn.execute(
        f"""GRANT ALL ON player, aegis.keys TO {owner};
            GRANT ALL ON ALL TABLES IN SCHEMA aegis_migrate TO {owner};
            ALTER TABLE player ENABLE ROW LEVEL SECURITY"""
    )
    ready.env["AEGIS_MIGRATE_DSN"] = db.dsn_as(owner)
    assert "row-level security" in ready.run(*RETIRE, expect=1).text
    assert retired(db) == []


def test_the_playbooks_column_counts_in_a_database_that_was_never_migrated(ready):
    ready.db.conn.execute(WRITE, (sealed(ready.db),))
    ready.db.conn.execute("DELETE FROM aegis_migrate.migrations")
    rotate(ready)
    assert "1 value in public.player.pii_aegis" in ready.run(*RETIRE, expect=3).text


def test_the_count_of_old_values_gives_way_to_ddl_and_starts_again(ready, monkeypatch):
    db = ready.db
    db.conn.execute(WRITE, (sealed(db),))
    is_slow_once = "pg_sleep(CASE nextval('public.reads') WHEN 1 THEN 600 ELSE 0 END) IS NOT NULL"
    db.conn.execute("CREATE SEQUENCE reads")
    monkeypatch.setattr(
        holders,
        "_is_sealed",
        lambda _, value: is_slow_once if "aegis" in value.split(".")[-1] else "false",
    )
    with Database(db.dsn) as ours, ThreadPoolExecutor(1) as thread:
        counting = thread.submit(holders.Search(ours, "pii", (), recorded_too=True).run, [])
        wait_until(lambda: db.one("SELECT true FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))
        try:
            db.conn.execute("SET lock_timeout = '5s'; ALTER TABLE player ADD extra int")
            assert list(counting.result().counts.values()) == [1]
        finally:
            ours.cancel()
