"""Root keys: 32 bytes that wrap every other key, known everywhere by their fingerprint."""

import hashlib
import os
import re
from pathlib import Path

from aegis_migrate.errors import AegisMigrateError, SecretUnavailable, UsageError
from aegis_migrate.keys import providers
from aegis_migrate.playbook.model import RootKeySource

ROOT_KEY_LEN = 32


def fingerprint(root: bytes) -> str:
    return hashlib.sha256(b"aegis-migrate root key" + root).hexdigest()[:16]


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
    return parse(text, str(root.source))


def parse(text: bytes, origin: str) -> list[bytes]:
    roots = []
    for number, line in enumerate(text.splitlines(), start=1):
        digits = line.strip()
        if not digits or digits.startswith(b"#"):
            continue
        if not re.fullmatch(rb"[0-9a-fA-F]{64}", digits):
            found = f"{len(digits)} characters" if len(digits) != 64 else "other characters"
            raise UsageError(
                f"Line {number} of {origin} is not a root key: it has {found}.",
                "A root key is 64 hex digits on a line of its own.",
            )
        roots.append(bytes.fromhex(digits.decode()))
    if not roots:
        raise UsageError(f"There is no root key in {origin}.", "A root key is 64 hex digits.")
    return roots


def write_new_file(path: Path, content: bytes) -> None:
    """Mode 0600, on disk before we return, and never over another file."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        raise AegisMigrateError(
            f"Can't create {path}: {error.strerror}.",
            "A key file is never overwritten. Name a new file in a folder that you can write.",
        ) from None
    with os.fdopen(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(descriptor)
