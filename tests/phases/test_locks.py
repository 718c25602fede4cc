"""The application does not wait for our DDL."""

import threading
import time

import pytest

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


def test_all_tables_share_one_budget_so_the_application_is_no_deadlock_victim(project):
    db, tables = project.db, [f"t{n}" for n in range(7)]
    for table in tables:
        create_player(db, table=table)
    project.write(*({"table": table} for table in tables), lock_timeout="600ms")
    holders = [open_transaction(db, table) for table in tables]
    step = project.start("add-columns")
    wait_until(lambda: db.one(OUR_WAIT))

    def release_one_by_one():  # each within the budget, were it counted for each lock
        for holder in holders[:-1]:
            holder.commit()
            time.sleep(0.3)

    releasing = threading.Thread(target=release_one_by_one)
    releasing.start()
    time.sleep(1.05)  # so that its deadlock check would come while we wait for the last table
    holders[-1].execute("UPDATE t0 SET note = 'closes the cycle' WHERE id = 1")
    holders[-1].commit()
    releasing.join()
    step.finish()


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
