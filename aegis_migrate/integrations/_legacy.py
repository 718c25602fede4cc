"""Opens and makes a column's legacy values in the process, so that no secret goes to the server."""

import os
from dataclasses import replace
from functools import cache

from aegis_migrate.ciphers.envelope import CIPHERS, SealingKey
from aegis_migrate.ciphers.fast_path import FastPath
from aegis_migrate.ciphers.legacy import (
    Cause,
    Compressed,
    LegacyForm,
    LegacySecrets,
    NativeOpener,
    Row,
    is_plaintext,
    to_utf8,
)
from aegis_migrate.ciphers.legacy_writer import NativeWriter
from aegis_migrate.errors import DecryptionError, UsageError


class LegacyValues:
    """Plaintexts are as they are sealed, and so text is UTF-8. `name` is for messages."""

    def __init__(self, name: str, form: LegacyForm, secrets: LegacySecrets, encoding: str) -> None:
        self._name = name
        self._form = form
        self._secrets = secrets
        self._encoding = encoding
        self._opener = NativeOpener(form, secrets, encoding)
        self._writer = NativeWriter(form, secrets, encoding)

    def write(self, plaintexts: list[bytes], tenants: list[bytes]) -> list[bytes]:
        if self._form.is_plain:
            return plaintexts
        rows = list(map(self._of_row, plaintexts, tenants))
        if not all(self._secrets.of(row.tenant) for row in rows):
            raise UsageError(
                f"A value for {self._name} was not written: {Cause.NO_SECRET}.",
                "Add the tenant's secret there, and run `aegis-migrate keys store-tenants`.",
            )
        written = [each for each in self._writer.write(rows) if each is not None]
        if len(written) < len(rows):
            raise UsageError(
                f"A value for {self._name} can't be stored in its legacy form.",
                f"Text must have no NUL, and must fit the database's encoding, {self._encoding}.",
            )
        return written

    def open(self, stored: bytes, tenant: bytes) -> bytes:
        form = self._form
        if form.is_plain or (form.unencrypted != "reject" and not stored.strip()):
            return stored
        opened = self._decrypt(self._of_row(stored, tenant))
        if opened is None and form.unencrypted == "any" and not form.looks_encrypted(stored):
            opened = to_utf8(stored, self._encoding) if form.is_text else stored
        if opened is None:
            raise DecryptionError(
                f"A legacy value of {self._name} does not open in the application.",
                "Run `aegis-migrate backfill` and `flip`. `rejects` then lists the values that "
                "pgcrypto can't open either.",
            )
        return opened

    def _of_row(self, value: bytes, tenant: bytes) -> Row:
        return Row(value, tenant if self._form.secret_by else None)

    def _decrypt(self, stored: Row) -> bytes | None:
        if self._form.is_raw:
            return self._decrypt_raw(stored)
        (opened,) = self._opener.open([stored])
        found = self._opener.inflate(opened) if isinstance(opened, Compressed) else opened
        return found if isinstance(found, bytes) else None

    def _decrypt_raw(self, stored: Row) -> bytes | None:
        """The C core opens a raw form only on the way to a sealed value, so it gets a spare key."""
        message = self._form.message(stored.value)
        secrets = LegacySecrets(self._secrets.of(stored.tenant))
        bare = replace(self._form, storage="bytea", prefix="", secret_by="")
        key = SealingKey.generate(1, CIPHERS["aegis-128l"])
        done = FastPath(bare, secrets, self._encoding).seal([message], key)
        opened = key.open(done.sealed[0]) if done and done.sealed[0] else None
        return opened if is_plaintext(self._secrets.plaintext, opened or b"") else None


@cache
def require_supported(name: str, form: LegacyForm) -> None:
    """Finds out by making a value and opening it again."""
    simple = replace(form, secret_by="", storage=form.storage or "bytea")
    values = LegacyValues(name, simple, LegacySecrets((os.urandom(8).hex().encode(),)), "UTF8")
    try:
        values.open(values.write([b"one block of AES"], [b""])[0], b"")
    except (UsageError, DecryptionError):
        raise UsageError(
            f"Only pgcrypto can read and write the legacy form of {name}, and in application mode "
            "the ORM types must do so themselves.",
            "Until the drop, use the client and your own SQL, as docs/applications.md shows.",
        ) from None
