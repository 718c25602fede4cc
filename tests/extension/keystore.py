"""Key rows and envelopes built from docs/formats.md with pyaegis, apart from the product's code."""

import hashlib
import secrets
from typing import NamedTuple

from pyaegis import Aegis128L, Aegis256

PASSPHRASE = "correct horse battery staple"
QUICK = "s2k-count=1024"
LEGACY_RECORD = 128

CIPHERS = {1: Aegis128L(tag_size=32), 2: Aegis128L(tag_size=16), 3: Aegis256(tag_size=32)}
KEY_SIZES = {1: 16, 2: 16, 3: 32}

KEY_TABLE = """
CREATE SCHEMA aegis;
CREATE TABLE aegis.keys (
    id bigint PRIMARY KEY, name text, version integer, format smallint, roles text[],
    root_fingerprint text, wrapped bytea, created_at timestamptz, retired_at timestamptz,
    UNIQUE (name, version));
GRANT USAGE ON SCHEMA aegis TO PUBLIC;
GRANT SELECT ON aegis.keys TO PUBLIC
"""


class Key(NamedTuple):
    id: int
    format: int
    secret: bytes

    def seal(self, plain, aad=b"", nonce=None):
        header = bytes([self.format]) + self.id.to_bytes(4)
        nonce = nonce or secrets.token_bytes(KEY_SIZES[self.format])
        body = CIPHERS[self.format].encrypt(self.secret, nonce, plain, header + aad)
        return header + nonce + bytes(body)

    def open(self, sealed, aad=b""):
        header, end = sealed[:5], 5 + KEY_SIZES[self.format]
        assert header == bytes([self.format]) + self.id.to_bytes(4)
        cipher = CIPHERS[self.format]
        return bytes(cipher.decrypt(self.secret, sealed[5:end], sealed[end:], header + aad))


def fingerprint(root):
    return hashlib.sha256(b"aegis-migrate root key" + root).hexdigest()[:16]


def fields(*values):
    encoded = (value.encode() if isinstance(value, str) else value for value in values)
    return b"".join(len(value).to_bytes(4) + value for value in encoded)


class Keystore:
    """Creates the extension and aegis.keys. Storing a name and version again replaces the row."""

    def __init__(self, db):
        self.db = db
        self.root = db.server.root_key
        db.conn.execute("SET client_encoding = 'UTF8'; CREATE EXTENSION pg_aegis;" + KEY_TABLE)

    def add(self, name="pii", version=1, format=1, roles=(), key=None):
        key = key or Key(_new_id(), format, secrets.token_bytes(KEY_SIZES[format]))
        self.store(key, name, version, roles)
        return key

    def add_record(
        self,
        name="record",
        key="pii",
        table="t",
        form="pgp_sym",
        storage="bytea",
        options=QUICK,
        iv=b"",
        unencrypted="reject",
        public_key=b"",
        password="",
        secrets=(PASSPHRASE,),
    ):
        oid = self.db.one("SELECT coalesce(to_regclass(%s)::oid, 0)::bigint", [table])
        place = (key, "public", table, str(oid))
        how = (form, storage, options, iv, unencrypted, public_key, password, *secrets)
        self.store(Key(_new_id(), LEGACY_RECORD, fields(*place, *how)), name)

    def store(self, key, name, version=1, roles=()):
        aad = fields(key.id.to_bytes(4), name, version.to_bytes(4), bytes([key.format]), *roles)
        wrapped = Key(0, 3, self.root).seal(key.secret, aad)
        self.db.conn.execute(
            """INSERT INTO aegis.keys VALUES (%s, %s, %s, %s, %s, %s, %s, now())
               ON CONFLICT (name, version) DO UPDATE SET
                   id = excluded.id, format = excluded.format, roles = excluded.roles,
                   root_fingerprint = excluded.root_fingerprint, wrapped = excluded.wrapped""",
            [key.id, name, version, key.format, list(roles), fingerprint(self.root), wrapped],
        )


def _new_id():
    return 1 + secrets.randbelow(2**32 - 1)
