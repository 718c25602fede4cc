"""What `plan` and `doctor` say of the user's triggers, rules, functions and statements."""

import re
from contextlib import suppress

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from aegis_migrate.checks import modes
from aegis_migrate.checks.usersql import copies
from aegis_migrate.ciphers.legacy import LegacyForm
from aegis_migrate.database.connection import Database as Connection
from aegis_migrate.database.quoting import Relation
from aegis_migrate.playbook.model import Cutover
from aegis_migrate.schema.target import Target
from schemas.helpers import BLOCKED, assert_says, column, decrypted, encrypted, follow_remedies
from support.pgbouncer import pgbouncer
from support.project import create_player, new_plaintext
from support.servers import Database

TABLES = """
    CREATE TABLE t (id int, v bytea, label text);
    CREATE TABLE t_history (LIKE t);
    CREATE TABLE at_first (at timestamptz, LIKE t);
    CREATE TABLE at_last (LIKE t, at timestamptz);
    CREATE TABLE spare (LIKE t, v_aegis bytea);
    CREATE TABLE other (id int, v bytea);
    CREATE TABLE log (entry jsonb);
    CREATE SCHEMA elsewhere;
    CREATE TABLE elsewhere.t (LIKE t);
    SET check_function_bodies = off"""


@pytest.fixture(scope="module")
def catalog(server):
    db = Database(server)
    with Connection(db.dsn) as connection:
        connection.execute(TABLES)
        yield connection
    db.drop()


def trigger(code, on="AFTER UPDATE ON t FOR EACH ROW", declare="", arguments=""):
    return f"""CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql
        AS $f$ DECLARE {declare} BEGIN {code}; RETURN NEW; END $f$;
        CREATE TRIGGER g {on} EXECUTE FUNCTION f({arguments});"""


def function(code, head="h() RETURNS void", language="sql"):
    return f"CREATE FUNCTION {head} LANGUAGE {language} AS $h$ {code} $h$;"


def found_in(catalog, sql, tables="t", keys=None):
    """Each finding's name, with the phase if it blocks."""
    form, keys = LegacyForm("pgp_sym"), keys or {}
    targets = [
        Target(
            table=Relation("public", n),
            column="v",
            column_type="bytea",
            new_column="v_aegis",
            reader=None,
            key=keys.get(n, "k"),
            cipher="",
            legacy=form,
        )
        for n in tables.split()
    ]
    with catalog.transaction(undo=True):
        catalog.execute(sql)
        found = list(modes.ByTrigger().user_sql(catalog, targets, Cutover()))
    return {f"{f.name} {f.phase}" if f.blocks else f.name for f in found if f.severity != "note"}


STATEMENT = "AFTER UPDATE ON t REFERENCING NEW TABLE AS changed FOR EACH STATEMENT"
DYNAMIC = "EXECUTE format('INSERT INTO %I.%I SELECT ($1).*', TG_TABLE_SCHEMA, {}) USING OLD"
# Each breaks when t is migrated alone, and stays aligned when t_history moves with it.
COPIES = [
    trigger("INSERT INTO t_history SELECT NEW.*"),
    trigger("INSERT INTO public.t_history VALUES (old.*)", "BEFORE DELETE ON t FOR EACH ROW"),
    trigger('IF true THEN INSERT INTO "t_history" SELECT (NEW).*; END IF'),
    trigger("INSERT INTO t_history SELECT * FROM t WHERE id = NEW.id"),
    trigger("INSERT INTO t_history SELECT c.* FROM changed c", STATEMENT),
    trigger("INSERT INTO t_history TABLE changed", STATEMENT),
    trigger("INSERT INTO t_history SELECT (NEW::text::t_history).*"),
    trigger("PERFORM CAST(ROW(NEW.*) AS t_history)"),
    trigger("r := coalesce(NEW, OLD); INSERT INTO t_history SELECT r.*", declare="r record;"),
    trigger(
        "FOR r IN SELECT * FROM changed LOOP INSERT INTO t_history VALUES (r.*); END LOOP",
        STATEMENT,
        "r record;",
    ),
    trigger(DYNAMIC.format("TG_TABLE_NAME || '_history'")),
    trigger("CASE TG_OP WHEN 'UPDATE' THEN INSERT INTO t_history VALUES (NEW.*); END CASE"),
    trigger("EXECUTE 'INSERT INTO ' || TG_RELID::regclass || '_history SELECT $1.*' USING NEW"),
    trigger("EXECUTE format('INSERT INTO t_history SELECT (%L::t_history).*', NEW)"),
    trigger(DYNAMIC.format("TG_ARGV[0]"), arguments="'t_history'"),
    trigger(
        "q := 'INSERT INTO ' || quote_ident(TG_RELNAME || '_history'); "
        "EXECUTE q || ' VALUES ($1.*)' USING NEW",
        declare="q text;",
    ),
    trigger("PERFORM keep(OLD)")
    + function(
        "BEGIN INSERT INTO t_history SELECT r.*; END", "keep(r anyelement) RETURNS void", "plpgsql"
    ),
    function("WITH gone AS (DELETE FROM t RETURNING *) INSERT INTO t_history SELECT * FROM gone"),
    function("INSERT INTO t_history SELECT $1.*", "h(t) RETURNS void"),
    function(
        "MERGE INTO t_history h USING t ON h.id = t.id WHEN NOT MATCHED THEN INSERT VALUES (t.*)"
    ),
    function("SELECT * FROM t", "h() RETURNS SETOF t_history"),
]


