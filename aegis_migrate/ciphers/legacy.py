"""The forms that pgcrypto writes, and opening the common ones without a database."""

import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

from aegis_migrate.ciphers import _native, envelope, openpgp, storage
from aegis_migrate.ciphers.storage import Style

FORMS = ("pgp_sym", "pgp_sym_bytea", "pgp_pub", "pgp_pub_bytea", "raw", "raw_iv", "plain")
NO_FORM = "none"  # of a column that is born sealed. It is sealed as a plain column would be
UNENCRYPTED = ("reject", "blank", "any")
PLAINTEXTS = ("utf8", "8bit", "bytes")
IV_PREFIX = "prefix"  # each message starts with its own IV
# For a stored value, and for what it decompresses to.
MAX_VALUE_BYTES = envelope.MAX_PLAINTEXT_BYTES

_UNOPENED, _ZIP, _ZLIB = 0, 1, 2
_TEXT, _UTF8 = ord("t"), ord("u")
_CONTROL = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")


class Cause(StrEnum):
    """Why a value did not convert. pgcrypto's own messages join these as plain strings."""

    TOO_LARGE = "larger than the 128 MB limit"
    INFLATES_TOO_FAR = "decompresses to more than the 128 MB limit"
    BLANK = "blank, not encrypted"
    NOT_CIPHERTEXT = "not encrypted, or not in this form and storage"
    BAD_TEXT = "not valid text in the database's encoding"
    NOT_TEXT = "not text, as the column's values are (legacy.plaintext), so its key may be another"
    NO_SECRET = "its tenant has no secret in legacy.secret"


@dataclass(frozen=True)
class Failure:
    """Stands in for a value that could not be opened or made."""

    cause: str  # a Cause, or another message


@dataclass(frozen=True)
class LegacyForm:
    form: str = "pgp_sym"
    storage: str = "bytea"
    options: str = ""
    iv: str = ""  # in hex, or IV_PREFIX
    unencrypted: str = "reject"
    prefix: str = ""  # ASCII that the stored value starts with, outside its storage
    secret_by: str = ""  # the column that chooses a row's secret

    @property
    def is_text(self) -> bool:
        return self.form in ("pgp_sym", "pgp_pub") or (self.is_plain and self.storage != "bytea")

    @property
    def is_plain(self) -> bool:
        """The column is not encrypted. Its storage is bytea, or text for every other type."""
        return self.form in ("plain", NO_FORM)

    @property
    def is_raw(self) -> bool:
        return self.form.startswith("raw")

    @property
    def is_randomised(self) -> bool:
        """Equal plaintexts are stored as different bytes."""
        return bool(self.iv_prefix_len) if self.is_raw else not self.is_plain

    @property
    def is_public(self) -> bool:
        return self.form.startswith("pgp_pub")

    @property
    def converts_crlf(self) -> bool:
        return bool(re.search(r"convert-crlf\s*=\s*0*[1-9]", self.options, re.IGNORECASE))

    @property
    def block_len(self) -> int:
        """Of a raw form's cipher."""
        return 16 if self.options.lower().startswith(("aes", "rijndael")) else 8

    @property
    def has_padding(self) -> bool:
        """Whether a raw form refuses most wrong keys."""
        return not re.search("pad:none|-cfb", self.options, re.IGNORECASE)

    @property
    def is_chained(self) -> bool:
        """Whether a raw form's IV counts."""
        return self.is_raw and "-ecb" not in self.options.lower()

    @property
    def iv_prefix_len(self) -> int:
        return self.block_len if self.iv == IV_PREFIX else 0

    @property
    def fixed_iv(self) -> bytes:
        return b"" if self.iv == IV_PREFIX else bytes.fromhex(self.iv)

    def message(self, stored: bytes) -> bytes | None:
        """The stored value without its prefix and its storage, as `storage.decode` gives it."""
        if not stored.startswith(self.prefix.encode()):
            return None
        return storage.decode(self.storage, stored[len(self.prefix) :])

    def stored(self, encoded: bytes, style: Style) -> bytes:
        """The stored value, given the message in the storage's innermost layer."""
        return self.prefix.encode() + storage.finish(self.storage, style, encoded)

    def looks_encrypted(self, stored: bytes) -> bool:
        """The trigger applies the same test, so both treat an unencrypted value alike."""
        return self.is_ciphertext(stored, self.message(stored))

    def is_ciphertext(self, stored: bytes, message: bytes | None) -> bool:
        """`looks_encrypted`, for a value whose storage has been decoded already."""
        if self.prefix and stored.startswith(self.prefix.encode()):
            return True
        if self.is_raw:
            return bool(message) and len(message or b"") % 8 == 0
        starts = (b"-----BEGIN PGP", b"\\xc30", b"\\xc1c")
        if any(value.startswith(starts) for _, value in storage.peel(self.storage, stored)):
            return True
        return message is not None and openpgp.starts_like_a_message(message)


class Row(NamedTuple):
    """One of a row's values, stored or opened, with what chooses its secret."""

    value: bytes
    tenant: bytes | None = None  # in UTF-8, if the column has `secret_by`

    def holding(self, value: bytes) -> "Row":
        return Row(value, self.tenant)


