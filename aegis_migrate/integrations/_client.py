"""The client: seals and opens values in the application, and follows the migration's flags."""

import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

from aegis_migrate.ciphers import envelope
from aegis_migrate.errors import DecryptionError, GateError, UsageError
from aegis_migrate.integrations._watch import Flags, Watch
from aegis_migrate.keys import root
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.playbook import parse
from aegis_migrate.playbook.model import Playbook

T = TypeVar("T")
RootKey = bytes | str
# The source may be a call to a KMS, so a root key that stays missing must not repeat it at will.
_ROOT_RETRY_SECONDS = 5.0


@dataclass
class _Process:
    """What a fork must not share: the connection and the locks."""

    watch: Watch
    root_lock: threading.Lock = field(default_factory=threading.Lock)
    roots_read_at: float = -math.inf


class Client:
    """Make one, and share it among threads and forks. It connects on first use.

    `root_key` is 32 bytes, or 64 hex digits a line, or a function that gives either. A function
    is called again when a key is wrapped under a root key that it has not given yet.
    """

    def __init__(
        self, dsn: str, root_key: RootKey | Callable[[], RootKey], *, migration: str | None = None
    ) -> None:
        self._dsn = dsn
        self._migration = migration
        self._root_key = root_key
        self._keyring = Keyring(self._read_roots())
        self._processes: dict[int, _Process] = {}

    @classmethod
    def from_playbook(cls, path: str | os.PathLike[str], dsn: str) -> Self:
        """Takes the migration's name and the root key's source from a playbook."""
        playbook = parse.load(Path(path))
        return cls(dsn, root_reader(playbook), migration=playbook.name)

    def flags(self) -> Flags:
        """Ask again for each statement."""
        if self._migration is None:
            raise UsageError("This client follows no migration.", "Give it `migration=`.")
        return self._process().watch.view().flags

    def encrypt(self, plaintext: str, key: str, aad: bytes = b"") -> bytes:
        """Seals text under the newest version of the data key with this name."""
        if not isinstance(plaintext, str):
            raise TypeError(f"encrypt takes a str, not {type(plaintext).__name__}")
        if "\0" in plaintext:
            raise UsageError("PostgreSQL's text can't hold a NUL.", "Use `encrypt_bytes`.")
        return self.encrypt_bytes(encoded(plaintext), key, aad)

    def encrypt_bytes(self, plaintext: bytes | memoryview, key: str, aad: bytes = b"") -> bytes:
        data, bound = _as_bytes(plaintext), _as_bytes(aad)
        return self._with_keys(lambda keyring: keyring.newest(key)).seal(data, bound)

    def decrypt(self, sealed: bytes | memoryview, key: str, aad: bytes = b"") -> str:
        """Opens text that was sealed under any active version of this key, and of no other."""
        opened = self.decrypt_bytes(sealed, key, aad)
        try:
            return opened.decode()
        except UnicodeDecodeError:
            pass  # raised below, since this error holds the plaintext
        raise DecryptionError("The plaintext is not UTF-8 text.", "Use `decrypt_bytes`.")

    def decrypt_bytes(self, sealed: bytes | memoryview, key: str, aad: bytes = b"") -> bytes:
        data, bound = _as_bytes(sealed), _as_bytes(aad)
        return self._with_keys(
            lambda keyring: keyring.open(data, key, bound), envelope.key_id(data)
        )

    def lookup(self, plaintext: str | bytes | memoryview, key: str) -> bytes:
        """The tag that `encrypt` gives this plaintext, as `aegis_lookup` returns it."""
        data = encoded(plaintext)
        return self._with_keys(lambda keyring: keyring.newest(key)).lookup(data)

    def lookups(self, plaintext: str | bytes | memoryview, key: str) -> list[bytes]:
        """Every tag that a stored value of this plaintext may have. Search with these."""
        data = encoded(plaintext)
        return self._with_keys(lambda keyring: keyring.lookups(key, data))

    def close(self) -> None:
        """Closes this process's connection. A later call opens another."""
        self._process().watch.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _process(self) -> _Process:
        # A parent's entry is kept and never touched: closing its connection would end its session.
        pid = os.getpid()
        return self._processes.get(pid) or self._processes.setdefault(pid, _Process(self._watch()))

    def _watch(self) -> Watch:
        return Watch(self._dsn, self._keyring, self._migration)

    def _with_keys(self, use: Callable[[Keyring], T], key_id: int | None = None) -> T:
        process, asked_at = self._process(), time.monotonic()
        keyring = process.watch.view().keyring
        if key_id is not None and not keyring.is_settled(key_id):
            keyring = process.watch.view(asked_at).keyring
        try:
            return use(keyring)
        except GateError:  # the key may be new, or its root key
            self._add_missing_roots(process, process.watch.view(asked_at).keyring)
        return use(process.watch.view().keyring)

    def _add_missing_roots(self, process: _Process, keyring: Keyring) -> None:
        with process.root_lock:
            is_missing = any(row.root_fingerprint not in keyring.roots for row in keyring.rows)
            if is_missing and time.monotonic() - process.roots_read_at > _ROOT_RETRY_SECONDS:
                try:
                    found = {root.fingerprint(key): key for key in self._read_roots()}
                    keyring.roots.update(found)  # in place, since every view shares them
                finally:
                    process.roots_read_at = time.monotonic()

    def _read_roots(self) -> list[bytes]:
        given = self._root_key() if callable(self._root_key) else self._root_key
        if isinstance(given, str):
            return root.parse(given.encode(), "`root_key`")
        if not isinstance(given, bytes):
            raise TypeError(f"root_key must be bytes or a str, not {type(given).__name__}")
        return [given] if len(given) == root.ROOT_KEY_LEN else root.parse(given, "`root_key`")


def root_reader(playbook: Playbook) -> Callable[[], str]:
    return lambda: "\n".join(key.hex() for key in root.load(playbook.root))


def encoded(value: str | bytes | memoryview) -> bytes:
    if not isinstance(value, str):
        return _as_bytes(value)
    try:
        return value.encode()
    except UnicodeEncodeError:
        pass  # raised below, since this error holds the plaintext
    raise UsageError("The text holds a lone surrogate.", "Mend it, or use `encrypt_bytes`.")


def _as_bytes(value: bytes | memoryview) -> bytes:
    # bytes(5) would make five zeros of a number.
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"expected bytes, not {type(value).__name__}")
    return bytes(value)