@pytest.mark.parametrize("sql", COPIES, ids=range(len(COPIES)))
def test_a_copy_by_position_blocks_unless_its_table_moves_along_under_the_same_key(catalog, sql):
    assert found_in(catalog, sql) == {"row-copy 1"}
    assert found_in(catalog, sql, "t t_history") == set()
    assert found_in(catalog, sql, "t t_history", {"t": "another"}) == {"copy-key 1"}
    pair = Relation("public", "t"), Relation("public", "t_history")
    with catalog.transaction(undo=True):
        catalog.execute(sql)
        assert copies.copied_tables(catalog, [*pair, Relation("public", "other")]) == {pair}


BEFORE = "BEFORE INSERT OR UPDATE ON t FOR EACH ROW"
USES = {"dependent 5", "legacy-users"}
ASSIGNS = {"assigning-trigger 1", *USES}
CASES = [
    # Copies that the layout decides.
    (trigger("INSERT INTO at_first SELECT now(), NEW.*"), "t at_first", set()),
    (trigger("INSERT INTO at_last SELECT NEW.*, now()"), "t at_last", {"row-copy 1"}),
    (trigger("INSERT INTO at_last SELECT NEW.*"), "t", {"row-copy 1"}),
    (trigger("INSERT INTO spare SELECT NEW.*"), "t", {"row-copy 5"}),
    (trigger("INSERT INTO t_history (id, v, label) SELECT NEW.*"), "t", {"row-copy 1"}),
    (trigger("h := NEW", declare="h t_history%ROWTYPE;"), "t", {"row-copy 5"}),
    (function("INSERT INTO t SELECT * FROM t_history"), "t", {"row-copy 5"}),
    (function("INSERT INTO t VALUES (1, NULL, 'a')"), "t", {"row-copy 5"}),
    (function("SELECT * FROM t UNION ALL SELECT * FROM t_history"), "t", {"row-copy 1"}),
    (function("TABLE t", "h() RETURNS TABLE (a int, b bytea, c text)"), "t", {"row-copy 1"}),
    (trigger(DYNAMIC.format("current_setting('my.table')")), "t", {"unchecked-copy 1"}),
    (
        trigger("INSERT INTO t_history SELECT (jsonb_populate_record(h, to_jsonb(NEW))).*",
                declare="h t_history;"),
        "t",
        {"copy-by-name 5"},
    ),
    (trigger("INSERT INTO t_history SELECT NEW.*", BEFORE), "t t_history", {"stale-copy 1"}),
    (trigger("INSERT INTO t_history SELECT OLD.*", BEFORE), "t t_history", set()),
    # Triggers that assign the legacy column.
    (trigger("NEW.v := pgp_sym_encrypt('a', 'b')", BEFORE), "t", ASSIGNS),
    (trigger('IF true THEN new."v" = NULL; END IF', BEFORE), "t", ASSIGNS),
    (trigger("SELECT 1, 'a' INTO NEW.id, NEW.v", BEFORE), "t", ASSIGNS),
    (trigger("r := NEW; r.v := 'a'; RETURN r", BEFORE, "r record;"), "t", ASSIGNS),
    (trigger("UPDATE t SET v = pgp_sym_encrypt('a', 'b') WHERE id = NEW.id"), "t", ASSIGNS),
    (
        trigger("NEW := seal(NEW)", BEFORE)
        + function("BEGIN r.v := 'a'; RETURN r; END", "seal(r t) RETURNS t", "plpgsql"),
        "t",
        ASSIGNS,
    ),
    (
        trigger("NEW := jsonb_populate_record(NEW, jsonb_build_object(TG_ARGV[0], 'a'))", BEFORE,
                arguments="v"),
        "t",
        {"assigning-trigger 1", "dependent 5"},
    ),
    (trigger("NEW.v := 'a'", "BEFORE UPDATE OF v ON t FOR EACH ROW"), "t", USES),
    (trigger("IF NEW.v = OLD.v THEN NEW.label := 'same'; END IF", BEFORE), "t", USES),
    (trigger("NEW := ROW(NEW.id, 'a', NEW.label)", BEFORE), "t",
     {"assigning-trigger 1", "dependent 5", "row-copy 5"}),
    # Readers.
    (function("SELECT v FROM g()") + function("TABLE t", "g() RETURNS SETOF t"), "t",
     {"legacy-users"}),
    (function("COPY t TO '/dev/null'"), "t", {"positional-sql 1"}),
    (function("SELECT x.v FROM (SELECT * FROM t) x JOIN other USING (id)"), "t", {"legacy-users"}),
    (function("SELECT (SELECT v FROM log) FROM t"), "t", {"legacy-users"}),
    (function("SELECT length(r.v)", "h(r t) RETURNS int"), "t", {"legacy-users"}),
    (function("BEGIN EXECUTE 'SELECT v FROM ' || 't'; END", language="plpgsql"), "t",
     {"legacy-users"}),
    (trigger("PERFORM v FROM t", "AFTER INSERT ON other FOR EACH ROW"), "t", {"legacy-users"}),
    # PostgreSQL expands * in a rule and in BEGIN ATOMIC at once, so both only hold the column.
    ("CREATE RULE r AS ON DELETE TO t DO INSERT INTO t_history SELECT OLD.*", "t",
     {"legacy-users"}),
    ("CREATE FUNCTION h() RETURNS void BEGIN ATOMIC INSERT INTO t_history SELECT * FROM t; END",
     "t", {"legacy-users"}),
    # Harmless.
    (function("SELECT * FROM other WHERE id IN (SELECT id FROM t)"), "t", set()),
    (function("SELECT count(*) FROM t; INSERT INTO log SELECT * FROM log"), "t", set()),
    (function("SELECT o.v FROM other o JOIN t USING (id); SELECT v FROM other"), "t", set()),
    (function("INSERT INTO other (id, v) SELECT id, NULL FROM t"), "t", set()),
    (function("INSERT INTO t_history SELECT * FROM elsewhere.t"), "t", set()),
    (function("SELECT s.v FROM (SELECT t.v_plain AS v FROM t) s"), "t", set()),
    (function("SELECT * FROM t", "h() RETURNS SETOF t"), "t", set()),
    (function("CREATE TEMP TABLE c (LIKE t); INSERT INTO c SELECT * FROM t"), "t", set()),
    (trigger("INSERT INTO log VALUES (to_jsonb(NEW.*))"), "t", {"stored-row"}),
    (trigger("IF ROW(NEW.*) IS DISTINCT FROM ROW(OLD.*) THEN NULL; END IF"), "t", set()),
    (trigger("SELECT * INTO r FROM t; PERFORM r.label", declare="r t%ROWTYPE;"), "t", set()),
    (trigger("NEW.v := 'a'", "BEFORE INSERT ON other FOR EACH ROW"), "t", set()),
    (
        trigger("/* /* a */ NEW.v := 1; */ RAISE NOTICE 'INSERT INTO t_history SELECT NEW.*; --'"
                "; -- NEW.v := 2\n NULL", BEFORE),
        "t",
        set(),
    ),
]  # fmt: skip


