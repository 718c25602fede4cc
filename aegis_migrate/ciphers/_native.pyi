from collections.abc import Sequence
from typing import Literal

Primitive = Literal["aes", "s2k"]
_Form = tuple[int, int, tuple[bytes, ...], bool, bool, bool, bytes, bool]  # fast_path.Form
_Key = tuple[int, int, bytes, bytes]  # format, id, secret and lookup key
_Column = tuple[bytes | None, ...]
# The rows left; some finished rows with their plaintexts; the digests; the sealed values.
_Outcome = tuple[list[int], list[tuple[int, bytes]], list[bytes | None], list[bytes | None]]

def paths(primitive: Primitive, /) -> list[str]: ...
def current_path(primitive: Primitive, /) -> str: ...
def force_path(primitive: Primitive, name: str | None, /) -> None: ...
def aegis_encrypt(key: bytes, nonce: bytes, plain: bytes, ad: bytes, tag_len: int, /) -> bytes: ...
def aegis_decrypt(
    key: bytes, nonce: bytes, sealed: bytes, ad: bytes, tag_len: int, /
) -> bytes | None: ...
def lookup_tag(lookup_key: bytes, plaintext: bytes, /) -> bytes: ...
def pgp_open(
    messages: Sequence[bytes], passphrase: bytes, own: Sequence[bytes] = ..., /
) -> tuple[bytes, list[bytes]]:
    """Each message's kind (one byte of `am_pgp_kind`) and its data, empty if unopened.

    `own` has a passphrase for each message, which is used instead unless it is empty.
    """

def pgp_literal(packet: bytes, /) -> tuple[int, bytes]:
    """The kind and data of an inflated literal packet."""

def time_s2k(messages: Sequence[bytes], passphrase: bytes, /) -> float:
    """Seconds that deriving these messages' keys takes, and nothing else."""

def time_aegis(key_len: int, size: int, repeats: int, /) -> float:
    """Seconds that `repeats` encryptions of `size` bytes take."""

def seal_batch(form: _Form, stored: _Column, key: _Key, nonces: bytes, /) -> _Outcome: ...
def compare_batch(
    form: _Form, stored: _Column, copies: _Column, keys: tuple[_Key, ...], /
) -> _Outcome:
    """The rows left are those that it did not find equal. The last two lists are empty."""

def write_batch(
    form: _Form, contents: tuple[bytes, ...], options: tuple[int, int, int, int], random: bytes, /
) -> list[bytes | None]:
    """Stored values, from OpenPGP packets or raw plaintexts. The options are `am_pgp_options`."""

def pg_array(element_oid: int, items: _Column, /) -> bytes:
    """A one-dimensional array in PostgreSQL's binary form."""
