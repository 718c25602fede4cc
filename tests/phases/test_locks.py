"""The application does not wait for our DDL."""

import pytest

from aegis_migrate.migration import proof
from support import wait_until
from support.project import create_player

OUR_WAIT = """SELECT mode FROM pg_locks l JOIN pg_stat_activity a USING (pid)
    WHERE NOT granted AND locktype = 'relation' AND a.datname = current_database()
      AND a.application_name = 'aegis-migrate'"""

MOVES = [
    (0, ["add-columns"], 1),
    (1, ["dual-write"], 2),
    (4, ["drop", "--yes"], 5),
    (5, ["rollback", "--yes"], 4),
    (2, ["rollback", "--yes"], 1),
    (1, ["rollback", "--yes"], 0),
]


def open_transaction(db, table="player"):
    holder = db.connect(autocommit=False)
    holder.execute(f"UPDATE {table} SET note = 'held' WHERE id = 50")
    return holder


@pytest.mark.slow
@pytest.mark.parametrize(("start", "command", "end"), MOVES)
def test_queries_pass_while_a_step_waits_for_its_lock(player, start, command, end):
    db = player.db
    if start:
        player.to(start)
    holder, app = open_transaction(db), db.connect()
    # Had our attempt no limit, this write would queue behind it for as long as `holder` is open.
    app.execute("SET lock_timeout = '5s'")
    step = player.start(*command)
    for _ in range(2):
        wait_until(lambda: db.one(OUR_WAIT) == "AccessExclusiveLock")
        app.execute("UPDATE player SET note = 'passes' WHERE id = 1")
    pid = holder.info.backend_pid
    holder.commit()
    assert f"pid {pid}" in step.finish().text
    assert player.status()["phase"] == end


def test_the_back_fill_and_both_flips_pass_an_open_transaction(player):
    player.write(lock_wait="0s").to(3)
    open_transaction(player.db)
    player.run("flip")
    player.back_to(2)
    player.run("backfill")


def test_a_step_gives_up_in_the_end_and_has_changed_nothing(player):
    before = player.write(lock_wait="500ms").schema()
    holder = open_transaction(player.db)
    result = player.run("add-columns", expect=3)
    assert f"pid {holder.info.backend_pid}" in result.text
    assert "held" not in result.text.replace("held by", "")  # its query could hold a secret
    holder.rollback()
    assert player.schema() == before


@pytest.mark.slow
def test_all_tables_share_one_budget(project):
    """With a budget for each lock, the application could wait for all of them in a row."""
    db, tables = project.db, ["t0", "t1", "t2"]
    for table in tables:
        create_player(db, table=table)
    project.write(*({"table": table} for table in tables), lock_timeout="600ms")
    holder = open_transaction(db, "t2")
    step = project.start("add-columns")
    waiting = "FROM pg_stat_activity WHERE wait_event = 'relation' AND datname = current_database()"
    message = wait_until(lambda: db.one(f"SELECT query {waiting}"))
    timeout, lock, *_ = message.split(";\n")
    assert timeout == "SET LOCAL statement_timeout = 600"
    assert all(f'"{table}"' in lock for table in tables)
    # It waits for t2 while it holds t0, and lets go of t0 rather than deadlock.
    holder.execute("UPDATE t0 SET note = 'closes the cycle' WHERE id = 1")
    holder.commit()
    step.finish()


WORK_UNDER_LOCK = """
CREATE TABLE work (xid xid8, statements int, rows_read bigint, is_one_message bool, file oid);
CREATE FUNCTION rows_read() RETURNS bigint LANGUAGE sql
    RETURN pg_stat_get_xact_tuples_returned('player'::regclass);
CREATE FUNCTION count_ddl() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
    IF EXISTS (SELECT FROM pg_locks WHERE pid = pg_backend_pid()
               AND relation = 'public.player'::regclass AND mode = 'AccessExclusiveLock') THEN
        INSERT INTO public.work VALUES (pg_current_xact_id(), (TG_EVENT = 'ddl_command_start')::int,
            public.rows_read(), current_query() LIKE '%IN ACCESS EXCLUSIVE MODE;%COMMIT',
            pg_relation_filenode('public.player'));
    END IF; END $$;
CREATE EVENT TRIGGER before_ddl ON ddl_command_start EXECUTE FUNCTION count_ddl();
CREATE EVENT TRIGGER after_ddl ON ddl_command_end EXECUTE FUNCTION count_ddl()"""


