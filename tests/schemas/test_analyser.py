"""The analyser of users' SQL, held to what the server does once the column is gone."""

import os
import random
import re
import subprocess
import sys
from collections import Counter

import psycopg
import pytest

from aegis_migrate.checks.usersql import routines, statements, syntax
from aegis_migrate.checks.usersql.plpgsql import Body, Function
from aegis_migrate.checks.usersql.tables import Tables
from aegis_migrate.checks.usersql.usage import Answer
from aegis_migrate.ciphers.legacy import LegacyForm
from aegis_migrate.database.connection import Database as Connection
from aegis_migrate.database.quoting import Relation
from aegis_migrate.schema.target import Target
from schemas.queries import TABLES, Generator
from support.servers import Database

EXAMPLES = int(os.environ.get("AEGIS_TEST_QUERIES", "600"))
TARGET = Target(
    table=Relation("public", "t"),
    column="v",
    column_type="int",
    new_column="v_aegis",
    reader=None,
    key="k",
    cipher="",
    legacy=LegacyForm(),
)
COLUMN = TARGET.table, "v"
NAME, ROW, DOUBT, NO = Answer
MORE = """
    CREATE EXTENSION hstore;
    CREATE TABLE log (entry jsonb, fields hstore);
    CREATE TABLE snapshots (was t);
    CREATE SCHEMA elsewhere;
    CREATE TABLE elsewhere.t (LIKE t);
    CREATE FUNCTION v_plain(t) RETURNS int LANGUAGE sql AS 'SELECT $1.v_aegis';
    CREATE FUNCTION everyone() RETURNS SETOF t LANGUAGE sql AS 'TABLE t';
    SET check_function_bodies = off"""


@pytest.fixture(scope="module")
def db(server):
    database = Database(server)
    with Connection(database.dsn) as connection:
        for name, columns in TABLES.items():
            values = ", ".join(f"n * {7**k} % 11" for k in (0, 1, 2, 3, 2)[: len(columns)])
            connection.execute(f"""CREATE TABLE {name} ({" int, ".join(columns)} int);
                INSERT INTO {name} SELECT {values} FROM generate_series(1, 2) n; ANALYZE {name}""")
        connection.execute(MORE)
        yield connection
    database.drop()


def outcomes(db, queries):
    """Each one's columns and rows, or None if it fails."""
    found = []
    for query in queries:
        try:
            with db.connection.transaction(force_rollback=True):
                cursor = db.connection.execute(query, prepare=False)
                rows = sorted(map(str, cursor.fetchall())) if cursor.description else []
                found.append(([each.name for each in cursor.description or ()], rows))
        except psycopg.Error:
            found.append(None)
    return found


def affected(db, queries):
    """For each query that works, whether it gives something else once the column is dropped."""
    with db.connection.transaction(force_rollback=True):
        valid = {q: was for q, was in zip(queries, outcomes(db, queries), strict=True) if was}
        db.execute("ALTER TABLE t DROP v")
        return {q: now != valid[q] for q, now in zip(valid, outcomes(db, valid), strict=True)}


def judged(db, is_wild):
    queries = [Generator(seed, is_wild).statement() for seed in range(EXAMPLES)]
    tables, verdicts = Tables.of(db, [TARGET]), affected(db, queries)
    assert min(Counter(verdicts.values())[each] for each in (True, False)) > EXAMPLES / 20
    return [
        (q, broke, statements.read(tables, q)[0].answer(COLUMN)) for q, broke in verdicts.items()
    ]


def test_no_generated_query_that_the_drop_changes_is_said_not_to_use_the_column(db):
    missed = [query for query, broke, answer in judged(db, True) if broke and answer is NO]
    assert sorted(missed, key=len)[:3] == []


def test_an_ordinary_query_uses_the_column_only_if_the_server_needs_it(db):
    found = judged(db, False)
    assert [query for query, broke, answer in found if broke and answer is NO][:3] == []
    # With the column gone, a bare name can fall to an outer table, and then nothing fails.
    with db.connection.transaction(force_rollback=True):
        role = f"reader_{db.connection.info.dbname}"
        db.execute(f"""CREATE ROLE {role}; GRANT ALL ON same, other, plain TO {role};
            GRANT DELETE ON t TO {role}; GRANT ALL (id, a, b, v_aegis) ON t TO {role};
            SET LOCAL ROLE {role}""")
        accused = [query for query, broke, answer in found if not broke and answer is not NO]
        innocent = [q for q, result in zip(accused, outcomes(db, accused), strict=True) if result]
    assert sorted(innocent, key=len)[:3] == []


