"""Findings that must and must not appear, with their remedies followed to the letter."""

import re

import psycopg
import pytest

from aegis_migrate.checks import reader_path
from schemas.helpers import encrypted, follow_remedies, session_of
from support.ledger import PASSPHRASE
from support.project import create_player


def named(project, name, *options):
    found = project.run("plan", "--json", *options, expect=None).json["findings"]
    return [each for each in found if each["name"] == name]


def remedies(findings):
    return " ".join(each["remedy"] for each in findings)


def test_only_an_encrypted_message_counts_as_double_encryption(project):
    inner = encrypted("repeat('x', 5000)")
    plaintexts = {
        "armored": f"armor({inner}, '{{Comment}}', '{{ours}}')",
        "short_armor": f"armor({encrypted('$$x$$')})",
        "as_text": f"{inner}::text",
        "based": f"encode({inner}, 'base64')",
        "private_key": r"replace(armor('\x950104'), 'MESSAGE', 'PRIVATE KEY BLOCK')",
        "signed": r"armor('\x900d03000801')",
        "token": "'c30d04' || md5('')",
    }
    listed = ", ".join(f"{encrypted(sql)} AS {name}" for name, sql in plaintexts.items())
    project.db.conn.execute(f"CREATE TABLE player AS SELECT {listed}")
    project.write(*({"column": name} for name in plaintexts))
    said = " ".join(each["message"] for each in named(project, "double-encryption"))
    assert [name for name in plaintexts if f"player.{name} " in said] == list(plaintexts)[:4]


@pytest.mark.slow
def test_a_unique_column_is_told_the_truth_and_each_dependent_can_be_removed(project):
    db = project.db
    seal = f"encrypt('one', '{PASSPHRASE}', 'aes')"
    db.conn.execute(f"""CREATE SCHEMA "order";
        CREATE TABLE "order".t (id int, pii bytea UNIQUE CHECK (length(pii) > 0));
        CREATE INDEX ON "order".t (id, pii);
        CREATE STATISTICS "order".s ON id, pii FROM "order".t;
        INSERT INTO "order".t VALUES (1, {seal})""")
    project.write({"table": '"order".t', "legacy.form": "raw"})
    project.to(4)
    found = named(project, "dependent")
    (unique,) = (each["remedy"] for each in found if "t_pii_key" in each["message"])
    assert "stays in force up to phase 4" in unique
    assert "pii_plain" not in remedies(found)
    assert "pii_aegis" not in remedies(found)
    with pytest.raises(psycopg.errors.UniqueViolation):
        db.conn.execute("""INSERT INTO "order".t (pii_aegis) SELECT aegis_encrypt('one', 'pii')""")
    follow_remedies(db, remedies(found))
    assert [each["remedy"] for each in named(project, "dependent")] == [unique]
    assert 'lookup = "exact" and unique = true' in unique


def test_the_grants_work_for_a_role_that_inherits_nothing_and_names_that_are_keywords(project):
    db = project.db
    owner, role = db.create_role(), db.create_role()
    db.conn.execute(f"""ALTER ROLE {role} NOINHERIT; CREATE SCHEMA "user"; CREATE SCHEMA "grant";
        CREATE EXTENSION pg_aegis SCHEMA "grant" """)
    create_player(db, 3, table='"user".player')
    db.conn.execute(f'ALTER TABLE "user".player OWNER TO {owner}')
    project.write({"table": '"user".player'})
    for _ in range(2):  # the owner is looked at once the schema may be used
        found = project.run("plan", "--json", "--dsn", db.dsn_as(role), expect=3).json["findings"]
        follow_remedies(db, remedies(each for each in found if each["blocks"]))
    if db.conn.info.server_version < 160000:
        assert f"ALTER ROLE {role} INHERIT;" in remedies(found)
        db.conn.execute(f"ALTER ROLE {role} INHERIT")
    project.run("plan", "--dsn", db.dsn_as(role))


