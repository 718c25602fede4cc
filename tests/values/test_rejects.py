"""Rows that will not convert are listed, hold the flip, and are retried or kept."""

import re

import psycopg
import pytest

from schemas.helpers import BLOCKED, assert_says, column, decrypted, encrypted, rejected, rows
from support.ledger import PASSPHRASE
from support.project import create_player

WRONG_KEY = "Wrong key or corrupt data"
NOT_ENCRYPTED = "not encrypted, or not in this form and storage"


def test_mixed_columns_and_tables_are_listed_retried_kept_and_restored(project):
    db = project.db
    create_player(db, 20)
    create_player(db, 20, table="staff")
    db.conn.execute(f"""
        ALTER TABLE player ADD card text;
        UPDATE player SET card = {encrypted("'card ' || id")};
        UPDATE player SET pii = NULL WHERE id IN (1, 3);
        UPDATE player SET card = NULL WHERE id IN (2, 3);
        UPDATE player SET pii = {encrypted("'secret ' || id", "older")} WHERE id IN (4, 5);
        UPDATE player SET pii = substr(pii, 1, 40) WHERE id = 6;
        UPDATE player SET card = 'in the clear: é\\' WHERE id IN (1, 5);
        UPDATE player SET card = '' WHERE id = 7;
        UPDATE staff SET pii = '' WHERE id = 8;
        UPDATE staff SET pii = '\\x00ff' WHERE id = 9""")
    others = [{"column": "card", "key": "card"}, {"table": "staff", "legacy.unencrypted": "blank"}]
    accept = ["write-back-clear", "write-back-secret"]
    project.write({}, *others, accept=accept)
    project.to(2)
    assert_says(project.run("rejects"), "No row is rejected")
    assert_says(project.run("rejects", "keep", "--yes", expect=BLOCKED), "needs phase 3")
    project.run("backfill")
    lasting = {
        ("public.player.pii", "id = '6'"): WRONG_KEY,
        ("public.player.card", "id = '1'"): NOT_ENCRYPTED,
        ("public.player.card", "id = '5'"): NOT_ENCRYPTED,
        ("public.player.card", "id = '7'"): "blank, not encrypted",
        ("public.staff.pii", "id = '9'"): NOT_ENCRYPTED,
    }
    older = {("public.player.pii", f"id = '{n}'"): WRONG_KEY for n in (4, 5)}
    assert rejected(project) == lasting | older
    listing = project.run("rejects", "--limit", 2)
    assert_says(listing, "7 values were not converted (2 are listed)", "rejects retry")
    assert project.refusal("flip") == {"converted"}

    (project.folder / "older").write_text("older\n")
    both = {"legacy.secret": [{"env": "PII_PASSPHRASE"}, {"file": "older"}]}
    project.write(both, *others, accept=accept)
    assert_says(project.run("rejects", "retry", expect=BLOCKED), "still rejected")
    assert rejected(project) == lasting

    def stored():
        return [
            db.one(f"SELECT {name.split('.')[2]} FROM {name.split('.')[1]} WHERE {row}")
            for name, row in lasting
        ]

    before = stored()
    assert_says(project.run("rejects", "keep", stdin="n\n", expect=1), "Keep 5 values")
    assert rejected(project) == lasting
    project.run("rejects", "keep", stdin="y\n")
    project.to(5)
    with pytest.raises(psycopg.errors.ExternalRoutineInvocationException):
        db.one("SELECT p.pii_plain FROM player p WHERE id = 6")
    assert db.one("SELECT s.pii_plain FROM staff s WHERE id = 8") == ""
    assert "in the clear" not in project.dump("--data-only")

    project.back_to(4)
    assert stored() == before
    assert rows(db, f"SELECT id, {decrypted('pii')} FROM player WHERE id <> 6 ORDER BY id") == [
        (n, None if n in (1, 3) else f"secret {n}") for n in range(1, 21) if n != 6
    ]
    cards = f"SELECT {decrypted('card::bytea')} FROM player WHERE id IN (2, 3, 4, 6) ORDER BY id"
    assert column(db, cards) == [None, None, "card 4", "card 6"]


