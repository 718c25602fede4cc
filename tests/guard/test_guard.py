"""The trigger that stays on a sealed column: whom it serves, and what it keeps to itself."""

import subprocess
from functools import partial

import psycopg
import pytest

from aegis_migrate.errors import GateError
from aegis_migrate.integrations import Client
from aegis_migrate.migration import parts, rebuild
from guard.helpers import outcome, plain, problems, write
from support import wait_until
from support.project import create_player, write_past_trigger

GUARD = '"~aegis-guard_pii"'


def migrate(project, declaration, *values, **fields):
    db = project.db
    db.conn.execute(f"CREATE TABLE player (id int PRIMARY KEY, pii {declaration})")
    for row in enumerate(values, 1):
        db.conn.execute("INSERT INTO player VALUES (%s, %s)", row)
    project.write(plain(**fields)).to(5)


def stored(db):
    query = "SELECT aegis_decrypt(pii_aegis, 'pii') FROM player ORDER BY id"
    return [row[0] for row in db.conn.execute(query)]


def rules_table(db):
    return db.one("SELECT oid::regclass::text FROM pg_class WHERE relname ~ '^rules_'")


def test_only_text_under_the_columns_key_is_taken(project):
    db = project.db
    create_player(db, 1)
    project.to(5)
    project.run("keys", "create", "other")
    good = db.one("SELECT pii_aegis FROM player")
    for value, state in {
        "aegis_encrypt('x', 'other')": "39000",
        "aegis_encrypt_aad('x', 'pii', 'row 1')": "39000",
        f"'\\x{good[:-1].hex()}{good[-1] ^ 1:02x}'": "39000",
        "'\\x00'::bytea || aegis_encrypt('x', 'other')": "39000",
        "aegis_encrypt_bytea('\\x6100', 'pii')": "22021",
        "aegis_encrypt_bytea('\\xff', 'pii')": "22021",
    }.items():
        assert outcome(db.conn, f"UPDATE player SET pii_aegis = {value}") == state, value
    db.conn.execute("SET session_replication_role = replica")
    assert write(db.conn, 2, "x", "other") == "39000"


def test_a_value_is_sealed_again_only_if_something_differs(project):
    db = project.db
    migrate(project, "numeric(5,2)", lookup="exact")
    with Client.from_playbook(project.playbook, db.dsn) as client:
        right, misspelt = client.encrypt("1.50", "pii"), client.encrypt("1.5", "pii")
    insert = "INSERT INTO player VALUES (%s, %s) RETURNING pii_aegis"
    assert db.one(insert, (1, right)) == right
    assert db.one(insert, (2, misspelt))[5:21] == right[5:21]
    project.run("keys", "rotate", "pii")
    moved = db.one(insert, (3, right))
    assert moved[1:5] == db.one("SELECT aegis_encrypt('', 'pii')")[1:5] != right[1:5]
    assert db.one("UPDATE player SET id = 4 WHERE id = 1 RETURNING pii_aegis") == right
    assert stored(db) == ["1.50"] * 3


def test_a_refused_value_is_in_no_error_and_no_log(project):
    db = project.db
    db.conn.execute(
        """CREATE FUNCTION loud(v text) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
            IF v LIKE '%-loud' THEN RAISE 'bad: %', v USING DETAIL = v, ERRCODE = '22023'; END IF;
            RETURN true; END $$;
        CREATE DOMAIN code AS varchar(16) CHECK (VALUE !~ 'domain$' AND loud(rtrim(VALUE, '!')))"""
    )
    checks = "CONSTRAINT no_check CHECK (pii !~ 'check$') CHECK (pii !~ 'cast$' OR pii::int > 0)"
    migrate(project, f"code {checks}")
    for ending, state, constraint in [
        ("much-too-long", "22001", None),
        ("domain", "23514", "code_check"),
        ("loud!", "22023", None),
        ("check", "23514", "no_check"),
        ("cast", "22P02", None),
    ]:
        with pytest.raises(psycopg.Error) as raised:
            db.conn.execute(f"INSERT INTO player VALUES (1, aegis_encrypt('hush-{ending}', 'pii'))")
        assert (raised.value.sqlstate, raised.value.diag.constraint_name) == (state, constraint)
        assert "hush" not in str(raised.value)
    assert "hush-" not in db.server.log_path.read_text(errors="replace")


