"""How a column holds pgcrypto's bytes: as they are, or in the usual text encodings.

A storage may have layers. "armor+base64" is armor that was then encoded as base64.
"""

import base64
import binascii
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

STORAGES = ("bytea", "text", "hex", "base64", "armor")
ENCODINGS = STORAGES[1:]
MOST_LAYERS = 3

# `dearmor` skips any lines before the first that starts with -----BEGIN, and all after the last.
_ARMOR = re.compile(
    rb"(?:(?!-----BEGIN)[\t\r -~]*\n)*+-----BEGIN [A-Z ]+-----\r?\n(?:[A-Za-z][ -~]*\r?\n)*\r?\n"
    rb"([A-Za-z0-9+/=\r\n]*?)\r?\n=([A-Za-z0-9+/]{4})\r?\n-----END [A-Z ]+-----"
    rb"(?:[\r\n][\t\r\n -~]*)?"
)
_ARMOR_HEADERS = re.compile(rb"^-----BEGIN[^\n]*\n((?:[^\r\n][^\n]*\n)*)", re.MULTILINE)
_BASE64_LINE, _BYTES_A_LINE = 76, 57  # where PostgreSQL's `encode` breaks lines
# Whether a high byte is text depends on the database's encoding, so only the server can tell.
_ESCAPED = re.compile(rb"(?:[^\\\x00\x80-\xff]++|\\\\|\\[0-3][0-7]{2})*+")
_ESCAPE = re.compile(rb"\\(\\|[0-3][0-7]{2})")


class Style(NamedTuple):
    """What a storage leaves open, and an application may rely on all the same."""

    headers: bytes = b""  # of armor: whole lines
    one_line: bool = False  # base64 without line breaks

    def apply(self, layer: str, encoded: bytes) -> bytes:
        """Restyles what PostgreSQL's `armor` or `encode` wrote."""
        if layer == "base64" and self.one_line:
            return encoded.replace(b"\n", b"")
        return encoded.replace(b"\n", b"\n" + self.headers, 1) if layer == "armor" else encoded


USUAL_STYLE = Style()


def armor_headers(armored: bytes) -> list[bytes]:
    found = _ARMOR_HEADERS.search(armored)
    return found[1].splitlines() if found else []


def layers(storage: str) -> list[str]:
    """The innermost first, as the application applies them."""
    return storage.split("+")


def is_valid(storage: str) -> bool:
    found = layers(storage)
    return storage in STORAGES or (len(found) <= MOST_LAYERS and set(found) <= set(ENCODINGS))


def peel(storage: str, stored: bytes) -> Iterator[tuple[str, bytes]]:
    """Each layer that can be reached, from the outside, with the value that is encoded in it."""
    value: bytes | None = stored
    for layer in reversed(layers(storage)):
        if value is None:
            return
        yield layer, value
        value = _decode_layer(layer, value)


def in_layer(name: str, storage: str, stored: Sequence[bytes]) -> list[bytes]:
    """The values as they are in each layer of this kind."""
    return [value for each in stored for layer, value in peel(storage, each) if layer == name]


def shared_style(storage: str, stored: Sequence[bytes]) -> Style:
    """What all these values have in common."""
    first, *others = [*map(armor_headers, in_layer("armor", storage, stored))] or [[]]
    shared = [line for line in first if all(line in other for other in others)]
    digits = map(bytes.strip, in_layer("base64", storage, stored))
    long = [value for value in digits if len(value) > _BASE64_LINE]
    one_line = bool(long) and b"\n" not in b"".join(long)
    return Style(b"".join(line + b"\n" for line in shared), one_line)


def readings(stored: bytes, depth: int = MOST_LAYERS) -> Iterator[tuple[str, bytes]]:
    """Each storage in which the value decodes, and to what. Inner layers come first."""
    for layer in ENCODINGS if depth and stored.isascii() else ():
        if (decoded := _decode_layer(layer, stored)) and decoded != stored:
            for inner, message in readings(decoded, depth - 1):
                yield (layer if inner == "bytea" else f"{inner}+{layer}"), message
    yield "bytea", stored


def finish(storage: str, style: Style, encoded: bytes) -> bytes:
    """The stored value, given what PostgreSQL writes for the innermost layer."""
    innermost, *outer = layers(storage)
    value = style.apply(innermost, encoded)
    for layer in outer:
        value = style.apply(layer, _encode_layer(layer, value))
    return value


def _encode_layer(layer: str, data: bytes) -> bytes:
    if layer in ("text", "hex"):
        return b"\\x" * (layer == "text") + data.hex().encode()
    lines = base64.encodebytes(data)
    if layer == "base64":  # `encode` ends only a full line
        return lines[:-1] if len(data) % _BYTES_A_LINE else lines
    checksum = base64.b64encode(_crc24(data).to_bytes(3, "big"))
    return b"-----BEGIN PGP MESSAGE-----\n\n%s=%s\n-----END PGP MESSAGE-----\n" % (lines, checksum)


def decode(storage: str, stored: bytes) -> bytes | None:
    """The message in a stored value, or None if it is not plainly in this encoding.

    The server's decoders accept more than this does, but never give other bytes.
    """
    inner, _, layer = storage.rpartition("+")
    decoded = _decode_layer(layer, stored)
    return decode(inner, decoded) if inner and decoded is not None else decoded


def _decode_layer(layer: str, stored: bytes) -> bytes | None:
    try:
        match layer:
            case "bytea":
                return stored
            case "text":
                return _from_cast(stored)
            case "hex":
                return _from_hex(stored[2:] if stored[:2] in (b"\\x", b"\\X") else stored)
            case "base64":
                return _from_base64(stored)
            case _:
                return _from_armor(stored)
    except ValueError:
        return None


def _from_hex(digits: bytes) -> bytes:
    if b"\v" in digits or b"\f" in digits:  # Python skips these, but PostgreSQL does not
        raise ValueError
    return bytes.fromhex(digits.decode("ascii"))


def _from_base64(text: bytes) -> bytes:
    digits = text.translate(None, b" \t\r\n")
    if len(digits) % 4 or digits.endswith(b"==="):
        raise ValueError
    return binascii.a2b_base64(digits, strict_mode=True)


def _from_cast(text: bytes) -> bytes | None:
    if text.startswith(b"\\x"):
        return _from_hex(text[2:])
    if not _ESCAPED.fullmatch(text):
        return None
    return _ESCAPE.sub(lambda m: b"\\" if m[1] == b"\\" else bytes([int(m[1], 8)]), text)


def _from_armor(text: bytes) -> bytes | None:
    found = _ARMOR.fullmatch(text)
    if not found:
        return None
    message = _from_base64(found[1])
    return message if _crc24(message) == int.from_bytes(_from_base64(found[2]), "big") else None


def _crc24_of_byte(byte: int) -> int:
    crc = byte << 16
    for _ in range(8):
        crc = (crc << 1) ^ (0x1864CFB if crc & 0x800000 else 0)
    return crc


_CRC24 = [_crc24_of_byte(byte) for byte in range(256)]


def _crc24(data: bytes) -> int:
    crc = 0xB704CE
    for byte in data:
        crc = ((crc << 8) & 0xFFFFFF) ^ _CRC24[(crc >> 16) ^ byte]
    return crc