@pytest.mark.parametrize(("sql", "tables", "expected"), CASES, ids=range(len(CASES)))
def test_what_is_found_in_the_users_sql(catalog, sql, tables, expected):
    assert found_in(catalog, sql, tables) == expected


HISTORY = """
    CREATE TABLE history AS SELECT now() AS at, * FROM player WHERE id = 1;
    CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO history SELECT now(), NEW.*; RETURN NEW; END';
    CREATE TRIGGER keep AFTER UPDATE ON player FOR EACH ROW EXECUTE FUNCTION keep()"""


@pytest.mark.slow
def test_a_history_table_that_moves_along_works_in_every_phase_and_back(project):
    db = project.db
    create_player(db, 3)
    db.conn.execute(HISTORY)
    assert_says(project.run("add-columns", expect=BLOCKED), 'public.history.pii with key = "pii"')
    project.write({}, {"table": "public.history", "key": None})
    assert_says(project.run("add-columns", expect=BLOCKED), 'set key = "pii" for public.history')
    project.write({}, {"table": "public.history"})
    for move, phase in [(project.to, 1), (project.to, 5), (project.back_to, 4)]:
        move(phase)
        db.conn.execute("UPDATE player SET note = note WHERE id = 1")
        assert set(column(db, "SELECT h.pii_plain FROM history h")) == {"secret 1"}
    project.back_to(0)
    db.conn.execute("UPDATE player SET note = note WHERE id = 1")
    assert column(db, f"SELECT {decrypted('pii')} FROM history") == ["secret 1"] * 5


