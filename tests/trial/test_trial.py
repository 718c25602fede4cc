"""`trial`: what it finds, what it lets pass, and what it leaves behind."""

import os
import signal
from pathlib import Path

import psycopg
import pytest

from support.ledger import PASSPHRASE
from support.project import create_player

SEAL = f"pgp_sym_encrypt('secret ' || n, '{PASSPHRASE}', 's2k-count=1024')"


def table(name, rows=2, kind="bytea"):
    return f"""CREATE TABLE {name} (id int PRIMARY KEY, label text, v {kind});
        INSERT INTO {name} SELECT n, 'a', {SEAL} FROM generate_series(1, {rows}) n;"""


def trigger(name, when, code, each="FOR EACH ROW"):
    return f"""CREATE FUNCTION {name}_fn() RETURNS trigger LANGUAGE plpgsql AS $f$
        BEGIN {code}; RETURN NEW; END $f$;
        CREATE TRIGGER watch {when} ON {name} {each} EXECUTE FUNCTION {name}_fn();"""


def history(name):
    return f"CREATE TABLE {name}_log AS SELECT now() AS at, * FROM {name} WHERE false;"


def columns(*tables, **fields):
    return [{"table": name, "column": "v", "key": None, **fields} for name in tables]


# By its table: the schema, then the phase, the object and the error that should be reported.
FAULTS = {
    "kept": (
        history("kept")
        + trigger("kept", "AFTER INSERT OR UPDATE", "INSERT INTO kept_log SELECT now(), NEW.*"),
        (1, "kept_fn", "more expressions than target columns"),
    ),
    "dynamic": (
        history("dynamic")
        + trigger(
            "dynamic",
            "AFTER DELETE",
            "EXECUTE 'INSERT INTO ' || TG_TABLE_NAME || '_log SELECT now(), $1.*' USING OLD",
        ),
        (1, "dynamic_fn", "more expressions than target columns"),
    ),
    "batched": (
        history("batched")
        + trigger(
            "batched",
            "AFTER UPDATE",
            "INSERT INTO batched_log SELECT now(), * FROM changed",
            "REFERENCING NEW TABLE AS changed FOR EACH STATEMENT",
        ),
        (1, "batched_fn", "more expressions than target columns"),
    ),
    "swallowed": (
        history("swallowed")
        + trigger(
            "swallowed",
            "AFTER DELETE",
            "BEGIN INSERT INTO swallowed_log SELECT now(), OLD.*; EXCEPTION WHEN OTHERS THEN END",
        ),
        (1, "swallowed, with trigger watch", "another number of rows to public.swallowed_log"),
    ),
    "encrypting": (
        "ALTER TABLE encrypting ALTER v TYPE text;"
        + trigger(
            "encrypting",
            "BEFORE INSERT OR UPDATE",
            f"EXECUTE 'SELECT pgp_sym_encrypt($1, $2)' INTO NEW.v USING NEW.v, '{PASSPHRASE}'",
        ),
        (3, "encrypting, with trigger watch", "(SQLSTATE 09000)"),
    ),
    "copied": (
        "CREATE TABLE copied_log (LIKE copied);"
        + trigger(
            "copied", "AFTER DELETE", "EXECUTE 'INSERT INTO copied_log SELECT $1.*' USING OLD"
        ),
        (5, "function copied_fn", 'not sealed under key "public.copied_log.v"'),
    ),
    "asked": (
        """CREATE FUNCTION ask(pid int) RETURNS bool LANGUAGE plpgsql AS $$ DECLARE it text; BEGIN
        EXECUTE format('SELECT pgp_sym_decrypt(%I, $1) FROM asked WHERE id = $2', chr(118))
        INTO it USING current_setting('app.key'), pid; RETURN it < 'z'; END $$;""",
        (5, "function ask", 'column "v" does not exist'),
    ),
    "hidden": (
        """CREATE FUNCTION peek(p_id int, p_key text) RETURNS text LANGUAGE plpgsql AS $$ BEGIN
        RETURN (SELECT pgp_sym_decrypt(decode(substr(to_jsonb(h) ->> 'v', 3), 'hex'), p_key)
        FROM hidden h WHERE id = p_id); END $$;""",
        (5, "function public.peek", "another answer"),
    ),
    "branched": (
        """CREATE FUNCTION branch(who text, is_brief bool) RETURNS int LANGUAGE plpgsql AS $$ BEGIN
        IF who <> '1' THEN RETURN 0; END IF;
        IF is_brief THEN RETURN (SELECT count(*) FROM branched); END IF;
        RETURN (SELECT count(v) FROM branched); END $$;""",
        (5, "function branch", 'column "v" does not exist'),
    ),
    "telling": (
        trigger(
            "telling",
            "AFTER DELETE",
            f"""IF to_jsonb(OLD) ? 'v_aegis' THEN
            RAISE 'saw %', pgp_sym_decrypt(OLD.v, '{PASSPHRASE}'); END IF""",
        ),
        (1, "telling_fn", "the message is hidden"),
    ),
    "viewed": (
        f"""CREATE VIEW "odd\n\x1b[2J""name" AS
        SELECT id, pgp_sym_decrypt(v, '{PASSPHRASE}') FROM viewed;""",
        (5, 'view "odd\n\x1b[2J""name"', "never cascades"),
    ),
}


