"""Locks on untidy databases: many partitions, busy tables, standbys and other people's DDL."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest

from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation
from aegis_migrate.engine import vacuum
from aegis_migrate.locking import ddl, footprint
from aegis_migrate.playbook import parse
from support import wait_until
from support.ledger import PASSPHRASE
from support.project import create_player, legacy_plaintext

OUR_LOCK = """SELECT mode FROM pg_locks l JOIN pg_stat_activity a USING (pid)
    WHERE relation = 'player'::regclass AND a.datname = current_database()
      AND a.application_name = 'aegis-migrate' AND granted = %s AND mode = %s"""


def create_partitioned(db, partitions, columns=("pii",)):
    definitions = ", ".join(f"{name} bytea NOT NULL" for name in columns)
    db.conn.execute(f"CREATE TABLE player (id int, {definitions}) PARTITION BY LIST (id)")
    for n in range(partitions):
        db.conn.execute(f"CREATE TABLE player_{n} PARTITION OF player FOR VALUES IN ({n})")
    values = ", ".join(
        [f"pgp_sym_encrypt('secret ' || n, '{PASSPHRASE}', 's2k-mode=1')"] * len(columns)
    )
    db.conn.execute(f"INSERT INTO player SELECT n, {values} FROM generate_series(0, 2) n")


@pytest.mark.slow
def test_no_transaction_takes_more_lock_slots_than_plan_says(project, monkeypatch):
    """Nor does the number grow with the columns: each transaction alters one of them."""
    db, columns, partitions = project.db, ["pii", "email", "phone"], 40
    monkeypatch.setattr(footprint, "RELATIONS_PER_TRANSACTION", partitions)
    create_partitioned(db, partitions, columns)
    project.write(*({"column": name} for name in columns))
    phases = project.run("plan", "--json").json["phases"]
    predicted = max(phase["exclusive_locks"]["lock_slots"] for phase in phases)
    assert predicted == 4 * (partitions + 1)
    project.run("keys", "create", "pii")
    # The history's entry is the last statement of each transaction.
    db.conn.execute(
        """CREATE TABLE slots (taken int);
        CREATE FUNCTION count_slots() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO public.slots SELECT count(DISTINCT (relation, classid, objid))
            FROM pg_locks WHERE pid = pg_backend_pid()
              AND (locktype = 'object' OR relation::regclass::text ~ '^player');
            RETURN NULL; END $$;
        CREATE TRIGGER count_slots AFTER INSERT ON aegis_migrate.history
        EXECUTE FUNCTION count_slots()"""
    )
    project.to(5)
    project.back_to(0)
    our_own_objects = 10  # such as the reader, whatever the partitions
    assert partitions < db.one("SELECT max(taken) FROM slots") <= predicted + our_own_objects
    assert legacy_plaintext(db, 2) == "secret 2"


@pytest.mark.slow
def test_a_table_too_large_for_the_lock_table_is_refused(make_server, make_db, make_project):
    few = {"max_connections": 20, "max_locks_per_transaction": 10, "max_wal_senders": 1}
    server = make_server(settings=few | {"max_worker_processes": 1})
    project = make_project(db := make_db(server=server))
    create_partitioned(db, 50)
    assert project.refusal("add-columns") == {"lock-headroom"}
    for n in range(50, 70):
        db.conn.execute(f"CREATE TABLE player_{n} PARTITION OF player FOR VALUES IN ({n})")
    refusal = project.run("add-columns", expect=3).text
    assert "could not be rolled back" in refusal
    assert project.status()["phase"] == 0
    db.conn.execute(re.search("ALTER SYSTEM .*?;", refusal)[0])
    del server.settings["max_locks_per_transaction"]
    server.restart()
    db.conn = db.connect()
    project.to(5)
    project.back_to(0)


def keep_busy(stack, db, table):
    """A client whose short transactions follow each other with no pause.

    Their lengths vary, since clients that kept in step would free the tables in one wave.
    """
    done = threading.Event()

    def work(conn):
        while not done.is_set():
            conn.execute(f"SELECT count(*), pg_sleep(0.03 + 0.06 * random()) FROM {table}")

    thread = threading.Thread(target=work, args=(db.connect(),))
    thread.start()
    stack.callback(thread.join)
    stack.callback(done.set)


@pytest.mark.slow
def test_busy_tables_are_taken_one_by_one_and_a_copy_with_its_source(project):
    db, tables = project.db, [f"t{n:02}" for n in range(20)]
    for table in tables:
        create_player(db, rows=1, table=table)
    db.conn.execute(
        """CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN INSERT INTO t19 SELECT OLD.*; RETURN NULL; END $$;
        CREATE TRIGGER audit AFTER DELETE ON t00 FOR EACH ROW EXECUTE FUNCTION audit()"""
    )
    project.write(*({"table": table} for table in tables))
    with ExitStack() as stack:
        for table in tables:
            keep_busy(stack, db, table)
        assert "one by one" in project.run("add-columns").text
    assert project.status()["phase"] == 1
    scripts = [entry["sql"] or "" for entry in project.run("history", "--json").json]
    altered = [set(re.findall(r'"(t\d\d)" ADD COLUMN', script)) for script in scripts]
    assert [each for each in altered if len(each) > 1] == [{"t00", "t19"}]


@pytest.mark.slow
def test_short_transactions_are_not_blamed_as_a_long_one(project):
    db = project.db
    create_partitioned(db, 40)
    project.write(lock_wait="0s", lock_timeout="500ms")
    with ExitStack() as stack:
        for n in range(40):
            keep_busy(stack, db, f"player_{n}")
        refusal = project.run("add-columns", expect=3).text
        assert "Raise cutover.lock_timeout" in refusal
        assert "pg_terminate_backend" not in refusal
        project.write(lock_timeout="20s").run("add-columns")


@pytest.mark.slow
def test_readers_on_a_listed_standby_are_waited_out(make_server, make_db, make_project):
    primary = make_server()
    project = make_project(db := make_db(server=primary))
    create_partitioned(db, 3)
    project.env["PGPASSWORD"] = primary.password
    with (
        primary.standby() as standby,
        psycopg.connect(standby.dsn(db.name)) as report,
        psycopg.connect(standby.dsn(db.name), autocommit=True) as lookup,
    ):
        wait_until(lambda: db.one("SELECT count(*) FROM pg_stat_replication"), "the standby")
        assert "the playbook lists 0" in project.run("plan").text
        listed = [standby.dsn(db.name).replace(f":{primary.password}", "")]
        report.execute("SELECT count(*) FROM player_1")
        refusal = project.write(replicas=listed, lock_wait="300ms").run("add-columns", expect=3)
        assert f"pid {report.info.backend_pid}" in refusal.text
        assert f"replica {standby.host}:{standby.port}" in refusal.text

        step = project.write(replicas=listed).start("add-columns")
        db.conn.execute("DELETE FROM aegis_migrate.controls")
        wait_until(lambda: db.one("SELECT waiting_for FROM aegis_migrate.controls"))
        # Replay has passed all that the step has done so far, and so is not stuck at its lock.
        replayed = f"SELECT pg_last_wal_replay_lsn() >= '{db.one('SELECT pg_current_wal_lsn()')}'"
        wait_until(lambda: lookup.execute(replayed).fetchone()[0], "the replay")
        assert report.execute("SELECT count(*) FROM player").fetchone() == (3,)
        report.commit()
        step.finish()
    assert project.write(replicas=listed).refusal("dual-write") == {"standby-readers"}
    assert "does not answer" in project.back_to(0).text


def test_the_proof_gives_way_to_ddl(player):
    db = player.db
    db.conn.execute(
        """CREATE TABLE brake (is_on bool); INSERT INTO brake VALUES (true);
        CREATE FUNCTION slow(id bigint) RETURNS bool LANGUAGE sql IMMUTABLE
        AS 'SELECT pg_sleep(CASE WHEN is_on THEN 600 ELSE 0 END) IS NOT NULL FROM public.brake';
        ALTER TABLE player ADD CONSTRAINT slow CHECK (slow(id)) NOT VALID"""
    )
    statement = "ALTER TABLE player VALIDATE CONSTRAINT slow"
    with Database(db.dsn) as ours:
        arguments = (ours, parse.load(player.playbook), Relation("public", "player"), statement)
        scan = threading.Thread(target=ddl.run_scan, args=arguments)
        scan.start()
        wait_until(lambda: db.one("SELECT true FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))
        with db.conn.transaction():
            db.conn.execute("SET LOCAL lock_timeout = '30s'; ALTER TABLE player ADD extra int")
            db.conn.execute("UPDATE brake SET is_on = false")
        scan.join()
    assert db.one("SELECT convalidated FROM pg_constraint WHERE conname = 'slow'")


def test_our_vacuum_gives_way_to_ddl(db):
    create_player(db, 20_000, options="s2k-mode=1")
    db.conn.execute(
        f"""ALTER TABLE player SET (autovacuum_enabled = off);
        ALTER DATABASE {db.name} SET vacuum_cost_delay = 100;
        ALTER DATABASE {db.name} SET vacuum_cost_limit = 1"""
    )
    with Database(db.dsn) as ours, ThreadPoolExecutor(1) as threads:
        running = threads.submit(vacuum.vacuum, ours, Relation("public", "player"))
        wait_until(
            lambda: db.one(
                "SELECT pid FROM pg_stat_progress_vacuum WHERE relid = 'player'::regclass"
            )
        )
        db.conn.execute("SET lock_timeout = '30s'; ALTER TABLE player ADD extra int")
        assert isinstance(running.exception(), psycopg.errors.QueryCanceled)


@pytest.mark.slow
def test_the_proof_names_who_holds_the_table(player, monkeypatch):
    db = player.db
    player.write(lock_wait="0s").to(4)
    db.conn.execute(f"ALTER DATABASE {db.name} SET deadlock_timeout = '300ms'")
    holder, run_scan = db.connect(autocommit=False), ddl.run_scan

    def scan_behind_other_ddl(*arguments):
        holder.execute("LOCK player IN SHARE UPDATE EXCLUSIVE MODE")
        try:
            run_scan(*arguments)
        finally:
            holder.rollback()

    monkeypatch.setattr(ddl, "run_scan", scan_behind_other_ddl)
    assert f"held by pid {holder.info.backend_pid}" in player.run("drop", "--yes", expect=3).text
    assert player.status()["phase"] == 4


@pytest.mark.slow
def test_an_override_is_recorded_once_though_the_first_attempt_timed_out(player):
    db = player.db
    player.write({"lookup": "exact"}, quiet="1h").to(3)
    holder = db.connect(autocommit=False)
    holder.execute("SELECT FROM player")
    step = player.start("rollback", "--yes", "--override", "new-writes", "--reason", "tested")
    wait_until(lambda: db.one(OUR_LOCK, (False, "AccessExclusiveLock")))
    # The gate shuts only now, so that it is the step's last look that overrides it.
    db.conn.execute("UPDATE player SET pii_aegis = aegis_encrypt('new', 'pii') WHERE id = 1")
    for _ in range(2):
        wait_until(lambda: not db.one(OUR_LOCK, (False, "AccessExclusiveLock")))
        wait_until(lambda: db.one(OUR_LOCK, (False, "AccessExclusiveLock")))
    wait_until(lambda: not db.one(OUR_LOCK, (False, "AccessExclusiveLock")))
    holder.commit()
    step.finish()
    assert db.one("SELECT count(*) FROM aegis_migrate.history WHERE event = 'override'") == 1


@pytest.mark.slow
@pytest.mark.parametrize("command", [["rollback", "--to", 4], ["drop"]], ids=lambda words: words[0])
def test_a_partition_detached_during_a_rehearsal_can_be_attached_again(project, command):
    db = project.db
    create_partitioned(db, 3)
    project.to(4)
    project.run("drop", "--rehearse", "--yes")
    db.conn.execute("ALTER TABLE player DETACH PARTITION player_1")
    said = project.run(*command, "--yes").text
    if command == ["drop"]:
        assert "rollback --to 4`, attach it, and run `aegis-migrate drop`" in said
        project.back_to(4)
    db.conn.execute("ALTER TABLE player ATTACH PARTITION player_1 FOR VALUES IN (1)")
    project.run("drop", "--yes")
    assert db.one("SELECT p.pii_plain FROM player p WHERE id = 1") == "secret 1"


def test_a_partition_that_missed_the_rollback_is_named_with_its_remedy(project):
    db = project.db
    create_partitioned(db, 3)
    project.to(2)
    db.conn.execute("ALTER TABLE player DETACH PARTITION player_1")
    db.conn.execute(re.search("ALTER TABLE .*;", project.back_to(0).text)[0])
    db.conn.execute("ALTER TABLE player ATTACH PARTITION player_1 FOR VALUES IN (1)")
    assert legacy_plaintext(db, 1) == "secret 1"
