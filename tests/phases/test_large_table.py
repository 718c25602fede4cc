"""A large table goes all the way under the ledger's traffic. Prints what it took, beside `plan`."""

import os
import time

import pytest

from support import ballast
from support.ledger import Ledger

AS_IN_SERVICE = {
    "fsync": "on",
    "full_page_writes": "on",
    "wal_level": "replica",
    "shared_buffers": "2GB",
    "max_wal_size": "4GB",
}


@pytest.mark.soak
def test_a_large_table_goes_through_five_phases(make_server, make_db, make_project):
    rows = int(os.environ.get("AEGIS_TEST_ROWS", 1_000_000))
    db = make_db(server=make_server(settings=AS_IN_SERVICE))
    ledger = Ledger(db.dsn, among="p.id >= 0").create(300)
    ballast.add(db, rows)
    project = make_project(db).write(backfill={"workers": 2})
    (plan,) = project.run("plan", "--json").json["estimates"]["tables"]
    print(f"\n{rows:,} rows, {plan['table_bytes'] / 1e9:.1f} GB with the index")

    def measured(*command):
        """The step's seconds, and the GB that it adds to the table and to the WAL."""
        query = """SELECT pg_total_relation_size('player') / 1e9::float8,
            (pg_current_wal_lsn() - '0/0') / 1e9::float8"""
        before = time.monotonic(), *db.conn.execute(query).fetchone()
        project.start(*command).finish(timeout=None)
        after = time.monotonic(), *db.conn.execute(query).fetchone()
        seconds, table, wal = (end - start for start, end in zip(before, after, strict=True))
        print(
            f"{command[0]}: {seconds:.0f} s, table +{table:.2f} GB, WAL {wal:.2f} GB; "
            f"the application's longest wait so far: {ledger.longest_wait:.2f} s"
        )
        ledger.wait_for_traffic()
        ledger.check()

    print(
        f"plan: backfill {plan['backfill_seconds']:.0f} s, "
        f"table +{plan['growth_bytes'] / 1e9:.2f} GB, WAL {plan['wal_bytes'] / 1e9:.2f} GB; "
        f"verify {plan['verify_seconds']:.0f} s"
    )
    with ledger:
        measured("add-columns")
        measured("dual-write")
        measured("backfill")
        ledger.deploy("both")
        measured("verify")
        measured("flip")
        ledger.deploy("new")
        project.see_old_readers_stop()
        measured("drop", "--yes")
    assert project.status()["phase"] == 5
    assert ballast.count_right(db) == rows
