from collections.abc import Sequence
from typing import Literal

Primitive = Literal["aes", "s2k"]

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
