"""`rewrite`'s files are applied to a real schema, which must then behave as it did."""

import stat
import subprocess
import threading

import pytest

from support.ledger import PASSPHRASE
from support.project import create_player

KEY = "current_setting('app.key')"
SCHEMA = f"""
CREATE TABLE audit (id bigint, op text, pii bytea);
INSERT INTO audit SELECT id, 'load', pii FROM player;
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN
  IF TG_OP <> 'UPDATE' OR OLD.pii IS DISTINCT FROM NEW.pii THEN
    INSERT INTO audit (id, op, pii) VALUES (coalesce(OLD.id, NEW.id), TG_OP, OLD.pii);
  END IF;
  RETURN NULL;
END $$;
CREATE TRIGGER audit AFTER INSERT OR UPDATE OR DELETE ON player
  FOR EACH ROW EXECUTE FUNCTION audit();
CREATE VIEW clear WITH (security_barrier) AS
  SELECT id, pgp_sym_decrypt(pii, '{PASSPHRASE}') AS pii FROM player;
CREATE FUNCTION clear_write() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE k text := '{PASSPHRASE}';
BEGIN
  INSERT INTO player (id, pii) VALUES (NEW.id, pgp_sym_encrypt(NEW.pii, k, 's2k-count=1024'))
  ON CONFLICT (id) DO UPDATE SET pii = excluded.pii;
  RETURN NEW;
END $$;
CREATE TRIGGER write INSTEAD OF INSERT OR UPDATE ON clear
  FOR EACH ROW EXECUTE FUNCTION clear_write();
CREATE FUNCTION get(who bigint) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE found text;
BEGIN
  SELECT   pgp_sym_decrypt(pii, {KEY})  INTO found  -- é, and odd spacing
    FROM player WHERE id = who;
  RETURN found;
END $$;
CREATE FUNCTION put(who bigint, value text) RETURNS void LANGUAGE sql SECURITY DEFINER
  SET search_path = public AS $$
  UPDATE player SET pii = CASE WHEN value = 'keep' THEN pii WHEN value = '' THEN NULL
    ELSE pgp_sym_encrypt(value, '{PASSPHRASE}', 's2k-count=1024') END WHERE id = who $$;
REVOKE ALL ON FUNCTION put FROM PUBLIC;
CREATE MATERIALIZED VIEW lengths WITH (fillfactor = 80) AS
  SELECT id, length(pgp_sym_decrypt(pii, '{PASSPHRASE}')) AS n FROM player;
CREATE UNIQUE INDEX lengths_id ON lengths (id) WHERE n > 0;
COMMENT ON COLUMN lengths.n IS 'it''s a length';
CREATE VIEW longest AS SELECT max(n) FROM lengths;
ALTER MATERIALIZED VIEW lengths OWNER TO {{role}};
GRANT SELECT (n) ON lengths TO PUBLIC;
GRANT ALL ON player, clear, longest TO {{role}};
GRANT EXECUTE ON FUNCTION put TO {{role}};
ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC;
ALTER ROLE {{role}} SET app.key = '{PASSPHRASE}';
"""


def apply(project, name, expect=0):
    """As the command says to. A lock that was not granted in time is tried again."""
    command = [project.db.server.bin("psql"), "-X", "-v", "ON_ERROR_STOP=1", project.db.dsn]
    while True:
        path = project.folder / "rewrite" / name
        done = subprocess.run([*command, "-f", path], capture_output=True, text=True)
        if "lock timeout" not in done.stderr:
            assert done.returncode == expect, done.stderr
            return done.stderr


def left(project):
    return {
        (e["kind"], e["name"]) for e in project.run("leftovers", "--json", expect=None).json["left"]
    }


class Traffic(threading.Thread):
    """Writes through the user's own objects, and reads each value back through the others."""

    def __init__(self, conn):
        super().__init__()
        self.conn, self.stop, self.rounds, self.error = conn, threading.Event(), 0, None

    def run(self):
        try:
            while not self.stop.wait(0.02):
                self.rounds += 1
                value = f"value {self.rounds}"
                self.conn.execute("SELECT put(1, %s)", [value])
                self.conn.execute("UPDATE clear SET pii = %s WHERE id = 2", [value])
                query = "SELECT get(2), pii, (TABLE longest) > 0 FROM clear WHERE id = 1"
                assert self.conn.execute(query).fetchone() == (value, value, True)
        except Exception as error:
            self.error = error


