"""The C core's lookup tags, against the standard library's HMAC."""

import hmac
import json
import random
import unicodedata
from hashlib import sha256
from pathlib import Path

import pytest

from aegis_migrate.ciphers import _native

SECRET = bytes(range(32))
TABLE = Path(__file__).parents[2] / "examples/case-folding.json"
FOLDING = {
    code: code + offset
    for first, last, step, offset in json.loads(TABLE.read_text())["runs"]
    for code in range(first, last + 1, step)
}


def expected(normalised):
    return hmac.digest(SECRET, normalised, "sha256")[:16]


def folded(data):
    text = data.decode(errors="surrogateescape")
    return text.translate(FOLDING).encode(errors="surrogateescape")


@pytest.mark.parametrize("path", ["portable", None])
def test_an_exact_tag_is_hmac_sha256(path):
    _native.force_path("s2k", path)
    try:
        for length in [*range(200), 100_000]:
            data = random.Random(length).randbytes(length)
            assert _native.lookup_tag(SECRET + b"exact", data) == expected(data)
    finally:
        _native.force_path("s2k", None)


def test_caseless_folds_every_character_and_leaves_other_bytes():
    everything = "".join(map(chr, range(0x110000))).encode(errors="surrogatepass")
    pieces = [
        b"A",
        b"\xc3",
        b"\x84",
        b"\xc1\x81",
        b"\xe0\x83\x84",
        "ȺK𐐀".encode(),
        b"\xf8",
        b"\xf0",
    ]
    mixes = [b"".join(random.Random(n).choices(pieces, k=n % 90)) for n in range(900)]
    for data in [everything, *mixes]:
        assert _native.lookup_tag(SECRET + b"caseless", data) == expected(folded(data))


def test_the_table_is_unicodes_simple_folding_and_never_changes():
    assert sha256(repr(sorted(FOLDING.items())).encode()).hexdigest()[:16] == "9af1e22bb46eb1e5"
    assert "ẞßİIıΣςſ".translate(FOLDING) == "ßßİiıσσs"  # noqa: RUF001
    for code, to in FOLDING.items():
        if unicodedata.category(chr(code)) != "Cn" and len(full := chr(code).casefold()) == 1:
            assert full == chr(to)


@pytest.mark.parametrize("key", [b"", SECRET, SECRET + b"upper", b"exact"])
def test_a_malformed_key_is_refused(key):
    with pytest.raises(ValueError, match="a lookup key is 32 bytes"):
        _native.lookup_tag(key, b"a")
