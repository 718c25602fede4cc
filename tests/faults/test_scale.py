"""The engine's costs, counted in rows read and calls made: many rejects, partitions and xids."""

import pytest

from aegis_migrate.database.connection import Database
from aegis_migrate.engine import queue, rejects, runs
from aegis_migrate.engine.jobs.fill import Fill
from aegis_migrate.engine.jobs.keep import Keep
from aegis_migrate.engine.jobs.verify import Verify
from aegis_migrate.engine.reading import TableReader
from aegis_migrate.sandbox import account
from aegis_migrate.schema import state_store
from support.ledger import PASSPHRASE
from support.project import create_player, legacy_plaintext, write_legacy
from support.servers import need_embedded

REJECTS = 1000
LOCKS = "SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'relation'"


def job_of(db, kind):
    state = state_store.load(db, "player-pii")
    return state, kind(state.name, state.targets)


def create_partitioned(db, partitions, table="player"):
    db.conn.execute(f"CREATE TABLE {table} (id bigint, pii bytea) PARTITION BY LIST (id)")
    for n in range(partitions):
        db.conn.execute(f"CREATE TABLE {table}_{n} PARTITION OF {table} FOR VALUES IN ({n})")
    db.conn.execute(
        f"INSERT INTO {table} SELECT n, pgp_sym_encrypt('secret ' || n, %s, 's2k-count=1024')"
        " FROM generate_series(0, %s::int - 1) n",
        (PASSPHRASE, partitions),
    )


@pytest.mark.parametrize("statistics", ["none", "of another run"])
def test_each_reject_is_looked_up_once_whatever_the_statistics(project, statistics):
    conn = project.db.conn
    create_player(project.db, REJECTS + 10)
    project.to(2)
    conn.execute("ALTER TABLE aegis_migrate.rejects SET (autovacuum_enabled = off)")
    with Database(project.db.dsn) as db:
        state, job = job_of(db, Fill)
        if statistics != "none":
            other = runs.open_run(db, state, job_of(db, Verify)[1])
            conn.execute(
                "INSERT INTO aegis_migrate.rejects SELECT %s, %s, '', n, 'erased'"
                " FROM generate_series(1, 1000) n",
                (other, state.targets[0].slug),
            )
            conn.execute("ANALYZE aegis_migrate.rejects")
        conn.execute(
            "INSERT INTO aegis_migrate.rejects SELECT %s, %s, sha256(pii), '', 'wrong key'"
            " FROM player WHERE id > 10",
            (runs.open_run(db, state, job), state.targets[0].slug),
        )
        read = """SELECT pg_stat_get_xact_tuples_returned('aegis_migrate.rejects'::regclass)
            + pg_stat_get_xact_tuples_returned('aegis_migrate.rejects_pkey'::regclass)"""
        for count in (
            lambda: rejects.unconverted(db, job, 5, untried_too=False).total,
            lambda: rejects.unconverted(db, job, 5, untried_too=True).causes["wrong key"],
            lambda: runs.sweep(db, job)[0]["public.player"].rejected,
            lambda: runs.sweep(db, job_of(db, Keep)[1])[0]["public.player"].pending,
        ):
            with db.transaction(max_parallel_workers_per_gather="0"):
                before = db.value(read)
                assert count() == REJECTS
                assert db.value(read) - before <= 3 * REJECTS


@pytest.mark.slow
def test_a_rebuild_calls_pgcrypto_for_many_small_partitions_at_once(project):
    db = project.db
    create_partitioned(db, 100)
    project.to(5)
    db.conn.execute(
        """CREATE SEQUENCE calls; CREATE FUNCTION count_call() RETURNS event_trigger
        LANGUAGE plpgsql AS $$ BEGIN PERFORM nextval('public.calls'); END $$;
        CREATE EVENT TRIGGER count_call ON ddl_command_end WHEN TAG IN ('CREATE TABLE')
        EXECUTE FUNCTION count_call()"""
    )
    project.back_to(4)
    assert db.one("SELECT last_value FROM calls") < 50
    assert legacy_plaintext(db, 99) == "secret 99"


def test_opening_a_run_does_not_lock_the_partitions_of_all_tables_at_once(project, monkeypatch):
    for table in ("player", "coach"):
        create_partitioned(project.db, 30, table)
    project.write({}, {"table": "public.coach"}).to(2)
    held, add = [], queue.add

    def add_and_count(db, *args):
        add(db, *args)
        held.append(db.value(LOCKS))

    monkeypatch.setattr(queue, "add", add_and_count)
    with Database(project.db.dsn) as db:
        runs.open_run(db, *job_of(db, Fill))
        with db.transaction():
            db.execute("SELECT FROM player")
            assert held[0] <= db.value(LOCKS)


@pytest.mark.slow
def test_verify_takes_no_frozen_row_for_a_new_one(make_server, make_db, make_project):
    need_embedded("move the transaction counter")
    server = make_server(settings={"autovacuum": "off"})
    project = make_project(db := make_db(server=server))
    create_player(db)
    project.to(3)
    db.conn.execute("VACUUM FREEZE")
    with Database(server.dsn()) as postgres:
        postgres.execute("VACUUM FREEZE")
    server.stop()
    xid = 2**31 + 2**20  # the first of a pg_xact file, which must exist
    (server.data_directory / "pg_xact" / f"{xid >> 20:04X}").write_bytes(bytes(8192))
    account.hand_over(server.data_directory)
    reset = ["-x", str(xid), "-u", str(xid), "-D", server.data_directory]
    account.run([server.bin("pg_resetwal"), *reset])
    server.start()

    with Database(db.dsn) as ours:
        _, job = job_of(ours, Verify)
        table = job.targets[0].table
        reader = TableReader(ours, job, table, job.targets)

        def written_since(start):
            chunk = queue.Chunk.whole(table, table)
            with reader.written_since([chunk], str(start)) as batches:
                return [key for batch in batches for key in batch.rows.keys]

        write_legacy(db.connect(), 7, "moved")
        assert written_since(xid) == ["id = '7'"]
        # A run that began too long ago to tell, or in the cluster that a dump came from.
        assert len(written_since(1000)) == len(written_since(xid + 1000)) == 50
    assert project.run("verify", "--json").json["rows"] == 50
