"""Tables of any shape, with any names, go through all phases and back."""

import psycopg
import pytest
from psycopg.sql import Identifier

from schemas.helpers import (
    BLOCKED,
    assert_says,
    column,
    decrypted,
    encrypted,
    follow_remedies,
    rejected,
    rows,
)
from support.ledger import PASSPHRASE
from support.project import create_player

KEYS = {
    "keyless": ("id int", "n"),
    "composite": ("id int, part text DEFAULT 'a', PRIMARY KEY (part, id)", "n"),
    "by_uuid": ("id uuid PRIMARY KEY", "md5(n::text)::uuid"),
    "by_text": ("id text PRIMARY KEY", "'it''s ' || n"),
    "by_identity": ("id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY", "n"),
}


@pytest.mark.slow
def test_any_key_or_none_and_empty_null_and_large_columns(project):
    db = project.db
    for table, (definition, key) in KEYS.items():
        db.conn.execute(f"CREATE TABLE {table} (pii bytea, {definition})")
        db.conn.execute(
            f"INSERT INTO {table} (id, pii) OVERRIDING SYSTEM VALUE"
            f" SELECT {key}, {encrypted(f'({key})::text')} FROM generate_series(1, 30) n"
        )
        db.conn.execute(
            f"UPDATE {table} SET pii = 'stray' WHERE {decrypted('pii')} ~ '^(7|.*s 7|8f14.*)$'"
        )
    large = "repeat(md5(n::text), 10 * 1024 * 1024 / 32)"
    db.conn.execute(f"""
        CREATE TABLE empty (id int, pii bytea NOT NULL);
        CREATE UNLOGGED TABLE nulls AS
            SELECT n AS id, NULL::bytea AS pii FROM generate_series(1, 30) n;
        CREATE TABLE large AS
            SELECT n AS id, {encrypted(large)} AS pii FROM generate_series(1, 1) n""")
    tables = [*KEYS, "empty", "nulls", "large"]
    project.write(*({"table": table} for table in tables))
    project.to(2)
    project.run("backfill")
    listed = rejected(project)
    assert len(listed) == len(KEYS)
    for name, row in listed:  # a row's name is a WHERE clause, whatever its key
        fix = f"UPDATE {name.removesuffix('.pii')} SET pii = {encrypted('id::text')} WHERE {row}"
        assert db.conn.execute(f"{fix} AND pii = 'stray'").rowcount == 1

    def assert_whole(plaintext):
        for table in KEYS:
            assert db.one(f"SELECT count(*) FROM {table} t WHERE {plaintext} = id::text") == 30
        assert column(db, f"SELECT {plaintext} FROM nulls t") == [None] * 30
        expected = large.replace("n::", "id::")
        assert column(db, f"SELECT {plaintext} = {expected} FROM large t") == [True]

    project.to(5)
    assert_whole("t.pii_plain")
    project.back_to(0)
    assert_whole(decrypted("pii"))


ODD = "Ö 'q' \"dq\" %s %(x)s {} {0} $1 $body$ $each$ \\ @"
LONGEST = "列" * 21


