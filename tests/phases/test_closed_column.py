"""The new column opens when it is whole, and a NULL in it then means NULL."""

import psycopg
import pytest
from psycopg import errors

from aegis_migrate.migration import filling, verification
from support.ledger import PASSPHRASE
from support.project import legacy_plaintext, new_plaintext, write_legacy

WRITE = "UPDATE player SET pii_aegis = aegis_encrypt('new', 'pii') WHERE id = 1"
FOREIGN = "pgp_sym_encrypt('foreign', 'another passphrase', 's2k-count=1024')"


def is_open(project):
    """By the state and by the trigger, which must agree."""
    try:
        with project.db.conn.transaction(force_rollback=True):
            project.db.conn.execute("UPDATE player SET pii_aegis = pii_aegis WHERE id = 2")
        found = "open"
    except errors.ObjectNotInPrerequisiteState:
        found = "closed"
    assert project.status()["new_column"] == found
    return found == "open"


def test_it_opens_with_the_back_fill_and_closes_behind_the_gate_new_writes(player):
    player.write(quiet="1h")
    for phase in (1, 2, 3):
        player.to(phase)
        assert is_open(player) == (phase == 3)
    player.db.conn.execute(WRITE)
    assert player.refusal("rollback", "--yes") == {"new-writes"}
    assert is_open(player)
    player.write().back_to(2)
    assert not is_open(player)
    player.to(3)
    assert is_open(player)
    assert legacy_plaintext(player.db, 1) == "new"
    player.back_to(0)
    assert player.db.one("SELECT count(*) FROM pg_class WHERE relname ~ '_writes_'") == 0


@pytest.mark.parametrize("phase", [1, 2])
def test_a_model_that_saves_every_column_keeps_it_closed(player, phase):
    player.write(quiet="1h").to(phase)
    player.db.conn.execute("UPDATE player SET pii = pii, pii_aegis = pii_aegis WHERE id = 1")
    assert player.refusal("run", "--yes") == {"saves-both"}
    assert not is_open(player)
    assert [gate["name"] for gate in player.status()["gates"] if not gate["open"]] == ["saves-both"]
    player.write(quiet="0s").to(3)
    assert is_open(player)


@pytest.mark.slow
def test_a_column_that_someone_else_opened_is_closed_again_by_a_repair(player):
    player.to(2)
    flag = player.db.one("SELECT oid::regclass::text FROM pg_class WHERE relname ~ '_closed$'")
    player.db.conn.execute(f"DROP SEQUENCE {flag}")
    player.run("backfill", expect=3)
    player.run("doctor", "--repair")
    assert not is_open(player)


def test_a_reject_is_marked_before_the_column_opens_and_is_tried_again(player):
    db = player.db
    player.write({"lookup": "exact"}).to(2)
    db.conn.execute(f"UPDATE player SET pii = {FOREIGN} WHERE id IN (1, 3)")
    assert db.one("SELECT count(pii_aegis) FROM player") == 0
    player.write({"lookup": "exact"}, accept=["unreadable-sample"]).run("backfill")
    assert db.one("SELECT count(DISTINCT pii_aegis) FROM player WHERE length(pii_aegis) = 21") == 2
    assert player.run("rejects", "--json", expect=None).json["total"] == 2
    assert player.refusal("flip") == {"converted"}

    db.conn.execute("UPDATE player SET pii_aegis = coalesce(pii_aegis, aegis_encrypt('-', 'pii'))")
    player.env["OTHER"] = "another passphrase"
    secrets = [{"env": "PII_PASSPHRASE"}, {"env": "OTHER"}]
    player.write(
        {"lookup": "exact", "legacy.secret": secrets},
        accept=["write-back-secret", "unreadable-sample"],
    ).run("backfill")
    assert new_plaintext(db, 1) == "foreign"
    player.run("flip")


def test_a_value_that_fails_after_the_last_sweep_is_marked_too(player, monkeypatch):
    def fill_and_write(session):
        back_fill(session)
        player.db.conn.execute(f"UPDATE player SET pii = {FOREIGN} WHERE id = 1")

    back_fill = filling.back_fill
    monkeypatch.setattr(filling, "back_fill", fill_and_write)
    player.to(2)
    player.run("backfill")
    assert player.db.one("SELECT length(pii_aegis) FROM player WHERE id = 1") == 21


@pytest.mark.slow
def test_the_back_fill_waits_for_a_transaction_that_left_a_null(player):
    player.write(lock_wait="1s").to(2)
    with psycopg.connect(player.db.dsn) as slow:
        slow.execute(f"INSERT INTO player VALUES (0, '', {FOREIGN})")
        assert player.run("backfill", expect=None).code
        assert player.db.one("SELECT count(pii_aegis) FROM player") == 0
    player.write(accept=["unreadable-sample"]).run("backfill")
    assert player.db.one("SELECT length(pii_aegis) FROM player WHERE id = 0") == 21