def test_doctor_reports_a_copy_made_mid_way_until_it_names_its_columns(project):
    db = project.db
    create_player(db, 3)
    db.conn.execute(f"{HISTORY}; ALTER TABLE player DISABLE TRIGGER keep")
    project.to(1)
    db.conn.execute("ALTER TABLE player ENABLE TRIGGER keep")
    with pytest.raises(psycopg.errors.SyntaxError, match="more expressions than target columns"):
        db.conn.execute("UPDATE player SET note = note")
    assert_says(project.run("doctor", expect=BLOCKED), "row-copy", "Name the columns")
    db.conn.execute("""
        CREATE OR REPLACE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN
            INSERT INTO history (at, id, pii) SELECT now(), NEW.id, NEW.pii; RETURN NEW; END';
        UPDATE player SET note = note""")
    project.run("doctor")


def test_a_copy_made_after_the_drop_blocks_the_rebuild(project):
    create_player(project.db, 3)
    project.to(5)
    project.db.conn.execute(HISTORY)
    project.run("doctor")
    assert project.refusal("rollback", "--yes") == {"row-copy"}


def test_row_security_is_among_the_plans_missing_privileges(project):
    db = project.db
    create_player(db, 3)
    owner = db.create_role("owner")
    db.conn.execute(f"""ALTER TABLE player OWNER TO {owner},
        ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY""")
    project.env["AEGIS_MIGRATE_DSN"] = db.dsn_as(owner)
    grants = project.run("plan", "--json", expect=BLOCKED).json["grants"]
    assert f"ALTER ROLE {owner} BYPASSRLS;" in grants


def test_an_encrypting_trigger_blocks_until_it_fires_only_for_the_legacy_column(project):
    db = project.db
    db.conn.execute(f"""
        CREATE TABLE player (id int PRIMARY KEY, pii text);
        CREATE FUNCTION seal() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN NEW.pii := {encrypted("NEW.pii")}; RETURN NEW; END $$;
        CREATE TRIGGER seal BEFORE INSERT OR UPDATE ON player FOR EACH ROW EXECUTE FUNCTION seal();
        INSERT INTO player VALUES (1, 'old'), (2, 'old')""")
    project.run("plan", expect=BLOCKED)
    follow_remedies(db, project.run("add-columns", expect=BLOCKED).text)
    project.to(3)
    db.conn.execute("""
        UPDATE player SET pii_aegis = aegis_encrypt('one', 'pii') WHERE id = 1;
        UPDATE player SET pii = 'two' WHERE id = 2;
        INSERT INTO player (id, pii_aegis) VALUES (3, aegis_encrypt('three', 'pii'));
        INSERT INTO player (id, pii) VALUES (4, 'four')""")
    expected = ["one", "two", "three", "four"]
    assert [new_plaintext(db, n) for n in (1, 2, 3, 4)] == expected
    assert column(db, f"SELECT {decrypted('pii::bytea')} FROM player ORDER BY id") == expected


def failures(conn, times=5):
    worked = 0
    for _ in range(times):
        with suppress(psycopg.errors.FeatureNotSupported):
            worked += bool(conn.execute("SELECT * FROM player", prepare=True).fetchall())
    return times - worked


def test_a_repeated_select_star_blocks_and_fails_until_the_client_reconnects(project):
    db = project.db
    create_player(db, 3)
    db.track_statements()
    application = db.connect(prepare_threshold=0)
    assert failures(application) == 0
    assert_says(project.run("plan", expect=BLOCKED), "return all of")
    refusal = project.run("add-columns", expect=BLOCKED)
    number = re.search(r"queryid (-?\d+)", refusal.text)[1]
    db.conn.execute(f"SELECT pg_stat_statements_reset(0, 0, {number})")
    project.to(1)
    assert failures(application) == 5
    assert failures(db.connect(prepare_threshold=0)) == 0


def test_behind_pgbouncer_a_prepared_select_star_fails_new_clients_until_reconnect(project):
    create_player(project.db, 3)
    with pgbouncer(project.db, pool_size=1) as dsn:

        def new_client():
            """Prepares once for each server connection, as PgBouncer does from 1.21 on."""
            with psycopg.connect(dsn, autocommit=True) as conn:
                with suppress(psycopg.errors.DuplicatePreparedStatement):
                    conn.execute("PREPARE everything AS SELECT * FROM player")
                return conn.execute("EXECUTE everything").rowcount

        assert new_client() == 3
        project.to(1)
        for _ in range(3):
            with pytest.raises(psycopg.errors.FeatureNotSupported, match="cached plan"):
                new_client()
        with psycopg.connect(make_conninfo(dsn, dbname="pgbouncer"), autocommit=True) as console:
            psycopg.ClientCursor(console).execute("RECONNECT")
        assert new_client() == 3
