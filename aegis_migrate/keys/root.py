"""Root keys: 32 bytes that wrap every other key, known everywhere by their fingerprint."""

import hashlib
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from aegis_migrate.errors import AegisMigrateError, SecretUnavailable, UsageError
from aegis_migrate.keys import providers, wrapped
from aegis_migrate.playbook.model import RootKeySource

ROOT_KEY_LEN = 32
_MAX_BYTES = 100_000


def fingerprint(root: bytes) -> str:
    return hashlib.sha256(b"aegis-migrate root key" + root).hexdigest()[:16]


def generate() -> bytes:
    return os.urandom(ROOT_KEY_LEN)


def load(root: RootKeySource) -> list[bytes]:
    """Every root key in the source. There are two while one replaces the other."""
    try:
        text = providers.read(root.source)
    except SecretUnavailable as error:
        raise SecretUnavailable(
            f"No root key. {error.cause}",
            "Fetch the root key that this database uses, or make a first one with "
            "`aegis-migrate keys init`.",
        ) from None
    origin = str(root.source)
    if root.hsm:
        return wrapped.unwrap(root.hsm, _lines(text, origin), origin)
    return parse(text, origin)


def parse(text: bytes, origin: str) -> list[bytes]:
    roots = []
    for number, digits in _lines(text, origin):
        if digits.startswith(wrapped.MARK):
            raise UsageError(
                f"Line {number} of {origin} is a root key that an HSM has wrapped.",
                "Name that HSM in keys.root, with `pkcs11` or `yubihsm`.",
            )
        if not re.fullmatch(rb"[0-9a-fA-F]{64}", digits):
            found = f"{len(digits)} characters" if len(digits) != 64 else "other characters"
            raise UsageError(
                f"Line {number} of {origin} is not a root key: it has {found}.",
                "A root key is 64 hex digits on a line of its own.",
            )
        roots.append(bytes.fromhex(digits.decode()))
    return roots


class NoKeyInside(UsageError):
    """The source is empty, or holds only comments."""


def _lines(text: bytes, origin: str) -> list[tuple[int, bytes]]:
    if len(text) > _MAX_BYTES:
        raise UsageError(f"There is too much in {origin}.", "A root key is 64 hex digits.")
    numbered = enumerate((line.strip() for line in text.splitlines()), start=1)
    found = [(number, line) for number, line in numbered if line and not line.startswith(b"#")]
    if not found:
        raise NoKeyInside(f"There is no root key in {origin}.", "A root key is 64 hex digits.")
    return found


def as_text(roots: Sequence[bytes], hsm: wrapped.Hsm | None = None) -> bytes:
    """What `load` reads. Several keys are labelled, so that the right one can be taken out."""
    by_fingerprint = {fingerprint(root): root for root in roots}
    if hsm:
        return wrapped.wrap(hsm, by_fingerprint)
    if len(by_fingerprint) == 1:
        return f"{roots[0].hex()}\n".encode()
    return "".join(f"# {name}\n{root.hex()}\n" for name, root in by_fingerprint.items()).encode()


def write_new_file(path: Path, content: bytes) -> None:
    """Mode 0600, whole or not at all, on disk before we return, and never over another file."""
    try:
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.") as draft:
            draft.write(content)
            draft.flush()
            os.fsync(draft.fileno())
            try:
                os.link(draft.name, path)
            except FileExistsError:
                raise
            except OSError:  # a file system without hard links
                _write_in_place(path, content)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise AegisMigrateError(
            f"Can't create {path}: {error.strerror}.",
            "A key file is never overwritten. Name a new file in a folder that you can write.",
        ) from None


def _write_in_place(path: Path, content: bytes) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
