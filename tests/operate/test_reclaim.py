"""`reclaim`, judged by the bytes in the server's files."""

import re
import signal
from pathlib import Path

import psycopg
import pytest

from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation
from aegis_migrate.reclaim import statistics
from support import need, wait_until
from support.debian import DEBIAN, running_debian_server
from support.ledger import PASSPHRASE
from support.project import create_player


def dropped(project, table="player", analyze=True, **playbook):
    """Takes 40 rows, one of them in TOAST, to phase 5. Returns a piece of each old ciphertext."""
    db = project.db
    if not db.one("SELECT to_regclass(%s)", (table,)):
        create_player(db, 40, table=table)
    large = f"UPDATE {table} SET pii = pgp_sym_encrypt(repeat('x', 50000), %s) WHERE id = 1"
    db.conn.execute(large, (PASSPHRASE,))
    pieces = db.one(f"SELECT array_agg(substr(pii, 30, 24)) FROM {table}")
    if analyze:  # as autovacuum may at any time
        db.conn.execute(f"ANALYZE {table}")
    project.write({"table": table}, **playbook).to(5)
    return pieces


def found_on_disk(db, pieces):
    """In any file of the database: heap, TOAST or index."""
    db.conn.execute("CHECKPOINT")
    oid = db.one("SELECT oid::text FROM pg_database WHERE datname = current_database()")
    # A relation's files are named by number. Others, such as a cache's draft, come and go.
    folder = db.server.data_directory / "base" / oid
    files = b"".join(file.read_bytes() for file in folder.glob("[0-9]*"))
    return sum(piece in files for piece in pieces)


def reclaims(project):
    return [e["details"] for e in project.run("history", "--json").json if e["event"] == "reclaim"]


def test_vacuum_full_only_on_request_and_again_after_a_second_drop(project):
    db = project.db
    create_player(db, 40)
    assert "needs phase 5" in project.run("reclaim", "--yes", expect=3).err
    pieces = dropped(project)
    assert project.status()["next_command"] == "aegis-migrate reclaim"

    refused = project.run("reclaim", "--yes", expect=3)
    assert re.search(r"locks out reads and writes for \d+m?s to .* kB of free disk", refused.out)
    assert "pg_repack is not installed" in refused.err and "--vacuum-full" in refused.err
    dry_run = project.run("reclaim", "--dry-run").out
    assert 'VACUUM (FULL) "public"."player";' in dry_run and "pg_repack is not installed" in dry_run
    project.run("reclaim", "--vacuum-full", stdin="n\n", expect=1)
    assert found_on_disk(db, pieces) == 40

    project.run("reclaim", "--vacuum-full", "--yes")
    assert found_on_disk(db, pieces) == 0
    assert db.one("SELECT count(*) FROM player p WHERE p.pii_plain = 'secret ' || id") == 39
    (entry,) = reclaims(project)
    assert entry["bytes_after"] < entry["bytes_before"]
    assert "Already done" in project.run("reclaim").out
    assert project.status()["next_command"] is None

    project.back_to(4)
    pieces = dropped(project)
    project.run("reclaim", "--vacuum-full", "--yes")
    assert found_on_disk(db, pieces) == 0


@pytest.mark.slow
def test_partitions_go_one_at_a_time_and_queries_pass_while_it_waits(project):
    db = project.db
    create_player(db, 40, table="source")
    db.conn.execute("""CREATE TABLE player (LIKE source) PARTITION BY RANGE (id);
        CREATE TABLE a PARTITION OF player FOR VALUES FROM (0) TO (21)
            WITH (autovacuum_enabled = off);
        CREATE TABLE b PARTITION OF player DEFAULT;
        INSERT INTO player TABLE source; DROP TABLE source""")
    pieces = dropped(project, analyze=False, lock_timeout="50ms")
    reader = db.connect()
    with reader.transaction():
        reader.execute("TABLE b")
        reclaim = project.start("reclaim", "--vacuum-full", "--yes")
        blocked = wait_until(lambda: project.status()["blocked"], "the wait")
        assert f"pid {reader.info.backend_pid}" in blocked
        wait_until(lambda: db.one("SELECT count(*) FROM pg_locks WHERE NOT granted"), "a new try")
        db.conn.execute("SET lock_timeout = '10s'; UPDATE b SET note = 'passed'")
        reclaim.send_signal(signal.SIGINT)
        reclaim.finish(1)
    assert found_on_disk(db, pieces) == 20
    project.run("reclaim", "--vacuum-full", "--yes")
    assert found_on_disk(db, pieces) == 0
    assert [entry["table"] for entry in reclaims(project)] == ["public.a", "public.b"]


