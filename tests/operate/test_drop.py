"""Rehearsing the drop, overriding a gate, and the history that an auditor reads."""

import hashlib

import psycopg
import pytest

from support.ledger import PASSPHRASE
from support.project import create_player


def test_a_rehearsal_shows_a_forgotten_reader_and_rolls_back_without_a_rebuild(project):
    db = project.db
    create_player(db)
    project.write(soak="1h").to(4)
    before = project.schema()
    assert "RENAME COLUMN" in project.run("drop", "--rehearse", "--dry-run").out
    project.run("drop", "--rehearse", stdin="n\n", expect=1)
    assert project.schema() == before

    project.run("drop", "--rehearse", "--yes")
    project.run("drop", "--rehearse")
    assert project.status()["activity"] == "rehearsal"
    with pytest.raises(psycopg.errors.UndefinedColumn):
        db.one("SELECT pii FROM player")
    db.conn.execute("UPDATE player SET pii_aegis = aegis_encrypt('meanwhile', 'pii') WHERE id = 1")
    assert db.one("SELECT p.pii_plain FROM player p WHERE id = 1") == "meanwhile"

    versions = "SELECT array_agg(xmin::text ORDER BY id) FROM player"
    untouched = db.one(versions)
    project.run("rollback", "--yes")
    assert (project.schema(), db.one(versions)) == (before, untouched)
    old_read = "SELECT pgp_sym_decrypt(pii, %s) FROM player WHERE id = 1"
    assert db.one(old_read, (PASSPHRASE,)) == "meanwhile"


def test_an_override_needs_a_reason_and_the_history_keeps_everything(project):
    create_player(project.db)
    assert "Nothing has been done" in project.run("history").out
    project.write(soak="1h").to(4)
    project.run("drop", "--rehearse", "--yes")
    drop = ("drop", "--yes", "--override")
    assert project.refusal("drop", "--yes") == {"soak"}
    assert "needs a reason" in project.run(*drop, "soak", "--reason", " ", expect=2).err
    project.run(*drop, "converted", "--reason", "no time", expect=2)
    project.run(*drop, "quiet", "--reason", "another gate", expect=3)
    project.run(*drop, "soak", "--reason", "Zoë's change 12")
    assert project.status()["phase"] == 5

    entries = project.run("history", "--json").json
    (override,) = [entry["details"] for entry in entries if entry["event"] == "override"]
    assert (override["gate"], override["reason"]) == ("soak", "Zoë's change 12")
    by_event = {entry["event"]: entry for entry in entries}
    assert by_event["verify"]["details"].items() >= {"clean": True, "rows": 50}.items()
    digest = hashlib.sha256(project.playbook.read_bytes()).hexdigest()
    assert {(e["playbook_sha256"], e["role"]) for e in entries} == {(digest, "postgres")}

    project.db.conn.execute("DROP TABLE player CASCADE")
    text = project.run("history", "--sql").out
    assert "DROP COLUMN" in text and "Zoë's change 12" in text and PASSPHRASE not in text
    for rewrite in ("DELETE FROM {}", "TRUNCATE {}", "UPDATE {} SET event = ''"):
        with pytest.raises(psycopg.Error, match="append-only"):
            project.db.conn.execute(rewrite.format("aegis_migrate.history"))
