"""With bypass = "owner", a plain owner's workers pass triggers and forced row security."""

import re
from pathlib import Path

import psycopg
import pytest

from aegis_migrate.migration import proof
from schemas.helpers import BLOCKED, assert_says, column, encrypted, printed_sql
from schemas.owned import PLAYER, ROWS, Owned
from support import wait_until

UNTIDY = """
    CREATE TABLE player (id int, tenant int, updated_at timestamptz, pii bytea,
        twice int GENERATED ALWAYS AS (id * 2) STORED) PARTITION BY LIST (tenant);
    CREATE TABLE "Part 0" PARTITION OF player FOR VALUES IN (0);
    CREATE TABLE rest PARTITION OF player DEFAULT PARTITION BY LIST (tenant);
    CREATE TABLE part_1 PARTITION OF rest FOR VALUES IN (1);
    CREATE TABLE part_2 PARTITION OF rest DEFAULT;
    CREATE TABLE ledger (id int, pii bytea);
    CREATE TABLE ledger_2020 () INHERITS (ledger);
    {rows};
    CREATE TABLE audit (fired text);
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO public.audit VALUES (TG_NAME); RETURN NEW; END';

    CREATE TRIGGER "it's FOR EACH ROW $body$" BEFORE UPDATE ON player FOR EACH ROW
        WHEN (NEW.id > 0 AND NEW.id::text <> ') EXECUTE FUNCTION x(' OR OLD.tenant IS NULL)
        EXECUTE FUNCTION audit('hunter2', ' FOR EACH ROW WHEN (', E'back\\\\slash');
    CREATE TRIGGER mixed AFTER UPDATE ON player FOR EACH ROW
        WHEN (NEW.id > 0 AND NEW.tenant >= 0) EXECUTE FUNCTION audit();
    ALTER TABLE player ENABLE ALWAYS TRIGGER mixed;
    ALTER TABLE part_1 DISABLE TRIGGER mixed;
    ALTER TABLE part_2 ENABLE REPLICA TRIGGER mixed;
    COMMENT ON TRIGGER mixed ON player IS 'on the parent';
    CREATE CONSTRAINT TRIGGER later AFTER UPDATE ON player DEFERRABLE INITIALLY DEFERRED
        FOR EACH ROW WHEN (true) EXECUTE FUNCTION audit();
    ALTER TABLE part_1 DISABLE TRIGGER later;
    ALTER TRIGGER later ON player DEPENDS ON EXTENSION pgcrypto;
    COMMENT ON TRIGGER later ON part_2 IS 'on a clone';
    COMMENT ON CONSTRAINT later ON player IS 'it''s a constraint';
    ALTER TRIGGER later ON player RENAME TO "keeps its constraint's name";
    CREATE TRIGGER of_generated AFTER UPDATE OF twice ON player
        FOR EACH ROW EXECUTE FUNCTION audit();
    CREATE TRIGGER of_tenant AFTER UPDATE OF tenant ON player FOR EACH ROW EXECUTE FUNCTION audit();
    CREATE TRIGGER whole AFTER UPDATE ON "Part 0" REFERENCING OLD TABLE a NEW TABLE b
        FOR EACH STATEMENT EXECUTE FUNCTION audit();
    CREATE TRIGGER parents BEFORE UPDATE ON ledger EXECUTE FUNCTION audit();
    CREATE TRIGGER childs AFTER UPDATE ON ledger_2020 FOR EACH ROW EXECUTE FUNCTION audit();

    ALTER TABLE player ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    ALTER TABLE part_1 ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    ALTER TABLE ledger_2020 ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY some_rows ON part_1 USING (id > 30);
    CREATE POLICY no_deletes ON part_1 AS RESTRICTIVE FOR DELETE USING (false)"""


@pytest.mark.parametrize("mode", ["application", pytest.param("trigger", marks=pytest.mark.slow)])
def test_every_command_passes_and_puts_everything_back(project, monkeypatch, mode):
    monkeypatch.setattr(proof, "APPLICATION_GRACE_SECONDS", 0.1)
    it = Owned(project, dual_write=mode)
    db = it.db
    db.conn.execute("""SET session_replication_role = replica;
        UPDATE player SET pii = 'damaged' WHERE id = 7""")
    it.write(accept=["unreadable-sample"])
    schema = project.schema()

    unsampled = it.run("plan", "--json").json
    assert "not-sampled" in [each["name"] for each in unsampled["findings"]]
    assert not db.one("SELECT to_regnamespace('aegis_migrate')")
    assert it.run("plan", "--bypass", "--json").json["estimates"]["tables"][0]["rows"] == ROWS
    it.run("run", "--to", 3, "--yes", expect=None)
    assert it.filled() == (ROWS if mode == "trigger" else ROWS - 1)  # a marker is not NULL
    assert it.run("rejects", "--json").json["total"] == 1
    it.run("rejects", "keep", "--yes")
    db.conn.execute("""BEGIN; SET LOCAL aegis_migrate.worker = on;
        UPDATE player SET pii_aegis = (SELECT pii_aegis FROM player WHERE id = 2) WHERE id = 1;
        COMMIT""")
    assert_says(it.run("verify", expect=BLOCKED), "id = '1'")
    it.run("verify", "--repair", "--yes")
    it.run("run", "--to", 5, "--yes")
    it.run("rollback", "--to", 0, "--yes")
    assert project.schema() == schema
    assert db.one("SELECT count(*) FROM player WHERE updated_at = '2020-01-01'") == ROWS
    assert db.one("SELECT count(pii) FROM player") == ROWS