def rows_of(values: Iterable[bytes]) -> list[Row]:
    """For values whose secret depends on no tenant."""
    return list(map(Row, values))


def values_of(rows: Iterable[Row]) -> list[bytes]:
    return [row.value for row in rows]


ByTenant = Mapping[bytes, tuple[bytes, ...]]


@dataclass(frozen=True)
class LegacySecrets:
    """As pgcrypto takes them, in the database's encoding. The first of `keys` writes."""

    keys: tuple[bytes, ...] = field(repr=False)
    password: bytes = field(default=b"", repr=False)  # of a private key
    by_tenant: ByTenant = field(default_factory=dict, repr=False, hash=False)  # instead of `keys`
    style: Style = field(default=storage.USUAL_STYLE, repr=False)  # as the sample showed
    plaintext: str = ""  # of PLAINTEXTS, once known: what each raw value must decrypt to
    needs_grant: bool = False  # the trigger decrypts only for a role that has the column's key

    def of(self, tenant: bytes | None) -> tuple[bytes, ...]:
        return self.keys if tenant is None else self.by_tenant.get(tenant, ())

    def only_those_that_write(self) -> "LegacySecrets":
        by_tenant = {tenant: keys[:1] for tenant, keys in self.by_tenant.items()}
        return replace(self, keys=self.keys[:1], by_tenant=by_tenant)


@dataclass(frozen=True)
class Compressed:
    """Decrypted but not yet inflated, so that a batch never holds all of them inflated."""

    algorithm: int
    stream: bytes = field(repr=False)


class NativeOpener:
    """Opens symmetric AES messages. None always means: ask pgcrypto."""

    def __init__(self, form: LegacyForm, secrets: LegacySecrets, encoding: str) -> None:
        self._form = form
        self._encoding = encoding
        applies = form.form.startswith("pgp_sym") and not (form.is_text and form.converts_crlf)
        self._secrets = secrets
        longest = max(map(len, secrets.by_tenant.values()), default=len(secrets.keys))
        self._rounds = longest if applies else 0

    def open(self, rows: Sequence[Row]) -> list[bytes | Compressed | None]:
        stored = values_of(rows)
        results: list[bytes | Compressed | None] = [None] * len(stored)
        if not self._rounds:
            return results
        messages = stored
        if self._form.storage != "bytea" or self._form.prefix:
            messages = [self._form.message(each) or b"" for each in stored]
        is_text = self._form.is_text
        waiting: Sequence[int] = range(len(stored))
        for nth in range(self._rounds):
            if self._secrets.by_tenant:
                keys = (self._secrets.of(rows[index].tenant) for index in waiting)
                own = [each[nth] if nth < len(each) else b"" for each in keys]
                kinds, opened = _native.pgp_open(messages, b"", own)
            else:
                kinds, opened = _native.pgp_open(messages, self._secrets.keys[nth])
            unopened = []
            for index, kind, data in zip(waiting, kinds, opened, strict=True):
                if kind == _TEXT and data.isascii() and 0 not in data:
                    results[index] = data
                elif kind > _ZLIB:
                    results[index] = self._as_text(kind, data) if is_text else data
                elif kind == _UNOPENED:
                    unopened.append(index)
                else:
                    results[index] = Compressed(kind, data)
            if not unopened:
                break
            by_index = dict(zip(waiting, messages, strict=True))
            waiting, messages = unopened, [by_index[index] for index in unopened]
        return results

    def inflate(self, value: Compressed) -> bytes | Failure | None:
        inflater = zlib.decompressobj(-15 if value.algorithm == _ZIP else 15)
        try:
            packet = inflater.decompress(value.stream, MAX_VALUE_BYTES)
        except zlib.error:
            return None
        if not inflater.eof:
            return Failure(Cause.INFLATES_TOO_FAR) if len(packet) == MAX_VALUE_BYTES else None
        kind, data = _native.pgp_literal(packet)
        if kind == _UNOPENED or inflater.unused_data:
            return None
        return self._as_text(kind, data) if self._form.is_text else data

    def _as_text(self, kind: int, data: bytes) -> bytes | None:
        if kind == _TEXT or (kind == _UTF8 and (self._encoding == "UTF8" or data.isascii())):
            return to_utf8(data, self._encoding)
        return None


def is_plaintext(kind: str, data: bytes) -> bool:
    """Whether the data is of this kind. pg_aegis applies the same test.

    Padding is all that tells a raw form's key from a wrong one, and 4 in 1,000 of those pass it.
    """
    if kind in ("", "bytes"):
        return True
    text = data.rstrip(b"\0")  # pad:none fills the last block with these
    if to_utf8(text, "UTF8") is not None:
        return True
    accents = len(text) - len(text.decode("ascii", "ignore"))
    return kind == "8bit" and accents <= max(3, len(text) // 4) and not _CONTROL.search(text)


def to_utf8(text: bytes, encoding: str) -> bytes | None:
    """None if the text is invalid, or if only the server knows this encoding's table."""
    if 0 in text:
        return None
    if text.isascii() or encoding == "SQL_ASCII":
        return text
    if encoding == "LATIN1":
        return text.decode("latin-1").encode()
    if encoding == "UTF8":
        try:
            text.decode()
        except UnicodeDecodeError:
            return None
        return text
    return None
