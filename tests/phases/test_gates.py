"""What refuses a flip, a drop or a rollback, and how each gate opens again."""

import pytest

from aegis_migrate.engine import rejects
from aegis_migrate.sandbox.server import free_port
from support import wait_until
from support.ledger import PASSPHRASE
from support.project import create_player, new_plaintext, write_legacy, write_past_trigger

CHECKS = "SELECT count(*) FROM pg_constraint WHERE conname ~ '^aegis_.*_(complete|format)$'"


def test_verify_names_each_bad_row_shuts_the_gate_and_repairs(player):
    db = player.db
    player.to(3)
    write_past_trigger(db, "pii_aegis = aegis_encrypt('not the same', 'pii') WHERE id = 4")
    write_past_trigger(
        db, "pii_aegis = set_byte(pii_aegis, 30, get_byte(pii_aegis, 30) # 1) WHERE id = 5"
    )
    write_past_trigger(db, "pii = NULL WHERE id = 6")
    write_past_trigger(db, "pii_aegis = NULL WHERE id = 7")
    result = player.run("verify", "--json", expect=3)
    assert [row["row"] for row in result.json["failed"]] == [f"id = '{n}'" for n in (4, 5, 6, 7)]
    assert len(result.json["causes"]) == 4
    assert "secret 4" not in result.text
    assert "not the same" not in result.text
    player.run("backfill")
    assert player.refusal("flip") == {"verify"}
    repair = player.run("verify", "--repair", "--json", expect=3)
    assert (repair.json["repaired"], new_plaintext(db, 6)) == (2, "secret 6")
    assert "To erase it, set the new column to NULL" in " ".join(repair.err.split())
    db.conn.execute("UPDATE player SET pii_aegis = NULL WHERE id = 6")
    player.run("verify")
    assert [new_plaintext(db, n) for n in (4, 5, 6)] == ["secret 4", "secret 5", None]
    assert "A clean verify stands" in player.run("flip").text


@pytest.mark.slow
def test_a_repair_keeps_the_only_readable_copy(player):
    player.to(3)
    write_past_trigger(player.db, "pii = substr(pii, 1, 40) WHERE id = 4")
    assert "legacy value does not open" in player.run("verify", "--repair", expect=3).text
    assert new_plaintext(player.db, 4) == "secret 4"


@pytest.mark.slow
def test_verify_finds_a_bad_row_that_moves_to_a_page_it_has_read(project):
    db = project.db
    create_player(db, 2000)
    project.to(3)
    write_past_trigger(db, "pii_aegis = aegis_encrypt('wrong', 'pii') WHERE id = 2000")
    project.run("pause")
    verify = project.start("verify")
    wait_until(lambda: db.one("SELECT count(*) FROM aegis_migrate.chunks"))
    # Too long for any page that verify has queued, so the new version lies beyond them all.
    db.conn.execute("ALTER TABLE player ALTER note SET STORAGE PLAIN")
    db.conn.execute("UPDATE player SET note = repeat('x', 7900) WHERE id = 2000")
    page = db.one("SELECT (ctid::text::point)[0] FROM player WHERE id = 2000")
    db.conn.execute("DELETE FROM aegis_migrate.chunks WHERE end_page > %s", (page,))
    project.run("resume")
    assert "id = '2000'" in verify.finish(expect=3).text


def test_a_trigger_that_was_off_for_a_moment_voids_the_verify(player):
    db = player.db
    player.to(4)
    db.conn.execute('ALTER TABLE player DISABLE TRIGGER "~aegis_pii"')
    write_legacy(db.conn, 1, "unseen")
    db.conn.execute('ALTER TABLE player ENABLE ALWAYS TRIGGER "~aegis_pii"')
    assert "id = '1'" in player.run("drop", "--yes", expect=3).text


def test_drop_waits_for_the_soak_and_for_quiet(player):
    player.write(soak="1h", quiet="1h").to(4)
    write_legacy(player.db.conn, 1, "from the old version")
    text = player.run("drop", "--yes", expect=3).text
    assert "`soak` is shut" in text
    assert "`quiet` is shut" in text
    player.write(soak="0s", quiet="1h").run("drop", "--yes", expect=3)
    assert "Not checked" in player.write().run("drop", "--yes").text


def test_drop_sees_a_reader_of_the_legacy_column_in_pg_stat_statements(player):
    db = player.db
    db.track_statements()
    read = "SELECT pgp_sym_decrypt(pii, %s) FROM player WHERE id = 1"
    db.one(read, (PASSPHRASE,))
    player.to(4)
    player.back_to(3)
    player.to(4)
    db.one("SELECT p.pii_plain AS pii FROM player p")
    assert {"name": "readers", "open": True}.items() <= player.status()["gates"][-1].items()
    db.one(read, (PASSPHRASE,))
    assert "queryid" in player.run("drop", "--yes", expect=3).text
    player.write(quiet="1h").run("drop", "--yes", expect=3)
    player.write().run("drop", "--yes")


@pytest.mark.slow
def test_no_rollback_closes_the_column_while_the_new_version_writes(player):
    player.write(quiet="1h").to(5)
    player.back_to(4)
    player.db.conn.execute("UPDATE player SET pii_aegis = aegis_encrypt('new', 'pii') WHERE id = 1")
    assert player.refusal("rollback", "--to", 0, "--yes") == {"new-writes"}
    assert player.status()["phase"] == 4  # refused before the first step
    player.back_to(3)