@pytest.mark.slow
def test_lookups_and_the_keys_commands_see_every_row(project):
    it = Owned(project, dual_write="trigger")
    it.db.conn.execute(f"""SET session_replication_role = replica;
        UPDATE player SET pii = {encrypted("'secret 1'")} WHERE id = 2""")
    it.write({"lookup": "exact", "unique": True})
    assert_says(it.run("run", "--to", 3, "--yes"), "id = '1'", "id = '2'")
    it.db.conn.execute("DELETE FROM player WHERE id = 2")
    it.run("run", "--to", 5, "--yes")
    it.run("keys", "rotate", "pii")
    assert_says(it.run("keys", "retire", "pii", 1, expect=BLOCKED), f"{ROWS - 1} values")
    it.run("keys", "reencrypt", "pii")
    it.run("keys", "retire", "pii", 1)
    it.run("reclaim", "--vacuum-full", "--yes")
    it.run("trial", expect=None)
    plaintexts = column(it.db, "SELECT aegis_decrypt(pii_aegis, 'pii') FROM player ORDER BY id")
    assert plaintexts == [f"secret {n}" for n in range(1, ROWS + 1) if n != 2]


def test_every_kind_of_trigger_is_passed_and_put_back(project):
    numbers = f"{encrypted('n::text')} FROM generate_series(1, {ROWS}) n"
    filling = f"""INSERT INTO player (id, tenant, pii) SELECT n, n % 3, {numbers};
        INSERT INTO ledger SELECT n, {numbers}; INSERT INTO ledger_2020 SELECT n, {numbers}"""
    it = Owned(project, UNTIDY.replace("{rows}", filling))
    it.write({}, {"table": "public.ledger"})
    it.run("run", "--to", 3, "--yes")
    assert it.filled() == ROWS
    assert it.db.one("SELECT count(pii_aegis) FROM ledger") == 2 * ROWS
    history = project.run("history", "--json").text
    assert "of_generated" in history and "of_tenant" not in history and "hunter2" not in history