def test_a_reader_off_the_search_path_is_named_for_each_role(project, monkeypatch):
    db = project.db
    lost, set_up, group, member = (db.create_role(name) for name in ("lost", "set", "g", "member"))
    db.conn.execute('CREATE SCHEMA clinic; CREATE SCHEMA "Ext"')
    create_player(db, 3, table="clinic.player")
    db.conn.execute(f"""CREATE EXTENSION pg_aegis SCHEMA "Ext";
        ALTER ROLE {group} NOLOGIN; GRANT {group} TO {member};
        ALTER ROLE {group} SET search_path = clinic, "Ext";
        ALTER ROLE {set_up} SET search_path = public;
        ALTER ROLE {set_up} IN DATABASE {db.name} SET search_path = CLINIC, "Ext";
        GRANT USAGE ON SCHEMA "Ext" TO {set_up}, {group};
        GRANT USAGE ON SCHEMA clinic TO {lost}, {set_up}, {group};
        GRANT ALL ON clinic.player TO {lost}, {set_up}, {group}""")
    project.write({"table": "clinic.player", "roles": [lost, set_up, group]})
    project.to(3)
    found = named(project, "reader-path")
    said = " ".join(each["message"] for each in found)
    assert [role for role in (lost, set_up, member) if role in said] == [lost, member]

    assert "clinic.pii_plain(p.*)" in remedies(found)
    with session_of(project, monkeypatch) as session:
        (told,) = reader_path.usage(session.db, session.columns).values()
    for role in (set_up, member):
        conn = db.connect(role, cursor_factory=psycopg.RawCursor)
        query = f"UPDATE clinic.player p SET {told.write} RETURNING {told.read}"
        assert conn.execute(query, [role]).fetchone() == (role,)

    follow_remedies(db, remedies(found))
    assert named(project, "reader-path") == []
    for role in (lost, set_up, member):
        written = db.connect(role).execute(
            "UPDATE clinic.player p SET pii_aegis = aegis_encrypt('x', 'pii') RETURNING p.pii_plain"
        )
        assert written.fetchone() == ("x",)


def test_an_update_of_the_extension_that_was_not_run_blocks(project):
    create_player(project.db, 3)
    project.db.conn.execute("CREATE EXTENSION pg_aegis VERSION '1.0'")
    (finding,) = named(project, "extension-version")
    assert finding["severity"] == "blocker"
    assert "until they reconnect" in finding["remedy"]
    assert "ALTER EXTENSION pg_aegis UPDATE" in project.run("doctor", expect=3).out
    follow_remedies(project.db, finding["remedy"])
    assert named(project, "extension-version") == []


def test_a_library_that_reports_an_old_version_blocks(project):
    create_player(project.db, 3)
    project.db.conn.execute("""CREATE EXTENSION pg_aegis;
        ALTER FUNCTION aegis_status() RENAME TO real_status;
        CREATE FUNCTION aegis_status() RETURNS json
            RETURN (real_status()::jsonb || '{"version": "1.0"}')::json""")
    project.env["PGPASSWORD"] = project.db.server.password
    info = project.db.conn.info
    itself = f"host={info.host} port={info.port} dbname={info.dbname} user={info.user}"
    project.write(replicas=[itself])
    for command in ("plan", "doctor"):
        out = " ".join(project.run(command, expect=3).out.split())
        assert "runs pg_aegis 1.0" in out
        assert "replica" in out.lower()
        assert "until they reconnect" in out


def test_an_audit_trigger_rewritten_as_told_records_rows_that_are_not_back_filled(project):
    db = project.db
    audit = """CREATE OR REPLACE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN INSERT INTO log (was) VALUES ({}); RETURN NULL; END $$"""
    create_player(db, 3)
    db.conn.execute(f"""CREATE TABLE log (was bytea); {audit.format("old.pii")};
        CREATE TRIGGER audit AFTER DELETE ON player FOR EACH ROW EXECUTE FUNCTION audit()""")
    project.write()
    project.to(2)
    told = [remedies(named(project, name)) for name in ("legacy-users", "dependent")]
    call = re.search(r"Read through the reader: (\S+)", told[0])[1].replace("(p.", "(OLD.")
    db.conn.execute(audit.format(f"aegis_encrypt({call}, 'pii')"))
    deleted = db.conn.execute(
        "DELETE FROM player p WHERE id = 1 RETURNING p.pii_plain, pii_aegis"
    ).fetchone()
    logged = db.conn.execute("SELECT aegis_decrypt(was, 'pii') FROM log").fetchone()[0]
    assert logged
    assert deleted == (logged, None)
    assert named(project, "legacy-users") == []

    db.conn.execute("CREATE FUNCTION f() RETURNS bytea LANGUAGE sql AS 'SELECT pii FROM player'")
    project.to(4)
    told.append(" ".join(project.run("drop", "--yes", expect=3).text.split()))
    for remedy in told:
        assert "Read through the reader" in remedy
        assert "Write the new column" in remedy
        assert "Copy the new column only once the back-fill is done" in remedy