def test_a_value_forged_to_look_kept_is_not_restored_in_the_clear(project):
    db = project.db
    create_player(db, 5)
    project.to(5)
    db.conn.execute("UPDATE player SET pii_aegis = '\\x00' || pii_aegis WHERE id = 2")
    assert_says(project.run("rollback", "--yes", expect=BLOCKED), "1 row could not be rebuilt")
    assert rejected(project) == {
        ("public.player.pii", "id = '2'"): "marked as kept, but not by `rejects keep`"
    }
    assert db.one("SELECT pii_dropping FROM player WHERE id = 2") is None
    db.conn.execute("UPDATE player SET pii_aegis = substr(pii_aegis, 2) WHERE id = 2")
    project.back_to(4)
    assert db.one(f"SELECT {decrypted('pii')} FROM player WHERE id = 2") == "secret 2"


def test_no_digest_of_a_stray_plaintext_outlives_the_way_back(project):
    db = project.db
    create_player(db, 5)
    db.conn.execute("UPDATE player SET pii = '123-45-6789' WHERE id = 2")
    digest = db.one("SELECT encode(sha256('123-45-6789'), 'hex')")
    project.to(2)
    project.run("backfill")
    project.run("rejects", "keep", "--yes")
    project.to(5)
    assert digest in project.dump()
    project.run("keys", "forget-legacy", "--yes")
    assert digest not in project.dump()


def test_a_kept_value_converts_once_its_passphrase_turns_up(project):
    db = project.db
    create_player(db, 5)
    db.conn.execute(f"UPDATE player SET pii = {encrypted('$$found$$', 'lost')} WHERE id = 2")
    project.to(2)
    project.run("backfill")
    project.run("rejects", "keep", "--yes")
    project.env["LOST"] = "lost"
    both = {"legacy.secret": [{"env": "PII_PASSPHRASE"}, {"env": "LOST"}]}
    project.write(both, accept=["write-back-secret"])
    assert_says(project.run("flip", expect=BLOCKED), "id = '2': kept unreadable, but it opens now")
    project.run("verify", "--repair", "--yes")
    assert db.one("SELECT aegis_decrypt(pii_aegis, 'pii') FROM player WHERE id = 2") == "found"


@pytest.mark.slow
def test_values_past_the_limits_are_rejected_and_stop_no_other_row(project):
    db = project.db
    create_player(db, 6)
    huge = "repeat(repeat('x', 1024), 129 * 1024)"
    bomb = encrypted(huge, options="compress-algo=1, compress-level=1")
    slowest = f"pgp_sym_encrypt('secret 4', '{PASSPHRASE}', 's2k-count=65011712')"
    db.conn.execute(f"""
        ALTER TABLE player ALTER pii SET COMPRESSION lz4;
        UPDATE player SET pii = {bomb} WHERE id = 2;
        UPDATE player SET pii = convert_to({huge}, 'UTF8') WHERE id = 3;
        UPDATE player SET pii = {slowest} WHERE id = 4""")
    assert_says(project.run("add-columns"), "1 decompresses to more than the 128 MB limit")
    project.to(2)
    project.run("backfill")
    assert rejected(project) == {
        ("public.player.pii", "id = '2'"): "decompresses to more than the 128 MB limit",
        ("public.player.pii", "id = '3'"): "larger than the 128 MB limit",
    }
    converted = "SELECT aegis_decrypt(pii_aegis, 'pii') FROM player WHERE id NOT IN (2, 3)"
    assert sorted(column(db, converted)) == [f"secret {id}" for id in (1, 4, 5, 6)]


