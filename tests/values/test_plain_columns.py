"""Columns that are not encrypted yet: their types, their settings, and what we must not reveal."""

import hashlib
import re

import psycopg
import pytest

from aegis_migrate.integrations import Client
from operate.test_reclaim import found_on_disk
from support import wait_until
from support.project import create_player, legacy_plaintext, write_past_trigger

PLAIN = {"legacy.form": "plain", "legacy.secret": None}
# Each column's type, a value, the text that is sealed for it, and another spelling of it.
TYPES = {
    "a_text": ("text", " é\\x ", " é\\x ", " é\\x "),
    "a_varchar": ("varchar(5)", "abcde", "abcde", "abcde  "),
    "a_char": ("char(4)", "ab", "ab  ", "ab"),
    "a_citext": ("citext", "MiXed", "MiXed", "MiXed"),
    "a_date": ("date", "1990-03-04", "1990-03-04", "March 4, 1990"),
    "a_time": ("timestamptz", "2020-01-02 03:04+05", "2020-01-01 22:04:00+00", "2020-01-01T22:04Z"),
    "a_span": ("interval", "-1 day +2 hours", "-1 days +02:00:00", "P-1DT2H"),
    "a_numeric": ("numeric(8,2)", "1.5", "1.50", "15e-1"),
    "a_float": ("float8", "0.30000000000000004", "0.30000000000000004", "3.0000000000000004e-1"),
    "a_flag": ("boolean", "true", "t", "yes"),
    "a_uuid": ("uuid", "f" * 32, "ffffffff-ffff-ffff-ffff-ffffffffffff", "F" * 32),
    "a_jsonb": ("jsonb", '{"b":1,"a":2}', '{"a": 2, "b": 1}', '{"b":1, "a":2}'),
    "a_json": ("json", '{"b":1}', '{"b":1}', '{"b":1}'),
    "an_array": ("bytea[]", '{"\\\\001",NULL}', '{"\\\\x01",NULL}', '{"\\\\001",null}'),
    "a_domain": ("birthday", "1990-03-04", "1990-03-04", "19900304"),
    "an_enum": ("mood", "calm", "calm", "calm"),
}  # fmt: skip
BINARY = {"a_bytea": "bytea", "a_blob": "blob"}
BYTES = b"\x00\xff\\x41"
ODD_SETTINGS = {
    "DateStyle": "SQL, DMY",
    "TimeZone": "Asia/Kathmandu",
    "IntervalStyle": "sql_standard",
    "extra_float_digits": "-5",
    "bytea_output": "escape",
}


def plain(column="pii", **fields):
    return PLAIN | {"column": column} | fields


def use_odd_settings(db):
    for name, value in ODD_SETTINGS.items():
        db.conn.execute(f"ALTER DATABASE {db.name} SET {name} = '{value}'")
        db.conn.execute(f"SET {name} = '{value}'")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["trigger", "application"])
