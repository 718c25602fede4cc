"""The user's constraints, triggers, views and SQL around the column."""

import psycopg
import pytest

from schemas.helpers import (
    BLOCKED,
    assert_says,
    column,
    decrypted,
    encrypted,
    follow_remedies,
    rejected,
)
from support import wait_until
from support.project import create_player

EXPECTED = [f"secret {n}" for n in range(1, 51)]


def finish_and_rebuild(project):
    project.to(5)
    assert column(project.db, "SELECT p.pii_plain FROM player p ORDER BY id") == EXPECTED
    project.back_to(4)
    assert column(project.db, f"SELECT {decrypted('pii')} FROM player ORDER BY id") == EXPECTED


@pytest.mark.slow
def test_a_worker_passes_a_foreign_keys_lock_despite_a_unique_generated_column(project):
    db = project.db
    create_player(db)
    db.conn.execute("""
        ALTER TABLE player ADD code bigint GENERATED ALWAYS AS (id * 2) STORED UNIQUE;
        CREATE TABLE bet (player_id bigint REFERENCES player)""")
    project.to(2)
    app = db.connect()
    with app.transaction():
        app.execute("INSERT INTO bet VALUES (25)")
        backfill = project.start("backfill")
        # A worker that waited for row 25 would write none of its batch.
        wait_until(lambda: db.one("SELECT count(pii_aegis) >= 49 FROM player"), "the other rows")
    backfill.finish()
    finish_and_rebuild(project)


@pytest.mark.slow
def test_a_row_that_breaks_a_not_valid_check_is_the_only_reject(project):
    db = project.db
    create_player(db)
    db.conn.execute("""
        UPDATE player SET note = 'private remark' WHERE id IN (7, 31);
        ALTER TABLE player ADD CONSTRAINT short_note CHECK (length(note) < 9) NOT VALID""")
    assert "not-valid-check" in project.findings()
    project.to(2)
    project.run("backfill", expect=BLOCKED)
    listed = rejected(project)
    assert {row for _, row in listed} == {"id = '7'", "id = '31'"}
    assert all('violates check constraint "short_note"' in cause for cause in listed.values())
    assert db.one("SELECT count(pii_aegis) FROM player") == 48
    assert "private remark" not in db.server.log_path.read_text(errors="replace")
    assert project.status()["new_column"] == "closed"
    db.conn.execute("UPDATE player SET note = 'note' WHERE id IN (7, 31)")
    project.run("backfill")
    finish_and_rebuild(project)


def test_triggers_and_rules_that_would_fire_are_refused_for_the_back_fill_only(project):
    db = project.db
    create_player(db)
    db.conn.execute("""
        CREATE TABLE audit (what text);
        CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            /* Never log NEW.pii. */ INSERT INTO public.audit VALUES (TG_NAME); RETURN NEW; END $$;
        CREATE TRIGGER ordinary BEFORE UPDATE ON player FOR EACH ROW EXECUTE FUNCTION audit();
        CREATE TRIGGER always AFTER UPDATE ON player FOR EACH ROW EXECUTE FUNCTION audit();
        CREATE TRIGGER replica AFTER UPDATE ON player EXECUTE FUNCTION audit();
        CREATE TRIGGER "über" BEFORE INSERT ON player FOR EACH ROW EXECUTE FUNCTION audit();
        CREATE RULE noted AS ON UPDATE TO player DO ALSO INSERT INTO audit VALUES ('rule');
        ALTER TABLE player ENABLE ALWAYS TRIGGER always, ENABLE REPLICA TRIGGER replica,
            ENABLE ALWAYS RULE noted""")
    refusal = project.run("add-columns", expect=BLOCKED)
    assert_says(
        refusal,
        "The trigger always on player is marked ALWAYS",
        "The trigger replica on player is marked REPLICA",
        "The rule noted on player is marked ALWAYS",
        'The trigger "über" on public.player fires after ours',
        'accept = ["user-triggers:',
    )
    follow_remedies(db, refusal.text)
    db.conn.execute('ALTER TRIGGER "über" ON player RENAME TO ueber')
    project.to(3)
    db.conn.execute("ALTER TABLE player ENABLE ALWAYS TRIGGER always")
    project.to(5)
    assert project.refusal("rollback", "--yes") == {"user-triggers"}
    assert column(db, "SELECT what FROM audit") == []


