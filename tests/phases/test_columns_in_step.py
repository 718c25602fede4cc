"""What the application's writes and reads meet in each phase."""

import psycopg
import pytest

from support import wait_until
from support.ledger import PASSPHRASE
from support.project import legacy_plaintext, new_plaintext, write_legacy, write_past_trigger

SEALED = "aegis_encrypt('other', 'pii')"


@pytest.mark.parametrize("reached", ["forward", "by rollback"])
def test_in_phase_1_the_new_column_stays_empty_and_no_write_vanishes(player, reached):
    db = player.db
    if reached == "by rollback":
        player.to(3)
        player.back_to(1)
    player.to(1)
    db.conn.execute(
        f"UPDATE player SET note = 'saved', pii = pii, pii_aegis = {SEALED} WHERE id < 3"
    )
    db.conn.execute(f"INSERT INTO player SELECT 99, note, pii, {SEALED} FROM player WHERE id = 1")
    assert db.one("SELECT count(pii_aegis) FROM player") == 0
    assert db.one("SELECT count(*) FROM player WHERE note = 'saved'") == 3
    for lone in (
        f"UPDATE player SET pii_aegis = {SEALED} WHERE id = 1",
        "UPDATE player SET pii_aegis = NULL WHERE id = 1",
        f"INSERT INTO player (id, pii_aegis) VALUES (100, {SEALED})",
        f"UPDATE player SET pii = pii; UPDATE player SET pii_aegis = {SEALED} WHERE id = 1",
    ):
        with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
            db.conn.execute(lone)
    assert db.one("SELECT p.pii_plain FROM player p WHERE id = 1") == "secret 1"


def test_a_change_made_by_an_earlier_trigger_is_followed(player):
    db = player.db
    player.to(3)
    db.conn.execute(
        f"""CREATE FUNCTION encrypt_note() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN NEW.pii := pgp_sym_encrypt(NEW.note, '{PASSPHRASE}'); RETURN NEW; END $$;
        CREATE TRIGGER zz_encrypt BEFORE UPDATE ON player
        FOR EACH ROW EXECUTE FUNCTION encrypt_note()"""
    )
    db.conn.execute("UPDATE player SET note = 'from the note' WHERE id = 1")
    assert new_plaintext(db, 1) == "from the note"


@pytest.mark.slow
def test_our_trigger_fires_for_a_bulk_loader_too_also_after_a_rebuild(player):
    db = player.db
    player.to(5)
    player.back_to(4)
    db.conn.execute("SET session_replication_role = replica")
    write_legacy(db.conn, 1, "loaded")
    assert new_plaintext(db, 1) == "loaded"


def test_a_value_that_the_trigger_cannot_convert_is_written_and_shuts_the_gate(player):
    db = player.db
    player.to(3)
    db.conn.execute(
        "UPDATE player SET pii = pgp_sym_encrypt('x', 'another passphrase') WHERE id = 1"
    )
    assert len(db.one("SELECT pii_aegis FROM player WHERE id = 1")) == 21  # the marker
    assert player.refusal("flip") == {"converted"}
    write_legacy(db.conn, 1, "mended")
    player.run("flip")


def test_the_flip_moves_prepared_statements_and_views_and_the_reader_is_inlined(player):
    db = player.db
    player.to(3)
    db.conn.execute("CREATE VIEW people AS SELECT id, p.pii_plain AS pii FROM player p")
    db.conn.execute("PREPARE one AS SELECT pii FROM people WHERE id = 1")
    write_past_trigger(db, f"pii_aegis = {SEALED} WHERE id = 1")  # tells the two sides apart
    assert db.one("EXECUTE one") == "secret 1"
    player.run("flip")
    assert db.one("EXECUTE one") == "other"
    plan = str(db.conn.execute("EXPLAIN (VERBOSE) SELECT pii FROM people").fetchall())
    assert "aegis_decrypt" in plan
    assert "pii_plain" not in plan
    player.back_to(3)
    assert db.one("EXECUTE one") == "secret 1"