@pytest.mark.slow
def test_nobody_else_gets_past_and_a_kill_leaves_what_can_be_put_back(project, make_db):
    it = Owned(project)
    db, owner = it.db, it.owner
    app, member = db.create_role("app"), db.create_role("member")
    db.conn.execute(f"GRANT {owner} TO {member}")
    it.conn.execute(f"""
        CREATE VIEW players AS SELECT id, tenant FROM player;
        CREATE FUNCTION bump() RETURNS void LANGUAGE sql SECURITY DEFINER
            AS 'UPDATE player SET id = id WHERE id < 3';
        CREATE TABLE tenant (id int PRIMARY KEY, alias int UNIQUE);
        INSERT INTO tenant VALUES (1, 1);
        ALTER TABLE player ADD alias int REFERENCES tenant (alias) ON UPDATE CASCADE;
        GRANT ALL ON player, players, tenant TO {app};
        SET app.tenant = 1; UPDATE player SET alias = 1 WHERE id = 1""")
    it.fired()
    it.start_slow_backfill().kill_group()
    assert it.definitions() != it.before

    pretend = "SET aegis_migrate.worker = on; SET aegis_migrate.sees_all_rows = on"
    for role, setup in [
        (app, pretend),
        (member, pretend),
        (member, f"{pretend}; SET ROLE {owner}"),
        (owner, ""),
    ]:
        conn = db.connect(role)
        conn.execute(f"SET app.tenant = 1; {setup}")
        for source in ("player", "players"):
            assert conn.execute(f"SELECT count(*) FROM {source}").fetchone() == (ROWS // 3,)
        for write in (
            "UPDATE player SET id = id WHERE id < 3",
            "UPDATE players SET id = id WHERE id < 3",
            "SELECT bump()",
            "UPDATE tenant SET alias = alias + 1",
        ):
            conn.execute(write)
            assert it.fired() == ["audit"], (role, write)
    conn.execute("SET enable_seqscan = off")
    assert "by_tenant" in str(conn.execute("EXPLAIN SELECT FROM player").fetchall())

    assert len(project.status()["bypass"]) == 3
    assert_says(project.run("status"), "the trigger audit on public.player")
    assert_says(project.run("doctor"), "the policy aegis_migrate_bypass_", "doctor --repair")

    # A dump restores, and is put back by what it holds itself.
    restored = make_db()
    restored.conn.execute(project.dump("--inserts"))
    project.run("doctor", "--repair", "--dsn", restored.dsn)
    it.db, original = restored, it.db
    restored.conn.execute("RESET search_path")
    assert it.definitions() == it.before
    it.db = original

    it.conn.execute("""ALTER TRIGGER audit ON player RENAME TO renamed;
        CREATE OR REPLACE TRIGGER touch BEFORE UPDATE ON player FOR EACH ROW WHEN (NEW.id > 5)
            EXECUTE FUNCTION touch()""")
    project.write(dual_write="application").run("rollback", "--yes")
    newer = [
        (text.replace("TRIGGER audit", "TRIGGER renamed"),)
        if "touch" not in text
        else (text.replace("ROW EXECUTE", "ROW WHEN ((new.id > 5)) EXECUTE"),)
        for (text,) in it.before
    ]
    assert it.definitions() == newer
    assert project.status()["bypass"] == []


@pytest.mark.slow
def test_changes_during_the_backfill_are_followed_by_two_hosts_with_their_own_roles(project):
    it = Owned(project)
    member = it.db.create_role("member")
    it.db.conn.execute(f"GRANT {it.owner} TO {member}")
    first = it.start_slow_backfill()
    second = project.start("backfill", "--dsn", it.db.dsn_as(member))
    wait_until(lambda: len(project.status()["workers"]) == 2, "both hosts")
    opened = it.definitions()
    project.run("rejects")
    assert it.definitions() == opened

    # As a framework's migration would: it knows nothing of our test in the old trigger.
    it.conn.execute("""DROP TRIGGER audit ON player;
        CREATE TRIGGER audit AFTER INSERT OR UPDATE OR DELETE ON player
            FOR EACH ROW EXECUTE FUNCTION audit()""")
    for name in column(it.db, "SELECT polname FROM pg_policy WHERE polname <> 'own'"):
        it.conn.execute(f"DROP POLICY {name} ON player")
    filled = it.filled()
    wait_until(lambda: it.filled() > filled + 1, "the workers to go on")
    project.run("throttle", 0)
    assert "was changed meanwhile" in first.finish().text + second.finish().text
    assert it.filled() == ROWS
    it.run("verify")


def test_what_it_cannot_pass_is_refused_with_a_remedy_that_works(project):
    it = Owned(project)
    db = it.db
    plain = project.write(dual_write="application").run("plan", expect=BLOCKED).text
    assert plain.count('bypass = "owner"') >= 2 and "BYPASSRLS" in plain

    it.conn.execute("""CREATE POLICY narrow ON player AS RESTRICTIVE USING (id > 5);
        CREATE RULE noted AS ON UPDATE TO player DO ALSO INSERT INTO audit VALUES ('rule')""")
    db.conn.execute("""ALTER FUNCTION touch OWNER TO CURRENT_USER;
        REVOKE EXECUTE ON FUNCTION touch FROM PUBLIC""")
    it.write()
    it.before = it.definitions()
    refusal = it.run("add-columns", expect=BLOCKED)
    assert_says(refusal, "narrow on public.player is restrictive", "rule noted", "trigger touch")
    for statement in printed_sql(refusal.text):
        if statement.startswith("ALTER TABLE"):
            it.conn.execute(statement)
    db.conn.execute(f"GRANT EXECUTE ON FUNCTION public.touch() TO {it.owner};")
    it.conn.execute("ALTER TABLE player NO FORCE ROW LEVEL SECURITY")
    it.before = it.definitions()
    it.run("run", "--to", 3, "--yes")

    # A restrictive policy that comes later fails the reads. It never hides rows from them.
    it.conn.execute("ALTER TABLE player FORCE ROW LEVEL SECURITY")
    assert project.refusal("rejects") == {"row-security"}
    with pytest.raises(psycopg.errors.UndefinedObject, match="tenant"):
        it.conn.execute("SELECT FROM player")


@pytest.mark.slow
@pytest.mark.parametrize("remedy", ["ALTER ROLE", "ALTER TABLE"])
def test_either_remedy_for_a_restrictive_policy_works_as_printed(project, remedy):
    it = Owned(project, f"{PLAYER}; CREATE POLICY narrow ON player AS RESTRICTIVE USING (id > 5)")
    (statement,) = re.findall(f"{remedy} .*?;", it.run("add-columns", expect=BLOCKED).text)
    (it.conn if remedy == "ALTER TABLE" else it.db.conn).execute(statement)
    it.before = it.definitions()
    it.run("run", "--to", 3, "--yes")
    assert it.filled() == ROWS


def test_the_page_shows_what_is_changed(project):
    it = Owned(project)
    it.start_slow_backfill().kill_group()
    opened, policy = it.definitions(), project.status()["bypass"][-1]["name"]
    page = (Path(__file__).parents[2] / "docs" / "owner-bypass.md").read_text()
    shown = "".join(re.findall(r"(?s)```sql\n(.*?)```", page)).replace("owner", it.owner)
    it.conn.execute(f"DROP TRIGGER touch ON player; DROP POLICY {policy} ON player")
    it.conn.execute(re.sub(r"aegis_migrate_bypass_\w+", policy, shown))
    assert it.definitions() == opened
