"""Sealed values: format (1 byte) | key id (4, big-endian) | nonce | ciphertext | tag.

A key with a lookup puts the plaintext's lookup tag (16) after the key id.
These run on pyaegis, while the server and the fast path run our own C, so each checks the other.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import pyaegis

from aegis_migrate.ciphers import lookup
from aegis_migrate.errors import DecryptionError, UsageError

HEADER_LEN = 5
# The longest plaintext that is sealed, here and in pg_aegis. A longer one still opens.
MAX_PLAINTEXT_BYTES = 128 * 1024 * 1024
# Goes before an envelope that holds stored bytes which no secret opened.
KEPT = b"\x00"
# Stands for a legacy value that is not converted. No sealed value is as short. Its lookup tag
# begins with eight zeros, so that the index on tags finds it, and ends in random bytes.
MARKER_LEN = HEADER_LEN + lookup.TAG_LEN
BLANK_MARKER = b"\xff".ljust(MARKER_LEN, b"\0")
_WITH_LOOKUP = 0x10


def new_marker() -> bytes:
    return BLANK_MARKER[:-8] + os.urandom(8)


@dataclass(frozen=True)
class Format:
    id: int
    cipher: str
    key_len: int  # the nonce is as long
    tag_len: int

    @property
    def has_lookup(self) -> bool:
        return bool(self.id & _WITH_LOOKUP)

    @property
    def with_lookup(self) -> "Format":
        return replace(self, id=self.id | _WITH_LOOKUP)

    @cached_property
    def header_len(self) -> int:
        """The bytes before the nonce, which are associated data."""
        return HEADER_LEN + (lookup.TAG_LEN if self.has_lookup else 0)

    @cached_property
    def overhead(self) -> int:
        return self.header_len + self.key_len + self.tag_len


CIPHERS = {
    "aegis-128l": Format(1, "aegis-128l", 16, 32),
    "aegis-128l-compact": Format(2, "aegis-128l-compact", 16, 16),
    "aegis-256": Format(3, "aegis-256", 32, 32),
}
FORMATS = {each.id: each for plain in CIPHERS.values() for each in (plain, plain.with_lookup)}
LOOKUP_FORMATS = frozenset(each.id for each in FORMATS.values() if each.has_lookup)
MAX_SEALED_BYTES = len(KEPT) + MAX_PLAINTEXT_BYTES + max(each.overhead for each in FORMATS.values())
_ENGINES = {
    each.id: (pyaegis.Aegis128L if each.key_len == 16 else pyaegis.Aegis256)(each.tag_len)
    for each in FORMATS.values()
}


@dataclass(frozen=True)
class SealingKey:
    id: int
    format: Format
    secret: bytes = field(repr=False)
    lookup_key: bytes = field(default=b"", repr=False)

    @staticmethod
    def generate(key_id: int, cipher: Format, lookup_key: bytes = b"") -> "SealingKey":
        chosen = cipher.with_lookup if lookup_key else CIPHERS[cipher.cipher]
        return SealingKey(key_id, chosen, os.urandom(cipher.key_len), lookup_key)

    @staticmethod
    def from_payload(key_id: int, cipher: Format, payload: bytes) -> "SealingKey":
        return SealingKey(key_id, cipher, payload[: cipher.key_len], payload[cipher.key_len :])

    @property
    def payload(self) -> bytes:
        """What a row of `aegis.keys` wraps."""
        return self.secret + self.lookup_key

    @cached_property
    def without_lookup(self) -> "SealingKey":
        """For kept values: they have no plaintext, so they must neither match nor collide."""
        return SealingKey(self.id, CIPHERS[self.format.cipher], self.secret)

    def lookup(self, plaintext: bytes) -> bytes:
        if not self.lookup_key:
            raise UsageError(
                "This key has no lookup.",
                "A key gets one when it is made: by the playbook's `lookup`, or by "
                "`aegis-migrate keys create --lookup`.",
            )
        return lookup.tag(self.lookup_key, plaintext)

    def has_right_lookup(self, sealed: bytes, plaintext: bytes) -> bool:
        """For a value that opened. Only a holder of the key can have sealed a wrong tag."""
        stored = sealed[HEADER_LEN : self.format.header_len]
        return not self.lookup_key or stored == lookup.tag(self.lookup_key, plaintext)

    @property
    def header(self) -> bytes:
        return bytes([self.format.id]) + self.id.to_bytes(4, "big")

    def seal(self, plaintext: bytes, aad: bytes = b"") -> bytes:
        if len(plaintext) > MAX_PLAINTEXT_BYTES:
            raise UsageError("The value is larger than the 128 MB limit.", "Split the value.")
        header, nonce = self.header, os.urandom(self.format.key_len)
        if self.lookup_key:
            header += lookup.tag(self.lookup_key, plaintext)
        engine = _ENGINES[self.format.id]
        return header + nonce + engine.encrypt(self.secret, nonce, plaintext, header + aad)

    def sealer(self, count: int) -> "BatchSealer":
        return BatchSealer(self, count)

    def open(self, sealed: bytes, aad: bytes = b"") -> bytes:
        nonce_at = self.format.header_len
        header, body_at = sealed[:nonce_at], nonce_at + self.format.key_len
        if len(sealed) >= self.format.overhead and sealed[0] == self.format.id:
            engine, nonce = _ENGINES[self.format.id], sealed[nonce_at:body_at]
            try:
                return engine.decrypt(self.secret, nonce, sealed[body_at:], header + aad)
            except pyaegis.DecryptionError:
                pass
        raise DecryptionError(
            "The value does not open under this key.",
            "It was changed after sealing, or sealed with other associated data.",
        )


class BatchSealer:
    """Seals up to `count` values, with one system call for all their nonces.

    It takes any length, so that a stored value past the limit can still move to a new key.
    """

    def __init__(self, key: SealingKey, count: int) -> None:
        size = key.format.key_len
        pool = os.urandom(size * count)
        self._nonces = iter([pool[at : at + size] for at in range(0, len(pool), size)])
        self._encrypt = _ENGINES[key.format.id].encrypt
        self._secret = key.secret
        self._header = key.header
        self._lookup_key = key.lookup_key

    def seal(self, plaintext: bytes) -> bytes:
        header, nonce = self._header, next(self._nonces)
        if self._lookup_key:
            header += lookup.tag(self._lookup_key, plaintext)
        return header + nonce + self._encrypt(self._secret, nonce, plaintext, header)


def key_id(sealed: bytes) -> int:
    """The id of the key that sealed this value."""
    if sealed[:1] == KEPT:
        raise DecryptionError(
            "The value was kept as it was stored, because no legacy secret opened it.",
            "Write a new value to this row.",
        )
    if len(sealed) == MARKER_LEN and sealed[0] == BLANK_MARKER[0]:
        raise DecryptionError(
            "The value has no plaintext: it marks a legacy value that is not converted.",
            "Read the legacy column for this row. `aegis-migrate backfill` tries it again.",
        )
    known = FORMATS.get(sealed[0]) if sealed else None
    if known is None or len(sealed) < known.overhead:
        raise DecryptionError("This is not an AEGIS value.", "Check which column was read.")
    return int.from_bytes(sealed[1:HEADER_LEN], "big")


def pack_fields(fields: Iterable[bytes]) -> bytes:
    """Each field behind its length, so that no two lists pack to the same bytes."""
    return b"".join(len(each).to_bytes(4, "big") + each for each in fields)


def unpack_fields(packed: bytes) -> list[bytes]:
    fields, at = [], 0
    while at < len(packed):
        end = at + 4 + int.from_bytes(packed[at : at + 4], "big")
        fields.append(packed[at + 4 : end])
        at = end
    return fields
