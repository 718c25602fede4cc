"""Lookup tags on the server, against docs/formats.md written out in Python."""

import hmac
import secrets

import pytest

from extension.helpers import add_trigger, one, pgp, refusal
from extension.keystore import CIPHERS, KEY_SIZES, Key


class TaggingKey:
    def __init__(self, keys, version=1, cipher=1, normaliser=b"caseless", secret=None, roles=()):
        self.cipher, self.data_key = cipher, secrets.token_bytes(KEY_SIZES[cipher])
        self.secret = secret or secrets.token_bytes(32)
        self.row = Key(version, 0x10 + cipher, self.data_key + self.secret + normaliser)
        keys.store(self.row, "pii", version, roles)

    def tag(self, normalised):
        return hmac.digest(self.secret, normalised.encode(), "sha256")[:16]

    def seal(self, text, tag):
        header = bytes([self.row.format]) + self.row.id.to_bytes(4) + tag
        nonce = secrets.token_bytes(len(self.data_key))
        body = CIPHERS[self.cipher].encrypt(self.data_key, nonce, text.encode(), header)
        return header + nonce + bytes(body)


def test_each_format_carries_the_tag_and_authenticates_it(db, keys):
    for cipher, overhead in {1: 69, 2: 53, 3: 85}.items():
        key = TaggingKey(keys, version=cipher, cipher=cipher)
        sealed = one(db.conn, "SELECT aegis_encrypt('ÄB', 'pii')")
        assert sealed[:21] == key.seal("", key.tag("äb"))[:21]
        assert len(sealed) == 3 + overhead
        opening = "SELECT aegis_decrypt(%s, 'pii')"
        assert one(db.conn, opening, [key.seal("x", key.tag("x"))]) == "x"
        assert one(db.conn, opening, [sealed]) == "ÄB"
        for changed in (
            sealed[:5] + key.tag("other") + sealed[21:],
            bytes([cipher]) + sealed[1:5] + sealed[21:],
        ):
            assert "39000: the value failed authentication" in refusal(db.conn, opening, [changed])


def test_lookups_gives_one_tag_for_each_lookup_key_that_is_not_retired(db, keys):
    first = TaggingKey(keys, normaliser=b"exact")
    TaggingKey(keys, 2, normaliser=b"exact", secret=first.secret)
    asking = "SELECT aegis_lookups('A', 'pii')"
    assert one(db.conn, asking) == [first.tag("A")]

    third = TaggingKey(keys, 3, normaliser=b"exact")
    assert one(db.conn, asking) == [third.tag("A"), first.tag("A")]
    assert one(db.conn, "SELECT aegis_lookups_bytea('A', 'pii')") == one(db.conn, asking)
    assert one(db.conn, "SELECT aegis_lookup('A', 'pii')") == third.tag("A")
    assert one(db.conn, "SELECT aegis_lookup_bytea('A', 'pii')") == third.tag("A")
    assert one(db.conn, "SELECT aegis_lookups(NULL, 'pii')") is None

    db.conn.execute("UPDATE aegis.keys SET roles = '{forged}' WHERE version = 1")
    assert "altered or damaged" in refusal(db.conn, asking)
    db.conn.execute("UPDATE aegis.keys SET retired_at = now() WHERE version < 3")
    assert one(db.conn, asking) == [third.tag("A")]


def test_only_a_granted_role_and_a_key_with_a_lookup_give_a_tag(db, keys):
    keys.add("plain")
    TaggingKey(keys)
    functions = ["aegis_lookup", "aegis_lookups", "aegis_lookup_bytea", "aegis_lookups_bytea"]
    for function in functions:
        assert "55000: key" in refusal(db.conn, f"SELECT {function}('a', 'plain')")
    db.conn.execute("SET ROLE pg_monitor")
    for function in [*functions, "aegis_encrypt", "aegis_encrypt_bytea"]:
        assert "42501: permission denied" in refusal(db.conn, f"SELECT {function}('a', 'pii')")


def test_a_prepared_search_settles_on_a_generic_plan_that_uses_the_index(db, keys):
    TaggingKey(keys)
    db.conn.execute(
        """CREATE TABLE t AS
        SELECT n, aegis_encrypt(n::text, 'pii') v FROM generate_series(1, 20000) n;
        CREATE UNIQUE INDEX tags ON t (substr(v, 6, 16)); ANALYZE t;
        PREPARE find AS SELECT n FROM t WHERE substr(v, 6, 16) = ANY (aegis_lookups($1, 'pii'))"""
    )
    assert [one(db.conn, f"EXECUTE find('{n}')") for n in range(1, 9)] == list(range(1, 9))
    assert one(db.conn, "SELECT generic_plans FROM pg_prepared_statements") == 3
    assert "Index Cond" in str(db.conn.execute("EXPLAIN EXECUTE find('1')").fetchall())

    db.conn.execute(
        "DROP INDEX tags; SET parallel_setup_cost = 0; SET min_parallel_table_scan_size = 0"
    )
    assert "Gather" in str(db.conn.execute("EXPLAIN EXECUTE find('1')").fetchall())
    assert one(db.conn, "EXECUTE find('19999')") == 19999


@pytest.mark.parametrize("normaliser", [b"", b"upper", b"exactly"])
def test_a_key_with_an_unknown_normaliser_is_not_used(db, keys, normaliser):
    TaggingKey(keys, normaliser=normaliser)
    assert "altered or damaged" in refusal(db.conn, "SELECT aegis_encrypt('a', 'pii')")


def test_the_trigger_lets_no_duplicate_past_a_unique_index(db, keys):
    key = TaggingKey(keys)
    db.conn.execute(
        """CREATE EXTENSION IF NOT EXISTS pgcrypto; CREATE TABLE t (legacy bytea, sealed bytea);
        CREATE UNIQUE INDEX ON t (substr(sealed, 6, 16))"""
    )
    keys.add_record()
    add_trigger(db.conn)
    db.conn.execute(f"INSERT INTO t (legacy) VALUES ({pgp('Ann')})")
    assert one(db.conn, "SELECT substr(sealed, 6, 16) FROM t") == key.tag("ann")

    forged, untagged = key.seal("ann", key.tag("bob")), Key(1, 1, key.data_key).seal(b"ann")
    for legacy, sealed, error in [
        (pgp("ANN"), None, "23505"),
        (pgp("ANN"), forged, "23505"),
        ("NULL", key.seal("aNN", key.tag("ann")), "23505"),
        ("NULL", forged, "39000: the value's lookup tag is not that of its plaintext"),
        ("NULL", untagged, "39000: the value failed authentication"),
        ("NULL", b"\0" + untagged, "39000: the value has no plaintext"),
    ]:
        assert error in refusal(db.conn, f"INSERT INTO t VALUES ({legacy}, %s)", [sealed])
