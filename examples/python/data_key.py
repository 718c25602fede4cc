"""Reads and writes pg_aegis values with PyNaCl 1.6 or later, and without aegis-migrate."""

import hashlib
import hmac
import json
import re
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
WITH_LOOKUP = 0x10  # added to a format whose values have a lookup tag after the key id


class DataKey:
    def __init__(self, rows: str, root_keys: list[bytes], case_folding: str | None = None) -> None:
        """`rows` is what keys.sql returned, and root keys have 32 bytes.

        `case_folding` is the text of case-folding.json. Only a caseless lookup needs it.
        """
        tables = json.loads(case_folding or "{}")
        self._foldings = {b"caseless": _folding(tables.get("runs", []))}
        if "added_runs" in tables:
            self._foldings[b"caseless-2"] = _folding(tables["runs"] + tables["added_runs"])
        roots = {_fingerprint(root): root for root in root_keys}
        # Each version's key and then any lookup key, by the five bytes that start its values.
        self._keys: dict[bytes, bytes] = {}
        self._newest = b""
        for row in json.loads(rows):
            root = roots.get(row["root_fingerprint"])
            if root is None:
                raise ValueError(f"The root key {row['root_fingerprint']} is missing.")
            key_id, key_format = row["id"].to_bytes(4, "big"), bytes([row["format"]])
            fields = [key_id, row["name"].encode(), row["version"].to_bytes(4, "big"), key_format]
            fields += [role.encode() for role in row["roles"]]
            identity = b"".join(len(field).to_bytes(4, "big") + field for field in fields)
            self._keys[key_format + key_id] = _open(bytes.fromhex(row["wrapped"]), root, identity)
            if not row.get("announced"):
                self._newest = key_format + key_id
        if not self._newest:
            raise ValueError("No active data key has this name.")

    def encrypt(self, plaintext: bytes, aad: bytes = b"") -> bytes:
        header, key = self._newest, self._keys[self._newest]
        if header[0] & WITH_LOOKUP:
            header += self.lookup(plaintext)
        size, encrypt, _ = _cipher(header)
        nonce = secrets.token_bytes(size)
        return header + nonce + encrypt(plaintext, header + aad, nonce, key[:size])

    def decrypt(self, sealed: bytes, aad: bytes = b"") -> bytes:
        key = self._keys.get(sealed[:5])
        if key is None:
            raise ValueError("No loaded version of this key sealed the value.")
        return _open(sealed, key, aad)

    def lookup(self, plaintext: bytes) -> bytes:
        """The tag that `encrypt` gives this plaintext."""
        return self._tag(self._newest, plaintext)

    def lookups(self, plaintext: bytes) -> list[bytes]:
        """Every tag that a stored value of this plaintext may have. Search with these."""
        return list(dict.fromkeys(self._tag(header, plaintext) for header in self._keys))

    def _tag(self, header: bytes, plaintext: bytes) -> bytes:
        lookup_key = self._keys[header][_cipher(header)[0] :]
        if not lookup_key:
            raise ValueError("This key has no lookup.")
        secret, normaliser = lookup_key[:32], lookup_key[32:]
        return hmac.digest(secret, self._normalise(normaliser, plaintext), "sha256")[:16]

    def _normalise(self, normaliser: bytes, plaintext: bytes) -> bytes:
        if normaliser == b"exact":
            return plaintext
        if normaliser == b"number":
            if re.fullmatch(rb"-?[0-9]+\.[0-9]+", plaintext):
                plaintext = plaintext.rstrip(b"0").removesuffix(b".")
            return b"0" if plaintext == b"-0" else plaintext
        if normaliser not in (b"caseless", b"caseless-2"):
            raise ValueError("This key's lookup needs a newer version of this file.")
        if not self._foldings.get(normaliser):
            raise ValueError("A caseless lookup needs the current case-folding.json.")
        text = plaintext.decode(errors="surrogateescape").translate(self._foldings[normaliser])
        if normaliser == b"caseless-2":
            text = re.sub("i\u0307+", "i", text)
        return text.encode(errors="surrogateescape")


def _folding(runs: list[list[int]]) -> dict[int, int]:
    return {
        code: code + offset
        for first, last, step, offset in runs
        for code in range(first, last + 1, step)
    }


def _open(sealed: bytes, key: bytes, aad: bytes) -> bytes:
    size, _, decrypt = _cipher(sealed)
    at = 21 if sealed[0] & WITH_LOOKUP else 5
    header, nonce, body = sealed[:at], sealed[at : at + size], sealed[at + size :]
    if len(body) >= TAG_SIZE:
        with suppress(CryptoError):
            return decrypt(body, header + aad, nonce, key[:size])
    raise ValueError("The value was changed, or has other associated data.")


def _cipher(header: bytes) -> tuple:
    if header[0] & ~WITH_LOOKUP not in CIPHERS:
        raise ValueError("libsodium takes only aegis-128l and aegis-256.")
    return CIPHERS[header[0] & ~WITH_LOOKUP]


def _fingerprint(root: bytes) -> str:
    return hashlib.sha256(b"aegis-migrate root key" + root).hexdigest()[:16]
