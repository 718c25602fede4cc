"""Reads and writes pg_aegis values with PyNaCl 1.6 or later, and without aegis-migrate."""

import hashlib
import json
import secrets
from contextlib import suppress

from nacl import bindings
from nacl.exceptions import CryptoError

# By format: the nonce's length, and the cipher's two functions.
CIPHERS = {
    1: (16, bindings.crypto_aead_aegis128l_encrypt, bindings.crypto_aead_aegis128l_decrypt),
    3: (32, bindings.crypto_aead_aegis256_encrypt, bindings.crypto_aead_aegis256_decrypt),
}
TAG_SIZE = 32


class DataKey:
    def __init__(self, rows: str, root_keys: list[bytes]) -> None:
        """`rows` is what keys.sql returned, and root keys have 32 bytes."""
        roots = {_fingerprint(root): root for root in root_keys}
        # Each version's key, by the five bytes that start its values.
        self._keys: dict[bytes, bytes] = {}
        for row in json.loads(rows):
            root = roots.get(row["root_fingerprint"])
            if root is None:
                raise ValueError(f"The root key {row['root_fingerprint']} is missing.")
            key_id, key_format = row["id"].to_bytes(4, "big"), bytes([row["format"]])
            fields = [key_id, row["name"].encode(), row["version"].to_bytes(4, "big"), key_format]
            fields += [role.encode() for role in row["roles"]]
            identity = b"".join(len(field).to_bytes(4, "big") + field for field in fields)
            self._keys[key_format + key_id] = _open(bytes.fromhex(row["wrapped"]), root, identity)
        if not self._keys:
            raise ValueError("No active data key has this name.")

    def encrypt(self, plaintext: bytes, aad: bytes = b"") -> bytes:
        header, key = next(reversed(self._keys.items()))
        size, encrypt, _ = _cipher(header)
        nonce = secrets.token_bytes(size)
        return header + nonce + encrypt(plaintext, header + aad, nonce, key)

    def decrypt(self, sealed: bytes, aad: bytes = b"") -> bytes:
        key = self._keys.get(sealed[:5])
        if key is None:
            raise ValueError("No loaded version of this key sealed the value.")
        return _open(sealed, key, aad)


def _open(sealed: bytes, key: bytes, aad: bytes) -> bytes:
    size, _, decrypt = _cipher(sealed)
    header, nonce, body = sealed[:5], sealed[5 : 5 + size], sealed[5 + size :]
    if len(body) >= TAG_SIZE:
        with suppress(CryptoError):
            return decrypt(body, header + aad, nonce, key)
    raise ValueError("The value was changed, or has other associated data.")


def _cipher(header: bytes) -> tuple:
    if header[0] not in CIPHERS:
        raise ValueError("libsodium takes only aegis-128l and aegis-256.")
    return CIPHERS[header[0]]


def _fingerprint(root: bytes) -> str:
    return hashlib.sha256(b"aegis-migrate root key" + root).hexdigest()[:16]
