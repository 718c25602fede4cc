"""A sealed column and its plain twin accept, refuse, return, find and sort alike."""

from typing import NamedTuple

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from guard.helpers import has_icu, outcome, plain


def one_of(*texts):
    return st.sampled_from(texts)


WORDS = st.text("aAbäÄIiİßzZ ", max_size=7)
NUMBERS = st.from_regex(r"-?[0-9]{1,2}(\.[0-5]{0,3})?(e[0-7])?", fullmatch=True) | one_of(
    *("0", "-0", "0.0", "1.5", "1.50", "1.505", " 7 ", "NaN", "Infinity", "1e400", "40000")
)
DAYS = one_of("2020-02-29", "2021-02-29", "March 4, 1990", "19900304", "1990-03-04", "infinity")
TIMES = one_of("10:00", "10:00:00.4", "10:00:00.5", "10:00:01", "24:00", "25:00", "4:05 pm")
MOMENTS = st.builds("{} {}{}".format, DAYS, TIMES, one_of("", "+00", "+02", "-05:30"))
ADDRESSES = one_of("10.0.0.1", "10.0.0.1/32", "10.0.0.1/8", "10.0.0.0/8", "::1", "0:0::1", "10.1")
LISTS = one_of("{}", "{1,2}", "{ 1, 2 }", "{01,2}", "[0:1]={1,2}", "{1,NULL}", "{abc}", "{1.005}")
DOCUMENTS = one_of('{"b":1,"a":2}', '{"a": 2, "b": 1}', '{"a":1.0}', "[1,", "null", '"\\u0000"')


class Kind(NamedTuple):
    declaration: str
    values: st.SearchStrategy
    lookup: str | None = None
    searched_as: str = ""  # the type of a search's value, if not the declared one without its size
    unique: bool = False
    sorts: bool = True


KINDS = {
    "a_text": Kind("text CHECK (a_text <> 'a') DEFAULT 'ab'", WORDS, "exact", "text", True),
    "a_required": Kind("text CHECK (coalesce(a_required, '') <> '') DEFAULT 'x'", WORDS),
    "a_varchar": Kind("varchar(5)", WORDS, "exact", "varchar", True),
    "a_char": Kind("char(5)", WORDS, "exact", "bpchar", True),
    "a_caseless": Kind("varchar(6)", WORDS, "caseless", "varchar"),
    "a_citext": Kind("citext", WORDS, "caseless", "citext"),
    "a_collated": Kind('varchar(6) COLLATE "und-x-icu"', WORDS, "caseless", "varchar"),
    "a_blind": Kind("text COLLATE blind", WORDS),
    "a_small": Kind("smallint CHECK (a_small % 10 <> 3) DEFAULT -1", NUMBERS, "exact", "smallint"),
    "a_big": Kind("bigint CHECK (100 / a_big < 50)", NUMBERS, "exact", "bigint", True),
    "a_price": Kind("numeric(4,2) DEFAULT 1", NUMBERS, "exact", "numeric", True),
    "a_numeric": Kind("numeric", NUMBERS, "exact", "numeric", True),
    "a_real": Kind("real", NUMBERS, "exact", "real"),
    "a_float": Kind("float8", NUMBERS, "exact", "float8", True),
    "a_positive": Kind("positive", NUMBERS, "exact", "numeric", True),
    "a_flag": Kind("boolean DEFAULT false", one_of("t", "yes", "0", "maybe"), "exact", "boolean"),
    "a_date": Kind("date CHECK (a_date > '1995-01-01')", DAYS, "exact", "date", True),
    "a_time": Kind("time(0)", TIMES, "exact", "time", True),
    "a_stamp": Kind("timestamp(0)", MOMENTS, "exact", "timestamp"),
    "a_moment": Kind("timestamptz", MOMENTS, "exact", "timestamptz", True),
    "a_span": Kind("interval(0)", one_of("1 day", "24:00:00", "PT1.5S", "1 mon -2 days", "soon")),
    "a_uuid": Kind("uuid", one_of("f" * 32, "F" * 32, "0" * 32, "f" * 31), "exact", "uuid", True),
    "an_inet": Kind("inet", ADDRESSES, "exact", "inet", True),
    "a_cidr": Kind("cidr", ADDRESSES, "exact", "cidr"),
    "some_bits": Kind("bit(3)", one_of("101", "b101", "10", "1011", "102"), "exact", "varbit"),
    "an_enum": Kind("mood DEFAULT 'calm'", one_of("calm", "angry", "Calm"), "exact", "mood"),
    "an_array": Kind("int[] DEFAULT ARRAY[1, 2]", LISTS, "exact", "int[]", True),
    "a_short_array": Kind("varchar(2)[]", LISTS),
    "a_range": Kind("int4range", one_of("[1,3)", "[1,2]", "empty", "[3,1]"), "exact", "int4range"),
    "a_jsonb": Kind("jsonb CHECK (jsonb_typeof(a_jsonb) = 'object')", DOCUMENTS),
    "a_json": Kind("json", DOCUMENTS, sorts=False),
}
LEFT_OUT = object()