@pytest.mark.slow
def test_finds_each_fault_once_and_shows_no_secret(project, db):
    for name, (schema, _) in FAULTS.items():
        db.conn.execute(table(name) + schema)
    project.write(*columns(*FAULTS, "copied_log"))
    result = project.run("trial", "--json", expect=3)
    failures = result.json["failures"]
    for name, (_, (phase, what, error)) in FAULTS.items():
        found = [f["phase"] for f in failures if what in f["object"] and error in f["error"]]
        assert found == [phase], (name, failures)
    assert all(each["remedy"] for each in failures)
    assert result.json["phases"] == [0, 1, 2, 3, 4, 5, 4, 3, 2, 1, 0]
    assert PASSPHRASE not in result.text
    assert "secret 1" not in result.text


HARMLESS = f"""
    CREATE EXTENSION citext; CREATE EXTENSION dblink;
    CREATE FOREIGN DATA WRAPPER nowhere; CREATE SERVER far FOREIGN DATA WRAPPER nowhere;
    CREATE TYPE mood AS ENUM ('glad', 'sad');
    CREATE TABLE team (id int PRIMARY KEY, name citext UNIQUE);
    INSERT INTO team SELECT n, n FROM generate_series(1, 500) n;
    CREATE TABLE member (
        id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, team int NOT NULL REFERENCES team,
        v bytea NOT NULL, twice int GENERATED ALWAYS AS (team * 2) STORED) PARTITION BY HASH (id);
    CREATE TABLE member_0 PARTITION OF member FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE member_1 PARTITION OF member FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    INSERT INTO member (team, v) VALUES (1, 'broken');
    INSERT INTO member (team, v) SELECT 500 - n, {SEAL} FROM generate_series(1, 60) n;
    CREATE TABLE badge (member int REFERENCES member); INSERT INTO badge SELECT id FROM member;
    CREATE TABLE "em'pty;" (id uuid PRIMARY KEY, mood mood NOT NULL, v text);
    CREATE TABLE audit (id serial PRIMARY KEY, at timestamptz DEFAULT now(), row jsonb);
    INSERT INTO audit (row) VALUES ('1');
    {trigger("member", "AFTER UPDATE OR DELETE", "INSERT INTO audit (row) VALUES (to_jsonb(OLD))")}
    CREATE VIEW roster AS SELECT m.id, name, now() FROM member m JOIN team t ON t.id = m.team;
    CREATE VIEW anyone AS SELECT id FROM member LIMIT 1;
    CREATE VIEW how_wide AS SELECT count(*) FROM pg_attribute;
    CREATE MATERIALIZED VIEW sizes AS SELECT team, count(*) FROM member GROUP BY 1;
    CREATE FUNCTION members() RETURNS SETOF member LANGUAGE sql AS 'SELECT * FROM member';
    CREATE FUNCTION size(n int) RETURNS bigint BEGIN ATOMIC
        SELECT CASE WHEN true THEN count(*) END FROM member WHERE team = n; END;
    CREATE FUNCTION gate(word text) RETURNS bool LANGUAGE sql AS $$ SELECT word = '{PASSPHRASE}' $$;
    ALTER TABLE member ENABLE ROW LEVEL SECURITY;"""


def leftovers(server):
    with psycopg.connect(server.dsn()) as conn:
        return conn.execute(
            "SELECT datname FROM pg_database UNION SELECT rolname FROM pg_roles ORDER BY 1"
        ).fetchall()