@pytest.fixture
def role(project, db):
    """The schema, with the playbook that `init` writes for it."""
    role = db.create_role("app")
    create_player(db, rows=20)
    db.conn.execute(SCHEMA.replace("{role}", role))
    project.playbook.unlink()
    project.run("init", "--secret-env", "PII_PASSPHRASE")
    text = project.playbook.read_text().split("[cutover]")[0]
    text = text.replace('# roles = ["app"]', f'roles = ["{role}"]')
    project.playbook.write_text(f'{text}\n[cutover]\nsoak = "0s"\nquiet = "0s"\n')
    return role


def drop(project):
    project.run("run", "--to", 4, "--yes", "--workers", 1)
    project.see_old_readers_stop()
    project.to(5)


def test_from_init_to_no_leftovers_and_back_under_traffic(project, db, role):
    before = project.schema()
    result = project.run("rewrite")
    folder = project.folder / "rewrite"
    assert "Rewritten: 6. Left alone: 0." in result.out
    assert PASSPHRASE not in result.text + (folder / "forward.sql").read_text()
    assert "(player.*)  INTO found  -- é, and odd spacing" in (folder / "forward.sql").read_text()
    assert stat.S_IMODE((folder / "undo.sql").stat().st_mode) == 0o600
    assert project.schema() == before

    assert "run --to 3" in apply(project, "forward.sql", expect=3)
    project.to(2)
    assert "run --to 3" in apply(project, "forward.sql", expect=3)
    traffic = Traffic(db.connect(role))
    traffic.start()
    try:
        project.to(3)
        apply(project, "forward.sql")
        db.conn.execute("SELECT put(3, 'keep'), put(4, ''), put(5, NULL)")
        db.conn.execute(
            "UPDATE clear SET pii = NULL WHERE id = 6; INSERT INTO clear VALUES (99, 'a')"
        )
        values = db.one("SELECT array_agg(get(n)) FROM unnest('{3,4,5,6,99}'::int[]) n")
        assert values == ["secret 3", None, None, None, "a"]
        drop(project)
        assert "rollback --to 4" in apply(project, "undo.sql", expect=3)
        assert {kind for kind, _ in left(project)} == {"table not reclaimed", "legacy secret"}
        project.back_to(3)
        apply(project, "undo.sql")
        project.back_to(0)
    finally:
        traffic.stop.set()
        traffic.join()
    assert traffic.error is None and traffic.rounds
    assert project.schema() == before
    audited = "SELECT pgp_sym_decrypt(pii, %s) FROM audit WHERE id = 4 AND op = 'UPDATE'"
    assert db.one(audited, [PASSPHRASE]) == "secret 4"

    project.to(3)
    apply(project, "forward.sql")
    drop(project)
    project.run("reclaim", "--vacuum-full", "--yes")
    assert "leftovers" in project.run("status").out
    project.run("keys", "forget-legacy", "--yes")
    assert "Nothing of pgcrypto was found" in project.run("leftovers").out


@pytest.mark.soak
def test_the_trial_of_the_files_is_clean(project, role):
    project.run("rewrite")
    project.run("trial", "--sql", "rewrite/forward.sql", "--sql", "rewrite/undo.sql")