def create_tables(project):
    db, kinds = project.db, dict(KINDS)
    db.conn.execute(
        """CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('calm', 'angry');
        CREATE DOMAIN positive AS numeric(4,1) CHECK (VALUE > 0);
        SET DateStyle = 'ISO, YMD'; SET TimeZone = UTC"""
    )
    if has_icu(db):
        db.conn.execute(
            """CREATE COLLATION blind
            (provider = icu, locale = 'und-u-ks-level2', deterministic = false)"""
        )
    else:
        del kinds["a_collated"], kinds["a_blind"]
    columns = [f"{name} {k.declaration}{' UNIQUE' * k.unique}" for name, k in kinds.items()]
    for table in ("player", "twin"):
        db.conn.execute(f"CREATE TABLE {table} (id int PRIMARY KEY, {', '.join(columns)})")
    project.write(
        *(plain(n, key=n, lookup=k.lookup, unique=k.unique or None) for n, k in kinds.items()),
    )
    return kinds


def writes_of(kinds):
    def values(name):
        value = st.one_of(*[kinds[name].values] * 6, WORDS, st.none(), st.just(LEFT_OUT))
        some = st.lists(st.tuples(st.integers(1, 4), value), min_size=2, max_size=6)
        return st.tuples(st.just(name), some, kinds[name].values)

    return st.sampled_from(sorted(kinds)).flatmap(values)


def write_both(conn, kinds, name, id, value):
    """An upsert, so that both events are met. Other unique columns are kept out of its way."""
    others = [n for n, k in kinds.items() if k.unique and "DEFAULT" in k.declaration and n != name]

    def write(table, suffix, given):
        given = "DEFAULT" if value is LEFT_OUT else given
        columns = ", ".join(each + suffix for each in (name, *others))
        values = given + ", NULL" * len(others)
        statement = f"""INSERT INTO {table} (id, {columns}) VALUES ({id}, {values})
            ON CONFLICT (id) DO UPDATE SET {name}{suffix} = excluded.{name}{suffix}"""
        return outcome(conn, statement, None if value is LEFT_OUT else [value])

    return write("player", "_aegis", f"aegis_encrypt(%s, '{name}')"), write("twin", "", "%s")


def compare(conn, kinds, name, wanted):
    kind = kinds[name]

    def alike(query, ours, theirs, params=None):
        found = outcome(conn, query.format(ours, "player"), params)
        assert found == outcome(conn, query.format(theirs, "twin"), params)

    reader, value = f"p.{name}_plain", f"%s::text::{kind.searched_as}"
    alike("SELECT id, concat({0}), {0} IS NULL FROM {1} p ORDER BY id", reader, name)
    if kind.sorts:
        alike("SELECT id, rank() OVER (ORDER BY {0}) FROM {1} p ORDER BY id", reader, name)
    if kind.lookup:
        old = f"{name} = {value}" if kind.lookup == "exact" else f"lower({name}) = lower({value})"
        # NOT shows whether a miss is false or NULL.
        for query in ("SELECT id FROM {1} p WHERE {0}", "SELECT id, NOT ({0}) FROM {1} p"):
            alike(f"{query} ORDER BY id", f"{name}_is(p, {value})", old, [wanted])


def hold_alike(project, examples):
    kinds, conn, verdicts = create_tables(project), project.db.conn, []

    @settings(max_examples=examples)
    @given(writes_of(kinds))
    # These meet each refusal that is required below, whatever is drawn.
    @example(("a_price", [(1, "999"), (2, "x"), (3, "1.5"), (4, "1.50")], "1.5"))
    @example(("a_varchar", [(1, "too long")], "a"))
    @example(("a_small", [(1, "3")], "3"))
    def check(case):
        name, writes, wanted = case
        with conn.transaction(force_rollback=True):
            for id, value in writes:
                ours, theirs = write_both(conn, kinds, name, id, value)
                assert ours == theirs
                verdicts.append(ours)
            for each in (wanted, *(value for _, value in writes if isinstance(value, str))):
                compare(conn, kinds, name, each)

    before = sorted(line.rstrip(",") for line in project.schema("--table=player").splitlines())
    for phase in (3, 4, 5):
        project.to(phase)
        check()
    project.back_to(4)
    check()
    assert {None, "22001", "22003", "22P02", "23505", "23514"} <= set(verdicts)
    project.back_to(0)
    after = sorted(line.rstrip(",") for line in project.schema("--table=player").splitlines())
    assert after == before


@pytest.mark.slow
def test_each_type_behaves_as_its_twin(project):
    hold_alike(project, examples=200)


@pytest.mark.soak
def test_many_more_values(project):
    hold_alike(project, examples=4000)
