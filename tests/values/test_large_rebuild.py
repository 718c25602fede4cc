"""A rebuild takes any value within the size limit, and says why it leaves a larger one."""

import pytest

from aegis_migrate.database.connection import Database
from aegis_migrate.keys.keyring import Keyring
from support.ledger import PASSPHRASE
from support.project import create_player, legacy_plaintext

MB = 1024 * 1024


@pytest.mark.soak
def test_a_stored_value_past_the_limit_blocks_a_rebuild_until_it_is_written_anew(project):
    db = project.db
    create_player(db, 3)
    project.to(5)
    with Database(db.dsn) as connection:
        key = Keyring([db.server.root_key]).refresh(connection).newest("pii")
    large = key.sealer(1).seal(b"x" * 130 * MB)
    db.conn.execute("UPDATE player SET pii_aegis = %b WHERE id = 2", [large])
    assert db.one("SELECT length(p.pii_plain) FROM player p WHERE id = 2") == 130 * MB
    project.run("verify")

    assert "Write those rows anew" in project.run("rollback", "--yes", expect=3).text
    listed = project.run("rejects", expect=None).text
    assert "larger than the 128 MB limit" in listed
    assert "id = '2'" in listed
    db.conn.execute("UPDATE player SET pii_aegis = aegis_encrypt('short', 'pii') WHERE id = 2")
    project.run("rollback", "--yes")
    assert legacy_plaintext(db, 2) == "short"


@pytest.mark.soak
def test_a_value_within_the_limit_is_rebuilt_though_its_storage_doubles_it(project):
    db = project.db
    create_player(db, 3)
    db.conn.execute("ALTER TABLE player ALTER pii TYPE text USING encode(pii, 'hex')")
    project.write({"legacy.storage": "hex"}).to(5)
    update = "UPDATE player SET pii_aegis = aegis_encrypt(repeat('x', %s), 'pii') WHERE id = 2"
    db.conn.execute(update, [65 * MB])
    project.run("rollback", "--yes")
    length = "SELECT length(pgp_sym_decrypt(decode(pii, 'hex'), %s)) FROM player WHERE id = 2"
    assert db.one(length, [PASSPHRASE]) == 65 * MB
