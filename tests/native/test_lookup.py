"""The C core's lookup tags, against the standard library's HMAC."""

import hmac
import json
import random
import re
import unicodedata
from hashlib import sha256
from itertools import product
from pathlib import Path

import pytest

from aegis_migrate.ciphers import _native, lookup

SECRET = bytes(range(32))
TABLE = Path(__file__).parents[2] / "examples/case-folding.json"
FOLDING, ADDED = (
    {
        code: code + offset
        for first, last, step, offset in json.loads(TABLE.read_text())[runs]
        for code in range(first, last + 1, step)
    }
    for runs in ("runs", "added_runs")
)
DOT = "\N{COMBINING DOT ABOVE}"


def expected(normalised):
    return hmac.digest(SECRET, normalised, "sha256")[:16]


def folded(data):
    text = data.decode(errors="surrogateescape")
    return text.translate(FOLDING).encode(errors="surrogateescape")


def folded_2(data):
    text = data.decode(errors="surrogateescape").translate(FOLDING | ADDED)
    return re.sub(f"i{DOT}+", "i", text).encode(errors="surrogateescape")


@pytest.mark.parametrize("path", ["portable", None])
def test_an_exact_tag_is_hmac_sha256(path):
    _native.force_path("s2k", path)
    try:
        for length in [*range(200), 100_000]:
            data = random.Random(length).randbytes(length)
            assert _native.lookup_tag(SECRET + b"exact", data) == expected(data)
    finally:
        _native.force_path("s2k", None)


@pytest.mark.parametrize(("name", "fold"), [(b"caseless", folded), (b"caseless-2", folded_2)])
def test_caseless_folds_every_character_and_leaves_other_bytes(name, fold):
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
        *(each.encode() for each in ["I", "İ", DOT, DOT * 2]),
    ]
    mixes = [b"".join(random.Random(n).choices(pieces, k=n % 90)) for n in range(900)]
    dots_across_blocks = [("a" * n + "İ" + DOT * 70).encode() for n in range(130)]
    for data in [everything, *mixes, *dots_across_blocks]:
        assert _native.lookup_tag(SECRET + name, data) == expected(fold(data))


def test_the_table_is_unicodes_simple_folding_and_never_changes():
    assert sha256(repr(sorted(FOLDING.items())).encode()).hexdigest()[:16] == "9af1e22bb46eb1e5"
    assert "ẞßİIıΣςſ".translate(FOLDING) == "ßßİiıσσs"  # noqa: RUF001
    for code, to in FOLDING.items():
        if unicodedata.category(chr(code)) != "Cn" and len(full := chr(code).casefold()) == 1:
            assert full == chr(to)


def test_the_added_runs_only_add_and_never_change():
    assert sha256(repr(sorted(ADDED.items())).encode()).hexdigest()[:16] == "571ddb1431b24ff9"
    assert not ADDED.keys() & {*FOLDING, *FOLDING.values(), *ADDED.values()}
    assert not FOLDING.keys() & ADDED.values()


def test_number_trims_plain_decimals_and_nothing_else():
    for length in range(7):
        for text in map("".join, product("-.09/:", repeat=length)):
            trimmed = text
            if re.fullmatch(r"-?[0-9]+\.[0-9]+", text):
                trimmed = text.rstrip("0").removesuffix(".")
            trimmed = "0" if trimmed == "-0" else trimmed
            tag = _native.lookup_tag(SECRET + b"number", text.encode())
            assert tag == expected(trimmed.encode()), text


def test_a_keys_length_shows_its_normaliser():
    for name in lookup.NORMALISERS:
        key = lookup.new_key(name)
        assert len(lookup.tag(key, b"")) == lookup.TAG_LEN
        assert lookup.normaliser_by_length(len(key)) == name


@pytest.mark.parametrize("key", [b"", SECRET, SECRET + b"upper", SECRET + b"caseless-3", b"exact"])
def test_a_malformed_key_is_refused(key):
    with pytest.raises(ValueError, match="a lookup key is 32 bytes"):
        _native.lookup_tag(key, b"a")
