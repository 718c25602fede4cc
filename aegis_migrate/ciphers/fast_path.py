"""Converts or compares a whole batch in one native call, for the forms that the C core knows.

The C core finishes only the rows that are plainly in order, and names the others.
"""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple

from aegis_migrate.ciphers import _native, storage
from aegis_migrate.ciphers.envelope import SealingKey, key_id
from aegis_migrate.ciphers.legacy import IV_PREFIX, LegacyForm, LegacySecrets
from aegis_migrate.errors import AegisMigrateError, DecryptionError

Column = Sequence[bytes | None]

_RAW_AES = re.compile(r"(?:aes|rijndael)(?:-(?P<mode>cbc|ecb))?(?:/pad:(?P<pad>pkcs|none))?")
# Once a call leaves more than this share of its rows, so many calls are skipped: the general path
# derives those rows' keys again, which costs more than the call saves.
_MOST_LEFT, _SKIPPED_CALLS = 0.25, 32


class _Text(IntEnum):
    """`am_text_rule`: the plaintexts that need no conversion."""

    ANY_BYTES = 0
    ASCII = 1
    UTF8 = 2


class Form(NamedTuple):
    """A legacy form as the C core takes it."""

    storage: int
    text: int
    secrets: tuple[bytes, ...]
    is_raw: bool = False
    chained: bool = False
    padded: bool = False
    iv: bytes = b""
    secret_per_row: bool = False  # `secrets` has one for each row, which is empty if it has none

    def __repr__(self) -> str:
        return "Form(...)"


def native_form(form: LegacyForm, secrets: tuple[bytes, ...], encoding: str) -> Form | None:
    """None unless the C core knows the cipher, and every other field has its default."""
    known = LegacyForm(form.form, form.storage, form.options, form.iv, form.unencrypted)
    if form != known or form.storage not in storage.STORAGES or not secrets or not all(secrets):
        return None
    stored_as = storage.STORAGES.index(form.storage)
    if form.form in ("pgp_sym", "pgp_sym_bytea"):
        text = _Text.UTF8 if encoding == "UTF8" else _Text.ASCII
        return Form(stored_as, text if form.is_text else _Text.ANY_BYTES, secrets)
    raw = _RAW_AES.fullmatch(form.options)
    if form.form not in ("raw", "raw_iv") or not raw or form.iv == IV_PREFIX:
        return None
    iv = form.fixed_iv if form.form == "raw_iv" else b""
    chained, padded = raw["mode"] != "ecb", raw["pad"] != "none"
    return Form(stored_as, _Text.ANY_BYTES, secrets[:1], True, chained, padded, iv)


@dataclass(frozen=True)
class Finished:
    """What one call made of a batch. If it writes, the last two have an item or None a row."""

    left: Sequence[int]  # the rows that it did not finish, apart from NULLs
    digests: Column = ()  # of the legacy values
    sealed: Column = field(default=(), repr=False)


class FastPath:
    """Its methods give None when the whole batch must take the general path.

    They take a batch as arrays, and so need `tenants` if the column has `secret_by`.
    """

    def __init__(self, form: LegacyForm, secrets: LegacySecrets, encoding: str) -> None:
        converts_lines = form.is_text and form.converts_crlf
        keys, self._secrets = secrets.keys, secrets
        if form.secret_by and not form.is_raw:  # each call is given its rows' passphrases
            form, keys = replace(form, secret_by=""), (b"any",)
        self._form = None if converts_lines else native_form(form, keys, encoding)
        if self._form and form.is_raw and secrets.plaintext in ("utf8", "8bit"):
            self._form = self._form._replace(text=_Text.UTF8)
        self._calls_to_skip = 0

    def seal(self, stored: Column, key: SealingKey, tenants: Column = ()) -> Finished | None:
        if not (form := self._form_if_worthwhile(tenants)):
            return None
        nonces = os.urandom(len(stored) * key.format.key_len)
        left, sample, digests, sealed = _native.seal_batch(form, tuple(stored), _key(key), nonces)
        _check_with_pyaegis(sample, sealed, [key])
        return self._noted(Finished(left, digests, sealed), len(stored))

    def compare(
        self, stored: Column, sealed: Column, keys: Sequence[SealingKey], tenants: Column = ()
    ) -> Finished | None:
        """A finished row's two values hold the same plaintext."""
        if not (form := self._form_if_worthwhile(tenants)):
            return None
        native_keys = tuple(map(_key, keys))
        left, sample, _, _ = _native.compare_batch(form, tuple(stored), tuple(sealed), native_keys)
        _check_with_pyaegis(sample, sealed, keys)
        return self._noted(Finished(left), len(stored))

    def _form_if_worthwhile(self, tenants: Column) -> Form | None:
        self._calls_to_skip -= 1
        if not self._form or self._calls_to_skip >= 0:
            return None
        if self._secrets.keys:
            return self._form
        # A value under one of its tenant's earlier secrets is left for the general path.
        own = tuple(keys[0] if (keys := self._secrets.of(each)) else b"" for each in tenants)
        return self._form._replace(secrets=own, secret_per_row=True) if own else None

    def _noted(self, finished: Finished, rows: int) -> Finished:
        if self._form and not self._form.is_raw and len(finished.left) > max(16, rows * _MOST_LEFT):
            self._calls_to_skip = _SKIPPED_CALLS
        return finished


def _key(key: SealingKey) -> tuple[int, int, bytes, bytes]:
    return key.format.id, key.id, key.secret, key.lookup_key


def _check_with_pyaegis(
    sample: Iterable[tuple[int, bytes]], sealed: Column, keys: Sequence[SealingKey]
) -> None:
    by_id = {key.id: key for key in keys}
    for row, plaintext in sample:
        value = sealed[row] or b""
        try:
            agrees = by_id[key_id(value)].open(value) == plaintext
        except (DecryptionError, KeyError):
            agrees = False
        if not agrees:
            raise AegisMigrateError(
                "The two implementations of AEGIS disagree on a value. Its batch was not written.",
                "Run the command on another host, since this one's memory or CPU may be faulty. "
                "If it fails there too, please report this as a bug.",
            )