def test_a_harmless_schema_is_clean_and_nothing_gets_out(project, db, make_server, tmp_path):
    scratch = make_server(settings={"log_statement": "all"})
    app, marker = db.create_role("app"), scratch.data_directory / "reached"
    with psycopg.connect(scratch.dsn(), autocommit=True) as conn:
        conn.execute(f"CREATE ROLE {app} SUPERUSER")  # the copy must not use this one
    db.conn.execute(
        f"""{HARMLESS} CREATE POLICY own ON member TO {app} USING (true);
        GRANT ALL ON ALL TABLES IN SCHEMA public TO {app}; GRANT ALL ON audit_id_seq TO {app};
        GRANT pg_execute_server_program TO {app};
        CREATE FUNCTION shell() RETURNS void LANGUAGE plpgsql SECURITY DEFINER AS $$
        BEGIN COPY (SELECT 1) TO PROGRAM 'cat > {marker}'; END $$;
        CREATE FUNCTION own_shell() RETURNS void LANGUAGE plpgsql AS $$
        BEGIN RESET ROLE; COPY (SELECT 1) TO '{marker}'; END $$;"""
    )
    db.track_statements()
    db.conn.execute("SELECT pgp_sym_decrypt(v, %s) FROM member WHERE id = 2", [PASSPHRASE])
    project.write(*columns("member", '"em\'pty;"', roles=[app]))
    before, on_scratch = project.dump(), leftovers(scratch)

    report = project.run("trial", "--json", "--scratch-dsn", scratch.dsn()).json

    assert report["clean"]
    for action in ("INSERT into public.member in the new SQL", "DELETE from public.member"):
        assert f"{action}, as {app}" in report["exercised"]
    assert f'INSERT into public."em\'pty;" in the new SQL, as {app}' in report["exercised"]
    assert [each["object"] for each in report["not_exercised"]] == [
        "a call of public.own_shell",
        "a call of public.shell",
    ]
    assert {each["object"] for each in report["not_loaded"]} == {
        "extension dblink",
        "CREATE FOREIGN DATA WRAPPER nowhere",
        "CREATE SERVER far FOREIGN DATA WRAPPER nowhere",
        "1 sampled value of public.member.v",
    }
    assert len(report["to_retire"]) == 1
    assert not marker.exists()
    assert project.dump() == before
    assert leftovers(scratch) == on_scratch
    assert not list(scratch.data_directory.rglob("trial_root_key"))
    assert PASSPHRASE not in scratch.log_path.read_text()


FORWARD = """-- aegis-migrate: apply after phase 3
BEGIN; CREATE OR REPLACE VIEW shown AS SELECT id, p.pii_plain AS pii FROM player p; COMMIT;
DROP VIEW unwanted; DROP TRIGGER watch ON player;"""
UNDO = f"""-- aegis-migrate: undo before leaving phase 3
CREATE OR REPLACE VIEW shown AS SELECT id, pgp_sym_decrypt(pii, '{PASSPHRASE}') AS pii
FROM player"""
QUERIES = """UPDATE player SET pii_aegis = aegis_encrypt($1, 'pii') WHERE id = $2;
SELECT p.pii_plain FROM player p; -- fine
SELECT "no\n\x1b[2Jsuch" FROM player p;"""


@pytest.mark.slow
def test_files_are_tried_in_their_phases(project, db):
    create_player(db, 3)
    app, analyst = db.create_role("app"), db.create_role("analyst")
    db.conn.execute(UNDO)
    db.conn.execute(
        "CREATE VIEW unwanted AS SELECT pii FROM player; CREATE TABLE log (pii bytea);"
        "GRANT ALL ON log TO PUBLIC;"
        + trigger("player", "AFTER UPDATE", "INSERT INTO log VALUES (NEW.pii)")
    )
    db.conn.execute(f'CREATE VIEW "no\n\x1b[2Jsuch" AS SELECT 1; GRANT ALL ON player TO {app}')
    db.conn.execute(f"GRANT SELECT ON shown TO {app}, {analyst}")
    for name, text in {"forward": FORWARD, "undo": UNDO, "queries": QUERIES}.items():
        (project.folder / name).write_text(text)
    project.write({"roles": [app]})

    result = project.run("trial", "--sql", "forward", "--sql", "queries", expect=3)
    assert "2 things would break" in result.out
    assert "In phase 3: queries, line 3" in result.out
    assert f"SELECT from public.shown, as {analyst}" in result.out
    assert "the rollback below phase 3: --sql gave DDL" in result.out
    assert r'"no\n\x1b[2Jsuch"' in result.out
    assert "\x1b" not in result.text

    project.write({"roles": [app, analyst]})
    assert "was not clean" in project.run("add-columns").err
    project.to(2)  # a migration under way is tried from the start
    assert "4 3 2 1 0" in project.run("trial", "--sql", "forward", "--sql", "undo").out
    project.back_to(0)
    assert "trial" not in project.run("add-columns").err


