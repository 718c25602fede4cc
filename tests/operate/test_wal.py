"""What the back-fill does about WAL: passes, short row locks, the limit and the archiver."""

import pytest

from aegis_migrate.engine import passes
from support import wait_until
from support.ledger import PASSPHRASE
from support.project import create_player

ROWS = 12_000
FREQUENT_CHECKPOINTS = {"min_wal_size": "32MB", "max_wal_size": "32MB", "autovacuum": "off"}
WRONG_ROWS = """SELECT count(*) FROM player
    WHERE aegis_decrypt(pii_aegis, 'pii') IS DISTINCT FROM pgp_sym_decrypt(pii, %s)"""
# The page of each row that is still where it was before the back-fill.
STAYED = """SELECT avg(((player.ctid::text::point)[0] = page)::int)::float8
    FROM player JOIN was USING (id)"""


@pytest.mark.parametrize("row_bytes", [60, 150, 250])
@pytest.mark.parametrize("growth", [30, 75, 300])
def test_each_later_pass_fits_the_room_that_the_first_one_left(row_bytes, growth):
    rows = 8168 // row_bytes
    first, *later = passes.sizes(rows, row_bytes, growth)
    room = first * row_bytes
    for count in later:
        assert count * (row_bytes + growth) <= room
        room -= count * growth
    assert first + sum(later) == rows
    assert len(later) < passes.MOST_PASSES


@pytest.mark.slow
def test_rows_stay_on_their_page_unless_an_old_snapshot_stops_pruning(
    make_server, make_db, make_project
):
    project = make_project(make_db(server=make_server(settings=FREQUENT_CHECKPOINTS)))
    db = project.db
    create_player(db, ROWS, "s2k-mode=1")
    db.conn.execute("UPDATE player SET note = rpad('', 400, md5(id::text))")
    for number in range(24):  # so many that their pages outweigh the WAL between checkpoints
        db.conn.execute(f"CREATE INDEX ON player (sha512(int8send(id + {number})))")

    def share_that_stays(forward):
        db.conn.execute("VACUUM FULL ANALYZE player")
        db.conn.execute("DROP TABLE IF EXISTS was")
        db.conn.execute("CREATE TABLE was AS SELECT id, (ctid::text::point)[0] page FROM player")
        forward()
        assert db.one(WRONG_ROWS, (PASSPHRASE,)) == 0
        return db.one(STAYED)

    def under_an_old_snapshot():
        with db.connect(autocommit=False) as report:
            report.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            project.write(backfill={"workers": 2}, lock_wait="1s").run("backfill", expect=3)
        project.write(backfill={"workers": 2})

    project.write(backfill={"workers": 2}).to(2)
    assert share_that_stays(under_an_old_snapshot) < 0.1
    project.back_to(1)
    project.to(2)
    assert share_that_stays(lambda: project.to(3)) > 0.6
    assert project.status()["rows_done"] == ROWS
    project.to(5)
    assert share_that_stays(lambda: project.back_to(4)) > 0.6


@pytest.mark.slow
def test_a_write_that_turns_slow_stops_taking_rows(project):
    db = project.db
    create_player(db, 60)
    db.conn.execute(
        """CREATE FUNCTION slow_disk() RETURNS boolean LANGUAGE sql
        AS 'SELECT pg_sleep(0.01) IS NOT NULL';
        ALTER TABLE player ADD CHECK (slow_disk()) NOT VALID"""
    )
    project.to(3)
    largest_transaction = "SELECT max(n) FROM (SELECT count(*) n FROM player GROUP BY xmin::text) t"
    assert db.one(largest_transaction) <= 4
    assert db.one("SELECT round FROM aegis_migrate.runs") == 1  # no row was left to a sweep
    assert db.one(WRONG_ROWS, (PASSPHRASE,)) == 0


@pytest.mark.slow
def test_workers_keep_to_the_wal_limit(project):
    create_player(project.db, 3000, "s2k-mode=1")
    project.write(backfill={"workers": 2, "max_wal_per_second": "20kB"}).to(2)
    backfill = project.start("backfill")

    def is_waiting():
        return any("WAL limit" in worker["doing"] for worker in project.status()["workers"])

    wait_until(is_waiting)
    status = project.status()
    assert status["wal_limit"] == 20 * 1024
    assert status["wal_bytes"] > 0
    assert status["rows_done"] < 3000
    assert "at most 20 kB/s of WAL" in project.run("status").out
    backfill.kill_group()
    project.write().to(3)
    assert project.status()["wal_bytes"] > status["wal_bytes"]


@pytest.mark.parametrize("value", ["20", "20mb", "1 byte", "-1MB", 20, True])
def test_a_size_needs_its_unit(project, value):
    project.write(backfill={"max_wal_per_second": value})
    assert '"20MB"' in project.run("plan", expect=2).text


@pytest.mark.slow
def test_workers_wait_for_the_archiver(make_server, make_db, make_project):
    # A container gets its settings as arguments, which ALTER SYSTEM can't override.
    server = make_server(settings={"archive_mode": "on"})
    project = make_project(make_db(server=server))
    db = project.db
    create_player(db)
    project.write(backfill={"max_archive_lag": "20MB"}).to(2)

    def archive_with(command):
        db.conn.execute(f"ALTER SYSTEM SET archive_command = '{command}'")
        db.conn.execute("SELECT pg_reload_conf()")
        wait_until(lambda: db.one("SHOW archive_command") == command)

    archive_with("true")
    db.conn.execute("SELECT pg_switch_wal()")
    wait_until(lambda: db.one("SELECT archived_count FROM pg_stat_archiver"))
    archive_with("false")
    for _ in range(3):
        db.conn.execute("SELECT pg_logical_emit_message(true, '', ''); SELECT pg_switch_wal()")
    backfill = project.start("backfill")
    wait_until(lambda: "WAL archiver" in (project.status()["hold"] or ""))
    assert db.one("SELECT count(pii_aegis) FROM player") == 0
    archive_with("true")
    db.conn.execute("SELECT pg_switch_wal()")
    assert "when the archiver catches up" in backfill.finish().text
