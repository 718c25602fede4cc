"""`leftovers` and `init` find pgcrypto's values wherever they were copied to."""

from aegis_migrate.discovery import leftovers
from support.ledger import PASSPHRASE
from support.project import create_player

SCHEMA = f"""
CREATE TABLE audit_log AS SELECT to_jsonb(p) AS old_row, p::text AS old_text, ARRAY[pii] AS list,
    json_build_object('a', armor(pii)) AS armored, jsonb_build_array(encode(pii, 'base64')) AS b64,
    jsonb_build_object('hash', sha512(pii), 'token', encode(sha512(pii), 'base64')) AS harmless
    FROM player p;
CREATE MATERIALIZED VIEW snapshot AS SELECT pii FROM player;
CREATE TABLE events (id int, pii bytea) PARTITION BY LIST (id);
CREATE TABLE events_1 PARTITION OF events DEFAULT;
INSERT INTO events SELECT id, pii FROM player;
ALTER TABLE events DETACH PARTITION events_1;
CREATE VIEW clear AS SELECT pgp_sym_decrypt(pii, '{PASSPHRASE}') FROM player;
CREATE FUNCTION dynamic() RETURNS void LANGUAGE plpgsql
    AS $$BEGIN EXECUTE 'SELECT pgp_sym_encrypt($1, $2)' USING 'a', 'b'; END$$;
CREATE FUNCTION hashing() RETURNS bytea LANGUAGE sql
    AS $$SELECT digest('a', 'sha1') -- not pgp_sym_encrypt(a, b)$$;
"""
COPIES = [f"public.audit_log.{name}" for name in ("old_row", "old_text", "list", "armored", "b64")]
COPIES += ["public.snapshot.pii"]


def test_it_needs_no_playbook_and_init_names_the_same_copies(project, db):
    create_player(db, rows=20)
    db.conn.execute(SCHEMA)
    db.track_statements()
    db.conn.execute(f"SELECT pgp_sym_decrypt(pii, '{PASSPHRASE}') FROM player")
    project.playbook.unlink()
    (project.folder / "root.key").unlink()

    result = project.run("leftovers", "--json", expect=3)
    (statement,) = (each for each in result.json["left"] if each["kind"] == "statement")
    db.conn.execute(statement["remedy"].split("run: ")[1])
    assert PASSPHRASE not in result.text
    assert {each["name"] for each in project.run("leftovers", "--json", expect=3).json["left"]} == {
        *COPIES,
        *("public.player.pii", "public.events_1.pii", "public.clear", "public.dynamic()"),
    }
    text = project.run("init", "--secret-env", "PII_PASSPHRASE").out
    assert all(name in text for name in COPIES) and "harmless" not in text


def test_what_was_not_read_is_named(project, db, monkeypatch):
    monkeypatch.setattr(leftovers, "SAMPLE_PAGES", 1)
    db.conn.execute(
        """CREATE TABLE log AS SELECT jsonb_build_object('n', n, 'v', CASE n WHEN 5000
            THEN pgp_sym_encrypt('a', 'b') END) AS entry FROM generate_series(1, 5000) n"""
    )
    project.playbook.unlink()
    role = db.create_role()
    project.env["AEGIS_MIGRATE_DSN"] = db.dsn_as(role)
    (missed,) = project.run("leftovers", "--json", expect=3).json["unsearched"]
    db.conn.execute(missed["remedy"].split("run: ")[1])
    assert "public.log.entry" in project.run("leftovers", expect=3).out
    create_player(db, 3)  # once something is left, a sample will do
    db.conn.execute(f"GRANT SELECT ON player TO {role}")
    assert "public.log: only a sample was read" in project.run("leftovers", expect=3).out
    assert "public.log.entry" in project.run("leftovers", "--every-row", expect=3).out


def test_statements_that_ran_once_are_one_entry_with_one_remedy(project, db):
    db.track_statements()
    for count in (1, 1, 2, 3, 4):
        db.conn.execute("SELECT " + ", ".join(["pgp_sym_encrypt('a', 'b')"] * count))
    left = project.run("leftovers", "--json", expect=3).json["left"]
    assert [each["detail"][:8] for each in left] == ["calls: 2", "calls: 1"]
    for each in left:
        db.conn.execute(each["remedy"].split("run: ")[1])
    project.run("leftovers")
