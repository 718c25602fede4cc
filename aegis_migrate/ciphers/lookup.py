"""Lookup tags: HMAC-SHA-256 of a normalised plaintext, by the same C code as on the server.

A lookup key is 32 random bytes and then its normaliser's name. Empty bytes stand for no key.
"""

import os

from aegis_migrate.ciphers import _native

NORMALISERS = ("exact", "number", "caseless", "caseless-2")
SECRET_LEN = 32
TAG_LEN = 16

tag = _native.lookup_tag


def new_key(normaliser: str | None) -> bytes:
    return b"" if normaliser is None else os.urandom(SECRET_LEN) + normaliser.encode()


def normaliser_by_length(key_len: int) -> str | None:
    """The names differ in length, so a key shows its normaliser even while it is wrapped."""
    return next((name for name in NORMALISERS if SECRET_LEN + len(name) == key_len), None)
