"""No plaintext past 128 MB is sealed, and one that is stored already still opens."""

import pytest

from aegis_migrate.ciphers import envelope
from aegis_migrate.errors import UsageError
from extension.helpers import Pair, notices, refusal

LIMIT = 128 * 1024 * 1024
TOO_LARGE = "54000: the value is larger than the 128 MB limit"


def test_nothing_seals_a_value_past_the_limit(db, keys):
    pair, warnings = Pair(keys), notices(db.conn)
    db.conn.execute(
        """CREATE TABLE large (value text COMPRESSION lz4, bytes bytea COMPRESSION lz4);
           INSERT INTO large SELECT v, textsend(v) FROM repeat(repeat('x', 1024), 129 * 1024) v"""
    )
    for statement in [
        "SELECT aegis_encrypt(value, 'pii') FROM large",
        "SELECT aegis_encrypt_aad_bytea(bytes, 'pii', '') FROM large",
        "SELECT aegis_encrypt(value, sha256(''), NULL) FROM large",
        "UPDATE t SET sealed = bytes FROM large",
    ]:
        assert refusal(db.conn, statement).startswith(TOO_LARGE), statement
    assert pair.read(1) == ("old", "old")

    written = db.one("UPDATE t SET legacy = bytes FROM large WHERE id = 1 RETURNING length(sealed)")
    assert written == envelope.MARKER_LEN
    assert "larger than the 128 MB limit" in warnings[0]

    key = envelope.SealingKey(1, envelope.FORMATS[1], bytes(16))
    with pytest.raises(UsageError, match="larger than the 128 MB limit"):
        key.seal(bytes(LIMIT + 1))


@pytest.mark.soak
def test_the_limit_is_exact_and_a_longer_stored_value_opens(db, keys):
    key = keys.add()
    sealed = "SELECT length(aegis_encrypt(repeat('x', %s), 'pii'))"
    assert db.one(sealed, [LIMIT]) > LIMIT
    assert refusal(db.conn, sealed, [LIMIT + 1]).startswith(TOO_LARGE)
    stored = key.seal(bytes(LIMIT + 1))
    assert db.one("SELECT length(aegis_decrypt_bytea(%b, 'pii'))", [stored]) == LIMIT + 1
    assert len(envelope.SealingKey(key.id, envelope.FORMATS[1], key.secret).open(stored)) > LIMIT
