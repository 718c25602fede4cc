"""OpenPGP packets: their framing, and what can be read without a secret (RFC 4880)."""

from collections.abc import Iterator
from dataclasses import dataclass

CIPHER_NAMES = {2: "3des", 3: "cast5", 4: "bf", 7: "aes128", 8: "aes192", 9: "aes256"}
_PUBLIC_SESSION_KEY, _SYMMETRIC_SESSION_KEY = 1, 3
_CHUNK, _CHUNK_LENGTH = 2**14, bytes([224 + 14])
_PUBLIC_TAG_OF_SECRET = {5: 6, 7: 14}
# By algorithm: RSA in its three uses, Elgamal, DSA.
_PUBLIC_NUMBERS = {1: 2, 2: 2, 3: 2, 16: 3, 17: 4}


@dataclass(frozen=True)
class Header:
    """The clear start of an encrypted message. Only `public` is known of a public-key one."""

    public: bool
    cipher: str = ""
    s2k_mode: int = 3
    sha1: bool = True
    session_key: bool = False
    s2k_count: int = 0  # the bytes hashed to derive its key


def packets(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each packet's tag and body, up to the first that is damaged or has partial lengths."""
    at = 0
    while at + 2 <= len(data) and data[at] & 0x80:
        first, second = data[at], data[at + 1]
        if not first & 0x40:
            if first & 3 == 3:
                return
            tag, start = (first >> 2) & 0x0F, at + 1 + (1 << (first & 3))
            size = int.from_bytes(data[at + 1 : start], "big")
        elif second < 192:
            tag, start, size = first & 0x3F, at + 2, second
        elif second < 224:
            tag, start = first & 0x3F, at + 3
            size = int.from_bytes(data[at + 1 : start], "big") - 0xC000 + 192
        elif second == 255:
            tag, start = first & 0x3F, at + 6
            size = int.from_bytes(data[at + 2 : start], "big")
        else:
            return
        at = start + size
        if at > len(data):
            return
        yield tag, data[start:at]


def streamed(tag: int, body: bytes) -> bytes:
    """A packet as pgcrypto frames it: in chunks of 16 kB, and then the rest."""
    size = len(body) % _CHUNK
    whole = len(body) - size
    if size < 192:
        length = bytes([size])
    elif size < 8384:
        length = (0xC000 + size - 192).to_bytes(2, "big")
    else:
        length = b"\xff" + size.to_bytes(4, "big")
    chunks = [_CHUNK_LENGTH + body[at : at + _CHUNK] for at in range(0, whole, _CHUNK)]
    return b"".join([bytes([0xC0 | tag]), *chunks, length, body[whole:]])


def starts_like_a_message(data: bytes) -> bool:
    """True for a session-key packet's first bytes, even if the rest is damaged."""
    first = data[:1]
    if first in (b"\xc3", b"\x8c"):
        return data[2:3] == b"\x04"
    if first == b"\xc1" and len(data) > 1:
        version_at = 2 if data[1] < 192 else 6 if data[1] == 255 else 3
    elif first in (b"\x84", b"\x85"):
        version_at = 2 if first == b"\x84" else 3
    else:
        return False
    return data[version_at : version_at + 1] == b"\x03"


def header(message: bytes) -> Header | None:
    tag, body = next(packets(message), (0, b""))
    if tag == _PUBLIC_SESSION_KEY and body[:1] == b"\x03":
        return Header(public=True)
    if tag != _SYMMETRIC_SESSION_KEY or len(body) < 4 or body[0] != 4:
        return None
    specifier_len = {0: 4, 1: 12}.get(body[2], 13)
    cipher = CIPHER_NAMES.get(body[1], "")
    is_iterated = body[2] == 3 and len(body) > 12
    count = (16 + (body[12] & 15)) << ((body[12] >> 4) + 6) if is_iterated else 0
    return Header(False, cipher, body[2], body[3] == 2, len(body) > specifier_len, count)


def public_key(private_key: bytes) -> bytes:
    """The public half of an exported private key, as `pgp_pub_encrypt` wants it; b"" if none."""
    found = []
    for tag, body in packets(private_key):
        if tag in _PUBLIC_TAG_OF_SECRET and len(body) > 6:
            # An unknown algorithm is left as a stub: pgcrypto skips the primary key unread.
            end = 6
            for _ in range(_PUBLIC_NUMBERS.get(body[5], 0)):
                end += 2 + (int.from_bytes(body[end : end + 2], "big") + 7) // 8
            first = bytes([0xC0 | _PUBLIC_TAG_OF_SECRET[tag], 255])
            found.append(first + len(body[:end]).to_bytes(4, "big") + body[:end])
    return b"".join(found)
