"""Application mode's trigger, case by case. It has no key, so any bytes will do as values."""

from dataclasses import replace

import psycopg
import pytest

from aegis_migrate.ciphers.legacy import LegacyForm
from aegis_migrate.database.quoting import Relation
from aegis_migrate.schema import modes, state, state_store, triggers
from aegis_migrate.schema.facts import IS_CLOSED
from aegis_migrate.schema.target import Target
from applications.helpers import as_owner
from support.servers import Database

TARGET = Target(
    table=Relation("public", "player"),
    column="pii",
    column_type="bytea",
    new_column="pii_aegis",
    reader=None,
    key="pii",
    cipher="aegis-128l",
    legacy=LegacyForm(),
)
DUAL_WRITE = state.State("test", phase=2, writes="both", mode=modes.APPLICATION)
CLOSED = DUAL_WRITE.with_fact(IS_CLOSED.to(True))
REBUILD = replace(DUAL_WRITE, phase=5, activity=state.Activity.REBUILD)
REFUSED, IN_DOUBT = "55000", "09000"
# An AEGIS value's first five bytes name its key version.
FILLED, UNFILLED, EMPTY = ("L1", "key1:N1"), ("L1", None), (None, None)
NO_ROW = None

# The row before, what is written, the row after, and the clock that moves.
FORWARD = [
    (NO_ROW, "'L2', 'key1:N2'", ("L2", "key1:N2"), "new"),
    (NO_ROW, "'L2', NULL", ("L2", None), "legacy"),
    (NO_ROW, "NULL, 'key1:N2'", REFUSED, None),
    (NO_ROW, "NULL, NULL", EMPTY, None),
    (FILLED, "pii = 'L2', pii_aegis = 'key1:N2'", ("L2", "key1:N2"), "new"),
    (EMPTY, "pii = 'L2', pii_aegis = 'key1:N2'", ("L2", "key1:N2"), "new"),
    (FILLED, "pii = 'L2'", ("L2", None), "legacy"),
    (UNFILLED, "pii = 'L2'", ("L2", None), "legacy"),
    (FILLED, "pii_aegis = 'key1:N2'", REFUSED, None),
    (UNFILLED, "pii_aegis = 'key1:N2'", REFUSED, None),
    (EMPTY, "pii = NULL, pii_aegis = 'key1:N2'", REFUSED, None),
    (FILLED, "pii = 'L1', pii_aegis = 'key1:N2'", REFUSED, None),
    (FILLED, "note = 'other'", FILLED, None),
    # Erasures
    (FILLED, "pii = NULL, pii_aegis = NULL", EMPTY, "new"),
    (UNFILLED, "pii = NULL, pii_aegis = NULL", EMPTY, "new"),
    (FILLED, "pii = NULL", EMPTY, "legacy"),
    (UNFILLED, "pii = NULL", EMPTY, "legacy"),
    (FILLED, "pii_aegis = NULL", EMPTY, "new"),
    (UNFILLED, "pii_aegis = NULL", IN_DOUBT, None),
    (UNFILLED, "pii_aegis = coalesce(NULL, pii_aegis)", IN_DOUBT, None),
    (FILLED, "pii_aegis = coalesce(NULL, pii_aegis)", FILLED, None),
    # An ORM saves both columns of a row that it loaded earlier.
    (FILLED, "pii = 'L1', pii_aegis = 'key1:N1'", FILLED, None),
    (UNFILLED, "pii = 'L1', pii_aegis = NULL", UNFILLED, None),
    (FILLED, "pii = 'L1', pii_aegis = NULL", FILLED, None),
    (FILLED, "pii = 'L1', pii_aegis = 'key0:N1'", FILLED, None),
    (FILLED, "pii = 'L2', pii_aegis = 'key1:N1'", ("L2", None), "legacy"),
    (FILLED, "pii = 'L2', pii_aegis = NULL", ("L2", None), "legacy"),
    (FILLED, "pii = NULL, pii_aegis = 'key1:N1'", EMPTY, "legacy"),
]
WHILE_CLOSED = [
    (FILLED, "pii_aegis = NULL", REFUSED, None),
    (UNFILLED, "pii_aegis = NULL", REFUSED, None),
    (FILLED, "pii = NULL, pii_aegis = NULL", EMPTY, "new"),
    (UNFILLED, "pii = 'L2', pii_aegis = 'key1:N2'", ("L2", "key1:N2"), "new"),
]
# Writing the same plaintext again gives the same legacy bytes.
RAW_FORWARD = [
    (FILLED, "pii = 'L1', pii_aegis = 'key1:N2'", ("L1", "key1:N2"), "new"),
    (UNFILLED, "pii = 'L1', pii_aegis = 'key1:N2'", ("L1", "key1:N2"), "new"),
    (FILLED, "pii_aegis = 'key1:N2'", REFUSED, None),
    (EMPTY, "pii = NULL, pii_aegis = 'key1:N2'", REFUSED, None),
]
BACKWARD = [
    (NO_ROW, "NULL, 'key1:N2'", (None, "key1:N2"), "new"),
    (NO_ROW, "'L2', NULL", REFUSED, None),
    (FILLED, "pii = 'L2', pii_aegis = 'key1:N2'", ("L2", "key1:N2"), "legacy"),
    (FILLED, "pii_aegis = 'key1:N2'", (None, "key1:N2"), "new"),
    (FILLED, "pii = 'L1', pii_aegis = 'key1:N2'", (None, "key1:N2"), "new"),
    (FILLED, "pii = 'L2'", REFUSED, None),
    (FILLED, "pii_aegis = NULL", EMPTY, "new"),
    ((None, "key1:N1"), "pii_aegis = NULL", EMPTY, "new"),
    (FILLED, "pii = NULL, pii_aegis = NULL", EMPTY, "legacy"),
    (FILLED, "pii = NULL, pii_aegis = 'key1:N1'", FILLED, None),
]
RAW_BACKWARD = [
    (FILLED, "pii = 'L1', pii_aegis = 'key1:N2'", ("L1", "key1:N2"), "legacy"),
    (FILLED, "pii_aegis = 'key1:N2'", (None, "key1:N2"), "new"),
]


