"""The database's keys, unwrapped on demand with the root keys at hand."""

from collections.abc import Sequence
from functools import cached_property

from aegis_migrate.ciphers import envelope
from aegis_migrate.ciphers.envelope import SealingKey
from aegis_migrate.database.connection import Database
from aegis_migrate.errors import DecryptionError, GateError, UsageError
from aegis_migrate.keys import rows
from aegis_migrate.keys.root import fingerprint, load
from aegis_migrate.keys.rows import KeyRow
from aegis_migrate.playbook.model import RootKeySource


class Keyring:
    """Safe to read from many threads while one of them refreshes it."""

    def __init__(self, roots: Sequence[bytes]) -> None:
        self.roots = {fingerprint(root): root for root in roots}
        self.rows: list[KeyRow] = []
        self._by_id: dict[int, KeyRow] = {}
        # Kept across refreshes, so that a rewrap under a running job does not stop it.
        self._unwrapped: dict[tuple[int, str], SealingKey] = {}

    def refresh(self, db: Database) -> "Keyring":
        found = rows.fetch(db)
        self._by_id = {row.id: row for row in found}
        self.rows = found
        return self

    @property
    def wrapping_root(self) -> bytes:
        """The root key for a new row: one that the database hosts already have, if any."""
        in_use = {row.root_fingerprint for row in self.rows}
        for known, root in self.roots.items():
            if known in in_use or not in_use:
                return root
        raise self._wrong_root(min(in_use))

    def payload(self, row: KeyRow) -> bytes:
        if row.root_fingerprint not in self.roots:
            raise self._wrong_root(row.root_fingerprint)
        return row.unwrap(self.roots[row.root_fingerprint])

    def versions(self, name: str) -> list[KeyRow]:
        """Oldest first, retired ones included."""
        return [row for row in self.rows if row.name == name and row.is_data_key]

    def verified_versions(self, name: str) -> list[KeyRow]:
        """Unwraps each version first, so that roles from a forged row are never wrapped anew."""
        if not (versions := self.versions(name)):
            names = sorted({row.name for row in self.rows if row.is_data_key})
            raise UsageError(
                "No data key has this name.",
                f"This database has: {', '.join(names)}."
                if names
                else "This database has none: `add-columns` or `keys create` makes the first.",
            )
        for row in versions:
            self.payload(row)
        return versions

    def active_versions(self, name: str) -> list[KeyRow]:
        return [row for row in self.versions(name) if row.retired_at is None]

    def newest_row(self, name: str) -> KeyRow:
        if not (active := self.active_versions(name)):
            # The name is not echoed: a caller may have passed a passphrase in its place.
            raise GateError(
                "No active data key has this name.", "`aegis-migrate keys list` shows the keys."
            )
        return active[-1]

    def newest(self, name: str) -> SealingKey:
        return self.key(self.newest_row(name))

    def lookups(self, name: str, plaintext: bytes) -> list[bytes]:
        """The tag under each lookup key that values may have, the oldest first."""
        newest = self.newest_row(name)  # it raises if it has no lookup
        wanted = [
            row
            for row in self.versions(name)
            if row == newest or (row.lookup and (row.retired_at is None or self.is_announced(row)))
        ]
        return list(dict.fromkeys(self.key(row).lookup(plaintext) for row in wanted))

    def key(self, row: KeyRow) -> SealingKey:
        if (row.id, row.name) not in self._unwrapped:
            self._unwrapped[row.id, row.name] = row.key(self.payload(row))
        return self._unwrapped[row.id, row.name]

    def is_settled(self, key_id: int) -> bool:
        """False if a refresh may make this version usable: it is unknown, or only announced."""
        row = self._by_id.get(key_id)
        return row is not None and not self.is_announced(row)

    def is_announced(self, row: KeyRow) -> bool:
        """A new lookup key is stored as retired at first, so that all search by it in time."""
        return row.retired_at is not None and all(
            each.version < row.version for each in self.active_versions(row.name)
        )

    def open(self, sealed: bytes, name: str, aad: bytes = b"") -> bytes:
        """Opens a value sealed under any active version of this key, and of no other."""
        return self.key_of(sealed, name).open(sealed, aad)

    def key_of(self, sealed: bytes, name: str) -> SealingKey:
        row = self._by_id.get(envelope.key_id(sealed))
        if row is None or row.name != name or not row.is_data_key:
            raise DecryptionError(
                "The value was not sealed under this key.", "Check the key's name."
            )
        if row.retired_at is not None:
            raise DecryptionError(
                f"The value was sealed under version {row.version} of its key, which is retired.",
                f"Bring it back with `aegis-migrate keys retire NAME {row.version} --undo`.",
            )
        return self.key(row)

    def _wrong_root(self, wanted: str) -> GateError:
        return GateError(
            f"Wrong root key: this database's keys are wrapped under the root key with "
            f"fingerprint {wanted}, and the playbook gives {', '.join(self.roots)}.",
            "Point `keys.root` at the root key that this database was set up with.",
        )


class LazyKeyring:
    """Fetches the root keys once, and only for a command that needs them: most rollbacks don't."""

    def __init__(self, source: RootKeySource, roots: Sequence[bytes] = ()) -> None:
        self._source = source
        self._given = list(roots)

    @cached_property
    def roots(self) -> list[bytes]:
        return self._given or load(self._source)

    @cached_property
    def _keyring(self) -> Keyring:
        return Keyring(self.roots)

    def current(self, db: Database) -> Keyring:
        """With the rows that `aegis.keys` has now."""
        return self._keyring.refresh(db)