def test_no_secret_reaches_the_log_when_pgcrypto_does_the_work(project):
    db = project.db
    passphrase, plaintext, stray = "a-passphrase-to-hide", "a-plaintext-to-hide", "a-stray-to-hide"
    project.env["PII_PASSPHRASE"] = passphrase
    value = encrypted(f"'{plaintext}'", passphrase, "cipher-algo=3des")
    db.conn.execute(f"""
        CREATE TABLE player AS SELECT n AS id, {value} AS pii FROM generate_series(1, 5) n;
        INSERT INTO player VALUES (6, '{stray}');
        ALTER DATABASE {db.name} SET log_min_duration_statement = 0;
        ALTER DATABASE {db.name} SET log_statement = 'all';
        ALTER DATABASE {db.name} SET log_parameter_max_length_on_error = -1""")
    start = db.server.log_path.stat().st_size
    commands = [
        "run --to 2 --yes",
        "backfill",
        "rejects keep --yes",
        "run --to 5 --yes",
        "rollback --yes",
    ]
    said = "".join(project.run(*command.split()).text for command in commands)
    log = db.server.log_path.read_bytes()[start:].decode(errors="replace")
    assert "pgp_sym_decrypt(" in log
    assert "pgp_sym_encrypt(" in log
    ours = project.dump("--schema=aegis", "--schema=aegis_migrate")
    for secret in (passphrase.encode(), plaintext.encode(), stray.encode(), db.server.root_key):
        for spelling in (secret.decode("latin-1"), secret.hex()):
            assert spelling not in log + said + ours


def test_a_row_that_a_trigger_cannot_read_is_freed_by_the_printed_sql(project):
    db = project.db
    create_player(db, 9)
    db.conn.execute(f"""UPDATE player SET pii = {encrypted("'x'", "lost")} WHERE id = 1""")
    project.to(2)
    project.run("backfill")
    db.conn.execute("""CREATE TABLE log (was text);
        CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO public.log VALUES (pii_plain(OLD)); RETURN NULL; END';
        CREATE TRIGGER "Audit" AFTER UPDATE ON player FOR EACH ROW EXECUTE FUNCTION audit()""")
    assert "trigger-reads" not in project.findings()
    said = project.run("rejects").text
    assert_says(project.run("rejects", "keep", "--yes"), '"Audit" reads public.player.pii')
    assert "trigger-reads" in project.findings()

    project.to(5)
    overwrite = "UPDATE player SET pii_aegis = aegis_encrypt('anew', 'pii') WHERE id = 1;"
    with pytest.raises(psycopg.errors.ExternalRoutineInvocationException):
        db.conn.execute(overwrite)
    disable, enable = re.findall("ALTER TABLE .*?;", said)
    db.conn.execute(f"BEGIN; {disable} {overwrite} {enable} COMMIT")
    db.conn.execute(overwrite)
    assert column(db, "SELECT was FROM log") == ["anew"]


def test_an_unread_secret_is_named_and_a_row_that_was_not_tried_is_kept(project):
    db = project.db
    create_player(db, 9)
    lose = f"""UPDATE player SET pii = {encrypted("'x'", "lost")} WHERE id = %s"""
    db.conn.execute(lose, [1])
    project.to(2)
    project.run("backfill")
    project.write({"legacy.secret": [{"env": "PII_PASSPHRASE"}, {"env": "NOT_EXPORTED"}]})
    assert_says(project.run("rejects", "retry", expect=BLOCKED), "NOT_EXPORTED", "only the stored")
    db.conn.execute(lose, [2])
    assert_says(project.run("rejects", "keep", "--yes"), "No row is rejected any more")
    project.run("flip", "--yes")


def test_no_verdict_overlooks_a_reject_or_a_kept_value(project):
    def blockers():
        report = project.run("plan", "--json", expect=None).json
        return [each["name"] for each in report["findings"] if each["blocks"]]

    create_player(project.db, 9)
    damage = "UPDATE player SET pii = 'damaged' WHERE id = %s"
    project.to(2)
    project.db.conn.execute(damage, [1])
    project.run("backfill")
    assert blockers() == ["rejects"]
    project.db.conn.execute("UPDATE player SET pii = NULL WHERE id = 1")
    assert blockers() == []

    project.to(4)
    project.db.conn.execute(damage, [2])
    assert project.run("backfill").out.endswith("Next: aegis-migrate rejects\n")
    assert blockers() == ["rejects"]
    project.run("rejects", "keep", "--yes")
    project.to(5)
    assert_says(project.run("verify"), "apart from those that `rejects keep` sealed")