@pytest.mark.slow
def test_an_earlier_migration_works_in_the_copy(project, db):
    app = db.create_role("app")
    db.conn.execute(f"""{table("customer")} CREATE SCHEMA hr; {table("hr.staff")} {table("guest")}
        GRANT USAGE ON SCHEMA hr TO {app}; GRANT ALL ON customer, hr.staff, guest TO {app}""")
    project.write(*columns("customer", roles=[app], lookup="exact"), name="first").to(5)
    (project.folder / "q.sql").write_text(
        """SELECT 1 / count(*) FROM customer c WHERE v_is(c, c.v_plain);
        WITH u AS (UPDATE customer SET id = id RETURNING *) SELECT u.v_plain FROM u"""
    )
    (project.folder / "f.sql").write_text(
        """-- aegis-migrate: apply after phase 4
        CREATE FUNCTION f() RETURNS int LANGUAGE plpgsql AS 'BEGIN\nRETURN\xa01; END'"""
    )
    # Nothing calls the reader of hr.staff by its short name, which the role would not find.
    project.write(*columns("hr.staff", roles=[app]), *columns("guest", roles=[app]))
    report = project.run("trial", "--json", "--sql", "q.sql", "--sql", "f.sql", expect=3).json
    assert [(each["phase"], each["object"]) for each in report["failures"]] == [
        (1, "q.sql, line 2"),
        (4, "f.sql, line 2"),
    ]
    assert "Line 3 has a no-break" in report["failures"][1]["remedy"]


def test_add_columns_says_that_no_trial_was_run(project, db):
    create_player(db, 1)
    assert "No trial was run" in project.run("add-columns").err


@pytest.mark.slow
@pytest.mark.parametrize("on_scratch", [False, True])
def test_ctrl_c_removes_the_copy(project, db, on_scratch):
    create_player(db, 3)
    before = leftovers(db.server)
    process = project.start("trial", *(["--scratch-dsn", db.dsn] if on_scratch else []))
    next(line for line in process.stderr if line.startswith("Phase 2"))
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    words = [w for pid in children for w in Path(f"/proc/{pid}/cmdline").read_text().split("\0")]
    folders = [Path(word).parent for word in words if word.endswith("stop.sh")]
    assert len(folders) == (not on_scratch)
    os.killpg(process.pid, signal.SIGINT)
    assert "Stopped" in process.finish(expect=1).err
    assert not any(folder.exists() for folder in folders)
    assert leftovers(db.server) == before


def test_bad_input_is_refused(project, db):
    create_player(db, 1)
    (project.folder / "odd.sql").write_text("-- aegis-migrate: apply soon\nSELECT 1")
    (project.folder / "fence.sql").write_text("SELECT '```';\n```sql\nSELECT 1")
    (project.folder / "space.sql").write_text("SELECT '\xa0'; -- \xa0\n\nSELECT\xa01")
    (project.folder / "wide.sql").write_text("SELECT 1", encoding="utf-16-le")
    (project.folder / "empty.sql").write_text("-- SELECT 1")
    for arguments, said in [
        (["--sql", "empty.sql"], "no statement"),
        (["--sql", "fence.sql"], "Line 2 has a code fence"),
        (["--sql", "space.sql"], "Line 3 has a no-break"),
        (["--sql", "wide.sql"], "wide.sql, line 1: not UTF-8"),
        (["--sql", "missing.sql"], "Can't read missing.sql"),
        (["--sql", "odd.sql"], "apply after phase N"),
        (["--scratch-dsn", db.dsn_as(db.create_role())], "not a superuser"),
    ]:
        assert said in project.run("trial", *arguments, expect=2).err


