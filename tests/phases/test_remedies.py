"""Refusals whose remedy is followed to the letter, and a playbook whose version changes mid-way."""

import re

import psycopg
import pytest

from support.ledger import PASSPHRASE


@pytest.mark.slow
def test_a_view_on_the_reader_can_be_moved_back_after_the_drop(player):
    db = player.db
    player.to(2)
    db.conn.execute("CREATE VIEW names AS SELECT id, p.pii_plain AS pii FROM player p")
    player.to(5)
    refusal = player.run("rollback", "--to", 0, "--yes", expect=3).text
    player.run(*re.search("First run `aegis-migrate (.*?)`", refusal)[1].split(), "--yes")
    db.conn.execute(
        "CREATE OR REPLACE VIEW names AS"
        f" SELECT id, pgp_sym_decrypt(pii, '{PASSPHRASE}') AS pii FROM player"
    )
    player.back_to(0)
    assert db.one("SELECT pii FROM names WHERE id = 7") == "secret 7"


@pytest.mark.slow
@pytest.mark.parametrize("use", ["p.pii_aegis::text", "p.pii_plain", "public.pii_plain(p.*)"])
def test_a_rollback_names_the_function_that_it_would_break(player, use):
    db = player.db
    player.to(2)
    create = """CREATE OR REPLACE FUNCTION name_of(int) RETURNS text LANGUAGE plpgsql
        AS $$ BEGIN RETURN (SELECT {} FROM player p WHERE id = $1); END $$"""
    db.conn.execute(create.format(use))
    assert "name_of(integer)" in player.run("rollback", "--to", 0, "--yes", expect=3).text
    assert player.status()["phase"] == 2
    db.conn.execute(create.format(f"pgp_sym_decrypt(pii, '{PASSPHRASE}')"))
    player.back_to(0)
    assert db.one("SELECT name_of(7)") == "secret 7"


def test_application_mode_fails_what_it_cannot_carry_out(player):
    db = player.db
    player.write(dual_write="application").to(2)
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
        db.conn.execute("UPDATE player SET pii_aegis = NULL WHERE id = 1")
    db.conn.execute(
        """CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN NEW.pii := 'changed'; RETURN NEW; END $$;
        CREATE TRIGGER touch BEFORE UPDATE ON player FOR EACH ROW EXECUTE FUNCTION touch()"""
    )
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
        db.conn.execute("UPDATE player SET pii_aegis = 'sealed' WHERE id = 1")


def test_a_role_that_does_not_write_the_table_cannot_hold_a_gate_shut(player):
    db = player.db
    player.write(dual_write="application", quiet="1h").to(2)
    sequences = "FROM pg_sequences WHERE sequencename ~ '^legacy_writes_'"
    clock = db.one(f"SELECT sequencename {sequences}")
    db.connect(db.create_role()).execute(
        f"""SELECT aegis_migrate.note_write('{clock}');
        CREATE TEMP TABLE mine (pii bytea, pii_aegis bytea);
        CREATE TRIGGER ours BEFORE INSERT ON mine FOR EACH ROW
        EXECUTE FUNCTION aegis_migrate.watch_{clock.split("_")[-1]}();
        INSERT INTO mine VALUES ('x', NULL)"""
    )
    assert db.one(f"SELECT last_value {sequences}") is None
    db.conn.execute(f"GRANT INSERT ON player TO {(writer := db.create_role())}")
    db.connect(writer).execute("INSERT INTO player VALUES (99, '', 'x')")
    assert db.one(f"SELECT last_value {sequences}")