@pytest.mark.slow
def test_odd_names_and_pgcrypto_in_another_schema_off_the_search_path(project):
    db = project.db
    role = db.create_role(ODD)
    schema, table, first, second, crypto, granted = (
        Identifier(name).as_string()
        for name in (f"S {ODD}", f"T {ODD}", f"C {ODD}", LONGEST, f"X {ODD}", role)
    )
    table = f"{schema}.{table}"
    db.conn.execute(f"""
        CREATE SCHEMA {schema}; CREATE SCHEMA {crypto};
        CREATE TABLE {table} ({crypto} int PRIMARY KEY, {first} bytea NOT NULL, {second} text);
        COMMENT ON COLUMN {table}.{first} IS $c${ODD}$c$;
        INSERT INTO {table} SELECT n, {encrypted("'a' || n")}, {encrypted("'b' || n")}
            FROM generate_series(1, 9) n;
        INSERT INTO {table} VALUES (10, 'stray', NULL);
        GRANT USAGE ON SCHEMA {schema}, {crypto} TO {granted};
        GRANT SELECT, UPDATE ({first}) ON {table} TO {granted};
        ALTER EXTENSION pgcrypto SET SCHEMA {crypto};
        ALTER DATABASE {db.name} SET search_path = '';
        ALTER DATABASE {db.name} SET standard_conforming_strings = off;
        ALTER DATABASE {db.name} SET bytea_output = escape;
        SET search_path = public, {crypto}""")
    shared = {"table": table, "roles": [role]}
    project.write(
        shared | {"column": f"C {ODD}", "key": f"K {ODD}"},
        shared | {"column": LONGEST, "key": None, "reader": f"R {ODD}"},
        name=f"N {ODD}",
    )
    project.to(2)
    project.run("backfill")
    ((_, row),) = rejected(project)
    assert db.one(f"SELECT {first} FROM {table} WHERE {row}") == b"stray"
    project.run("rejects", "keep", "--yes")

    app = db.connect(role)
    app.execute(f"SET search_path = public, {crypto}")
    app.execute(f"UPDATE {table} SET {first} = {encrypted('$$a1$$')} WHERE {crypto} = 1")
    project.to(5)
    readers = [Identifier(name).as_string() for name in (f"C {ODD}_plain", f"R {ODD}")]
    read = ", ".join(f"{schema}.{reader}(t)" for reader in readers)
    expected = [(f"a{n}", f"b{n}") for n in range(1, 10)]
    where = f"FROM {table} t WHERE {crypto} < 10 ORDER BY {crypto}"
    assert app.execute(f"SELECT {read} {where}").fetchall() == expected
    project.back_to(0)
    assert (
        rows(db, f"SELECT {decrypted(first)}, {decrypted(second + '::bytea')} {where}") == expected
    )
    assert db.one(f"SELECT {first} FROM {table} WHERE {row}") == b"stray"
    assert ODD in column(db, "SELECT description FROM pg_description")


def test_an_owner_migrates_after_exactly_the_printed_set_up(project):
    db = project.db
    owner = db.create_role("Owner")
    create_player(db)
    db.conn.execute(f"""
        ALTER TABLE player OWNER TO "{owner}", ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
        CREATE POLICY some_rows ON player USING (id < 5);
        CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN NEW.note := ''touched''; RETURN NEW; END';
        CREATE TRIGGER touch BEFORE UPDATE ON player FOR EACH ROW EXECUTE FUNCTION touch();
        REVOKE TEMP ON DATABASE {db.name} FROM PUBLIC""")
    project.env["AEGIS_MIGRATE_DSN"] = db.dsn_as(owner)
    before = project.schema()
    refusal = project.run("add-columns", expect=BLOCKED)
    assert_says(refusal, "CREATE EXTENSION", "GRANT CREATE ON DATABASE", "GRANT TEMP", "BYPASSRLS")
    assert project.schema() == before
    follow_remedies(db, refusal.text)

    project.to(5)
    expected = [f"secret {n}" for n in range(1, 51)]
    read = db.connect(owner).execute("SELECT p.pii_plain FROM player p ORDER BY id")
    assert [row[0] for row in read] == expected
    project.back_to(0)
    assert column(db, f"SELECT {decrypted('pii')} FROM player ORDER BY id") == expected
    assert column(db, "SELECT DISTINCT note FROM player") == ["note"]
    assert not db.one("SELECT rolsuper FROM pg_roles WHERE rolname = %s", (owner,))


def test_a_role_that_does_not_own_the_table_is_told_who_does(project):
    create_player(project.db)
    owner, other = project.db.create_role("owner"), project.db.create_role()
    project.env["AEGIS_MIGRATE_DSN"] = project.db.dsn_as(other)
    refusal = project.run("add-columns", expect=BLOCKED)
    assert_says(refusal, f"ALTER TABLE player OWNER TO {other};")
    assert "GRANT postgres" not in refusal.text
    project.db.conn.execute(f"ALTER TABLE player OWNER TO {owner}")
    refusal = project.run("add-columns", expect=BLOCKED)
    assert_says(refusal, f"Connect as {owner}")
    follow_remedies(project.db, refusal.text)
    project.to(2)


