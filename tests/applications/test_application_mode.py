"""All five phases and their rollbacks, as a plain owner, on a server without the extension."""

import pytest

from aegis_migrate.integrations import Client, Flags
from aegis_migrate.migration import proof
from support import wait_until
from support.ledger import PASSPHRASE, Ledger
from support.ledger_styles import ByFlags, OldStyle
from support.project import create_player, write_legacy


@pytest.fixture
def client(hosted):
    with Client.from_playbook(hosted.playbook, hosted.db.dsn) as client:
        yield client


def test_the_ledger_through_five_phases_and_every_rollback(hosted, client):
    assert not hosted.db.one("SELECT rolsuper FROM pg_roles WHERE rolname = current_user")
    assert not hosted.db.one("SELECT true FROM pg_available_extensions WHERE name = 'pg_aegis'")
    ledger = Ledger(hosted.db.dsn, styles={"new": ByFlags(client, OldStyle(PASSPHRASE))}, pace=0.02)
    ledger.create(300, cheap=True)
    hosted.write(dual_write="application", backfill={"batch_rows": 50})
    before = hosted.schema()

    def step(*command, phase, may_lack="pii_aegis", flags=None):
        hosted.run(*command)
        assert hosted.status()["phase"] == phase
        if flags:
            wait_until(lambda: client.flags() == Flags(*flags), "the client to see the flags")
        ledger.wait_for_traffic(36)
        ledger.check(may_lack=may_lack)

    with ledger:
        ledger.deploy("both")
        step("add-columns", phase=1)
        step("dual-write", phase=2, flags=("legacy", "both"))
        assert hosted.db.one("SELECT count(pii_aegis) FROM player")
        step("rollback", "--yes", phase=1, flags=("legacy", "legacy"))
        assert hosted.db.one("SELECT count(pii_aegis) FROM player") == 0
        step("rollback", "--yes", phase=0)
        assert hosted.schema() == before
        step("run", "--to", 2, "--yes", phase=2, flags=("legacy", "both"))
        ledger.deploy("new")
        step("backfill", phase=3, may_lack=None)
        step("rollback", "--yes", phase=2)
        step("backfill", phase=3, may_lack=None)
        step("flip", phase=4, may_lack=None, flags=("aegis", "both"))
        ledger.deploy("both")  # a forgotten old version: its rows are read from the legacy column
        ledger.wait_for_traffic(60)
        ledger.deploy("new")
        step("rollback", "--yes", phase=3)
        step("backfill", phase=3, may_lack=None)
        step("flip", phase=4, may_lack=None)
        step("drop", "--yes", phase=5, may_lack=None, flags=("aegis", "aegis"))
        step("verify", phase=5, may_lack=None)
        step("rollback", "--yes", phase=4, may_lack=None, flags=("aegis", "both"))
        ledger.deploy("old")
        step("rollback", "--to", 0, "--yes", phase=0)
    assert hosted.schema() == before


def write_both(db, client, id, plaintext):
    db.conn.execute(
        "UPDATE player SET pii = pgp_sym_encrypt(%s, %s), pii_aegis = %s WHERE id = %s",
        (plaintext, PASSPHRASE, client.encrypt(plaintext, "pii"), id),
    )


def gates(project):
    return {gate["name"]: gate for gate in project.status()["gates"]}


@pytest.mark.slow
def test_the_gates_show_what_the_application_writes(hosted, client):
    db = hosted.db
    create_player(db, 5)
    hosted.write(dual_write="application", quiet="1h").to(2)
    assert not gates(hosted)["both-columns"]["open"]
    write_both(db, client, 1, "both")
    found = gates(hosted)
    assert "wrote both columns" in found["both-columns"]["detail"]
    assert found["both-columns"]["open"] and found["quiet"]["open"]
    assert hosted.refusal("rollback", "--yes") == {"new-writes"}

    hosted.run("backfill")
    write_legacy(db.conn, 2, "alone")
    found = gates(hosted)
    assert not found["both-columns"]["open"] and not found["quiet"]["open"]
    assert hosted.refusal("flip") == {"converted"}
    hosted.run("backfill")

    # The trigger can't see that two fresh values disagree.
    db.conn.execute(
        "UPDATE player SET pii = pgp_sym_encrypt('one', %s), pii_aegis = %s WHERE id = 3",
        (PASSPHRASE, client.encrypt("another", "pii")),
    )
    hosted.run("flip", expect=3)
    hosted.run("verify", "--repair", "--yes")
    assert client.decrypt(db.one("SELECT pii_aegis FROM player WHERE id = 3"), "pii") == "one"
    hosted.run("flip")
    assert hosted.refusal("drop", "--yes") == {"quiet"}


@pytest.mark.slow
def test_drop_waits_for_an_application_that_ignores_the_flag(hosted, client, monkeypatch):
    monkeypatch.setattr(proof, "APPLICATION_GRACE_SECONDS", 0.4)
    db = hosted.db
    create_player(db, 5)
    db.conn.execute("ALTER TABLE player ALTER COLUMN pii SET NOT NULL")
    hosted.to(4)
    hosted.write(dual_write="application", lock_wait="1s")
    # A clock in the future stands for an application that writes both columns at every moment.
    clock = db.one("SELECT sequencename FROM pg_sequences WHERE sequencename ~ '^legacy_writes'")
    set_clock = (
        f"SELECT setval('aegis_migrate.{clock}', (extract(epoch FROM now()) + %s)::int8 * 1000)"
    )
    db.conn.execute(set_clock, (3600,))
    assert "still writes the legacy column" in hosted.run("drop", "--yes", expect=3).text

    # Half-way, both ways to write work, though the legacy column was NOT NULL.
    assert client.flags() == Flags("aegis", "aegis")
    write_both(db, client, 1, "both")
    insert = "INSERT INTO player (id, pii_aegis) VALUES (9, %s)"
    db.conn.execute(insert, (client.encrypt("new alone", "pii"),))
    db.conn.execute(set_clock, (-3600,))
    hosted.write(dual_write="application").run("rollback", "--yes")
    assert hosted.status()["phase"] == 4
    rebuilt = db.one("SELECT pgp_sym_decrypt(pii, %s) FROM player WHERE id = 9", (PASSPHRASE,))
    assert rebuilt == "new alone"
