"""What a job's `convert` takes, works with and gives. This is where a worker's time goes."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import NamedTuple

from aegis_migrate.ciphers import envelope
from aegis_migrate.ciphers.fast_path import Column, FastPath, Finished
from aegis_migrate.ciphers.legacy import Cause, Failure, LegacySecrets, Row
from aegis_migrate.database import user_types
from aegis_migrate.database.connection import Database
from aegis_migrate.errors import AegisMigrateError, DecryptionError
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.schema import legacy_record, rules, spelling
from aegis_migrate.schema.rules import Rules
from aegis_migrate.schema.target import Target

BAD_SEAL = "the AEGIS value does not open"
NOT_UPDATED = "the row can't be updated"
WRONG_LOOKUP = "the lookup tag is wrong"
UNREADABLE = "the column's type or a CHECK refuses the value"
TOO_LARGE = Failure(Cause.TOO_LARGE)


class Values(NamedTuple):
    """One target's values in a batch, an item a row. A field that the job does not use is empty."""

    sources: Sequence[bytes | None]
    copies: Sequence[bytes | None] = ()  # the other column's values
    oversized: Sequence[bytes | None] = ()  # the digests of sources that were too large to fetch
    versions: Sequence[bytes | None] = ()  # sent in place of the digests of plaintext sources
    tenants: Sequence[bytes | None] = ()  # which choose the rows' secrets

    def rows(self, values: Sequence[bytes | None]) -> list[Row]:
        """Takes a value for each row, and leaves out the NULLs."""
        pairs = zip(values, self.tenants or repeat(None), strict=False)
        return [Row(value, tenant) for value, tenant in pairs if value is not None]

    def of_rows(self, rows: Sequence[int]) -> "Values":
        return Values._make([array[row] for row in rows] if array else () for array in self)


@dataclass(frozen=True)
class Oversized:
    """A reject that is known only by its digest."""

    digest: bytes


@dataclass(frozen=True)
class Kept:
    """A value to write, which holds the source's bytes unopened."""

    value: bytes = field(repr=False)


@dataclass(frozen=True)
class Restored:
    """A value to write: the bytes that were kept, which may be in the clear."""

    value: bytes = field(repr=False)


@dataclass(frozen=True)
class Repaired:
    """A difference to report, and the value that ends it."""

    cause: str
    value: bytes | Restored = field(repr=False)


# The common outcomes cost no object: plain bytes are the value to write, and None is nothing to do.
Outcome = bytes | None | Failure | Oversized | Kept | Restored | Repaired


class ColumnCrypto:
    """Opens and makes the legacy and the AEGIS values of one target."""

    def __init__(self, db: Database, target: Target, keyring: Keyring) -> None:
        # Re-encryption needs no legacy secret, and may come after they are forgotten.
        secrets = legacy_record.load(db, keyring, target) or LegacySecrets(())
        self.db = db
        self.target = target
        self.opener = target.source.opener(db, secrets)
        self.encrypter = target.source.writer(db, secrets, target.table, target.legacy_column)
        self._fast_path = FastPath(target.legacy, secrets, db.encoding)
        self._keyring = keyring

    @cached_property
    def has_unproved_type(self) -> bool:
        """Whether the legacy column can hold a value that the reader would refuse."""
        target = self.target
        return bool(target.reader) and user_types.has_unproved_check(self.db, target.column_type)

    @cached_property
    def rules(self) -> Rules:
        """What the guard holds its values to. With no guard, that is only its type."""
        target = self.target
        return rules.stored(self.db, target) or Rules(target.column, target.plaintext_type)

    def as_held(self, plaintexts: Iterable[bytes | None]) -> dict[bytes, bytes | None]:
        return spelling.as_held(self.db, self.target, self.rules, plaintexts)

    def seal_natively(self, stored: Column, tenants: Column) -> Finished | None:
        return self._fast_path.seal(stored, self._keyring.newest(self.target.key), tenants)

    def compare_natively(self, stored: Column, sealed: Column, tenants: Column) -> Finished | None:
        keys = []
        for row in self._keyring.active_versions(self.target.key):
            # A version that does not unwrap is an error only for a value that needs it.
            with suppress(AegisMigrateError):
                keys.append(self._keyring.key(row))
        return self._fast_path.compare(stored, sealed, keys, tenants)

    def sealer(self, count: int) -> Callable[[bytes], bytes]:
        return self._keyring.newest(self.target.key).sealer(count).seal

    def keep(self, stored: bytes) -> bytes:
        """The kept value that holds these stored bytes."""
        key = self._keyring.newest(self.target.key).without_lookup
        return envelope.KEPT + key.sealer(1).seal(stored)

    def has_right_lookup(self, sealed: bytes, plaintext: bytes) -> bool:
        """For a value that `unseal` opened."""
        return sealed[0] not in envelope.LOOKUP_FORMATS or self._keyring.key_of(
            sealed, self.target.key
        ).has_right_lookup(sealed, plaintext)

    def unseal(self, sealed: bytes) -> bytes | None:
        """The plaintext, or the stored bytes inside a kept value; None if it does not open."""
        is_kept = sealed[:1] == envelope.KEPT
        inner = sealed[1:] if is_kept else sealed
        try:
            try:
                key = self._keyring.key_of(inner, self.target.key)
            except DecryptionError:
                if self._keyring.is_settled(envelope.key_id(inner)):
                    return None
                # The key may have been rotated a moment ago.
                key = self._keyring.refresh(self.db).key_of(inner, self.target.key)
            return (key.without_lookup if is_kept else key).open(inner)
        except DecryptionError:
            return None
