"""The `readers` gate: functions that read the legacy column, and what it could not see."""

import pytest

from schemas.helpers import BLOCKED, assert_says, follow_remedies
from support.project import create_player


def gate(project):
    return next(each for each in project.status()["gates"] if each["name"] == "readers")


def test_a_function_that_reads_the_legacy_column_shuts_the_gate(player):
    db = player.db
    db.conn.execute("""
        CREATE FUNCTION has_pii(n int) RETURNS bool LANGUAGE plpgsql
            AS 'BEGIN RETURN (SELECT pii IS NOT NULL FROM player WHERE id = n); END';
        CREATE PROCEDURE export() LANGUAGE plpgsql
            AS 'DECLARE r record; BEGIN FOR r IN TABLE player LOOP PERFORM r.pii; END LOOP; END'""")
    player.to(4)
    named = ("`readers` is shut", "function has_pii(integer)", "procedure export()")
    assert_says(player.run("drop", "--yes", expect=BLOCKED), *named)
    player.run("drop", "--rehearse", "--yes")
    assert not gate(player)["open"]
    db.conn.execute("""
        DROP PROCEDURE export;
        CREATE OR REPLACE FUNCTION has_pii(n int) RETURNS bool LANGUAGE plpgsql
            AS 'BEGIN RETURN (SELECT pii_aegis IS NOT NULL FROM player WHERE id = n); END'""")
    player.run("drop", "--yes")
    assert db.one("SELECT has_pii(1)")


def test_the_gate_is_shut_for_what_it_could_not_see(player):
    db = player.db
    app, idle = db.create_role("app"), db.create_role("idle")
    db.conn.execute(f"GRANT SELECT ON player TO {app}; DROP EXTENSION pg_stat_statements")
    player.to(4)
    off = "SET pg_stat_statements.track = 'none'"
    causes = {
        f"ALTER ROLE {idle} {off}": "is not installed",
        f"ALTER DATABASE {db.name} {off}": "track is none in this database",
        f"ALTER ROLE {app} {off}": f"track is none for the role {app}",
        f"ALTER ROLE {app} IN DATABASE {db.name} SET compute_query_id = off": "query_id is off",
    }
    for statement, cause in causes.items():
        db.conn.execute(statement)
        refusal = player.run("drop", "--yes", expect=BLOCKED)
        assert_says(refusal, cause, "--override readers")
        follow_remedies(db, refusal.text)
    assert_says(player.run("drop", "--yes", expect=BLOCKED), "not watched for the whole soak")
    assert gate(player)["open"]
    here = "(SELECT oid FROM pg_database WHERE datname = current_database())"
    for arguments in ("", f"0, {here}, 0"):
        db.conn.execute(f"SELECT pg_stat_statements_reset({arguments})")
        assert_says(player.run("drop", "--yes", expect=BLOCKED), "was reset during the soak")
    player.write(quiet="1h").run("drop", "--yes", expect=BLOCKED)
    player.write().run("drop", "--yes")


def test_the_gate_is_shut_for_a_role_that_cannot_see_other_roles(player):
    db = player.db
    db.track_statements()
    player.to(4)
    watcher = db.create_role()
    db.conn.execute(f"GRANT SELECT ON player TO {watcher}")
    player.env["AEGIS_MIGRATE_DSN"] = db.dsn_as(watcher)
    assert not gate(player)["open"]
    assert "pg_read_all_stats" in gate(player)["detail"]
    db.conn.execute(f"GRANT pg_read_all_stats TO {watcher}")
    assert gate(player)["open"]


@pytest.mark.slow
@pytest.mark.parametrize("preloaded", [False, True])
def test_the_gate_is_shut_by_the_servers_settings(make_server, make_db, make_project, preloaded):
    settings = {"pg_stat_statements.track": "none", "pg_stat_statements.max": 100}
    absent = {"shared_preload_libraries": None}
    db = make_db(server=make_server(settings=settings if preloaded else absent))
    create_player(db, 3)
    project = make_project(db)
    project.to(4)
    refusal = project.run("drop", "--yes", expect=BLOCKED)
    assert_says(refusal, "track is none on this server" if preloaded else "is not preloaded")
    if preloaded:
        follow_remedies(db, refusal.text)
        project.run("drop", "--yes", expect=BLOCKED)
        db.track_statements()
        application = db.connect()
        for count in range(1, 120):
            application.execute("SELECT " + ", ".join(["id"] * count) + " FROM player")
        assert_says(project.run("drop", "--yes", expect=BLOCKED), "evicted")
    project.run("drop", "--yes", "--override", "readers", "--reason", "The code was searched.")