def test_no_rollback_takes_a_users_index_or_view_along(player):
    db = player.db
    player.to(2)
    db.conn.execute("CREATE INDEX theirs ON player (pii_aegis)")
    assert "theirs" in player.run("rollback", "--yes", expect=3).text
    db.conn.execute("DROP INDEX theirs; CREATE VIEW people AS SELECT p.pii_plain FROM player p")
    assert "people" in player.run("rollback", "--to", 0, "--yes", expect=3).text
    player.back_to(1)


@pytest.mark.slow
def test_a_failed_proof_takes_its_check_off_the_table(player):
    db = player.db
    player.to(4)
    holder = db.connect()
    holder.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    drop = player.start("drop", "--yes")
    assert any("Waiting for transactions" in line for line in drop.stderr)
    assert db.one(CHECKS) == 0
    write_past_trigger(db, "pii_aegis = NULL WHERE id = 1")  # after the sweep has passed it
    holder.execute("COMMIT")
    assert drop.wait() == 3
    assert db.one(CHECKS) == 0
    db.conn.execute("UPDATE player SET note = 'the unfilled row can be updated' WHERE id = 1")
    assert player.status()["phase"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True])
def test_an_interrupted_drop_is_withdrawn_or_can_be(player, killed):
    db = player.db
    player.to(4)
    # Holds the validation up, at a moment when the CHECK is on the table.
    db.conn.execute(
        """CREATE FUNCTION stall() RETURNS event_trigger LANGUAGE plpgsql AS $$
        BEGIN
            PERFORM pg_advisory_xact_lock(7) WHERE current_query() LIKE 'ALTER%VALIDATE%';
        END $$;
        CREATE EVENT TRIGGER stall ON ddl_command_start EXECUTE FUNCTION stall();
        SELECT pg_advisory_lock(7)"""
    )
    drop = player.start("drop", "--yes")
    wait_until(lambda: db.one("SELECT true FROM pg_locks WHERE objid = 7 AND NOT granted"))
    assert db.one(CHECKS) == 2
    if killed:
        drop.kill_group()
        db.conn.execute("SELECT pg_advisory_unlock(7)")
        player.run("rollback", "--yes")
    else:
        drop.terminate()
        drop.finish(expect=1)
    assert db.one(CHECKS) == 0
    assert player.status()["phase"] == 4


@pytest.mark.slow
def test_a_rollback_from_phase_5_keeps_the_column_open_if_the_new_version_still_writes(player):
    db = player.db
    player.write(quiet="1h").to(5)
    player.run("pause")
    rollback = player.start("rollback", "--to", 0, "--yes")
    wait_until(lambda: db.one("SELECT activity FROM aegis_migrate.migrations") == "rebuild")
    db.conn.execute("UPDATE player SET pii_aegis = aegis_encrypt('new', 'pii') WHERE id = 1")
    player.run("resume")
    assert "`new-writes` is shut" in rollback.finish(expect=3).text
    assert player.status()["phase"] == 3


def test_a_repair_asks_first_once_the_new_column_is_in_use(player):
    player.to(4)
    write_past_trigger(player.db, "pii_aegis = aegis_encrypt('newer', 'pii') WHERE id = 4")
    player.run("verify", "--repair", stdin="n\n", expect=1)
    assert new_plaintext(player.db, 4) == "newer"
    player.run("verify", "--repair", "--yes")
    assert new_plaintext(player.db, 4) == "secret 4"


def test_a_verify_whose_run_another_replaced_does_not_pass(player, monkeypatch):
    player.to(2)
    player.run("backfill")
    write_past_trigger(player.db, "pii_aegis = aegis_encrypt('wrong', 'pii') WHERE id = 4")
    differences = rejects.differences

    def after_another_operator(*args):
        monkeypatch.setattr(rejects, "differences", differences)
        player.db.conn.execute("DELETE FROM aegis_migrate.runs WHERE job = 'verify'")
        return differences(*args)

    monkeypatch.setattr(rejects, "differences", after_another_operator)
    assert "id = '4': the two plaintexts differ" in player.run("flip", expect=3).text


def test_a_new_partition_is_verified_alone(project):
    db = project.db
    create_player(db, table="first")
    db.conn.execute(
        """CREATE TABLE player (LIKE first) PARTITION BY RANGE (id);
        ALTER TABLE player ATTACH PARTITION first FOR VALUES FROM (0) TO (100)"""
    )
    project.to(4)
    db.conn.execute(
        """CREATE TABLE second PARTITION OF player FOR VALUES FROM (100) TO (200);
        INSERT INTO player SELECT id + 100, note, pii FROM first WHERE id <= 3"""
    )
    project.run("drop", "--yes")
    entries = project.run("history", "--json").json
    assert [e["details"]["rows"] for e in entries if e["event"] == "verify"] == [50, 3]


def test_a_rebuild_does_not_wait_for_a_replica_that_is_down(player):
    player.to(5)
    player.write(replicas=[f"host=127.0.0.1 port={free_port()}"])
    assert "does not answer" in player.back_to(4).text