OPEN = f"pgp_sym_decrypt(pii, {KEY})"
OPEN_BY_K = "pgp_sym_decrypt(pii, k) FROM player"
SEAL = f"pgp_sym_encrypt(a, {KEY})"
# A body that returns text, given `a`, and what its rewritten text has.
CERTAIN = [
    (f"RETURN (SELECT id FROM player WHERE {OPEN} = (a || ''));", "pii_is(player.*, a || '')"),
    (f"RETURN (SELECT count(*) FROM player WHERE NOT {OPEN} = a);", "NOT public.pii_plain("),
    (f"RETURN (SELECT {OPEN} AS pii FROM player ORDER BY pii LIMIT 1);", "ORDER BY pii LIMIT"),
    ("RETURN (SELECT count(*) FROM player p WHERE p.pii IS NOT NULL);", "p.pii_aegis IS NOT"),
    (
        "DECLARE r player%ROWTYPE; BEGIN SELECT * INTO r FROM player WHERE id = 1;"
        f" RETURN pgp_sym_decrypt(r.pii::bytea, {KEY}); END;",
        "pii_plain(r.*)",
    ),
    (
        "DECLARE r record; BEGIN FOR r IN"
        f" WITH c AS (SELECT {OPEN} AS pii FROM player WHERE id = 2)"
        " SELECT pii FROM c LOOP RAISE DEBUG 'x %', r.pii; RETURN r.pii; END LOOP; END;",
        "RETURN r.pii",
    ),
    (
        f"UPDATE player SET (note, pii) = ('n', coalesce({SEAL}, pii)) WHERE id = 9"
        f" RETURNING {OPEN} INTO a; RETURN a;",
        "coalesce(public.aegis_encrypt(a, 'pii'), player.pii_aegis)",
    ),
    (
        "MERGE INTO player p USING (SELECT 8 AS id) s ON s.id = p.id"
        f" WHEN MATCHED THEN UPDATE SET pii = {SEAL}"
        f" WHEN NOT MATCHED THEN INSERT (id, pii) VALUES (8, {SEAL});"
        f" RETURN (SELECT {OPEN} FROM player WHERE id = 8);",
        "INSERT (id, pii_aegis)",
    ),
    *(
        (f"DECLARE k text; BEGIN {fetch} RETURN (SELECT {OPEN_BY_K} WHERE id = 1); END;", "")
        for fetch in (
            "k := current_setting('app.key', true); IF k IS NULL OR k = '' THEN RAISE 'x'; END IF;",
            "k := the_key(); ASSERT length(k) > 8, 'no key';",
            f"IF coalesce({KEY}, '') = '' THEN RAISE 'no'; END IF; k := {KEY};",
            "SELECT secret INTO STRICT k FROM vault;",
            "SELECT secret INTO k FROM vault; IF NOT FOUND THEN RAISE 'no'; END IF;",
        )
    ),
]
# A body whose second line is doubtful, and a part of the reason.
DOUBTFUL = [
    (f"EXECUTE $q$SELECT {OPEN} FROM player$q$ INTO a;", "dynamic SQL"),
    ("INSERT INTO other (pii) SELECT pii FROM player;", "as it is stored"),
    ("UPDATE player SET pii = a::bytea;", "does not come straight"),
    (f"INSERT INTO player VALUES (1, 'n', {SEAL});", "by position"),
    (f"PERFORM {OPEN} FROM (SELECT * FROM player) s;", "can't tell"),
    (f"PERFORM {OPEN}, hmac(a, 'other key', 'sha256') FROM player;", "holds a passphrase"),
    (f"PERFORM {OPEN} FROM player; -- it is {PASSPHRASE}", "holds a passphrase"),
    (f"PERFORM set_config('app.key', 'other key', true), {OPEN} FROM player;", "a passphrase"),
    (f"UPDATE player SET pii = pgp_sym_encrypt({OPEN}, a);", "changes the passphrase"),
    ("DECLARE c player.pii%TYPE; BEGIN END;", "variable's type"),
    ("DECLARE r player; BEGIN r.pii := NULL; END;", "assigns"),
    *(
        (f"DECLARE k text := the_key(); BEGIN {use} PERFORM {OPEN_BY_K}; END;", "go on fetching")
        for use in (
            "IF k IS NULL THEN RETURN NULL; END IF;",
            "IF k IS NULL OR a IS NULL THEN RAISE 'no'; END IF;",
            "IF k <> a THEN RAISE 'not yours'; END IF;",
        )
    ),
    (f"PERFORM {OPEN} FROM player WHERE {KEY} <> '';", "go on fetching"),
    ("PERFORM pgp_sym_decrypt(pii, v.secret) FROM player, vault v;", "joins a table"),
    ("RETURN sure0(the_key());", "go on fetching"),
]


def test_each_body_is_rewritten_or_listed_by_line(project, db):
    create_player(db, rows=10)
    db.conn.execute(f"CREATE TABLE other (pii bytea); SET app.key = '{PASSPHRASE}'")
    db.conn.execute(f"""CREATE TABLE vault AS SELECT {KEY} AS secret;
        CREATE FUNCTION the_key() RETURNS text LANGUAGE sql AS 'SELECT secret FROM vault'""")
    bodies = {f"sure{n}": body for n, (body, _) in enumerate(CERTAIN)}
    bodies |= {f"doubt{n}": body for n, (body, _) in enumerate(DOUBTFUL)}
    bodies["unrelated"] = f"PERFORM {OPEN} FROM other, (SELECT id FROM player) p;"
    for name, body in bodies.items():
        head = f"CREATE FUNCTION {name}(a text) RETURNS text LANGUAGE plpgsql"
        db.conn.execute(f"{head} AS $$BEGIN\n{body}\nEND$$")
    db.conn.execute(
        f"""CREATE FUNCTION atomic(a bigint) RETURNS text
            RETURN (SELECT {OPEN} FROM player WHERE id = a);
        CREATE FUNCTION lends(a text) RETURNS text SECURITY DEFINER LANGUAGE sql
            AS 'SELECT pgp_sym_decrypt(pii, a) FROM player'"""
    )
    calls = ", ".join(["atomic(1)", *(f"sure{n}('secret 3')" for n in range(len(CERTAIN)))])
    with db.conn.transaction(force_rollback=True):
        before = db.conn.execute(f"SELECT {calls}").fetchone()
    project.write({"lookup": "exact"}).to(3)

    result = project.run("rewrite", "--json", expect=3)
    reasons = {(each["name"], each["line"]): each["reason"] for each in result.json["left_alone"]}
    assert "SECURITY DEFINER" in reasons.pop(("public.lends(text)", None))
    for n, (_, reason) in enumerate(DOUBTFUL):
        assert reason in reasons.pop((f"public.doubt{n}(text)", 2))
    assert not reasons and len(result.json["rewritten"]) == len(CERTAIN) + 1
    forward = (project.folder / "rewrite/forward.sql").read_text()
    assert all(text in forward for _, text in CERTAIN), forward
    assert "other key" not in result.text + forward

    apply(project, "forward.sql")
    db.conn.execute("RESET app.key; DROP TABLE vault")
    assert db.conn.execute(f"SELECT {calls}").fetchone() == before
    db.conn.execute(f"CREATE VIEW later AS SELECT {OPEN} FROM player")
    assert "never overwrites" in project.run("rewrite", expect=2).err