def test_every_type_there_and_back_under_odd_settings(project, mode):
    db, columns = project.db, {name: kind for name, (kind, *_) in TYPES.items()} | BINARY
    db.conn.execute(
        f"""DROP EXTENSION pgcrypto; CREATE EXTENSION citext; CREATE DOMAIN blob AS bytea;
        CREATE DOMAIN birthday AS date CHECK (VALUE > '1900-01-01');
        CREATE TYPE mood AS ENUM ('calm');
        CREATE TABLE player (id int PRIMARY KEY, {", ".join(map(" ".join, columns.items()))})"""
    )
    values = [value for _, value, _, _ in TYPES.values()] + [BYTES] * len(BINARY)
    slots = ", ".join(["%s"] * len(columns))
    insert = f"INSERT INTO player (id, {', '.join(columns)}) VALUES (%s, {slots})"
    db.conn.execute(insert, [1, *values])
    db.conn.execute("INSERT INTO player (id) VALUES (0)")
    use_odd_settings(db)
    project.write(*map(plain, columns), dual_write=mode)
    db.track_statements()

    def distinct_rows(suffix=""):
        listed = ", ".join(f"p.{name}{suffix}" for name in columns)
        query = f"SELECT DISTINCT ROW({listed})::text FROM player p WHERE id > 0"
        return db.conn.execute(query).fetchall()

    def types():
        query = """SELECT attname::text, format_type(atttypid, atttypmod) FROM pg_attribute
            WHERE attrelid = 'player'::regclass AND attnum > 0 AND NOT attisdropped"""
        return dict(db.conn.execute(query).fetchall())

    before = distinct_rows(), types()
    project.to(3 if mode == "trigger" else 2)
    with Client.from_playbook(project.playbook, db.dsn) as client:
        spelt = [other.encode() for *_, other in TYPES.values()] + [BYTES] * len(BINARY)
        sealed = [client.encrypt_bytes(each, "pii") for each in spelt]
        new = ", ".join(f"{name}_aegis" for name in columns)
        if mode == "trigger":
            db.conn.execute(insert, [2, *values])
            db.conn.execute(f"INSERT INTO player (id, {new}) VALUES (3, {slots})", sealed)
        else:
            both = f"INSERT INTO player (id, {', '.join(columns)}, {new})"
            db.conn.execute(f"{both} VALUES (3, {slots}, {slots})", [*values, *sealed])
        project.to(4)
        ours = "id > 0" if mode == "trigger" else "id = 1"
        for row in db.conn.execute(f"SELECT {new} FROM player WHERE {ours}").fetchall():
            texts = [text.encode() for _, _, text, _ in TYPES.values()] + [BYTES] * len(BINARY)
            assert [client.decrypt_bytes(each, "pii") for each in row] == texts
    assert distinct_rows() == before[0]
    project.run(
        "drop", "--yes", *(["--override", "readers", "--reason", "ours"] * (mode == "trigger"))
    )
    if mode == "trigger":
        assert distinct_rows("_plain") == before[0]
        for name, kind in columns.items():
            query = f"SELECT pg_typeof(p.{name}_plain) = %s::regtype FROM player p"
            assert db.one(query, (kind,)), name
    project.back_to(0)
    assert (distinct_rows(), types()) == before


def test_a_write_that_the_type_refuses_fails_without_showing_itself(project):
    db = project.db
    db.conn.execute(
        """CREATE DOMAIN digits AS text CHECK (VALUE ~ '^[0-9]+$');
        CREATE TABLE player (id int PRIMARY KEY, born date, code varchar(3), doc jsonb, pin digits);
        INSERT INTO player VALUES (1, '1990-03-04', 'abc', '1', '1')"""
    )
    project.write(*map(plain, ["born", "code", "doc", "pin"])).to(3)
    for column, text in [
        *((name, "hush hush") for name in ("born", "code", "doc", "pin")),
        ("born", "03/04/1990"),
    ]:
        with pytest.raises((psycopg.DataError, psycopg.IntegrityError)) as refusal:
            db.conn.execute(f"UPDATE player SET {column}_aegis = aegis_encrypt(%s, 'pii')", (text,))
        assert text[:4] not in str(refusal.value)
    db.conn.execute(
        "UPDATE player SET born_aegis = aegis_encrypt(aegis_text(player.born_plain + 1), 'pii')"
    )
    assert db.one("SELECT born::text FROM player") == "1990-03-05"
    project.to(5)
    write_past_trigger(db, "born_aegis = aegis_encrypt('hush hush', 'pii')")
    with pytest.raises(psycopg.DataError) as refusal:
        db.one("SELECT p.born_plain FROM player p")
    assert "hush" not in str(refusal.value)
    assert "could not be rebuilt" in project.run("rollback", "--yes", expect=None).text
    listed = project.run("rejects", expect=None).text
    assert "not a valid value" in listed
    assert "hush" not in listed
    db.conn.execute("UPDATE player SET born_aegis = aegis_encrypt('2001-02-03', 'pii')")
    project.back_to(0)
    assert db.one("SELECT born::text FROM player") == "2001-02-03"


