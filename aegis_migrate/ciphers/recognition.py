"""What stored values say about themselves, without a secret."""

import binascii
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from aegis_migrate.ciphers import openpgp, storage

_WHOLE = 64  # whole in hex, in base64 before its first line break, and in cipher blocks
_LONGEST_PREFIX = 64
START_BYTES = _LONGEST_PREFIX + _WHOLE
_ENCODED = re.compile(rb"(\\x)?[A-Za-z0-9+/=]{12,}\s*")
_BASE64_DIGITS = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
_QUARTETS = rb"(?:[A-Za-z0-9+/]{4})+"
_PATTERN_PLACES = 28
_LONGEST_START = 8192  # holds any first packet, in three layers of hex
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


def parsed(data: bytes) -> Message | None:
    """Stricter than the trigger's test, since a column of random bytes must not pass."""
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


def begins_with_message(
    start: bytes, takes_any_armor: bool = False, depth: int = storage.MOST_LAYERS
) -> bool:
    """For the first part of a value in any storage, which may be quoted as in JSON or an array.

    Armor can also hold a signed message, or a raw form's bytes.
    """
    start = start[:_LONGEST_START]
    if parsed(start) or re.match(rb"\\+303\\+015\\+004", start):
        return True
    if re.match(rb"\s*-----BEGIN PGP MESSAGE", start):
        if takes_any_armor:
            return True
        start = re.split(rb"\n\r?\n", start.strip(), maxsplit=1)[-1]
    inner = []
    if depth and (digits := re.match(rb"\s*\\*x?((?:[0-9a-fA-F]{2})+)", start)):
        inner.append(binascii.a2b_hex(digits[1]))
    if depth and (digits := re.match(_QUARTETS, re.sub(rb"\\+[rn]|\s|\\+(?=/)", b"", start))):
        inner.append(binascii.a2b_base64(digits[0]))
    return any(begins_with_message(each, takes_any_armor, depth - 1) for each in inner)


@cache
def encoded_start_pattern() -> str:
    """A regular expression for how a message starts in hex or base64, in any layers of them."""
    any_byte, small = bytes(range(256)), bytes(range(192))
    packets = [
        [b"\xc3", small, b"\4", bytes(range(2, 11)), b"\0\1\3", bytes(range(1, 12))],
        [b"\xc1", small, b"\3", *[any_byte] * 8, b"\1\2\x10"],
        [b"\xc1", bytes(range(192, 197)), any_byte, b"\3", *[any_byte] * 8, b"\1\2\x10"],
    ]
    literals = [[bytes([c]) for c in text] for text in (b"-----BEGIN PGP", rb"\303\015\004")]
    found, starts = [], packets + literals
    for _ in range(storage.MOST_LAYERS):
        in_hex = [
            _in_digits(each, 4, (b"0123456789abcdef", b"0123456789ABCDEF")) for each in starts
        ]
        starts = in_hex + [_in_digits(each, 6, (_BASE64_DIGITS,)) for each in starts]
        found += starts
        starts += [[b"\\", b"x", *each] for each in in_hex]
    texts = (b"".join(b"[%s]" % digits for digits in start).decode() for start in found)
    return f"x?(?:{'|'.join(dict.fromkeys(texts))})"


def _in_digits(start: list[bytes], bits: int, alphabets: Sequence[bytes]) -> list[bytes]:
    """Given the bytes that each place may hold, the digits that each place of its encoding may."""
    places = []
    for at in range(0, min(len(start) * 8 // bits, _PATTERN_PLACES) * bits, bits):
        first, used = divmod(at, 8)
        spill = max(0, used + bits - 8)
        high = {(byte << used & 0xFF) >> (8 - bits) for byte in start[first]}
        low = {byte >> (8 - spill) for byte in start[first + 1]} if spill else {0}
        places.append(bytes(sorted({a[h | lo] for a in alphabets for h in high for lo in low})))
    return places


def pgp_storage(values: Sequence[bytes]) -> str | None:
    """The storage in which most values are messages, if any is."""
    counts = Counter(name for v in values for name, data in storage.readings(v) if parsed(data))
    return max(counts, key=counts.__getitem__, default=None)


def pgp_framing(values: Sequence[bytes]) -> Framing | None:
    """The prefix and the storage in which most values are messages, if any is."""
    best, most = None, 0
    for prefix, rests in prefixes(values):
        if name := pgp_storage(rests[: 5 if prefix else None]):
            count = sum(bool(parsed(storage.decode(name, rest) or b"")) for rest in rests)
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


def raw_framings(values: Sequence[bytes]) -> Iterator[Framing]:
    """Each prefix and storage in which most values are whole blocks of random bytes."""
    for prefix, rests in prefixes(values):
        if name := _raw_storage(rests):
            yield Framing(prefix, name)


def _raw_storage(values: Sequence[bytes]) -> str | None:
    filled = [value for value in values if value.strip()]
    for name in dict.fromkeys(name for value in filled[:8] for name, _ in storage.readings(value)):
        decoded = {value: storage.decode(name, value) or b"" for value in filled}
        blocks = {value: data for value, data in decoded.items() if data and len(data) % 8 == 0}
        fits = sum(value in blocks for value in filled) >= 0.75 * len(filled)
        # ECB and a fixed IV repeat the blocks that plaintexts share, so each counts once.
        pieces = (d[at : at + 8] for d in blocks.values() for at in range(0, min(len(d), 4096), 8))
        if fits and _looks_random(b"".join(dict.fromkeys(pieces))[:4096]):
            return name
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
