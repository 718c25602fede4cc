"""`rewrite` on other forms, storages and table shapes, and `leftovers` after a plaintext source."""

from support.ledger import PASSPHRASE
from support.project import create_player

K = f"'{PASSPHRASE}'"
SCHEMA = f"""
CREATE SCHEMA clinic;
CREATE TABLE clinic.t (id int PRIMARY KEY, ssn text, email text) PARTITION BY HASH (id);
CREATE TABLE clinic.t0 PARTITION OF clinic.t FOR VALUES WITH (MODULUS 1, REMAINDER 0);
CREATE PROCEDURE put(who int, ssn bytea, email text) LANGUAGE sql AS $$
  INSERT INTO clinic.t (id, ssn, email) SELECT who, encode(encrypt(ssn, {K}, 'aes'), 'hex'),
    armor(pgp_sym_encrypt(email, {K})) $$;
CALL put(1, '123', 'Ann@x');
CREATE FUNCTION by_ssn(bytea) RETURNS int LANGUAGE sql AS $$
  SELECT id FROM clinic.t WHERE ssn = encode(encrypt($1, {K}, 'aes'), 'hex') $$;
CREATE FUNCTION by_email(text) RETURNS int LANGUAGE sql AS $$
  SELECT id FROM clinic.t WHERE lower($1) = lower(pgp_sym_decrypt(dearmor(email), {K})) $$;
CREATE FUNCTION email_of(r clinic.t) RETURNS text LANGUAGE sql AS $$
  SELECT pgp_sym_decrypt(dearmor(r.email), {K}) $$;
CREATE VIEW v AS SELECT convert_from(decrypt(decode(ssn, 'hex'), {K}, 'aes'), 'utf8') AS ssn
  FROM clinic.t0;
"""


def test_raw_and_armored_columns_of_a_partitioned_table(project, db):
    db.conn.execute(SCHEMA)
    raw = {"legacy.form": "raw", "legacy.storage": "hex", "legacy.options": "aes"}
    project.write(
        {"table": "clinic.t", "column": "ssn", "key": "ssn", "lookup": "exact"} | raw,
        {"table": "clinic.t", "column": "email", "lookup": "caseless", "legacy.storage": "armor"},
    )
    assert "Rewritten: 5. Left alone: 0." in project.run("rewrite").out
    forward = (project.folder / "rewrite/forward.sql").read_text()
    assert "clinic.ssn_is(t.*, $1)" in forward and "clinic.email_is(t.*, $1)" in forward
    project.to(2)
    db.conn.execute(forward)
    db.conn.execute("CALL put(2, '456', 'Bo@x')")
    query = """SELECT by_ssn('123'), by_ssn('456'), by_email('ANN@X'), email_of(t),
        (SELECT array_agg(ssn ORDER BY ssn) FROM v) FROM clinic.t t WHERE id = 2"""
    assert db.conn.execute(query).fetchone() == (1, 2, 1, "Bo@x", ["123", "456"])


def test_a_plaintext_source_is_left_until_it_is_reclaimed(project, db):
    create_player(db, rows=5)
    db.conn.execute("ALTER TABLE player DROP pii; CREATE VIEW notes AS SELECT note FROM player")
    project.write({"column": "note", "legacy.form": "plain", "legacy.secret": None})
    assert "view public.notes, line 1" in project.run("rewrite").out
    db.conn.execute("DROP VIEW notes")
    project.to(5)
    text = project.run("leftovers", expect=3).out
    assert "public.player: its heap and indexes may still hold plaintext" in text
    assert "pg_statistic: it may still hold plaintext" in text
    project.run("reclaim", "--vacuum-full", "--yes")
    project.run("leftovers")