def test_a_row_that_cannot_even_be_marked_keeps_it_closed(player):
    player.db.conn.execute("ALTER TABLE player ADD CHECK (id <> 1 OR note = 'ok') NOT VALID")
    player.to(2)
    assert "aegis-migrate rejects" in player.run("backfill", expect=3).text
    assert not is_open(player)
    assert player.run("rejects", "--json", expect=None).json["total"] == 1
    player.db.conn.execute("UPDATE player SET note = 'ok' WHERE id = 1")
    player.run("backfill")
    assert is_open(player)
    assert new_plaintext(player.db, 1) == "secret 1"


def test_the_reader_and_the_matcher_fall_back_on_a_marker_through_the_index(player):
    db = player.db
    player.write({"lookup": "exact"}).to(4)
    with db.conn.transaction():
        db.conn.execute("SET LOCAL pg_aegis.key_file = ''")
        write_legacy(db.conn, 1, "with no key")
    assert db.one("SELECT length(pii_aegis) FROM player WHERE id = 1") == 21
    assert db.one("SELECT p.pii_plain FROM player p WHERE id = 1") == "with no key"
    search = "SELECT array_agg(id ORDER BY id) FROM player p WHERE pii_is(p, 'with no key')"
    db.conn.execute("SET enable_seqscan = off")
    assert db.one(search) == [1]
    assert "Seq Scan" not in str(db.conn.execute(f"EXPLAIN {search}").fetchall())
    assert db.one(search.replace("pii_is", "NOT pii_is")) == list(range(2, 51))
    assert player.refusal("drop", "--yes") == {"converted"}
    player.run("backfill")
    assert new_plaintext(db, 1) == "with no key"


@pytest.mark.parametrize("mode", ["trigger", "application"])
def test_under_unique_no_write_is_left_without_a_tag(player, mode):
    player.write({"lookup": "exact", "unique": True}, dual_write=mode).to(4)
    value = FOREIGN if mode == "trigger" else f"pgp_sym_encrypt('secret 2', '{PASSPHRASE}')"
    for write in (
        "UPDATE player SET pii = {} WHERE id = 1",
        "INSERT INTO player VALUES (0, '', {})",
    ):
        with pytest.raises(psycopg.Error, match="is unique"):
            player.db.conn.execute(write.format(value))
    player.db.conn.execute("UPDATE player SET pii = NULL WHERE id = 1")


@pytest.mark.slow
def test_a_default_serves_both_versions_until_the_drop(player):
    db = player.db
    default = f"pgp_sym_encrypt('none', '{PASSPHRASE}')"
    db.conn.execute(f"CREATE FUNCTION nothing() RETURNS bytea RETURN {default}")
    db.conn.execute("ALTER TABLE player ALTER pii SET DEFAULT nothing()")
    insert = "INSERT INTO player (id, pii_aegis) VALUES (%s, aegis_encrypt(%s, 'pii'))"
    for phase in (1, 2):
        player.to(phase)
        db.conn.execute("INSERT INTO player (id) VALUES (%s)", [100 + phase])
        with pytest.raises(errors.ObjectNotInPrerequisiteState):
            db.conn.execute(insert, [200, "new"])
    player.to(4)
    db.conn.execute(insert, [103, "new"])
    db.conn.execute(insert, [104, None])
    expected = ["none", "none", "new", None]
    assert [legacy_plaintext(db, id) for id in range(101, 105)] == expected

    assert player.refusal("drop", "--yes") == {"column-default"}
    db.conn.execute("ALTER TABLE player ALTER pii DROP DEFAULT; DROP FUNCTION nothing")
    player.to(5)
    db.conn.execute("INSERT INTO player (id) VALUES (105)")
    assert [new_plaintext(db, id) for id in range(101, 106)] == [*expected, None]


@pytest.mark.parametrize(
    ("phase", "command"), [(4, ["drop", "--yes"]), (5, ["rollback", "--to", 4, "--yes"])]
)
def test_a_default_of_the_users_on_the_new_column_blocks(player, phase, command):
    player.to(phase)
    player.db.conn.execute(
        "ALTER TABLE player ALTER pii_aegis SET DEFAULT aegis_encrypt('', 'pii')"
    )
    remedy = "ALTER TABLE public.player ALTER pii_aegis DROP DEFAULT;"
    assert remedy in player.run(*command, expect=3).text
    player.db.conn.execute(remedy)
    player.run(*command)


def test_under_unique_a_write_without_a_tag_during_the_checks_stops_the_flip(player, monkeypatch):
    def check_and_write(session):
        require_clean(session)
        write_legacy(player.db.conn, 1, "secret 2")

    player.write({"lookup": "exact", "unique": True}, dual_write="application").to(3)
    require_clean = verification.require_clean
    monkeypatch.setattr(verification, "require_clean", check_and_write)
    assert player.refusal("flip") == {"quiet"}
    assert player.status()["phase"] == 3