DEPENDENTS = {
    "view report": ("CREATE VIEW report AS SELECT * FROM player", "DROP VIEW report"),
    "policy mine on public.player": (
        "CREATE POLICY mine ON player USING (pii IS NOT NULL)",
        "DROP POLICY mine ON player",
    ),
    "function public.atomic()": (
        "CREATE FUNCTION atomic() RETURNS bytea RETURN (SELECT pii FROM player LIMIT 1)",
        "DROP FUNCTION atomic",
    ),
    "table constraint card_pii_fkey on public.card": (
        "ALTER TABLE player ADD UNIQUE (pii);"
        " CREATE TABLE card (pii bytea REFERENCES player (pii))",
        "DROP TABLE card; ALTER TABLE player DROP CONSTRAINT player_pii_key",
    ),
    "index public.by_length": (
        "CREATE INDEX by_length ON player (id) WHERE length(pii) > 0",
        "DROP INDEX by_length",
    ),
    "table constraint long_enough on public.player": (
        "ALTER TABLE player ADD CONSTRAINT long_enough CHECK (length(pii) > 9)",
        "ALTER TABLE player DROP CONSTRAINT long_enough",
    ),
    "generated column public.player.size": (
        "ALTER TABLE player ADD size int GENERATED ALWAYS AS (length(pii)) STORED",
        "ALTER TABLE player DROP size",
    ),
    "trigger on_change on public.player": (
        """CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
        CREATE TRIGGER on_change AFTER UPDATE OF pii ON player EXECUTE FUNCTION nothing()""",
        "DROP FUNCTION nothing CASCADE",
    ),
    "trigger checked runs checked()": (
        """CREATE FUNCTION checked() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM new.PII; RETURN NEW; END';
        CREATE TRIGGER checked BEFORE INSERT ON player FOR EACH ROW EXECUTE FUNCTION checked()""",
        "DROP FUNCTION checked CASCADE",
    ),
}


def test_what_depends_on_the_column_is_announced_at_once_and_blocks_only_the_drop(project):
    db = project.db
    create_player(db)
    for create, _ in DEPENDENTS.values():
        db.conn.execute(create)
    named = [f"The {name}" for name in DEPENDENTS]
    assert_says(project.to(4), "Will block `drop`", *named)
    before = project.schema()
    assert_says(project.run("drop", "--yes", expect=BLOCKED), "never cascades", *named)
    assert project.schema() == before
    for _, remove in DEPENDENTS.values():
        db.conn.execute(remove)
    finish_and_rebuild(project)


def test_sql_that_ran_once_is_only_mentioned_and_cannot_fill_the_new_column(project):
    db = project.db
    db.track_statements()
    db.conn.execute("""
        CREATE TABLE player (id int PRIMARY KEY, pii bytea, photo bytea);
        CREATE FUNCTION peek() RETURNS bytea LANGUAGE sql AS 'SELECT pii FROM player';
        CREATE FUNCTION harmless() RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM player'""")
    statements = [
        f"INSERT INTO player VALUES (1, {encrypted('$$one$$')}, 'photo')",
        "SELECT * FROM player",
    ]
    for statement in statements:
        db.conn.execute(statement)
    ids = column(
        db,
        "SELECT queryid FROM pg_stat_statements s JOIN pg_database d ON d.oid = s.dbid WHERE"
        " datname = current_database() AND query ~ '^(INSERT INTO player|SELECT . FROM player)'",
    )
    assert len(ids) == 2
    result = project.run("plan", "--json")
    found = {each["name"]: each["message"] for each in result.json["findings"]}
    project.to(4)
    positional, star = found["positional-seed"], found["select-star-seen"]
    assert all(str(each) in positional + star for each in ids)
    assert "function peek()" in found["legacy-users"]
    assert "harmless" not in result.text
    db.conn.execute("DROP FUNCTION peek")
    project.to(5)
    with pytest.raises(psycopg.errors.ExternalRoutineInvocationException):  # the guard's
        db.conn.execute(
            "INSERT INTO player VALUES (2, NULL, 'a photo, shifted into the new column...')"
        )


def test_what_no_tool_can_prevent_is_said_in_the_plan(project):
    create_player(project.db)
    said = " ".join(project.run("plan").text.split())
    for words in (
        "fails a prepared SELECT *",
        "can fail a REPEATABLE READ",
        "Change-data-capture sees every row once more",
        "stays in the heap until a rewrite, and in WAL",
    ):
        assert words in said
