"""`rewrite` on other forms, storages and table shapes, and `leftovers` after a plaintext source."""

import psycopg
import pytest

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
    project.to(3)
    db.conn.execute(forward)
    db.conn.execute("CALL put(2, '456', 'Bo@x')")
    query = """SELECT by_ssn('123'), by_ssn('456'), by_email('ANN@X'), email_of(t),
        (SELECT array_agg(ssn ORDER BY ssn) FROM v) FROM clinic.t t WHERE id = 2"""
    assert db.conn.execute(query).fetchone() == (1, 2, 1, "Bo@x", ["123", "456"])


def test_a_plaintext_source_is_left_until_it_is_reclaimed(project, db):
    create_player(db, rows=5)
    db.conn.execute("ALTER TABLE player DROP pii")
    project.write({"column": "note", "legacy.form": "plain", "legacy.secret": None})
    project.to(5)
    text = project.run("leftovers", expect=3).out
    assert "public.player: its heap and indexes may still hold plaintext" in text
    assert "pg_statistic: it may still hold plaintext" in text
    project.run("reclaim", "--vacuum-full", "--yes")
    project.run("leftovers")


PLAIN = """
CREATE TABLE t (id int PRIMARY KEY, email varchar(9) COLLATE "C", born date, tags text[]);
CREATE INDEX by_email ON t (email);
INSERT INTO t VALUES (1, 'b@x', '2000-01-02', '{a,b}'), (2, 'a@x', NULL, NULL);
CREATE TABLE log (was text);
CREATE VIEW everything AS SELECT * FROM t;
CREATE VIEW shaped AS SELECT DISTINCT (email), born::text, tags[2], born + 1 AS next
  FROM (SELECT email, born, tags FROM t) s ORDER BY email;
CREATE VIEW counted AS SELECT email, email IS NULL AS none, count(*) FROM t GROUP BY email;
CREATE VIEW one AS SELECT id, tags[1] FROM t WHERE email = 'b@x';
CREATE FUNCTION put(who int, mail text, day timestamp) RETURNS text LANGUAGE plpgsql AS $$
DECLARE was t.email%TYPE; r t;
BEGIN
  WITH c AS (SELECT (email) FROM t WHERE id = who) SELECT c.email INTO was FROM c;
  INSERT INTO t (id, email, born) VALUES (who, mail, day)
  ON CONFLICT (id) DO UPDATE SET email = lower(excluded.email), tags = t.tags || 'z'::text
  RETURNING * INTO r;
  RETURN was || r.email;
END $$;
CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
  IF OLD.email <> NEW.email THEN INSERT INTO log VALUES (OLD.email); END IF; RETURN NULL; END $$;
CREATE TRIGGER note AFTER UPDATE ON t FOR EACH ROW EXECUTE FUNCTION note();
CREATE FUNCTION like_it(text) RETURNS int LANGUAGE sql AS 'SELECT id FROM t WHERE email LIKE $1';
CREATE VIEW written AS SELECT id, born FROM t;
CREATE FUNCTION forget() RETURNS void LANGUAGE sql AS 'UPDATE written SET born = NULL';
"""


def test_objects_on_plain_columns_behave_the_same_after_the_drop(project, db):
    def behaviour():
        with db.conn.transaction(force_rollback=True):
            seen = [db.one("SELECT (put(1, 'B@Y', NULL), put(3, 'c@x', '2001-02-03 04:05'))")]
            for name in ("everything", "shaped", "counted", "one", "log"):
                rows = db.conn.execute(f"TABLE {name} ORDER BY 1")
                seen += [[(c.name, c.type_display) for c in rows.description], rows.fetchall()]
        with pytest.raises(psycopg.errors.StringDataRightTruncation):
            db.one("SELECT put(4, 'longer than nine', NULL)")
        return [*seen, db.one("SELECT tags FROM one")]

    db.conn.execute(PLAIN)
    before = behaviour()
    plain = {"table": "t", "key": None, "legacy.form": "plain", "legacy.secret": None}
    columns = [plain | {"column": name} for name in ("email", "born", "tags")]
    project.write(columns[0] | {"lookup": "exact"}, *columns[1:], accept=["plaintext-copy"])
    left = project.run("rewrite", "--json", expect=3).json["left_alone"]
    assert [each["name"] for each in left] == ["public.like_it(text)", "public.written"]
    forward = (project.folder / "rewrite/forward.sql").read_text()
    assert "email_is(t.*, 'b@x'::text)" in forward
    db.conn.execute("DROP FUNCTION like_it, forget; DROP VIEW written")
    project.to(3)
    db.conn.execute(forward)
    db.conn.execute("DROP INDEX IF EXISTS by_email")
    assert behaviour() == before
    project.to(5)
    assert behaviour() == before


def test_a_rewritten_write_takes_what_the_plain_column_took(project, db):
    """Each type has a value that fits, and one that an assignment refuses."""
    cases = {
        "char(3)": ("'a'", "'abcd'"),
        "bit(2)": ("B'01'", "B'1'"),
        "varbit(2)": ("B'1'", "B'101'"),
        "numeric(3,1)": ("1.25", "100"),
        "short": ("'ab '", "'abc'"),
        "positive": ("1.6", "-1"),
        "varchar(1)[]": ("'{a}'", "'{ab}'"),
    }
    db.conn.execute(f"""CREATE DOMAIN short AS varchar(2);
        CREATE DOMAIN positive AS int CHECK (VALUE > 0);
        CREATE TABLE t (id int PRIMARY KEY, {", ".join(f"c{n} {t}" for n, t in enumerate(cases))});
        INSERT INTO t (id) VALUES (1)""")
    for n, values in enumerate(cases.values()):
        for name, value in zip(("fits", "misfits"), values, strict=True):
            db.conn.execute(f"""CREATE FUNCTION {name}{n}() RETURNS text LANGUAGE plpgsql AS $$
                DECLARE it text; BEGIN UPDATE t SET c{n} = {value} RETURNING concat(c{n}) INTO it;
                RETURN it; END $$""")

    def behaviour():
        for n in range(len(cases) - 1):
            yield db.one(f"SELECT fits{n}()")
            with pytest.raises(psycopg.Error) as refused:
                db.one(f"SELECT misfits{n}()")
            yield refused.value.sqlstate

    before = list(behaviour())
    plain = {"table": "t", "key": None, "legacy.form": "plain", "legacy.secret": None}
    project.write(*(plain | {"column": f"c{n}"} for n in range(len(cases)))).to(3)
    left = project.run("rewrite", "--json", expect=3).json["left_alone"]
    assert [each["name"] for each in left] == ["public.fits6()", "public.misfits6()"]
    db.conn.execute("DROP FUNCTION fits6, misfits6")
    db.conn.execute((project.folder / "rewrite/forward.sql").read_text())
    project.to(5)
    assert list(behaviour()) == before


def test_a_view_that_reads_through_a_joins_alias_is_left_alone(project, db):
    create_player(db)
    db.conn.execute(f"""CREATE TABLE team (id int); CREATE VIEW v AS
        SELECT pgp_sym_decrypt(j.pii, {K}) FROM (player JOIN team ON true) j""")
    left = project.run("rewrite", "--json", expect=3).json["left_alone"]
    assert [(each["name"], each["line"]) for each in left] == [("public.v", 1)]