def test_the_reader_of_an_unfilled_row_is_no_erasure(project):
    db = project.db
    db.conn.execute("CREATE TABLE player AS SELECT 1 AS id, date '1990-03-04' AS pii")
    project.write(plain()).to(4)
    db.conn.execute(
        "BEGIN; SET LOCAL aegis_migrate.worker = 'on'; UPDATE player SET pii_aegis = NULL; COMMIT"
    )
    db.conn.execute(
        "UPDATE player p SET pii_aegis = aegis_encrypt(aegis_text(p.pii_plain + 1), 'pii')"
    )
    assert db.one("SELECT pii::text FROM player") == "1990-03-05"


def test_a_change_that_equality_does_not_see_empties_the_copy(project):
    db = project.db
    db.conn.execute("CREATE TABLE player AS SELECT 1 AS id, 1.0::numeric AS pii")
    project.write(plain(), dual_write="application").to(3)
    db.conn.execute("UPDATE player SET pii = 1.00")
    assert db.one("SELECT pii_aegis FROM player") is None


@pytest.mark.slow
def test_rejects_and_differences_give_no_plaintext_away(project):
    db = project.db
    db.conn.execute(
        """CREATE TABLE player (pii text PRIMARY KEY, age int);
        INSERT INTO player VALUES ('hush-1', 1), ('hush-2', -1);
        ALTER TABLE player ADD CHECK (age > 0) NOT VALID"""
    )
    project.write(plain()).to(2)
    said = [project.run(name, expect=None) for name in ("backfill", "rejects", "verify")]
    assert "ctid = " in said[1].out
    assert db.one("SELECT count(*) FROM aegis_migrate.rejects") == 2
    everything = project.dump("--schema=aegis_migrate") + "".join(each.text for each in said)
    assert "hush" not in everything
    assert hashlib.sha256(b"hush-2").hexdigest() not in everything
    db.conn.execute("UPDATE player SET age = 2 WHERE age < 0")
    project.run("backfill")
    project.to(4)


@pytest.mark.slow
def test_a_row_that_is_never_free_is_filled(project):
    db = project.db
    db.conn.execute(
        """CREATE TABLE player (id int PRIMARY KEY, hits int, pii text);
        INSERT INTO player VALUES (1, 0, 'hush')"""
    )
    project.write(plain()).to(2)
    pending = "SELECT pii_aegis IS NULL FROM player"
    queued = """SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event = 'transactionid'"""
    writer = db.connect(autocommit=False)
    writer.execute("UPDATE player SET hits = hits + 1")
    backfill = project.start("backfill")
    while db.one(pending):
        wait_until(lambda: db.one(queued) or not db.one(pending), "the command to queue")
        writer.execute("COMMIT AND CHAIN; UPDATE player SET hits = hits + 1")
    writer.commit()
    backfill.finish()
    assert db.one("SELECT aegis_decrypt(pii_aegis, 'pii') FROM player") == "hush"


@pytest.mark.parametrize(
    "encoding",
    ["WIN1252", *(pytest.param(e, marks=pytest.mark.soak) for e in ("LATIN1", "SQL_ASCII"))],
)
def test_text_in_another_encoding(make_db, make_project, encoding):
    project = make_project(make_db(encoding)).write(plain())
    conn = project.db.connect(client_encoding="UTF8")
    conn.execute("CREATE TABLE player AS SELECT 'é'::varchar(2) AS pii")
    project.to(5)
    assert conn.execute("SELECT p.pii_plain FROM player p").fetchone() == ("é",)
    project.back_to(0)
    assert conn.execute("SELECT pii FROM player").fetchone() == ("é",)


