"""A write to an open column does what it does to an ordinary twin column, or it fails."""

from typing import NamedTuple

import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.ledger import PASSPHRASE
from support.ledger_shapes import SHAPES, Shape
from support.project import write_past_trigger

# seal(…) and open(…) stand for the written column's cipher. On the twin they change nothing.
VALUES = [
    "NULL",
    "seal('x')",
    "seal('the default')",
    "seal(p.note)",
    "p.{column}",
    "seal(reader(p) || '!')",
    "seal(nullif(reader(p), 'secret 1'))",
    "(SELECT s.{column} FROM {table} s WHERE s.id = p.id % 4 + 1)",
    "(SELECT seal('seen') FROM {table} s WHERE s.id = p.id AND s.{column} IS NOT NULL)",
    "(jsonb_populate_record(p, jsonb_build_object('note', 'n'))).{column}",
]
WRAPPERS = [
    "coalesce(%s, p.{column})",
    "coalesce(p.{column}, %s)",
    "CASE WHEN p.{column} IS NULL THEN (%s)::bytea END",
    "seal(open(%s))",
    "seal(concat(open(%s), 'x'))",
    "passed(%s)",
    "(SELECT v FROM unnest(ARRAY[%s]::bytea[]) v)",
]
_COPIED = "INSERT INTO {table} (id, {column}) SELECT 10 + id, {value} FROM {table} p"
STATEMENTS = SHAPES | {
    "insert": Shape(f"{_COPIED} WHERE id = {{id}}"),
    "insert without it": Shape("INSERT INTO {table} (id) VALUES (20 + {id})"),
    "move": Shape("UPDATE {table} p SET id = id + 100, {column} = {value} WHERE id = {id}"),
    "by a condition": Shape("UPDATE {table} p SET {column} = {value} WHERE {column} IS NULL"),
    "read and saved": Shape(
        """DO $$ DECLARE x bytea; BEGIN SELECT {value} INTO x FROM {table} p WHERE id = {id};
            EXECUTE 'UPDATE {table} SET {column} = $1 WHERE id = {id}' USING x; END $$"""
    ),
    "proposed row": Shape(
        """INSERT INTO {table} (id, {column}) SELECT id, {value} FROM {table} p WHERE id = {id}
           ON CONFLICT (id) DO UPDATE SET {column} = excluded.{column}"""
    ),
    "saving both": Shape(
        "UPDATE {table} p SET {column} = {value}, {other} = p.{other} WHERE id = {id}"
    ),
}
SECRET = f"'{PASSPHRASE}'"
# For each column: its table, the column beside it, and the bodies of seal, open and reader.
COLUMNS = {
    "twin": ("twin", "note", "convert_to($1, 'UTF8')", "convert_from($1, 'UTF8')"),
    "pii_aegis": ("player", "pii", "aegis_encrypt($1, 'pii')", "aegis_decrypt($1, 'pii')"),
    "pii": (
        *("player", "pii_aegis"),
        f"pgp_sym_encrypt($1, {SECRET}, 's2k-count=1024')",
        f"pgp_sym_decrypt($1, {SECRET})",
    ),
}
MARKED_ROW = 3


class Write(NamedTuple):
    column: str
    shape: str
    value: str
    id: int

    def sql(self, column):
        table, other, *_ = COLUMNS[column]
        value = f"({self.value})::bytea".format(table=table, column=column)
        value = value.replace("seal(", f"seal_{column}(").replace("open(", f"open_{column}(")
        names = {"table": table, "column": column, "other": other}
        return STATEMENTS[self.shape].sql.format(**names, id=self.id, value=value)


values = st.recursive(
    st.sampled_from(VALUES),
    lambda inner: st.builds(lambda wrapper, it: wrapper % it, st.sampled_from(WRAPPERS), inner),
    max_leaves=3,
)
writes = st.builds(
    Write,
    st.sampled_from(["pii_aegis", "pii_aegis", "pii"]),
    st.sampled_from(sorted(STATEMENTS)),
    values,
    st.integers(1, 4),
)


def create_tables(project, has_default):
    db = project.db
    db.conn.execute("CREATE EXTENSION pg_aegis")
    for column, (table, _, seal, open_) in COLUMNS.items():
        db.conn.execute(
            f"""CREATE FUNCTION seal_{column}(text) RETURNS bytea RETURN {seal};
            CREATE FUNCTION open_{column}(bytea) RETURNS text RETURN {open_}"""
        )
        if column != "pii_aegis":
            default = f"DEFAULT seal_{column}('the default')" * has_default
            db.conn.execute(
                f"""CREATE TABLE {table} (id int PRIMARY KEY, note text, {column} bytea {default})
                    PARTITION BY RANGE (id);
                CREATE TABLE {table}_low PARTITION OF {table} FOR VALUES FROM (0) TO (100);
                CREATE TABLE {table}_high PARTITION OF {table} DEFAULT;
                INSERT INTO {table} SELECT n, NULL, seal_{column}('secret ' || nullif(n, 2))
                FROM generate_series(1, 4) n"""
            )
    project.write({"legacy.options": "s2k-count=1024"}).to(4)
    marker = b"\xff" + bytes(19) + b"\1"
    write_past_trigger(db, f"pii_aegis = %s WHERE id = {MARKED_ROW}", [marker])
    db.conn.execute(
        """CREATE FUNCTION reader(player) RETURNS text RETURN pii_plain($1);
        CREATE FUNCTION reader(twin) RETURNS text RETURN open_twin($1.twin);
        CREATE FUNCTION passed(v bytea) RETURNS bytea STRICT LANGUAGE plpgsql
            AS 'BEGIN RETURN v; END'"""
    )


def succeeds(conn, statement):
    try:
        with conn.transaction():
            conn.execute(statement)
    except psycopg.errors.UniqueViolation:
        return None
    except psycopg.Error as error:
        # Only the marker, which has no plaintext, is a reason to refuse what the twin takes.
        assert error.sqlstate in ("39000", "09000"), f"{error}\n{statement}"
        return False
    return True


def compare(project, has_default, examples):
    create_tables(project, has_default)
    conn, outcomes = project.db.conn, []

    def rows(table, expression):
        return conn.execute(f"SELECT id, {expression} FROM {table} p ORDER BY id").fetchall()

    @settings(max_examples=examples)
    @given(st.lists(writes, min_size=1, max_size=3))
    def check(some):
        with conn.transaction(force_rollback=True):
            for write in some:
                outcomes.append(outcome := succeeds(conn, write.sql(write.column)))
                if outcome is not False:
                    assert succeeds(conn, write.sql("twin")) is outcome
                expected = rows("twin", "reader(p)")
                assert rows("player", "reader(p)") == expected
                assert rows("player", "open_pii(pii)") == expected

    check()
    assert outcomes.count(True) > len(outcomes) / 2


@pytest.mark.parametrize("has_default", [False, True])
def test_a_write_does_what_it_does_to_a_twin_or_fails(project, has_default):
    compare(project, has_default, examples=120)


@pytest.mark.soak
@pytest.mark.parametrize("has_default", [False, True])
def test_many_more_writes(project, has_default):
    compare(project, has_default, examples=4000)
