"""Values that the server holds equal get one tag."""

import pytest

from aegis_migrate.ciphers import lookup
from aegis_migrate.ciphers.envelope import CIPHERS
from aegis_migrate.database import connection
from aegis_migrate.keys import editing
from aegis_migrate.keys.keyring import Keyring

# Each character that lower() changes, alone and where its neighbours can change the result.
DIFFERING_FROM_LOWER = """
    WITH changed AS MATERIALIZED (
        SELECT n FROM generate_series(1, 1114111) n
        WHERE CASE WHEN n NOT BETWEEN 55296 AND 57343
            THEN lower(chr(n) COLLATE "{0}") <> chr(n) END
    )
    SELECT count(DISTINCT n), array_agg(DISTINCT to_hex(n)) FILTER (WHERE
        aegis_lookup(s, 'caseless-2') <> aegis_lookup(lower(s COLLATE "{0}"), 'caseless-2'))
    FROM changed,
        unnest(ARRAY['%s', 'A%s', 'I%s', U&'%s\\0307', U&'%s\\0301', U&'%s\\0323\\0307']) f,
        format(f, chr(n)) s
"""
NUMBERS = """
    0 -0 0.0 -0.000 1 1.0 1.00 -1 -1.0 10 10.0 100 100.00 1e2 0.1 0.10 0.01 1.5 1.50 1.05 -1.50 15
    1e10 1.0e10 1e20 1.5e20 1.5e2 1e-10 1.50e-10 1e-1 1e30 1e3 NaN Infinity -Infinity
"""


@pytest.fixture
def db(db):
    """A key for each normaliser, named after it."""
    db.conn.execute("CREATE EXTENSION pg_aegis")
    keyring = Keyring([db.server.root_key])
    with connection.Database(db.dsn) as ours, editing.editing(ours, keyring):
        for name in lookup.NORMALISERS:
            key = lookup.new_key(name)
            editing.add_version(ours, keyring, name, CIPHERS["aegis-128l"], [], key)
    return db


@pytest.mark.parametrize(
    "collation", ["C", "C.utf8", "und-x-icu", "el-x-icu", "pg_c_utf8", "pg_unicode_fast"]
)
def test_caseless_2_gives_a_text_the_tag_of_its_lower_case(db, collation):
    if not db.one("SELECT true FROM pg_collation WHERE collname = %s", [collation]):
        pytest.skip(f"this server has no collation {collation}")
    changed, differing = db.conn.execute(DIFFERING_FROM_LOWER.format(collation)).fetchone()
    assert changed >= (26 if collation == "C" else 1000)
    assert differing is None


@pytest.mark.parametrize("type_name", ["numeric", "float4", "float8"])
def test_equal_numbers_and_no_others_share_a_tag(db, type_name):
    query = f"""
        WITH tagged AS (
            SELECT value, aegis_lookup(value::text, 'number') AS tag
            FROM unnest(%s::text[]::{type_name}[]) value
        )
        SELECT a.value::text, b.value::text FROM tagged a, tagged b
        WHERE (a.value = b.value) <> (a.tag = b.tag)
    """
    assert db.conn.execute(query, [NUMBERS.split()]).fetchall() == []
