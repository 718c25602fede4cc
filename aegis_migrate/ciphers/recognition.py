"""What stored values say about themselves, without a secret."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from aegis_migrate.ciphers import openpgp, storage

_WHOLE = 64  # whole in hex, in base64 before its first line break, and in cipher blocks
_LONGEST_PREFIX = 64
START_BYTES = _LONGEST_PREFIX + _WHOLE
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


class Framing(NamedTuple):
    """What surrounds the messages of a column."""

    prefix: str
    storage: str


def prefixes(values: Sequence[bytes]) -> Iterator[tuple[str, list[bytes]]]:
    """Each ASCII start that most values share, from the empty one up, with what follows it."""
    sharing = filled = [value for value in values if value.strip()]
    prefix = b""
    while len(sharing) * 2 > len(filled) and len(prefix) <= _LONGEST_PREFIX:
        yield prefix.decode(), [value[len(prefix) :] for value in sharing]
        longer = Counter(value[: len(prefix) + 1] for value in sharing).most_common(1)[0][0]
        if longer == prefix or not longer.isascii() or 0 in longer:
            return
        prefix, sharing = longer, [value for value in sharing if value.startswith(longer)]


def is_promising(starts: Sequence[bytes], is_bytea: bool) -> bool:
    """Whether a column is worth a closer look, by the first bytes of its values."""
    if any(b"-----BEGIN PGP MESSAGE" in start for start in starts):
        return True
    return any(
        _is_promising([rest[:_WHOLE] for rest in rests[: 20 if prefix else None]], is_bytea)
        for prefix, rests in prefixes(starts)
    )


def _is_promising(filled: Sequence[bytes], is_bytea: bool) -> bool:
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
    return parsed(storage.decode(storage_name, stored) or b"")


def parsed(data: bytes) -> Message | None:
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


def pgp_framing(values: Sequence[bytes]) -> Framing | None:
    """The prefix and the storage in which most values are messages, if any is."""
    best, most = None, 0
    for prefix, rests in prefixes(values):
        if name := pgp_storage(rests[: 5 if prefix else None]):
            count = sum(bool(message(name, rest)) for rest in rests)
            # `dearmor` skips whole lines, but the application may expect its own.
            is_lead = name == "armor" and prefix.strip() and prefix.endswith("\n")
            if count > most or (count == most and is_lead):
                best, most = Framing(prefix, name), count
        if most * 2 > len(values) and best and (best.storage != "armor" or "-----" in prefix):
            break
    return best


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
        # ECB and a fixed IV repeat the blocks that plaintexts share, so each counts once.
        pieces = (d[at : at + 8] for d in blocks.values() for at in range(0, min(len(d), 4096), 8))
        if fits and _looks_random(b"".join(dict.fromkeys(pieces))[:4096]):
            return name, list(blocks)
    return None


def _looks_random(data: bytes) -> bool:
    if len(data) < 16:
        return False
    high = sum(byte >> 7 for byte in data)
    expected_kinds = 256 * (1 - (255 / 256) ** len(data))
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
    has_message = any(_starts_a_message(stored[at : at + _WHOLE]) for at in range(_LONGEST_PREFIX))
    return is_readable(stored) and not is_encoded and not has_message