@pytest.fixture(scope="module")
def owned(stock_server):
    db = as_owner(Database(stock_server))
    db.conn.execute(state_store.CREATE_SCHEMA)
    yield db
    db.drop()


@pytest.fixture
def conn(owned):
    with owned.conn.transaction(force_rollback=True):
        yield owned.conn


def set_up(conn, row, position=DUAL_WRITE, form="pgp_sym"):
    conn.execute("CREATE TABLE player (pii bytea, pii_aegis bytea, note text)")
    if row:
        conn.execute("INSERT INTO player VALUES (%s, %s)", row)
    target = replace(TARGET, legacy=replace(TARGET.legacy, form=form))
    for statement in triggers.install(target, position, ""):
        conn.execute(statement)
    for side in ("legacy", "new"):
        conn.execute(f"CREATE SEQUENCE aegis_migrate.{TARGET.clock(side)}")


def outcome(conn, statement):
    try:
        with conn.transaction():
            conn.execute(statement)
    except psycopg.DatabaseError as error:
        assert "write both columns" in error.diag.message_hint
        return error.sqlstate
    row = conn.execute("SELECT * FROM player").fetchone()
    return tuple(value and value.decode() for value in row[:2])


def clock(conn):
    query = """SELECT string_agg(split_part(sequencename, '_', 1), ' ') FROM pg_sequences
        WHERE sequencename ~ '_writes_' AND last_value IS NOT NULL"""
    return conn.execute(query).fetchone()[0]


@pytest.mark.parametrize(
    ("position", "form", "before", "written", "after", "moved"),
    [
        *((DUAL_WRITE, "pgp_sym", *case) for case in FORWARD),
        *((CLOSED, "pgp_sym", *case) for case in WHILE_CLOSED),
        *((DUAL_WRITE, "raw", *case) for case in RAW_FORWARD),
        *((REBUILD, "pgp_sym", *case) for case in BACKWARD),
        *((REBUILD, "raw", *case) for case in RAW_BACKWARD),
    ],
)
def test_the_truth_table(conn, position, form, before, written, after, moved):
    set_up(conn, before, position, form)
    update, insert = f"UPDATE player SET {written}", f"INSERT INTO player VALUES ({written})"
    assert outcome(conn, update if before else insert) == after
    assert clock(conn) == moved


def test_what_one_statement_named_does_not_count_for_the_next(conn):
    set_up(conn, FILLED)
    assert outcome(conn, "UPDATE player SET pii = pii") == FILLED
    assert outcome(conn, "UPDATE player SET pii_aegis = NULL") == EMPTY


def test_a_worker_passes(conn):
    set_up(conn, UNFILLED)
    conn.execute("SET LOCAL aegis_migrate.worker = 'on'")
    assert outcome(conn, "UPDATE player SET pii_aegis = 'key1:N1'") == FILLED
    assert clock(conn) is None


@pytest.mark.parametrize("renamed", ["pii", "pii_aegis"])
def test_a_renamed_column_fails_no_legacy_write_and_leaves_nothing_stale(conn, renamed):
    set_up(conn, FILLED)
    assert outcome(conn, "UPDATE player SET note = 'warm'") == FILLED
    conn.execute(f"ALTER TABLE player RENAME {renamed} TO other")
    legacy, new = ("other" if name == renamed else name for name in ("pii", "pii_aegis"))
    assert outcome(conn, "UPDATE player SET note = 'kept'") == FILLED
    assert outcome(conn, f"UPDATE player SET {new} = 'key1:N2'") == REFUSED
    assert outcome(conn, f"UPDATE player SET {legacy} = 'L2'") == ("L2", None)
    assert conn.execute("SELECT note FROM player").fetchone() == ("kept",)
    assert conn.execute("INSERT INTO player VALUES ('L3')").rowcount == 1
