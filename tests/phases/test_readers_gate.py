"""The `readers` gate: functions that read the legacy column, and what it could not see."""

import psycopg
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


@pytest.mark.slow
def test_a_reader_in_any_form_shuts_the_gate(player):
    db = player.db
    db.conn.execute("CREATE TABLE team (x bytea)")
    player.to(4)
    db.track_statements()
    for query in (
        "SELECT x FROM team UNION DISTINCT SELECT pii FROM player",
        "SELECT j.pii FROM (player CROSS JOIN team) j",
        "COPY (SELECT pii FROM player) TO '/dev/null'",
    ):
        db.conn.execute(f"CREATE FUNCTION f() RETURNS void LANGUAGE sql AS $$ {query} $$")
        assert "function f()" in gate(player)["detail"]
        db.conn.execute("DROP FUNCTION f")
        assert gate(player)["open"]
        db.conn.execute(query)
        player.see_old_readers_stop()


@pytest.mark.slow
def test_a_rehearsal_that_has_stood_settles_a_doubt_but_no_whole_row(player):
    db = player.db
    db.conn.execute("""CREATE FUNCTION pick(name text) RETURNS void LANGUAGE plpgsql
        AS $$ BEGIN EXECUTE format('SELECT %I FROM player', name); END $$""")
    player.to(4)
    assert_says(player.run("drop", "--yes", expect=BLOCKED), "pick(text)", "drop --rehearse")
    player.run("drop", "--rehearse", "--yes")
    assert not gate(player.write(quiet="1h"))["open"]
    assert gate(player.write())["open"]

    whole = "SELECT to_jsonb(p) ->> 'pii' FROM player p"
    db.conn.execute(f"CREATE VIEW v AS {whole}")
    assert_says(player.run("drop", "--yes", expect=BLOCKED), "view public.v")
    db.conn.execute("DROP VIEW v")
    db.track_statements()
    for query in (whole, "COPY player TO '/dev/null'"):
        db.conn.execute(query)
        player.see_old_readers_stop()
    player.run("drop", "--yes")


def test_a_role_whose_copy_is_not_tracked_shuts_the_gate(player):
    db = player.db
    app = db.create_role("app")
    db.conn.execute(f"""GRANT SELECT ON player TO {app};
        ALTER ROLE {app} SET pg_stat_statements.track_utility = off""")
    player.to(4)
    export = "COPY (SELECT pii FROM player) TO STDOUT"
    with psycopg.connect(db.dsn_as(app)) as conn, conn.cursor().copy(export) as rows:
        assert list(rows)
    refusal = player.run("drop", "--yes", expect=BLOCKED)
    assert_says(refusal, "track_utility is off", "drop --rehearse")
    follow_remedies(db, refusal.text)
    player.see_old_readers_stop()
    assert gate(player)["open"]


@pytest.mark.parametrize(
    "first, second",
    [
        ("SELECT x.logo FROM team x", "SELECT x.pii FROM player x"),
        ("SELECT pii FROM elsewhere.player", "SELECT pii FROM public.player"),
    ],
)
def test_a_reader_that_is_counted_under_another_text_shuts_the_gate(player, first, second):
    """From PostgreSQL 18 on, each pair has one query id, and only the first text is kept."""
    db = player.db
    db.conn.execute("""CREATE TABLE team (id int, name text, logo bytea);
        CREATE SCHEMA elsewhere; CREATE TABLE elsewhere.player (LIKE player)""")
    db.track_statements()
    db.conn.execute(first)
    player.to(4)
    db.conn.execute("SELECT x.name FROM team x; SELECT logo FROM team")
    assert gate(player)["open"]
    db.conn.execute(second)
    is_kept = db.one("SELECT count(*) FROM pg_stat_statements WHERE query = %s", [second])
    assert bool(is_kept) == (db.conn.info.server_version < 180000)
    player.see_old_readers_stop()


@pytest.mark.slow
def test_a_reader_on_a_listed_standby_shuts_the_gate(make_server, make_db, make_project):
    primary = make_server()
    project = make_project(db := make_db(server=primary))
    create_player(db, 3)
    project.env["PGPASSWORD"] = primary.password
    with primary.standby() as standby:
        dsn = standby.dsn(db.name)
        project.write(replicas=[dsn.replace(f":{primary.password}", "")]).to(4)
        assert gate(project)["open"]
        with psycopg.connect(dsn, autocommit=True) as report:
            report.execute("SET pg_stat_statements.track = top")
            report.execute("SELECT pii FROM player")
        assert_says(project.run("drop", "--yes", expect=BLOCKED), "select pii from", "the replica")
        assert gate(project)["open"]
    assert not gate(project)["open"]