@pytest.mark.parametrize("renamed", [False, True])
def test_a_role_without_the_key_copies_and_defaults_only_in_the_recorded_table(project, renamed):
    db, clerk = project.db, project.db.create_role()
    migrate(project, "varchar(9) DEFAULT 'unknown'", "secret")
    table = "member" if renamed else "player"
    db.conn.execute(f"GRANT ALL ON player TO {clerk}; GRANT CREATE ON SCHEMA public TO {clerk}")
    trigger = db.one("SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgname ~ 'guard'")
    if renamed:
        db.conn.execute("ALTER TABLE player RENAME TO member")
    conn = db.connect(clerk)
    conn.execute(f"INSERT INTO {table} SELECT 2, pii_aegis FROM {table}")
    conn.execute(f"INSERT INTO {table} (id) VALUES (3)")
    found = db.conn.execute(f"SELECT p.pii_plain FROM {table} p ORDER BY id").fetchall()
    assert found == [("secret",), ("secret",), ("unknown",)]

    own = "player" if renamed else "own"  # it may take the name that the record has
    conn.execute(f"CREATE TABLE {own} (pii_aegis bytea)")
    conn.execute(trigger.replace("ON public.player", f"ON {own}"))
    assert outcome(conn, f"INSERT INTO {own} SELECT pii_aegis FROM {table}") == "42501"


def test_an_owner_without_the_key_cannot_give_a_guard_rules(project):
    db, owner = project.db, project.db.create_role()
    create_player(db, 1)
    project.to(5)
    trigger = db.one("SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgname ~ 'guard'")
    db.conn.execute(f"ALTER TABLE player OWNER TO {owner}; GRANT CREATE ON SCHEMA aegis TO {owner}")
    conn, copy = (
        db.connect(owner),
        "INSERT INTO player SELECT 1 + max(id), '', pii_aegis FROM player GROUP BY 3",
    )
    assert outcome(conn, copy) is None
    conn.execute("CREATE TABLE aegis.guesses (pii text CHECK (pii < 'm'))")
    conn.execute(trigger.replace("CREATE", "CREATE OR REPLACE").replace("'text')", "'guesses')"))
    assert outcome(conn, copy) == "42501"


def test_rules_may_be_edited_and_come_back_with_a_rollback(project):
    db = project.db
    db.conn.execute(
        """CREATE TABLE player (id int, pii varchar(3) NOT NULL DEFAULT 'n/a'
            CONSTRAINT filled CHECK (pii <> '')) PARTITION BY HASH (id);
        CREATE TABLE part PARTITION OF player FOR VALUES WITH (MODULUS 1, REMAINDER 0);
        COMMENT ON CONSTRAINT filled ON player IS 'it''s needed';
        INSERT INTO player VALUES (1, 'abc')"""
    )
    project.write(plain()).to(4)
    project.run("drop", "--rehearse", "--yes")
    project.to(5)
    rules = rules_table(db)
    assert [write(db.conn, 2, each) for each in ("abcd", "", None)] == ["22001", "23514", "23502"]
    db.conn.execute(
        f"""ALTER TABLE {rules} ALTER pii TYPE varchar(6);
        ALTER TABLE {rules} ADD CONSTRAINT not_abc CHECK (pii <> 'abc')"""
    )
    assert [write(db.conn, 2, each) for each in ("abc", "abcdef")] == ["23514", None]
    assert not problems(project)

    assert project.run("verify", "--json", expect=3).json["mismatches"] == 1
    project.run("rollback", "--to", 4, "--yes", expect=3)
    assert write(db.conn, 3, "") == "23514"  # in a rebuild too
    db.conn.execute("UPDATE player SET pii_aegis = DEFAULT WHERE id = 1")
    project.back_to(0)

    db.conn.execute("INSERT INTO player (id) VALUES (3)")
    assert db.one("SELECT array_agg(pii ORDER BY id) FROM player") == ["n/a", "abcdef", "n/a"]
    assert db.conn.execute(
        """SELECT conname, convalidated, obj_description(oid) FROM pg_constraint
        WHERE conrelid = 'player'::regclass AND contype = 'c' ORDER BY 1"""
    ).fetchall() == [("filled", True, "it's needed"), ("not_abc", True, None)]
    assert rules_table(db) is None
    assert not db.one("SELECT count(*) FROM aegis.keys WHERE format = 130")