@pytest.mark.soak
@pytest.mark.parametrize("mode", ["trigger", "application"])
def test_twenty_tables(project, db, mode):
    names = [f"t{number}" for number in range(20)]
    db.conn.execute("CREATE TABLE audit (row jsonb)")
    for name in names:
        db.conn.execute(table(name, rows=100))
        db.conn.execute(trigger(name, "AFTER UPDATE", "INSERT INTO audit VALUES (to_jsonb(NEW))"))
    project.write(*columns(*names), dual_write=mode)
    report = project.run("trial", "--json").json
    assert sum("in the new SQL" in each for each in report["exercised"]) >= 3 * len(names)


@pytest.mark.slow
def test_other_sources_and_shapes_are_clean(project, db):
    db.conn.execute(
        f"""{table("parent")} CREATE TABLE child () INHERITS (parent);
        INSERT INTO child SELECT n, 'b', {SEAL} FROM generate_series(3, 4) n;
        CREATE TABLE tenants (id int PRIMARY KEY, tenant text, v bytea);
        INSERT INTO tenants SELECT n, n, pgp_sym_encrypt('x', 'pw-' || n)
        FROM generate_series(1, 2) n;
        CREATE TABLE raw (v bytea);
        INSERT INTO raw VALUES (encrypt('\\xff00', '{PASSPHRASE}', 'aes'));"""
    )
    project.env["BY_TENANT"] = '{"1": "pw-1", "2": "pw-2"}'
    by_tenant = {"legacy.secret": {"env": "BY_TENANT"}, "legacy.secret_by": "tenant"}
    raw = {"legacy.form": "raw", "legacy.options": "aes", "reader": False}
    listed = [*columns("parent"), *columns("tenants", **by_tenant), *columns("raw", **raw)]
    report = project.write(*listed).run("trial", "--json").json
    assert sum("in the new SQL" in each for each in report["exercised"]) == 3 * len(listed)
    assert not report["not_loaded"]


@pytest.mark.slow
def test_hostile_names_stay_text_for_a_plain_owner(make_db, make_project):
    db = make_db("LATIN1")
    project, owner = make_project(db), db.create_role("owner")
    odd = "é'\"; --\n\x1b[2J $1 %s {}"
    name, role = (f'"{text}"' for text in (odd.replace('"', '""'), f"{db.name}\n'"))
    db.conn.execute(
        f"""CREATE ROLE {role} LOGIN; CREATE TABLE closed (); CREATE SCHEMA {name};
        CREATE TABLE {name}.{name} (id int PRIMARY KEY, {name} bytea);
        INSERT INTO {name}.{name} SELECT n, {SEAL} FROM generate_series(1, 2) n;
        CREATE FUNCTION {name}.{name}() RETURNS int LANGUAGE plpgsql AS $f$
        BEGIN RETURN (SELECT count(t.{name}) FROM {name}.{name} t); END $f$;
        ALTER SCHEMA {name} OWNER TO {owner}; ALTER TABLE {name}.{name} OWNER TO {owner};
        GRANT ALL ON SCHEMA {name} TO {role}; GRANT ALL ON {name}.{name} TO {role};
        ALTER ROLE {role} IN DATABASE {db.name} SET search_path = {name}, public;"""
    )
    project.env |= {"AEGIS_MIGRATE_DSN": db.dsn_as(owner) + "?sslmode=disable"}
    project.env |= {"PGSSLMODE": "require"}
    column = {"table": f"{name}.{name}", "column": name, "roles": [f"{db.name}\n'"]}
    result = project.write(column).run("trial", expect=3)
    assert "1 thing would break" in result.out
    assert "In phase 5: function" in result.out
    assert "table public.closed: this role may not read it" in result.out
    assert "phase 0:" not in result.out
    assert not any(line.startswith(("\x1b", r"\x1b")) for line in result.text.splitlines())
    assert "\x1b" not in result.text


@pytest.mark.slow
def test_a_roles_setting_from_a_database_of_another_encoding_is_read(project, db, make_db):
    create_player(db, 1)
    latin = make_db(encoding="LATIN1")
    latin.conn.execute("CREATE ROLE set_in_latin; ALTER ROLE set_in_latin SET app.city = 'Orléans'")
    try:
        assert project.write().run("trial", "--json").json["clean"]
    finally:
        latin.conn.execute("DROP ROLE set_in_latin")
