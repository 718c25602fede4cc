"""In application mode the client takes, spells and finds a value as its column's type does."""

import datetime as dt
import json
from decimal import Decimal

import psycopg
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from aegis_migrate.database import plain
from aegis_migrate.database.connection import Database
from aegis_migrate.errors import UsageError
from aegis_migrate.integrations._column_type import ColumnType, ValueRefused
from support import servers

ZONES = st.integers(-57599, 57599).map(lambda n: dt.timezone(dt.timedelta(seconds=n)))
# Python can't hold a moment that a zone or rounding takes past the years 1 and 9999.
YEARS = (dt.datetime(2, 1, 1), dt.datetime(9998, 1, 1))
HALVES = st.sampled_from([5, 500, 500_000, 999_999])
WORDS = st.text("aA é\0😀", max_size=8) | st.text(max_size=6)
WHOLE = st.integers() | st.sampled_from(
    [s * 2**n - d for s in (1, -1) for n in (15, 31, 63) for d in (0, 1)]
)
DECIMALS = (
    st.builds(lambda n, e: Decimal(f"{n}e{e}"), st.integers(-(10**9), 10**9), st.integers(-9, 3))
    | st.sampled_from(["NaN", "Infinity", "-Infinity", "-0.00", "999999.995", "1e-40"]).map(Decimal)
    | st.integers()
)
FLOATS = (
    st.floats()
    | st.floats(width=32)
    | st.builds(lambda n, e: float(f"{n}e{e}"), st.integers(-99, 99), st.integers(-46, 39))
    | st.integers(-1074, 1023).map(lambda n: 2.0**n)
)
ADDRESSES = (
    st.ip_addresses() | st.ip_addresses(network="::/80") | st.ip_addresses(network="::ffff:0:0/96")
)
NETWORKS = ADDRESSES | st.builds("{}/{}".format, ADDRESSES, st.integers(0, 129))
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
).map(json.dumps)


def at_halves(moments):
    return moments | st.builds(lambda it, n: it.replace(microsecond=n), moments, HALVES)


TYPES = {
    "boolean": st.booleans(),
    **dict.fromkeys(("smallint", "integer", "bigint"), WHOLE),
    **dict.fromkeys(("numeric", "numeric(8,2)", "numeric(3,0)", "numeric(2,2)"), DECIMALS),
    **dict.fromkeys(("real", "double precision"), FLOATS),
    **dict.fromkeys(("text", "character(5)", "character varying(5)", "public.code"), WORDS),
    **dict.fromkeys(("inet", "cidr"), NETWORKS),
    **dict.fromkeys(("json", "jsonb"), DOCUMENTS),
    "uuid": st.uuids() | st.uuids().map(lambda it: it.hex.upper()),
    "date": st.dates(),
    "public.mood": st.sampled_from(["sad", "so so", "Sad", " sad", ""]),
    "bytea": st.binary(),
}
for digits in ("", "(0)", "(3)"):
    TYPES |= {
        f"time{digits} without time zone": at_halves(st.times()),
        f"time{digits} with time zone": at_halves(st.times(timezones=ZONES)),
        f"timestamp{digits} without time zone": at_halves(st.datetimes(*YEARS)),
        f"timestamp{digits} with time zone": at_halves(st.datetimes(*YEARS, timezones=ZONES)),
    }


@pytest.fixture(scope="module")
def judge(stock_server):
    db = servers.Database(stock_server)
    db.conn.execute(
        """CREATE TYPE mood AS ENUM ('sad', 'so so'); CREATE DOMAIN code AS char(3);
        CREATE DOMAIN positive AS int CHECK (VALUE > 0)"""
    )
    for name, value in plain.TEXT_SETTINGS.items():
        db.conn.execute("SELECT set_config(%s, %s, false)", (name, value))
    yield db
    db.drop()


def type_in(judge, name):
    with Database(judge.dsn) as db:
        return ColumnType.read(db, "t.v", name, None)


def by_server(judge, name, value):
    """The stored text, and whether `=` then finds the value. None if the column refuses it."""
    text = "v" if name == "bytea" else "convert_to(concat(v), 'UTF8')"
    is_found = "NULL" if "json" in name else f"v{'::char(3)' * ('code' in name)} = %(it)t"
    query = f'INSERT INTO "{name}" VALUES (%(it)t) RETURNING {text}, '
    query += is_found.replace("%(it)t", "%(again)t")
    try:
        return judge.conn.execute(query, {"it": value, "again": value}).fetchone()
    except psycopg.DataError:
        return None


@pytest.mark.parametrize("name", TYPES)
def test_a_value_is_taken_spelt_and_found_as_by_the_server(judge, name):
    judge.conn.execute(f'CREATE TABLE "{name}" (v {name})')
    kind = type_in(judge, name)

    @settings(max_examples=300 if TYPES[name] is FLOATS else 50)
    @given(TYPES[name])
    def agrees(value):
        if (expected := by_server(judge, name, value)) is None:
            with pytest.raises(ValueRefused) as refusal:
                kind.assigned(value)
            assert refusal.value.__context__ is None
            return
        text, is_found = expected
        assert kind.assigned(value) == text
        assert is_found is None or (text in kind.sought(value)) == is_found

    if TYPES[name] is FLOATS:
        agrees = example(1e23)(example(-0.0)(agrees))
    agrees()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("character varying(5)", "personal and long"),
        ("date", "personal"),
        ("integer", "١٢"),
        ("numeric(8,2)", Decimal("1e999999999")),
        ("timestamp with time zone", dt.datetime(2020, 1, 1)),
        ("timestamp without time zone", dt.datetime(2020, 1, 1, tzinfo=dt.UTC)),
        ("text", b"personal\xff"),
    ],
)
def test_a_refusal_names_the_type_and_hides_the_value(name, value):
    with pytest.raises(ValueRefused) as refusal:
        ColumnType("t.v", name).assigned(value)
    assert name in str(refusal.value)
    assert "personal" not in str(refusal.value)


def test_text_must_fit_the_encoding():
    assert ColumnType("t.v", "character(2)", "LATIN1").assigned("é") == "é ".encode()
    assert ColumnType("t.v", "character(2)", "SQL_ASCII").assigned("é") == "é".encode()
    with pytest.raises(ValueRefused, match="WIN1252"):
        ColumnType("t.v", "text", "WIN1252").assigned("ж")


@pytest.mark.parametrize("name", ["interval", "integer[]", "money", "public.positive"])
def test_a_type_that_only_the_server_can_judge_is_refused(judge, name):
    with pytest.raises(UsageError, match="needs the server") as refusal:
        type_in(judge, name)
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    "kind",
    [
        *(ColumnType("t.v", name) for name in ("jsonb", "numeric", "public.citext")),
        ColumnType("t.v", "text", is_loose=True),
    ],
)
def test_an_equality_that_tags_cannot_give_is_refused(kind):
    with pytest.raises(UsageError, match="can't compare as"):
        kind.require_equality(False, str.__eq__)