def sampled_everywhere(project):
    """Puts old values in the statistics of a parent, an index and a statistics object."""
    db = project.db
    create_player(db, 40, table="source")
    db.conn.execute("""CREATE TABLE player (LIKE source) PARTITION BY RANGE (id);
        CREATE TABLE a PARTITION OF player DEFAULT;
        INSERT INTO player TABLE source; DROP TABLE source;
        CREATE INDEX sampled ON a (substr(pii, 20, 40));
        CREATE STATISTICS sampled (mcv) ON id, pii FROM player;
        ANALYZE player; DROP INDEX sampled; DROP STATISTICS sampled""")
    return dropped(project)


@pytest.mark.slow
@pytest.mark.parametrize("in_the_way", ["snapshot", "slot", "lock"])
def test_it_says_what_keeps_old_values_in_the_statistics_and_clears_them_later(project, in_the_way):
    db, other = project.db, project.db.connect()
    if in_the_way == "slot":
        other.execute("SELECT pg_create_logical_replication_slot('behind', 'pgoutput', true)")
    if in_the_way == "snapshot":  # `drop` waits for snapshots, but only in its own database
        other = psycopg.connect(db.server.dsn(), autocommit=True)
        other.execute("BEGIN; SELECT pg_current_xact_id()")
    with other:
        pieces = sampled_everywhere(project)
        if in_the_way == "lock":
            other.execute("BEGIN; SELECT count(*) FROM pg_stats")
        project.write(lock_wait="1s", lock_timeout="50ms")
        said = project.run("reclaim", "--vacuum-full", "--yes", expect=3).err
        cause = {
            "snapshot": f"pid {other.info.backend_pid}",
            "slot": "slot behind",
            "lock": "within 50ms",
        }
        assert "remain in pg_statistic" in said and cause[in_the_way] in said
        if in_the_way != "lock":  # a rewrite that did not wait is found out afterwards
            with Database(db.dsn) as ours:
                drop = statistics.last_drop(ours, [Relation("public", "player")])
                with pytest.raises(statistics.NotCleared, match="kept rows"):
                    statistics.rewrite(ours, drop, 5)
        assert found_on_disk(db, pieces) > 0
        assert project.status()["next_command"] == "aegis-migrate reclaim"
    project.write(lock_timeout="5s")
    assert "hold none of it" in project.run("reclaim", "--yes").out
    assert found_on_disk(db, pieces) == 0


def test_a_plain_owner_is_told_what_a_superuser_must_run(project):
    db, owner = project.db, project.db.create_role()
    pieces = sampled_everywhere(project)
    db.conn.execute(f"""ALTER TABLE player OWNER TO {owner}; ALTER TABLE a OWNER TO {owner};
        GRANT ALL ON ALL TABLES IN SCHEMA aegis_migrate TO {owner}""")
    as_owner = ("reclaim", "--vacuum-full", "--yes", "--dsn", db.dsn_as(owner))
    assert "takes the database's owner" in project.run(*as_owner, "--dry-run").out
    project.run(*as_owner, expect=3)
    said = project.run(*as_owner, expect=3).err
    assert project.status()["next_command"] == "aegis-migrate reclaim"
    assert "remain in pg_statistic" in said and found_on_disk(db, pieces) > 0
    for statement in re.findall(r"^    (.*;)$", said, re.MULTILINE):
        db.conn.execute(statement)
    assert "hold none of it" in project.run(*as_owner).out
    assert found_on_disk(db, pieces) == 0