# As pg_stat_statements shows them.
STATEMENTS = {
    NAME: [
        "SELECT c FROM plain UNION DISTINCT SELECT v FROM t",
        "SELECT j.v FROM (t CROSS JOIN plain) j",
        "SELECT id FROM t JOIN other USING (v)",
        "SELECT (SELECT $1 FROM other, (SELECT v) s) FROM t",
        "SELECT v FROM t WHERE id IN ($1 /*, ... */) AND now() > now() - interval $2",
        'SELECT U&"\\0076" FROM U&"\\0074"',
        "SELECT public.t.v FROM t",
        "SELECT v FROM everyone()",
        "SELECT (was).v FROM snapshots",
        "SELECT v_dropping FROM t",
        "WITH RECURSIVE x AS (SELECT v FROM y), y AS (TABLE t) SELECT $1 FROM x",
        "WITH t AS (SELECT $1) UPDATE t SET v = $2",
        "INSERT INTO t (id) VALUES ($1) ON CONFLICT (v) DO NOTHING",
        "INSERT INTO t (id) VALUES ($1) ON CONFLICT (id) DO UPDATE SET a = excluded.v",
        "UPDATE t SET a = $1 RETURNING WITH (OLD AS o) o.v",
        "SELECT sum(a) OVER w FROM t WINDOW w AS (ORDER BY v)",
        "SELECT x.n FROM t, JSON_TABLE(to_jsonb(v), '$' COLUMNS (n int)) x",
        "COPY (SELECT v FROM t) TO STDOUT",
        "COPY t (id, v) FROM STDIN",
        "COPY public.t (id, a, v, b) TO stdout",
        "DECLARE c CURSOR FOR SELECT v FROM t",
        "CREATE TEMP TABLE c AS SELECT v FROM t",
        "EXPLAIN ANALYZE SELECT v FROM t",
        "DO $$ BEGIN PERFORM v FROM t; END $$",
    ],
    ROW: [
        "SELECT * FROM t",
        "SELECT to_jsonb(t) ->> $1 FROM t",
        "SELECT hstore(t) -> 'v' FROM t",
        "SELECT json_agg(x) FROM t x",
        "SELECT md5(t::text) FROM t",
        "SELECT was FROM snapshots",
        "SELECT id FROM t NATURAL JOIN other",
        "SELECT p FROM t x (p, q, r)",
        "SELECT id FROM (SELECT * FROM t ORDER BY 4) x",
        "SELECT ($1::t).b",
        "COPY t TO STDOUT",
        "COPY t FROM STDIN",
        "INSERT INTO t VALUES ($1, $2, $3)",
        "INSERT INTO same SELECT * FROM t",
        "INSERT INTO temporary SELECT * FROM t",
        "SELECT * INTO c FROM t",
        "SELECT * FROM t SYNTAX OF A LATER RELEASE",
    ],
    DOUBT: [
        "SELECT id FROM t SYNTAX OF A LATER RELEASE",
        "SELECT " + " + ".join(["id"] * 200) + " FROM t",
        "SELECT query_to_xml($1, $2, $3, $4)",
    ],
    NO: [
        "SELECT count(*), count(t.*) FROM t",
        "SELECT p.v_plain AS v, v_plain(p), v_plain(p.*) FROM t p ORDER BY v",
        "SELECT id FROM (SELECT * FROM t) x WHERE EXISTS (SELECT * FROM t) FOR UPDATE OF x",
        "SELECT v FROM other WHERE id IN (SELECT id FROM t)",
        "SELECT v FROM elsewhere.t",
        "SELECT plain.id FROM plain LEFT JOIN t USING (id) WHERE t IS NULL",
        "SELECT to_jsonb(t) - 'v', to_jsonb(t) ->> 'id' FROM t",
        "SELECT p FROM t x (p, q)",
        "WITH t AS (SELECT $1 AS v) SELECT v FROM t",
        "INSERT INTO t VALUES ($1, $2)",
        "INSERT INTO t SELECT * FROM t",
        "INSERT INTO t (id) SELECT id FROM json_populate_recordset($1::t, $2)",
        "SELECT v FROM other SYNTAX OF A LATER RELEASE",
        "ALTER TABLE t ALTER v SET STATISTICS 0",
        "COPY public.t (id, a, v, b, v_aegis) TO stdout",
        "SELECT id /* v */, 'v' FROM t",
    ],
}


