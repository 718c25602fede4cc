"""Writes pgcrypto's symmetric AES forms without a database, as pgcrypto would write them."""

import os
import re
import time
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from aegis_migrate.ciphers import _native, openpgp, storage
from aegis_migrate.ciphers.fast_path import native_form
from aegis_migrate.ciphers.legacy import LegacyForm, LegacySecrets, Row, is_plaintext, to_utf8

_RANDOM_BYTES = 57  # AM_PGP_RANDOM_LEN
_LITERAL, _COMPRESSED = 11, 8
_KEY_LENGTHS = {"aes": 16, "aes128": 16, "aes192": 24, "aes256": 32}
_OPTION = re.compile(r"[ \t\n]*([a-z2-]+)[ \t\n]*=[ \t\n]*([a-z0-9]+)[ \t\n]*")
# Any other option or value is left to pgcrypto.
_VALUES = {
    "cipher-algo": "|".join(_KEY_LENGTHS),
    "s2k-cipher-algo": "|".join(_KEY_LENGTHS),
    "s2k-digest-algo": "sha1",
    "s2k-mode": "[013]",
    "s2k-count": "[0-9]{4,8}",
    "sess-key": "[01]",
    "disable-mdc": "0",
    "compress-algo": "[012]",
    "compress-level": "[0-9]",
    "convert-crlf": "[01]",
    "unicode-mode": "[01]",
}
_COUNTS = [(16 + (coded & 15)) << ((coded >> 4) + 6) for coded in range(256)]


@dataclass(frozen=True)
class _Options:
    key_len: int = 16
    session_key_len: int = 0
    s2k_mode: int = 3
    coded_count: int = -1  # drawn for each message
    compression: int = 0
    level: int = 6
    converts_crlf: bool = False
    unicode: bool = False


def _parse(options: str) -> _Options | None:
    given: dict[str, str] = {}
    for part in options.lower().split(",") if options else ():
        found = _OPTION.fullmatch(part) if options.isascii() else None
        if not found or found[1] in given or not re.fullmatch(_VALUES.get(found[1], ""), found[2]):
            return None
        given[found[1]] = found[2]
    cipher = given.get("cipher-algo", "aes128")
    data_key_len = _KEY_LENGTHS[cipher]
    key_len = _KEY_LENGTHS[given.get("s2k-cipher-algo", cipher)]
    has_session_key = given.get("sess-key") == "1"
    mode, level = int(given.get("s2k-mode", 3)), int(given.get("compress-level", 6))
    count = int(given.get("s2k-count", -1))
    if count != -1 and not (mode == 3 and _COUNTS[0] <= count <= _COUNTS[-1]):
        return None
    if key_len != data_key_len and not has_session_key:
        return None
    return _Options(
        key_len,
        data_key_len if has_session_key else 0,
        mode,
        -1 if count == -1 else next(n for n, each in enumerate(_COUNTS) if each >= count),
        int(given.get("compress-algo", 0)) if level else 0,
        level,
        given.get("convert-crlf") == "1",
        given.get("unicode-mode") == "1",
    )


class NativeWriter:
    """None always means: ask pgcrypto."""

    def __init__(self, form: LegacyForm, secrets: LegacySecrets, encoding: str) -> None:
        self._form = form
        self._secrets = secrets
        self._encoding = encoding
        self._options = _Options() if form.is_raw else _parse(form.options)
        # The prefix, the outer layers and the choice of a secret are seen to here.
        bare = replace(form, storage=storage.layers(form.storage)[0], prefix="", secret_by="")
        self._native = native_form(bare, (b"any",), encoding)

    def write(self, plaintexts: Sequence[Row]) -> list[bytes | None]:
        """Each plaintext is as it was sealed, and so text is UTF-8."""
        results: list[bytes | None] = [None] * len(plaintexts)
        if not (options := self._options) or not self._native:
            return results
        kind = b"b" if not self._form.is_text else b"u" if options.unicode else b"t"
        header = kind + b"\0" + (int(time.time()) % 2**32).to_bytes(4, "big")
        # Messages share vector lanes whatever their passphrases. A raw key needs a call of its own.
        per_row = bool(self._form.secret_by) and not self._form.is_raw
        by_secret: dict[tuple[bytes, ...], dict[int, bytes]] = defaultdict(dict)
        for row, (plaintext, tenant) in enumerate(plaintexts):
            secret = self._secrets.of(tenant)[:1]
            if any(secret) and (content := self._content(plaintext, header, options)) is not None:
                by_secret[() if per_row else secret][row] = content
        for secret, contents in by_secret.items():
            keys = secret or tuple(self._secrets.of(plaintexts[row].tenant)[0] for row in contents)
            written = _native.write_batch(
                self._native._replace(secrets=keys, secret_per_row=per_row),
                tuple(contents.values()),
                (options.key_len, options.session_key_len, options.s2k_mode, options.coded_count),
                os.urandom(_RANDOM_BYTES * len(contents)),
            )
            for row, stored in zip(contents, written, strict=True):
                results[row] = stored and self._form.stored(stored, self._secrets.style)
        return results

    def _content(self, plaintext: bytes, header: bytes, options: _Options) -> bytes | None:
        """What is encrypted. `header` is the start of a literal packet."""
        if self._form.is_raw:
            return plaintext if is_plaintext(self._secrets.plaintext, plaintext) else None
        data = self._text(plaintext, options) if self._form.is_text else plaintext
        if data is None:
            return None
        packet = openpgp.streamed(_LITERAL, header + data)
        if not options.compression:
            return packet
        stream = zlib.compress(packet, options.level, -15 if options.compression == 1 else 15)
        return openpgp.streamed(_COMPRESSED, bytes([options.compression]) + stream)

    def _text(self, text: bytes, options: _Options) -> bytes | None:
        if to_utf8(text, "UTF8") is None:
            return None
        if self._encoding == "LATIN1" and not text.isascii():
            try:
                latin1 = text.decode().encode("latin-1")
            except UnicodeEncodeError:
                return None
            text = text if options.unicode else latin1
        elif self._encoding not in ("UTF8", "SQL_ASCII") and not text.isascii():
            return None
        return text.replace(b"\n", b"\r\n") if options.converts_crlf else text
