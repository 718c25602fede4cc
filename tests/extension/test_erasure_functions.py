"""A user's function counts as reading the new column if its body names the table and the column."""

import psycopg
import pytest

from extension.helpers import Pair, notices, use_version

REFUSED = "09000"
_READ = "SELECT aegis_decrypt(sealed, 'pii') FROM t WHERE id = $1"
READING = {
    "sql": f"LANGUAGE sql STABLE AS $$ {_READ} $$",
    "atomic": f"LANGUAGE sql STABLE BEGIN ATOMIC {_READ}; END",
    "plpgsql": f"LANGUAGE plpgsql AS $$ BEGIN RETURN ({_READ}); END $$",
    "spelling": """LANGUAGE sql AS $$
        SELECT aegis_decrypt(x.SEALED, 'pii') FROM public."t" x WHERE id = $1 $$""",
}
# Each returns NULL.
HARMLESS = {
    "no query": "LANGUAGE plpgsql AS $$ BEGIN RETURN NULL; END $$",
    "another column": "LANGUAGE sql AS $$ SELECT note AS unsealed FROM t WHERE id = $1 $$",
    "another table": "LANGUAGE sql AS $$ SELECT sealed FROM other WHERE id = $1 $$",
    "comment and string": """LANGUAGE sql AS $$
        SELECT note /* sealed */ FROM t WHERE id = $1 AND note = 'sealed' $$""",
}
# Each statement, and what it makes of row 2 if it goes ahead.
STATEMENTS = {
    "SET sealed = aegis_encrypt(coalesce(f(id), 'x'), 'pii') WHERE id = 2": "x",
    "SET sealed = aegis_encrypt('x', 'pii') WHERE id = 2 AND f(id) IS NULL": "x",
    "SET sealed = aegis_encrypt(NULL, 'pii') WHERE id = 2 AND f(id) IS NULL": None,
    "SET sealed = aegis_encrypt(NULL, 'pii') FROM f(2) v WHERE id = 2 AND v IS NULL": None,
    "SET sealed = (SELECT aegis_encrypt('x', 'pii') WHERE f(id) IS NULL) WHERE id = 2": "x",
}


@pytest.fixture
def pair(keys):
    pair = Pair(keys, partitioned=True)
    pair.run("CREATE TABLE other (id int, sealed text)")
    return pair


def define(pair, body):
    pair.conn.execute(f"CREATE OR REPLACE FUNCTION f(int) RETURNS text {body}")


def outcome(pair, statement):
    with pair.conn.transaction(force_rollback=True):
        try:
            pair.conn.execute(statement)
        except psycopg.errors.TriggeredActionException:
            return REFUSED
        pair.conn.execute("RESET ROLE")
        return pair.read(2)[0]


@pytest.mark.parametrize("version", [1, 2])
def test_only_a_function_that_reads_the_column_is_refused(pair, version):
    use_version(pair.conn, version)
    warnings = notices(pair.conn)
    for name, body in (READING | HARMLESS).items():
        define(pair, body)
        for statement, result in STATEMENTS.items():
            warnings.clear()
            expected = REFUSED if name in READING and version == 2 else result
            assert outcome(pair, f"UPDATE t {statement}") == expected, (name, statement)
            assert bool(warnings) == (name in READING and version == 1), (name, statement)


def test_a_null_from_such_a_function_does_not_prove_a_keep(pair):
    define(pair, READING["sql"])
    value = "coalesce(aegis_encrypt(f(id) || 'x', 'pii'), sealed)"
    assert outcome(pair, f"UPDATE t SET sealed = {value} WHERE id = 2") == REFUSED


def test_a_policy_may_call_a_function(pair):
    use_version(pair.conn, 2)
    define(pair, HARMLESS["no query"])
    pair.run("ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON t USING (f(id) IS NULL)")
    pair.run("GRANT ALL ON t TO PUBLIC")
    erase = "UPDATE t SET sealed = aegis_encrypt(NULL, 'pii') WHERE id = 2"
    assert outcome(pair, f"SET LOCAL ROLE pg_monitor; {erase}") is None


def test_a_body_that_does_not_scan_fails_no_write(pair):
    use_version(pair.conn, 2)
    pair.run("SET check_function_bodies = off")
    define(pair, "LANGUAGE plpgsql AS $$ BEGIN RETURN 'unterminated $$")
    value = "aegis_encrypt(CASE WHEN id = 2 THEN 'x' ELSE f(id) END, 'pii')"
    assert outcome(pair, f"UPDATE t SET sealed = {value} WHERE id = 2") == "x"