def test_plan_lists_what_cannot_carry_over_and_its_remedies_work(project):
    db = project.db
    db.conn.execute(
        """CREATE DOMAIN required AS text NOT NULL; CREATE TYPE pair AS (a int, b int);
        CREATE TABLE country (code text PRIMARY KEY);
        CREATE TABLE player (id int PRIMARY KEY, age int CHECK (age > id) DEFAULT abs(1),
            land text REFERENCES country, nick required, spot pair,
            badge int GENERATED ALWAYS AS IDENTITY)"""
    )
    project.write(*map(plain, ["age", "land", "nick", "spot", "badge"]))
    said = project.run("plan", expect=None).text
    for expected in ("player_check", "has a DEFAULT", "player_land_fkey", "refuses NULL"):
        assert expected in said
    assert "public.player.age (plain integer)" in said
    for statement in re.findall(r"ALTER TABLE [^;]+;", said):
        db.conn.execute(statement)
    project.to(5)


@pytest.mark.slow
def test_the_remedy_for_another_spelling_lets_a_rollback_of_the_drop_finish(project):
    db = project.db
    db.conn.execute("CREATE TABLE player (id int PRIMARY KEY, pii numeric(4,1))")
    db.conn.execute("INSERT INTO player VALUES (1, 1)")
    project.write(plain(lookup="exact")).to(5)
    write_past_trigger(db, "pii_aegis = aegis_encrypt('2', 'pii')")

    project.run("rollback", "--yes", expect=3)
    db.conn.execute("UPDATE player SET pii_aegis = aegis_encrypt('2', 'pii')")
    project.run("rollback", "--yes")
    assert project.status()["phase"] == 4
    assert db.one("SELECT pii::text FROM player p WHERE pii_is(p, 2.0)") == "2.0"


def test_a_plain_column_takes_no_other_legacy_field(project):
    project.write({"legacy.form": "plain"})
    assert "legacy.secret" in project.run("plan", expect=2).text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "index", "first", "same", "other", "near"),
    [
        ("varchar(9)", "pii", "Ann", "Ann", "Bob", "ann"),
        ("citext", "pii", "Ann", "aNN", "Bob", "Anne"),
        pytest.param("text", "lower(pii)", "Ann", "aNN", "Bob", "Anne", marks=pytest.mark.soak),
        pytest.param(
            "date",
            "pii",
            "1990-03-04",
            "March 4, 1990",
            "1991-01-01",
            "1990-04-03",
            marks=pytest.mark.soak,
        ),
        ("numeric(8,2)", "pii", "1.50", "1.5", "2", "1.501"),
    ],
)
def test_init_carries_a_unique_index_over(project, kind, index, first, same, other, near):
    db = project.db
    db.conn.execute(
        f"""CREATE EXTENSION citext; CREATE TABLE player (id int PRIMARY KEY, pii {kind});
        CREATE UNIQUE INDEX theirs ON player ({index});
        INSERT INTO player VALUES (1, '{first}'), (2, '{other}'), (3, NULL);
        SET enable_seqscan = off"""
    )
    before = project.schema()
    project.playbook.unlink()
    project.run("init", "--plain", "player.pii")
    text = project.playbook.read_text()
    project.playbook.write_text(text + 'soak = "0s"\nquiet = "0s"\n')
    search = "SELECT id FROM player p WHERE pii_is(p, '{}')".format
    for phase in (2, 4, 5):
        project.to(phase)
        assert db.conn.execute(search(same)).fetchall() == [(1,)]
        assert db.one(search(near)) is None
        plan = str(db.conn.execute(f"EXPLAIN {search(same)}").fetchall())
        assert ("Index Cond" in plan) == (phase > 2 or '"exact"' in text)
        sealed = f"aegis_encrypt(aegis_text('{same}'::{kind}), 'public.player.pii')"
        name, value = ("pii", f"'{same}'") if phase == 2 else ("pii_aegis", sealed)
        with pytest.raises(psycopg.errors.UniqueViolation):
            db.conn.execute(f"INSERT INTO player (id, {name}) VALUES (4, {value})")
    project.back_to(0)
    assert project.schema() == before