@pytest.mark.parametrize("expected", STATEMENTS, ids=lambda each: each.name)
def test_a_recorded_statement(db, expected):
    tables = Tables.of(db, [TARGET])
    found = {text: statements.read(tables, text)[0].answer(COLUMN) for text in STATEMENTS[expected]}
    assert {text: answer for text, answer in found.items() if answer is not expected} == {}


def function(code, declare="", head="h(x text, n int) RETURNS text", options=""):
    return f"""CREATE FUNCTION {head} LANGUAGE plpgsql {options}
        AS $f$ DECLARE {declare} BEGIN {code}; END $f$;"""


def trigger(code, declare="", on="t"):
    return function(f"{code}; RETURN NEW", declare, "h() RETURNS trigger") + (
        f"CREATE TRIGGER g AFTER UPDATE ON {on} FOR EACH ROW EXECUTE FUNCTION h()"
    )


def foreign(code, head="h() RETURNS void"):
    return f"""CREATE LANGUAGE foreign_one HANDLER plpgsql_call_handler;
        CREATE FUNCTION {head} LANGUAGE foreign_one AS $f$ {code} $f$"""


ROUTINES = {
    NAME: [
        "CREATE FUNCTION h(r t) RETURNS int RETURN r.v",
        "CREATE PROCEDURE h() BEGIN ATOMIC SELECT 1; UPDATE t SET a = v; END",
        function("RETURN 1", "k t.v%TYPE;"),
        function("SELECT * INTO STRICT r FROM t; RAISE NOTICE '%', n USING HINT = r.v", "r t;"),
        function("OPEN c(1); FETCH NEXT FROM c INTO r; RETURN r.v",
                 "c NO SCROLL CURSOR (k int) FOR SELECT * FROM t; r record;"),
        function("FOR r IN c LOOP EXIT WHEN r.v > 0; END LOOP", "c CURSOR IS TABLE t;"),
        function("FOREACH r IN ARRAY ARRAY(SELECT t FROM t) LOOP n := r.v; END LOOP", "r t;"),
        function("FOR i IN REVERSE 1 .. (SELECT max(v) FROM t) BY 2 LOOP NULL; END LOOP"),
        function("IF CASE WHEN n > 0 THEN true END THEN n := v FROM t; END IF"),
        function("NULL; EXCEPTION WHEN OTHERS THEN DELETE FROM t WHERE v = 1"),
        function("<<l>> DECLARE r t; BEGIN RETURN l.r.v; END"),
        function("IF n > 0 THEN x := 'SELECT v FROM t'; ELSE x := 'SELECT 1'; END IF; EXECUTE x"),
        function("EXECUTE format('SELECT %I FROM %I', 'v', CASE n WHEN 1 THEN 'u' ELSE 't' END)"),
        function("EXECUTE 'SELECT ($1).v' INTO n USING r", "r t;"),
        function("RETURN query_to_xml('SELECT v FROM t', true, true, '')"),
        trigger("PERFORM o.v", "o ALIAS FOR old;"),
        foreign("rows = plpy.execute('SELECT v FROM t')"),
    ],
    ROW: [
        "CREATE VIEW w AS SELECT to_jsonb(t) ->> 'v' AS v FROM t",
        "CREATE FUNCTION h() RETURNS json BEGIN ATOMIC SELECT row_to_json(t) FROM t; END",
        function("SELECT to_jsonb(t) INTO j FROM t; RETURN j ->> x", "j jsonb;"),
        function("SELECT * INTO n, n, n FROM t"),
        function("OPEN c FOR SELECT * FROM t; RETURN c", "c refcursor;", "h() RETURNS refcursor"),
        function("SELECT t::text INTO x FROM t", head="h(INOUT x text)"),
        function("SELECT t INTO r FROM t; r.a := 1; RETURN r", "r record;"),
        trigger("PERFORM pg_notify('c', row_to_json(NEW)::text)"),
        trigger("INSERT INTO other SELECT (populate_record(NULL::other, hstore(OLD))).*"),
        trigger("INSERT INTO other SELECT * FROM jsonb_to_record(to_jsonb(OLD)) x (id int, v int)"),
    ],
    DOUBT: [
        function("EXECUTE x"),
        function("EXECUTE format('SELECT %I FROM t', x)"),
        function("EXECUTE format('SELECT v FROM %I', x)"),
        function("EXECUTE 'SELECT id FROM t' || x"),
        function("EXECUTE 'SELECT id FROM t ' || x"),
        function("EXECUTE 'SELECT id FROM t ORDER BY id ' || x"),
        function("SELECT v FROM t", head="elsewhere.h() RETURNS void"),
        function("FOR r IN TABLE t LOOP n := p.v; p := r; END LOOP", "r record; p record;"),
        function("IF n > 0 THEN SELECT * INTO r FROM t; ELSE SELECT * INTO r FROM other; END IF;"
                 "RETURN r.v", "r record;"),
        function("CREATE INDEX ON t (v)"),
        foreign("plpy.execute('SELECT ' + name + ' FROM t')"),
        foreign("return r[name]", "h(r t) RETURNS int"),
    ],
    NO: [
        function("EXECUTE format('SELECT count(*) FROM %I', x)"),
        function("EXECUTE format('SELECT %I FROM other', x)"),
        function("EXECUTE format('SELECT v FROM %I', 'log_' || x)"),
        function("EXECUTE format('SELECT id FROM t WHERE a = %L LIMIT %s', x, n)"),
        function("EXECUTE format('CREATE TABLE %I PARTITION OF t DEFAULT', x)"),
        function("q := 'SELECT id FROM t'; q := q || ' LIMIT ' || n; EXECUTE q", "q text;"),
        function("SELECT v FROM t", options="SET search_path = elsewhere"),
        function("SELECT count(*) INTO v FROM t; RETURN v", "v int;"),
        function("SELECT * INTO r FROM t; RAISE 'v %', r.v_plain", "r t%ROWTYPE;"),
        function("FOR r IN TABLE t LOOP RETURN NEXT r; END LOOP", "r t;", "h() RETURNS SETOF t"),
        trigger("IF NEW IS DISTINCT FROM OLD THEN NEW.a := v_plain(OLD); END IF"),
        trigger("INSERT INTO log VALUES (to_jsonb(NEW), hstore(NEW) - hstore(OLD))"),
        trigger("e.fields := hstore(OLD.*) - TG_ARGV; INSERT INTO log VALUES (e.*)", "e log;"),
        trigger("INSERT INTO same SELECT (jsonb_populate_record(NULL::same, to_jsonb(OLD))).*"),
        trigger("EXECUTE format('SELECT ($1).v FROM %I', TG_TABLE_NAME) USING NEW", on="other"),
        foreign("plpy.execute('SELECT ' + name + ' FROM other')"),
    ],
}  # fmt: skip


