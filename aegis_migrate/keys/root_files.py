"""Makes the files that hold root keys. Nothing here replaces a key, or needs a database."""

import logging
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from aegis_migrate.errors import AegisMigrateError, GateError, SecretUnavailable, UsageError
from aegis_migrate.keys import providers, root
from aegis_migrate.keys.wrapped import Hsm
from aegis_migrate.playbook.model import RootKeySource, SecretSource

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    roots: list[bytes] = field(repr=False)
    file: Path | None  # None for a variable or a command
    is_written: bool = False

    @property
    def fingerprints(self) -> list[str]:
        return [root.fingerprint(each) for each in self.roots]


def init(source: RootKeySource, out: Path | None) -> Outcome:
    """`out` takes the key for a variable or a command, which we can't write."""
    given = source.source
    if given.kind == "file":
        if out:
            raise UsageError(f"The playbook names {given}, so --out does not apply.")
        return extend(given.path, source.hsm, [])
    try:
        providers.read(given)
    except AegisMigrateError as error:
        if out:
            return extend(out, source.hsm, [])
        doubt = "" if isinstance(error, SecretUnavailable) else f" {error.remedy}"
        raise UsageError(
            f"{error.cause} A new root key is never printed, and can't be put there for you.",
            "If there is none yet, run `aegis-migrate keys init --out FILE`, and move that file's "
            f"text into your secret store.{doubt}",
        ) from None
    return Outcome(root.load(source), None)


def extend(path: Path, hsm: Hsm | None, current: Sequence[bytes]) -> Outcome:
    """Writes a new root key and then the current ones. An existing file is only read."""
    if (found := _read(path, hsm)) is not None:
        return Outcome(found, path)
    roots = [root.generate(), *current]
    root.write_new_file(path, root.as_text(roots, hsm))
    return Outcome(roots, path, is_written=True)


def copy(roots: Sequence[bytes], path: Path, hsm: Hsm | None = None, add: bool = False) -> Outcome:
    """Writes these keys to a new file. With `add`, appends those that an existing file lacks."""
    found = _read(path, hsm)
    if found is None:
        root.write_new_file(path, root.as_text(roots, hsm))
        return Outcome(list(roots), path, is_written=True)
    missing = [each for each in roots if each not in found]
    if not missing:
        return Outcome(found, path)
    if not add:
        way = "" if hsm else ", or keep its keys and append the playbook's with --add"
        raise GateError(
            f"{path} exists, and lacks the root key {root.fingerprint(missing[0])}.",
            f"A key file is never overwritten. Name a new file{way}.",
        )
    _append(path, missing)
    return Outcome(found + missing, path, is_written=True)


def _read(path: Path, hsm: Hsm | None) -> list[bytes] | None:
    if str(path) == "-" or path.is_relative_to("/dev/fd") or path.parent == Path("/dev"):
        raise UsageError("Root keys are never printed.", "Name a file.")
    if not os.path.lexists(path):
        return None
    if not path.is_file():
        raise UsageError(f"{path} exists, and is not a file.", "Name a new file.")
    try:
        found = root.load(RootKeySource(SecretSource("file", str(path), Path()), hsm))
    except root.NoKeyInside as error:
        raise UsageError(
            error.cause,
            "A key file is never overwritten. If it once held a key, restore it from a backup. "
            f"If not, run `rm -- {shlex.quote(str(path))}`, and then this command again.",
        ) from None
    except UsageError as error:
        raise UsageError(error.cause, f"{error.remedy} The file was left as it is.") from None
    mode = path.stat()
    if hsm is None and mode.st_mode & (0o037 if mode.st_uid == 0 else 0o077):
        log.warning("Others may read %s. Run: chmod 600 %s", path, path)
    return found


def _append(path: Path, roots: Sequence[bytes]) -> None:
    """In one write, so that a server never reads half a line. The file keeps its owner."""
    text = "".join(f"\n# {root.fingerprint(each)}\n{each.hex()}\n" for each in roots).encode()
    with path.open("ab", buffering=0) as file:
        end = file.tell()
        if file.write(text) != len(text):
            file.truncate(end)
            raise AegisMigrateError(f"Can't add to {path}: the disk is full.", "It is as it was.")
        os.fsync(file.fileno())
