"""Reads a column's legacy secrets, and settles by trial how each one is meant to be read."""

import binascii
import codecs
from collections.abc import Sequence

from aegis_migrate.backfill.opener import Opener
from aegis_migrate.ciphers import openpgp, storage
from aegis_migrate.ciphers.legacy import LegacyForm, LegacySecrets
from aegis_migrate.database.connection import Database
from aegis_migrate.errors import UsageError
from aegis_migrate.keys import providers
from aegis_migrate.playbook.model import Column, SecretSource


def read(db: Database, column: Column, form: LegacyForm, sample: Sequence[bytes]) -> LegacySecrets:
    password = b""
    if column.password:
        password = _passphrase(providers.read(column.password), db.encoding) or b""
    keys: list[bytes] = []
    for source in column.secrets:
        readings = _readings(source, form, db.encoding)
        if len(readings) > 1:
            opened = {key: _count_opened(db, form, key, password, sample) for key in readings}
            readings.sort(key=lambda key: -opened[key])
            # A raw form would take a wrong key for right, now and then.
            readings[1:] = [] if form.is_raw else [key for key in readings[1:] if opened[key]]
        keys += readings
    return LegacySecrets(tuple(dict.fromkeys(keys)), password)


def _count_opened(
    db: Database, form: LegacyForm, key: bytes, password: bytes, sample: Sequence[bytes]
) -> int:
    encrypted = [value for value in sample if form.looks_encrypted(value)]
    opener = Opener(db, form, LegacySecrets((key,), password), db.encoding)
    return sum(isinstance(result, bytes) for result in opener.open(encrypted))


def _readings(source: SecretSource, form: LegacyForm, encoding: str) -> list[bytes]:
    """Likeliest first. A final newline is usually an editor's, but may be part of the secret."""
    exact = providers.read_exact(source)
    tidy = providers.tidy(exact)
    if not tidy:
        raise UsageError(f"The legacy secret in {source} is empty.", "Put the secret there.")
    if source.encoding:
        return [_decoded(source, tidy)]
    if form.is_public:
        return [_private_key(source, exact, tidy)]
    readings = [tidy, exact, tidy.strip(), exact.removesuffix(b"\n"), tidy + b"\n"]
    if not form.is_raw:
        converted = [_passphrase(reading, encoding) for reading in readings]
        readings = [reading for reading in converted if reading]
    if not readings:
        raise UsageError(
            f"The passphrase in {source} is not text that this {encoding} database can hold.",
            "Save it as UTF-8.",
        )
    return list(dict.fromkeys(reading for reading in readings if reading))


def _passphrase(raw: bytes, encoding: str) -> bytes | None:
    """pgcrypto hashes the passphrase as the database encodes it, not as the client sent it."""
    if b"\0" in raw:
        return None
    if encoding == "SQL_ASCII" or raw.isascii():
        return raw
    try:
        text = raw.decode()
    except UnicodeDecodeError:  # saved in an older encoding: the database's own, or Windows'
        return raw.decode("cp1252", "replace").encode() if encoding == "UTF8" else raw
    codec = encoding.replace("WIN", "cp").replace("KOI8", "koi8_")
    try:
        return codecs.encode(text, codec)
    except (LookupError, UnicodeEncodeError):
        return None


def _decoded(source: SecretSource, text: bytes) -> bytes:
    digits = text.strip()
    key = storage.decode(source.encoding, digits)
    if not key:
        raise UsageError(
            f"The legacy secret in {source} is not {source.encoding}.",
            "Correct it, or remove `encoding` if the secret is plain text.",
        )
    return key


def _private_key(source: SecretSource, exact: bytes, tidy: bytes) -> bytes:
    key = exact
    if b"-----BEGIN PGP" in tidy:
        lines = [line.strip() for line in tidy[tidy.index(b"-----BEGIN PGP") :].splitlines()]
        # gpg may leave the checksum line out, which `dearmor` would not accept.
        data = [
            line for line in lines[1:] if b":" not in line and not line.startswith((b"=", b"-"))
        ]
        try:
            key = binascii.a2b_base64(b"".join(data))
        except binascii.Error:
            key = b""
    if not openpgp.public_key(key):
        raise UsageError(
            f"There is no OpenPGP private key in {source}.",
            "For a pgp_pub form, legacy.secret is the output of `gpg --export-secret-keys`.",
        )
    return key