@pytest.mark.parametrize(
    ("declaration", "mode", "finding"),
    [
        ("pii int CHECK (pii > id)", "trigger", "dependent"),
        ("pii int CHECK (pii > 0)", "application", "dependent"),
        ("pii date DEFAULT current_date", "trigger", "column-default"),
        ("pii text DEFAULT lower('A') || 'b'::text", "trigger", "column-default"),
        ("pii int DEFAULT 1", "application", "column-default"),
    ],
)
def test_what_no_guard_can_carry_blocks(project, declaration, mode, finding):
    project.db.conn.execute(f"CREATE TABLE player (id int PRIMARY KEY, {declaration})")
    assert finding in project.write(plain(), dual_write=mode).findings()


def test_a_repair_guards_a_column_and_lists_what_it_would_refuse(project):
    db = project.db
    migrate(project, "numeric(3,2)", "1.5", "2.5", "3.5", "4.5", lookup="exact", unique=True)
    db.conn.execute(f"DROP TRIGGER {GUARD} ON player; DROP TABLE {rules_table(db)}")
    db.conn.execute("DELETE FROM aegis.keys WHERE format = 130")
    for id, text in ((1, "1.5"), (2, "twenty"), (3, "4.5")):
        write_past_trigger(db, f"pii_aegis = aegis_encrypt('{text}', 'pii') WHERE id = {id}")
    assert set(problems(project)) == {"guard"}
    assert project.run("keys", "rotate", "pii", "--lookup", "--yes", expect=3).refused_by == {
        "guard"
    }

    listed = problems(project, "--repair")["values"]["remedy"]
    assert [f"id = '{id}'" in listed for id in (1, 2, 3, 4)] == [True, True, True, False]
    assert "twenty" not in listed
    assert not problems(project)
    assert write(db.conn, 5, "10") == "22003"

    left = project.run("verify", "--repair", "--json", expect=3).json
    assert sorted(row["row"] for row in left["failed"]) == ["id = '2'", "id = '3'"]
    assert stored(db) == ["1.50", "twenty", "4.5", "4.50"]


def test_doctor_sees_what_would_get_past_a_guard(project):
    db = project.db
    migrate(project, "char(3)")
    db.conn.execute("CREATE TABLE child () INHERITS (player)")
    assert set(problems(project)) == {"guard"}
    assert not problems(project, "--repair")
    assert outcome(db.conn, "INSERT INTO child VALUES (1, aegis_encrypt('abcd', 'pii'))") == "22001"
    db.conn.execute(f"ALTER TABLE {rules_table(db)} ALTER pii TYPE char(4)")
    db.conn.execute(problems(project)["guard"]["remedy"].split("Run: ")[1])
    assert not problems(project)


def test_a_restored_dump_is_guarded(project, make_db):
    clerk = project.db.create_role()
    migrate(project, "varchar(3) CHECK (pii <> 'no') DEFAULT 'n/a'", "abc", lookup="caseless")
    project.db.conn.execute(f"GRANT ALL ON player TO {clerk}")
    restored = make_db()
    restore(restored, project.dump())
    assert [write(restored.conn, 2, each) for each in ("abcd", "no")] == ["22001", "23514"]
    restored.connect(clerk).execute("INSERT INTO player (id) VALUES (2)")
    assert stored(restored) == ["abc", "n/a"]


def restore(db, dump):
    command = [db.server.bin("psql"), "--dbname", db.dsn, "--quiet", "--set", "ON_ERROR_STOP=1"]
    subprocess.run(command, input=dump, text=True, check=True, capture_output=True)


@pytest.mark.slow
def test_a_subscriber_with_the_guard_needs_no_key(project, make_db, make_server):
    db = project.db
    migrate(project, "varchar(3)", "abc", lookup="exact", unique=True)
    subscriber = make_db(server=make_server())
    restore(subscriber, project.dump("--schema-only"))
    db.conn.execute("CREATE PUBLICATION players FOR TABLE player")
    subscriber.conn.execute(
        f"CREATE SUBSCRIPTION players CONNECTION '{db.dsn}' PUBLICATION players"
    )
    try:
        query = "SELECT array_agg(pii_aegis ORDER BY id) FROM player"
        wait_until(lambda: subscriber.one(query))
        assert write(db.conn, 2, "def") is None
        db.conn.execute("UPDATE player SET pii_aegis = aegis_encrypt('ghi', 'pii') WHERE id = 1")
        wait_until(lambda: subscriber.one(query) == db.one(query))
    finally:
        subscriber.conn.execute("DROP SUBSCRIPTION players")