@pytest.mark.parametrize("expected", ROUTINES, ids=lambda each: each.name)
def test_a_routine(db, expected):
    wrong = {}
    for sql in ROUTINES[expected]:
        with db.transaction(undo=True):
            db.execute(sql)
            found = {
                each.usage.answer(COLUMN) for each in routines.scan(db, Tables.of(db, [TARGET]))
            }
        if found != {expected, NO}:
            wrong[sql] = found
    assert wrong == {}


def test_any_text_is_read_without_an_error(db):
    texts = [text for cases in (*STATEMENTS.values(), *ROUTINES.values()) for text in cases]
    texts = [text.split("$f$")[text.count("$f$") // 2] for text in texts]
    pieces, draw = re.findall(r"\w+|\S", " ".join(texts)), random.Random(1)
    tables = Tables.of(db, [TARGET])
    for _ in range(EXAMPLES * 3):
        words = re.findall(r"'[^']*'|[\w$]+|:=|::|\|\||\S", draw.choice(texts))
        at = draw.randrange(len(words))
        words[at : at + draw.randint(0, 3)] = draw.sample(pieces, draw.randint(0, 2))
        for language in ("sql", "plpgsql"):
            body = Body(tables).analyse(Function(" ".join(words), language))
            assert body.usage.answer(COLUMN) in Answer


@pytest.mark.parametrize(
    "text",
    [
        "'secret'",
        "E'\\'secret'",
        "$é$secret$é$",
        "U&'secret'",
        "1 /* secret */",
        "'a secret",
        "1x secret",
    ],
)
def test_no_constant_is_shown(text):
    assert syntax.without_constants(f'SELECT "é"(a, {text}') == 'select "é" (a, ?'


def test_the_parser_is_not_loaded_at_start_up():
    code = "import sys, aegis_migrate.migration.runner; sys.exit('postgast' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
