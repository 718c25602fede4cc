"""While the ledger writes, a search finds just the committed rows, and no duplicate gets in."""

import itertools
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psycopg
import pytest

from support.ledger import PASSPHRASE, Ledger

SEARCH = "SELECT array_agg(id ORDER BY id) FROM player p WHERE pii_is(p, %s)"
# One statement has one snapshot, so the two must agree whatever is written meanwhile.
DISAGREES = """SELECT o.id FROM (
        SELECT id, pii_plain(o) AS value FROM player o WHERE id >= %s ORDER BY id LIMIT 2) o
    WHERE value IS NOT NULL AND ARRAY(SELECT id FROM player p WHERE pii_is(p, value) ORDER BY id)
        <> ARRAY(SELECT id FROM player p WHERE pii_plain(p) = value ORDER BY id)"""
LEGACY = f"pgp_sym_encrypt('taken', '{PASSPHRASE}', 's2k-count=1024')"
NEW = "aegis_encrypt('taken', 'account')"


def keep_searching(ledger, stop):
    with ledger.connect() as conn:
        for first in itertools.cycle(range(0, 150, 7)):
            assert conn.execute(DISAGREES, (first,), prepare=True).fetchall() == []
            if stop.wait(0.05):
                return


def check_searches(ledger):
    with ledger.paused(), ledger.connect() as conn:
        expected = defaultdict(list)
        for id, row in sorted(ledger.rows.items()):
            expected[row.pii].append(id)
        for value in [each for each in expected if each is not None][::12]:
            assert conn.execute(SEARCH, (value,)).fetchone()[0] == expected[value]
        assert conn.execute(SEARCH, ("nobody's",)).fetchone()[0] is None


def check_no_duplicate_gets_in(db, **values):
    for column, value in values.items():
        stored = db.one(f"SELECT {value}")
        insert = f"INSERT INTO account (id, {column}) VALUES ({{}}, {value})"
        upsert = f"{insert.format(2)} ON CONFLICT (id) DO UPDATE SET {column} = excluded.{column}"
        for statement in (insert.format(3), upsert):
            with pytest.raises(psycopg.errors.UniqueViolation):
                db.conn.execute(statement)
        copy = db.conn.cursor().copy(f"COPY account (id, {column}) FROM STDIN")
        with pytest.raises(psycopg.errors.UniqueViolation), copy as rows:
            rows.write_row((3, stored))


@pytest.mark.slow
def test_searches_and_uniqueness_through_phases_rollbacks_and_rotations(project):
    db = project.db
    ledger = Ledger(db.dsn, writers=2, pace=0.03).create(120, cheap=True)
    db.conn.execute(f"""CREATE TABLE account (id int PRIMARY KEY, pii bytea);
        INSERT INTO account VALUES (1, {LEGACY}), (2, NULL)""")
    account = {"table": "account", "key": "account", "lookup": "exact", "unique": True}
    project.write({"lookup": "exact"}, account).to(2)
    both, stop = {"pii": LEGACY, "pii_aegis": NEW}, Event()

    def step(*command, **duplicates):
        project.run(*command)
        ledger.wait_for_traffic(15)
        check_searches(ledger)
        check_no_duplicate_gets_in(db, **duplicates)

    with ledger, ThreadPoolExecutor() as pool:
        searching = pool.submit(keep_searching, ledger, stop)
        try:
            step("backfill", **both)
            step("rollback", "--yes")
            step("run", "--to", 4, "--yes", **both)
            ledger.deploy("both")
            step("keys", "rotate", "account", **both)
            step("keys", "rotate", "pii", "--lookup", "--yes", **both)
            step("rollback", "--yes", **both)
            step("flip", **both)
            step("keys", "reencrypt", "pii", **both)
            ledger.deploy("new")
            project.see_old_readers_stop()
            step("drop", "--yes", pii_aegis=NEW)
            step("keys", "rotate", "pii", "--lookup", "--yes", pii_aegis=NEW)
            step("rollback", "--yes", **both)
            ledger.check(may_lack=None)
        finally:
            stop.set()
        searching.result()