@pytest.mark.parametrize("declaration", ["text CHECK (fits(pii))", "code", "code[]"])
def test_a_role_without_the_key_hands_no_value_to_a_users_function(project, declaration):
    db, clerk = project.db, project.db.create_role()
    db.conn.execute(
        """CREATE FUNCTION fits(v text) RETURNS boolean IMMUTABLE LANGUAGE plpgsql
            AS 'BEGIN RETURN length(v) > 2; END';
        CREATE DOMAIN inner_code AS text CHECK (fits(VALUE)); CREATE DOMAIN code AS inner_code"""
    )
    migrate(project, declaration, "{secret}")
    db.conn.execute(f"GRANT SELECT, INSERT ON player TO {clerk}")
    copy = "INSERT INTO player SELECT 2, pii_aegis FROM player"
    assert outcome(db.connect(clerk), copy) == "42501"
    assert outcome(db.conn, copy) is None
    assert outcome(db.connect(clerk), "INSERT INTO player VALUES (3, NULL)") is None


def test_a_default_or_a_domains_not_null_that_comes_later_counts(project):
    db = project.db
    db.conn.execute("CREATE DOMAIN code AS text")
    migrate(project, "code")
    db.conn.execute(f"ALTER TABLE {rules_table(db)} ALTER pii SET DEFAULT 'n/a'")
    assert set(problems(project)) == {"guard"}
    assert not problems(project, "--repair")
    db.conn.execute("INSERT INTO player (id) VALUES (1)")
    assert stored(db) == ["n/a"]
    db.conn.execute("ALTER DOMAIN code SET NOT NULL")
    assert write(db.conn, 2, None) == "23502"


def test_the_rollback_of_half_a_drop_guards_every_column(project, monkeypatch):
    def stop(*_):
        raise GateError("Stopped.")

    def stop_after_a_guard(queue, batch, remove=parts.PartQueue.remove):
        is_guard = any("aegis_guard" in each for part in batch for each in part.statements)
        return stop() if is_guard else remove(queue, batch)

    db = project.db
    for table in "ab":
        db.conn.execute(f"CREATE TABLE {table} (id int PRIMARY KEY, pii varchar(3) DEFAULT 'n/a')")
    project.write(*(plain(table=table) for table in "ab")).to(4)
    with monkeypatch.context() as patched:
        patched.setattr("aegis_migrate.locking.footprint.RELATIONS_PER_TRANSACTION", 1)
        patched.setattr(parts.PartQueue, "remove", stop_after_a_guard)
        project.run("drop", "--yes", expect=3)
    with monkeypatch.context() as patched:
        patched.setattr(rebuild, "fill", stop)
        project.run("rollback", "--to", 4, "--yes", expect=3)
    for table in "ab":
        insert = f"INSERT INTO {table} AS t (id, pii_aegis) VALUES (1, {{}}) RETURNING t.pii_plain"
        assert outcome(db.conn, insert.format("aegis_encrypt('long', 'pii')")) == "22001"
        assert outcome(db.conn, insert.format("DEFAULT")) == [("n/a",)]
    project.back_to(0)
    assert db.one("SELECT count(*) FROM a JOIN b USING (pii)") == 1


def test_set_default_works_in_every_phase(project):
    db = project.db
    db.conn.execute("CREATE TABLE player (id int PRIMARY KEY, pii numeric(4,2) DEFAULT 1.5)")
    project.write(plain())
    for id, move in enumerate(
        [partial(project.to, 3), partial(project.to, 5), partial(project.back_to, 4)]
    ):
        move()
        assert write(db.conn, id, "7") is None
        db.conn.execute("UPDATE player SET pii_aegis = DEFAULT")
        assert set(stored(db)) == {"1.50"}
    assert db.one("SELECT array_agg(DISTINCT pii::text) FROM player") == ["1.50"]


@pytest.mark.parametrize(
    ("kind", "value", "state"), [("country", "SWE", "22001"), ("bit(2)", "101", "22026")]
)
def test_the_write_that_plan_prints_cuts_nothing_short(project, kind, value, state):
    db = project.db
    db.conn.execute("CREATE DOMAIN country AS char(2)")
    migrate(project, kind, None)
    (column,) = project.run("plan", "--json").json["columns"]
    assignment = column["application"]["write"].replace("$1", f"'{value}'")
    assert outcome(db.conn, f"UPDATE player SET {assignment}") == state


def test_doctor_sees_rules_that_lost_their_collation(project):
    db = project.db
    migrate(project, 'varchar(3) COLLATE "POSIX"')
    db.conn.execute(f"ALTER TABLE {rules_table(db)} ALTER pii TYPE varchar(6)")
    db.conn.execute(problems(project)["guard"]["remedy"].split("Run: ")[1])
    assert not problems(project)
    assert write(db.conn, 1, "longer") is None