def test_odd_names_stay_text(project, db):
    odd = 'a""\n; DROP TABLE x; -- \x1b[31m $function$ \''
    db.conn.execute(
        f"""CREATE TABLE "t{odd}" AS
            SELECT 1 AS id, pgp_sym_encrypt('x', '{PASSPHRASE}') AS "c{odd}";
        CREATE MATERIALIZED VIEW "v{odd}" AS
            SELECT pgp_sym_decrypt("c{odd}", '{PASSPHRASE}') AS "p{odd}" FROM "t{odd}";
        CREATE INDEX "i{odd}" ON "v{odd}" ("p{odd}");
        CREATE VIEW "w{odd}" AS SELECT "c{odd}" FROM "t{odd}" """
    )
    project.write({"table": f'"t{odd}"', "column": f'"c{odd}"'}).to(3)
    before = project.schema()
    text = project.run("rewrite", expect=3).text + project.run("leftovers", expect=3).text
    text += "".join(path.read_text() for path in (project.folder / "rewrite").iterdir())
    assert "\x1b" not in text and "\n; DROP" not in text
    apply(project, "forward.sql")
    assert db.one(f'TABLE "v{odd}"') == "x" and project.schema() != before
    apply(project, "undo.sql")
    assert project.schema() == before


def test_a_role_that_reads_only_through_a_view_is_named(project, db, role):
    assert "can't read its plaintext" not in project.run("rewrite").text
    reader = f"{role}_reports"
    db.conn.execute(f"CREATE ROLE {reader} LOGIN; GRANT SELECT ON clear TO {reader}")
    try:
        assert f"plaintext: {reader}." in " ".join(project.run("rewrite").text.split())
    finally:
        db.conn.execute(f"DROP OWNED BY {reader}; DROP ROLE {reader}")


@pytest.mark.parametrize("form", ["pgp_sym", "raw"])
def test_an_audit_trigger_passes_on_a_value_that_does_not_open(project, db, form):
    encrypt = f"pgp_sym_encrypt('x', '{PASSPHRASE}')"
    if form == "raw":
        encrypt = f"encrypt('x', '{PASSPHRASE}', 'aes')"
    db.conn.execute(f"""CREATE TABLE player (id int PRIMARY KEY, note text, pii bytea);
        INSERT INTO player SELECT n, '', CASE WHEN n < 5 THEN int4send(n) ELSE {encrypt} END
        FROM generate_series(1, 40) n;
        {SCHEMA.split("CREATE VIEW clear")[0]} DELETE FROM audit""")
    fields = {"legacy.form": form, "legacy.options": "aes" if form == "raw" else None}
    project.write(fields, fields | {"table": "audit"}).to(2)
    project.run("backfill")
    project.run("rewrite")
    apply(project, "forward.sql")
    project.run("rewrite", "--out", "again")
    assert not (project.folder / "again").exists()

    db.conn.execute("""UPDATE player SET note = 'other' WHERE id < 7;
        DELETE FROM player WHERE id = 1;
        UPDATE player SET pii_aegis = aegis_encrypt('mended', 'pii') WHERE id = 2""")
    project.run("rejects", "keep", "--yes")
    db.conn.execute("DELETE FROM player WHERE id = 3")
    copies = "SELECT array_agg(pii ORDER BY id) FROM audit"
    assert db.one(copies) == [n.to_bytes(4) for n in (1, 2, 3)]
    project.run("rejects", "keep", "--yes")
    project.to(5)
    kept = db.one("DELETE FROM player WHERE id = 4 RETURNING pii_aegis")
    assert db.one("SELECT pii_aegis FROM audit WHERE id = 4") == kept
