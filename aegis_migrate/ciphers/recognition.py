"""What stored values say about themselves, without a secret."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from aegis_migrate.ciphers import openpgp, storage

START_BYTES = 64  # whole in hex, in base64 before its first line break, and in cipher blocks
_ENCODED = re.compile(rb"(\\x)?[A-Za-z0-9+/=]{12,}\s*")
_WITHOUT_MDC, _WITH_MDC = 9, 18
_DEFAULT_COUNTS = range(65536, 253952 + 1)  # pgcrypto draws one of these for each value


@dataclass(frozen=True)
class Message:
    """The clear part of an OpenPGP message."""

    header: openpgp.Header
    has_mdc: bool

    @property
    def style(self) -> "Message":
        """Without what varies from value to value under the same options."""
        return replace(self, header=replace(self.header, s2k_count=0))


def is_promising(starts: Sequence[bytes], is_bytea: bool) -> bool:
    """Whether a column is worth a closer look, by the first bytes of its values."""
    filled = [start for start in starts if start.strip()]
    if any(map(_starts_a_message, filled)):
        return True
    fitting = sum(
        bool(_ENCODED.fullmatch(start)) or (is_bytea and len(start) % 8 == 0) for start in filled
    )
    return fitting * 2 > len(filled)


def _starts_a_message(start: bytes) -> bool:
    return start.startswith((b"-----BEGIN PGP MESSAGE", rb"\303", rb"\301")) or any(
        openpgp.starts_like_a_message(storage.decode(name, start) or b"")
        for name in storage.STORAGES
    )


def message(storage_name: str, stored: bytes) -> Message | None:
    """Stricter than the trigger's test, since a column of random bytes must not pass."""
    data = storage.decode(storage_name, stored) or b""
    header = openpgp.header(data)
    if header is None or not (header.public or (header.cipher and header.s2k_mode in (0, 1, 3))):
        return None
    _, body = next(openpgp.packets(data))
    following = data[data.index(body) + len(body) :][:1]
    if not following or not following[0] & 0x80:
        return None
    tag = following[0] & 0x3F if following[0] & 0x40 else following[0] >> 2 & 0x0F
    if tag not in (_WITHOUT_MDC, _WITH_MDC):
        return None
    return Message(header, tag == _WITH_MDC)


def pgp_storage(values: Sequence[bytes]) -> str | None:
    """The storage in which most values are messages, if any is."""
    counts = {name: sum(bool(message(name, v)) for v in values) for name in storage.STORAGES}
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] else None


def pgp_options(messages: Sequence[Message]) -> list[str]:
    """The options that make pgcrypto write what most of these are, as far as that shows."""
    usual = Counter(each.style for each in messages).most_common(1)[0][0]
    header = usual.header
    options = {
        f"cipher-algo={header.cipher}": header.cipher not in ("", "aes128"),
        f"s2k-mode={header.s2k_mode}": header.s2k_mode != 3,
        "s2k-digest-algo=md5": not header.sha1,
        "sess-key=1": header.session_key,
        "disable-mdc=1": not usual.has_mdc,
    }
    count, times = Counter(each.header.s2k_count for each in messages).most_common(1)[0]
    if count and times * 2 > len(messages):
        options[f"s2k-count={count}"] = times >= 8 or count not in _DEFAULT_COUNTS
    return [option for option, applies in options.items() if applies]


def raw_storage(values: Sequence[bytes]) -> tuple[str, list[bytes]] | None:
    """The storage in which most values are whole blocks of random bytes, and those values."""
    filled = [value for value in values if value.strip()]
    for name in storage.STORAGES:
        decoded = {value: storage.decode(name, value) or b"" for value in filled}
        blocks = {value: data for value, data in decoded.items() if data and len(data) % 8 == 0}
        fits = sum(value in blocks for value in filled) >= 0.75 * len(filled)
        if fits and _looks_random(b"".join(blocks.values())[:4096]):
            return name, list(blocks)
    return None


def _looks_random(data: bytes) -> bool:
    if len(data) < 16:
        return False
    high = sum(byte >> 7 for byte in data)
    expected_kinds = 256 * (1 - (255 / 256) ** len(data))
    # Loose, because ECB and a fixed IV repeat the blocks that plaintexts share.
    is_balanced = abs(high - len(data) / 2) <= max(1.9 * math.sqrt(len(data)), len(data) / 4)
    return is_balanced and len(set(data)) >= 0.7 * expected_kinds


def is_readable(data: bytes) -> bool:
    """Text in UTF-8, or in an older encoding with a few accents."""
    text = data.decode(errors="replace")
    if re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]", text):
        return False
    return text.count("\ufffd") * 4 <= len(text)


def is_clear_text(stored: bytes) -> bool:
    """True only for what can't be ciphertext in some other storage, whole or damaged."""
    is_encoded = re.fullmatch(rb"\\x.*|-----BEGIN.*|[A-Za-z0-9+/=\r\n]{22,}", stored, re.DOTALL)
    return is_readable(stored) and not is_encoded and not _starts_a_message(stored[:START_BYTES])