def test_tables_that_cannot_be_migrated_are_refused_before_anything_changes(project):
    db = project.db
    create_player(db, 3)
    filler = ", ".join(f"c{n} int" for n in range(1598))
    db.conn.execute(f"""
        CREATE VIEW a_view AS SELECT pii FROM player;
        CREATE TABLE parent (pii bytea); CREATE TABLE child () INHERITS (parent);
        CREATE TABLE whole (id int, pii bytea) PARTITION BY LIST (id);
        CREATE TABLE part PARTITION OF whole DEFAULT;
        CREATE EXTENSION file_fdw; CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;
        CREATE TABLE far (id int, pii bytea) PARTITION BY LIST (id);
        CREATE FOREIGN TABLE far_part PARTITION OF far DEFAULT
            SERVER files OPTIONS (filename '/dev/null');
        CREATE TABLE padded (pii char(200));
        CREATE TABLE taken (pii bytea, pii_aegis text, pii_plain text);
        CREATE TABLE wide (pii bytea, {filler})""")
    tables = ["a_view", "parent", "child", "part", "far", "padded", "taken", "wide"]
    project.write(*({"table": table} for table in tables))
    before = project.dump("--schema-only")
    assert_says(
        project.run("add-columns", expect=BLOCKED),
        "public.a_view is a view",
        "child inherits pii from parent",
        "public.part is a partition. Name whole",
        "has the foreign partition far_part",
        "has the type character(200)",
        "already has a column pii_aegis",
        "already has a column or function pii_plain",
        "has used 1599 of its 1600 columns",
    )
    assert project.dump("--schema-only") == before


def test_generated_and_typed_columns_go_on_after_the_printed_remedies(project):
    db = project.db
    db.conn.execute(f"""
        CREATE TABLE generated (note bytea,
            pii bytea GENERATED ALWAYS AS (encrypt(note, '{PASSPHRASE}', 'aes')) STORED);
        CREATE TYPE shape AS (pii bytea); CREATE TABLE typed OF shape""")
    project.write(
        {"table": "generated", "legacy.form": "raw"},
        {"table": "typed"},
    )
    refusal = project.run("add-columns", expect=BLOCKED)
    assert {"generated-column", "typed-table"} <= refusal.refused_by
    follow_remedies(db, refusal.text)
    assert_says(project.run("add-columns"), "public.generated.pii is deterministic", "lookup =")


@pytest.mark.slow
def test_a_tight_varchar_is_a_risk_and_is_rebuilt_or_widened(project):
    db = project.db
    # Row 5 fits only because it is compressed, which the playbook does not ask for.
    compressed = f"pgp_sym_encrypt(lpad('5', 99), '{PASSPHRASE}', 'compress-algo=1')"
    value = f"CASE n WHEN 5 THEN {compressed} ELSE {encrypted('lpad(n::text, 30)')} END"
    one_line = f"replace(encode({value}, 'base64'), E'\\n', '')"
    db.conn.execute(f"""
        CREATE TABLE player (id int PRIMARY KEY, pii varchar(128) DEFAULT NULL::varchar);
        INSERT INTO player SELECT n, {one_line} FROM generate_series(1, 5) n""")
    project.write({"legacy.storage": "base64"})
    refused = project.run("add-columns", expect=BLOCKED)
    assert refused.refused_by == {"column-length"}
    project.write({"legacy.storage": "base64"}, accept=["column-length"]).to(3)
    too_long = "UPDATE player SET pii_aegis = aegis_encrypt(lpad('5', 99), 'pii') WHERE id = 5"
    with pytest.raises(psycopg.errors.StringDataRightTruncation):
        db.conn.execute(too_long)
    project.to(5)
    db.conn.execute(too_long)
    assert_says(project.run("rollback", "--yes", expect=BLOCKED), "1 row could not be rebuilt")
    assert "value too long" in rejected(project)["public.player.pii", "id = '5'"]

    # The way out that docs/troubleshooting.md gives.
    db.conn.execute('DROP TRIGGER "~aegis_pii" ON player')
    db.conn.execute("ALTER TABLE player ALTER pii_dropping TYPE varchar")
    project.run("doctor", "--repair", expect=None)
    project.back_to(4)
    plaintext = decrypted("decode(pii, 'base64')")
    expected = [*(f"{n:>30}" for n in range(1, 5)), f"{5:>99}"]
    assert column(db, f"SELECT {plaintext} FROM player ORDER BY id") == expected