def old_snapshot(db):
    conn = db.connect()
    conn.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    return conn


@pytest.mark.slow
def test_a_snapshot_older_than_the_back_fill_reads_on_and_keeps_the_column_closed(player):
    player.write(lock_wait="1s").to(2)
    reading = old_snapshot(player.db)
    assert f"pid {reading.info.backend_pid}" in player.run("backfill", expect=3).text
    assert player.status()["new_column"] == "closed"
    row = reading.execute("SELECT pii_aegis, p.pii_plain FROM player p WHERE id = 1").fetchone()
    assert row == (None, "secret 1")
    reading.execute("COMMIT")
    player.to(4)
    idle = old_snapshot(player.db)
    assert f"pid {idle.info.backend_pid}" in player.run("drop", "--yes", expect=3).text
    idle.execute("COMMIT")
    player.run("drop", "--yes")


@pytest.mark.slow
def test_in_a_rebuild_a_stale_empty_legacy_value_erases_nothing(player):
    db = player.db
    player.to(5)
    player.run("pause")
    rollback = player.start("rollback", "--yes")
    wait_until(lambda: db.one("SELECT activity FROM aegis_migrate.migrations") == "rebuild")
    holder = old_snapshot(db)
    loaded = db.conn.execute("SELECT pii_dropping, pii_aegis FROM player WHERE id = 1").fetchone()
    assert loaded[0] is None
    player.run("resume")
    wait_until(lambda: db.one("SELECT count(pii_dropping) FROM player") == 50)
    db.conn.execute("UPDATE player SET pii_dropping = %s, pii_aegis = %s WHERE id = 1", loaded)
    wait_until(lambda: db.one("SELECT notes -> 'verified' <> 'null' FROM aegis_migrate.migrations"))
    assert player.status()["phase"] == 5  # it waits for the snapshot that saw the column empty
    holder.execute("COMMIT")
    rollback.finish()
    assert new_plaintext(db, 1) == legacy_plaintext(db, 1) == "secret 1"
    assert player.status()["phase"] == 4


@pytest.mark.slow
def test_drop_gives_a_rebuild_up(player):
    player.to(5)
    player.run("pause")
    rollback = player.start("rollback", "--yes")
    wait_until(
        lambda: player.db.one("SELECT count(*) FROM aegis_migrate.runs WHERE job = 'rebuild'")
    )
    player.run("drop", "--yes")
    assert "moved forward" in rollback.finish(expect=1).text
    assert player.db.one("SELECT p.pii_plain FROM player p WHERE id = 1") == "secret 1"
    assert "pii_dropping" not in player.schema()


@pytest.mark.slow
def test_not_null_the_comment_and_column_grants_move_and_come_back(player):
    db, role = player.db, player.db.create_role()
    db.conn.execute(
        f"""ALTER TABLE player ALTER pii SET NOT NULL; COMMENT ON COLUMN player.pii IS 'it''s PII';
        GRANT SELECT (pii), UPDATE (pii) ON player TO {role}"""
    )

    def attributes(column):
        return db.conn.execute(
            """SELECT attnotnull, col_description(attrelid, attnum),
                has_column_privilege(%s, attrelid, attnum, 'UPDATE')
            FROM pg_attribute WHERE attrelid = 'player'::regclass AND attname = %s""",
            (role, column),
        ).fetchone()

    before = player.schema()
    player.to(3)
    db.conn.execute(f"INSERT INTO player (id, pii_aegis) VALUES (99, {SEALED})")
    player.to(5)
    assert attributes("pii_aegis") == (True, "it's PII", True)
    player.back_to(4)
    assert attributes("pii") == (True, "it's PII", True)
    assert attributes("pii_aegis") == (False, None, True)
    player.back_to(0)
    assert player.schema() == before