def test_only_the_owner_may(project):
    dropped(project)
    stranger = project.db.dsn_as(project.db.create_role())
    result = project.run("reclaim", "--vacuum-full", "--yes", "--dsn", stranger, expect=3)
    assert "Only its owner" in result.err


@pytest.fixture(scope="module")
def debian_server():
    """Debian's own PostgreSQL, since its pg_repack is built for that. It has no pg_aegis."""
    need(str(DEBIAN / "pg_repack"))
    with running_debian_server() as server:
        yield server


@pytest.fixture
def repacking(debian_server, make_db, make_project):
    project = make_project(make_db(server=debian_server))
    project.db.conn.execute("CREATE EXTENSION pg_repack")
    project.env["PATH"] = f"{DEBIAN}:/usr/bin:/bin"
    return project


def start_and_hold_its_copy(project, table):
    """pg_repack waits for older transactions before it copies, with its trigger in place."""
    older = project.db.connect(autocommit=False)
    older.execute("SELECT pg_current_xact_id()")
    reclaim = project.start("reclaim", "--yes")
    waiting = """SELECT count(*) FROM pg_stat_activity
        WHERE application_name = 'pg_repack' AND query LIKE '%virtualtransaction = ANY%'"""
    wait_until(lambda: project.db.one(waiting), "pg_repack to begin")
    project.db.conn.execute(f"UPDATE {table} SET note = 'meanwhile'")
    return reclaim, older


def leftovers(db):
    return db.one("SELECT count(*) FROM pg_trigger WHERE tgname = 'repack_trigger'")


@pytest.mark.slow
def test_pg_repack_removes_the_bytes_online_also_after_it_was_killed(repacking):
    db, table = repacking.db, '"Card Holder"'
    pieces = dropped(repacking, table, dual_write="application")
    assert "pg_repack works online" in repacking.run("reclaim", "--dry-run").out
    killed, older = start_and_hold_its_copy(repacking, table)
    (child,) = Path(f"/proc/{killed.pid}/task/{killed.pid}/children").read_text().split()
    arguments = Path(f"/proc/{child}/cmdline").read_text()
    assert "--no-kill-backend" in arguments and db.server.password not in arguments
    killed.kill_group()
    older.rollback()
    assert (leftovers(db), found_on_disk(db, pieces)) == (1, 40)

    reclaim, older = start_and_hold_its_copy(repacking, table)
    db.conn.execute(f"UPDATE {table} SET note = 'again'")
    older.rollback()
    reclaim.finish()
    assert (leftovers(db), found_on_disk(db, pieces)) == (0, 0)
    assert db.one(f"SELECT count(pii_aegis) FROM {table} WHERE note = 'again'") == 40
    assert reclaims(repacking)[0]["method"] == "pg_repack"


@pytest.mark.slow
def test_ctrl_c_takes_pg_repacks_trigger_off(repacking):
    dropped(repacking, dual_write="application")
    reclaim, _ = start_and_hold_its_copy(repacking, "player")
    reclaim.send_signal(signal.SIGINT)
    assert "Stopped" in reclaim.finish(1).err
    assert leftovers(repacking.db) == 0

    repacking.db.conn.execute("ALTER TABLE player DROP CONSTRAINT player_pkey")
    assert "needs a primary key" in repacking.run("reclaim", "--yes", expect=3).err


@pytest.mark.soak
def test_pg_repack_gives_way_to_a_long_transaction_and_does_not_end_it(repacking):
    db = repacking.db
    dropped(repacking, dual_write="application")
    reclaim, older = start_and_hold_its_copy(repacking, "player")
    reader = db.connect()
    with reader.transaction():
        reader.execute("TABLE player")
        assert "A pg_repack is at work" in repacking.run("reclaim", "--yes", expect=3).err
        older.rollback()
        wait_until(lambda: repacking.status()["blocked"], "pg_repack to give up")
        db.conn.execute("SET lock_timeout = '5s'; UPDATE player SET note = 'passed'")
        assert reader.execute("SELECT count(*) FROM player").fetchone() == (40,)
    assert "did not rewrite public.player. Another session" in reclaim.finish(1).err
    assert (leftovers(db), reclaims(repacking)) == (0, [])