def test_duplicates_are_not_named_by_a_plain_key(project):
    project.db.conn.execute(
        """CREATE TABLE player (pii text NOT NULL, code text PRIMARY KEY);
        INSERT INTO player VALUES ('hush', 'hush-1'), ('hush', 'hush-2')"""
    )
    project.write(plain(lookup="exact", unique=True), plain("code", key="other"))
    said = project.to(3).text
    assert "ctid = " in said
    assert "hush" not in said


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("pii", "TABLE.COLUMN"),
        ("a b", "TABLE.COLUMN"),
        ("nobody.pii", "no table"),
        ("player.nothing", "no column"),
        ("player.pii", "holds pgcrypto's values"),
    ],
)
def test_init_refuses_a_wrong_column(project, name, complaint):
    create_player(project.db)
    project.playbook.unlink()
    assert complaint in project.run("init", "--plain", name, expect=2).text
    assert not project.playbook.exists()


@pytest.mark.slow
def test_beside_a_pgcrypto_column_and_then_off_the_disk(project):
    db = project.db
    create_player(db)
    db.conn.execute(
        """UPDATE player SET note = 'hush-' || id % 5; CREATE INDEX ON player (lower(note));
        UPDATE player SET note = (SELECT string_agg('hush-' || md5(n::text), '')
            FROM generate_series(1, 60) n) WHERE id = 1;
        ANALYZE player"""
    )
    project.write({}, plain("note", key="note", lookup="caseless")).to(5)
    assert found_on_disk(db, [b"hush-"])
    project.run("reclaim", "--vacuum-full", "--yes")
    assert not found_on_disk(db, [b"hush-"])
    project.back_to(0)
    assert db.one("SELECT note FROM player WHERE id = 2") == "hush-2"
    assert legacy_plaintext(db, 2) == "secret 2"


def test_a_rebuild_finishes_once_a_tight_column_is_widened(project):
    db = project.db
    db.conn.execute("CREATE TABLE player (id int PRIMARY KEY, pii varchar(5))")
    db.conn.execute("INSERT INTO player VALUES (1, 'short'), (2, 'too')")
    project.write(plain()).to(5)
    write_past_trigger(db, "pii_aegis = aegis_encrypt('too long', 'pii') WHERE id = 2")
    project.run("rollback", "--yes", expect=3)
    assert "not a valid value of the column's type" in project.run("rejects").out
    db.conn.execute(
        'DROP TRIGGER "~aegis_pii" ON player; ALTER TABLE player ALTER pii_dropping TYPE varchar'
    )
    project.run("doctor", "--repair", expect=None)
    project.back_to(4)
    assert db.one("SELECT array_agg(pii ORDER BY id) FROM player") == ["short", "too long"]


def test_a_copy_in_the_clear_is_named_and_the_reader_is_no_user_of_the_column(project):
    db = project.db
    audit = """CREATE OR REPLACE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO public.log (was) VALUES ({}); RETURN NULL; END';"""
    db.conn.execute(f"""CREATE TABLE player (id int PRIMARY KEY, pii varchar(20));
        INSERT INTO player VALUES (1, '555'); CREATE TABLE log (was text); {audit.format("OLD.pii")}
        CREATE TRIGGER audit AFTER UPDATE ON player FOR EACH ROW EXECUTE FUNCTION audit()""")
    for more, is_named in (((), True), (("--plain", "log.was"), False)):
        said = project.run("init", "-p", f"{is_named}.toml", "--plain", "player.pii", *more).out
        assert ("copied to public.log.was, which stays in plaintext" in said) is is_named
    said = " ".join(project.write(plain()).run("plan", expect=3).out.split())
    assert "to public.log.was, where it stays in plaintext" in said
    assert "`aegis-migrate rewrite` writes the DDL" in said

    assert project.refusal("add-columns") == {"plaintext-copy"}
    project.write(plain(), accept=["plaintext-copy"]).to(3)
    db.conn.execute(audit.format("length(pii_plain(OLD))"))
    assert "legacy-users" not in project.findings()