@pytest.mark.parametrize("mode", ["trigger", "application"])
def test_no_step_outstays_its_lock(player, mode, monkeypatch):
    """Under the exclusive lock there is one message, of few statements, that reads no row."""
    monkeypatch.setattr(proof, "APPLICATION_GRACE_SECONDS", 0.01)
    db = player.db
    db.conn.execute("ALTER TABLE player ALTER pii SET NOT NULL;" + WORK_UNDER_LOCK)
    player.write(dual_write=mode).to(5)
    player.back_to(0)
    holds = db.conn.execute(
        """SELECT sum(statements), max(rows_read) - min(rows_read), bool_and(is_one_message)
        FROM work GROUP BY xid"""
    ).fetchall()
    assert len(holds) == {"trigger": 9, "application": 11}[mode]
    assert max(statements for statements, _, _ in holds) <= 19
    assert {(rows, is_one_message) for _, rows, is_one_message in holds} == {(0, True)}
    assert db.one("SELECT count(DISTINCT file) FROM work") == 1


def test_a_client_that_freezes_while_waiting_keeps_no_lock(player):
    db = player.db
    player.write(lock_timeout="5s")
    holder = open_transaction(db)
    step = player.start("add-columns")
    wait_until(lambda: db.one(OUR_WAIT) == "AccessExclusiveLock")
    step.freeze()
    holder.commit()
    db.conn.execute("SET lock_timeout = '5s'; UPDATE player SET note = 'passes' WHERE id = 1")
    assert player.status()["phase"] == 1  # the server finished the step alone


@pytest.mark.slow
def test_a_step_outwaits_autovacuum_without_blocking_writers(make_server, make_db, make_project):
    server = make_server(settings={"autovacuum_naptime": "1s"})
    project = make_project(db := make_db(server=server))
    create_player(db, 5000)
    db.conn.execute(
        """ALTER TABLE player
            SET (autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1);
        UPDATE player SET note = 'dead'; SELECT pg_stat_force_next_flush()"""
    )
    wait_until(
        lambda: db.one("SELECT true FROM pg_stat_progress_vacuum WHERE relid = 'player'::regclass")
    )
    step = project.start("add-columns")
    wait_until(lambda: db.one(OUR_WAIT) == "ShareUpdateExclusiveLock")
    db.conn.execute("SET lock_timeout = '100ms'; UPDATE player SET note = 'passes' WHERE id = 1")
    step.finish()
    assert "canceling autovacuum task" in server.log_path.read_text()


@pytest.mark.slow
def test_an_anti_wraparound_vacuum_is_named_and_waited_for(make_server, make_db, make_project):
    settings = {"autovacuum_naptime": "1s", "deadlock_timeout": "300ms"}
    project = make_project(db := make_db(server=make_server(settings=settings)))
    create_player(db, 5000)
    project.write(lock_wait="0s").to(1)
    db.conn.execute(
        """ALTER TABLE player SET (autovacuum_enabled = off, autovacuum_freeze_max_age = 100000,
            autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1)"""
    )
    db.conn.execute(
        "DO $$ BEGIN FOR n IN 1..100100 LOOP PERFORM txid_current(); COMMIT; END LOOP; END $$"
    )
    vacuum = "SELECT pid FROM pg_stat_activity WHERE query LIKE 'autovacuum:%player%wraparound%'"
    pid = wait_until(lambda: db.one(vacuum))
    step = project.start("dual-write")
    wait_until(lambda: db.one("SELECT waiting_for FROM aegis_migrate.controls"))
    db.conn.execute(f"SELECT pg_cancel_backend({pid})")
    assert f"pid {pid} (an anti-wraparound vacuum" in step.finish().text


def test_a_stalled_synchronous_standby_does_not_prolong_our_lock(
    make_server, make_db, make_project
):
    project = make_project(db := make_db(server=make_server()))
    create_player(db)
    project.to(1)
    db.conn.execute("ALTER SYSTEM SET synchronous_standby_names = 'absent'")
    db.conn.execute("SELECT pg_reload_conf()")
    step = project.start("dual-write")
    try:
        wait_until(lambda: db.one("SELECT true FROM pg_stat_activity WHERE wait_event = 'SyncRep'"))
        db.conn.execute("SET lock_timeout = '1s'")
        assert db.one("SELECT count(*) FROM player") == 50
    finally:  # or dropping the database would wait for that standby too
        db.conn.execute("ALTER SYSTEM RESET synchronous_standby_names")
        db.conn.execute("SELECT pg_reload_conf()")
    step.finish()
