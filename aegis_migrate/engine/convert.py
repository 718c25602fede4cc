"""What each job makes of one column's values. This is where a worker's time goes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from aegis_migrate.ciphers import envelope
from aegis_migrate.ciphers.envelope import KEPT, MAX_PLAINTEXT_BYTES
from aegis_migrate.ciphers.legacy import Cause, LegacySecrets
from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database
from aegis_migrate.database.opener import Opener
from aegis_migrate.database.pgcrypto import Pgcrypto
from aegis_migrate.engine.jobs import Job, Kind
from aegis_migrate.errors import DecryptionError
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.schema.target import Target

NOT_CONVERTED = "not converted"
DIFFERENT = "the two plaintexts differ"
ONLY_A_COPY = "a value remains after an erasure"
OPENS_NOW = "kept unreadable, but it opens now"
BAD_SEAL = "the AEGIS value does not open"
BAD_LEGACY = "the legacy value does not open"

Values = Sequence[bytes | None]


@dataclass(frozen=True)
class Special:
    """An outcome that is more than a value to write or a cause to report."""

    write: bool = False
    value: bytes | None = field(default=None, repr=False)
    cause: str | None = None
    digest: bytes | None = None  # of a value that was too large to fetch
    kept: bool = False  # the value is, or holds, bytes that may be in the clear


# For a row: nothing to do, the value to write, the cause of a reject, or more.
Outcome = None | bytes | str | Special


def _unfetched(digest: bytes | None) -> Outcome:
    """A value is not fetched if it is NULL, or too large. Only the latter has a digest."""
    return None if digest is None else Special(cause=Cause.TOO_LARGE, digest=digest)


class Converter:
    def __init__(
        self,
        db: Database,
        job: Job,
        target: Target,
        keyring: Keyring,
        secrets: LegacySecrets,
        encoding: str,
    ) -> None:
        self._db = db
        self._job = job
        self._target = target
        self._keyring = keyring
        self._opener = Opener(db, target.legacy, secrets, encoding)
        self._pgcrypto = Pgcrypto(db, target.legacy, secrets)
        is_base64 = target.legacy.storage == "base64"
        self._base64_limit = catalog.length_limit(target.column_type) if is_base64 else None

    def convert(self, sources: Values, extras: Values) -> Iterator[Outcome]:
        """An extra is the copy to compare for verify, and otherwise an oversized value's digest."""
        methods: dict[Kind, Callable[[Values, Values], Iterator[Outcome]]] = {
            Kind.FILL: self._fill,
            Kind.KEEP: self._keep,
            Kind.VERIFY: self._check_seals if self._job.alone else self._verify,
            Kind.REBUILD: self._rebuild,
            Kind.REENCRYPT: self._reencrypt,
        }
        return methods[self._job.kind](sources, extras)

    def _sealer(self, count: int) -> Callable[[bytes], bytes]:
        return self._keyring.newest(self._target.key).sealer(count).seal

    def _fill(self, stored: Values, oversized: Values) -> Iterator[Outcome]:
        seal = self._sealer(len(stored))
        opened = self._opener.open([value for value in stored if value is not None])
        for value, digest in zip(stored, oversized, strict=True):
            if value is None:
                yield _unfetched(digest)
            elif not isinstance(plaintext := next(opened), bytes):
                yield plaintext
            else:  # text can grow on its way to UTF-8
                yield seal(plaintext) if len(plaintext) <= MAX_PLAINTEXT_BYTES else Cause.TOO_LARGE

    def _keep(self, stored: Values, extras: Values) -> Iterator[Outcome]:
        seal = self._sealer(len(stored))
        for value, outcome in zip(stored, self._fill(stored, extras), strict=True):
            if value is not None and isinstance(outcome, str):
                yield Special(write=True, value=KEPT + seal(value), kept=True)
            else:
                yield outcome

    def _unseal(self, sealed: bytes) -> bytes | None:
        """The plaintext, or the stored bytes inside a kept value; None if it does not open."""
        inner = sealed[1:] if sealed[:1] == KEPT else sealed
        try:
            return self._keyring.open(inner, self._target.key)
        except DecryptionError:
            pass
        try:
            if self._keyring.knows(envelope.key_id(inner)):
                return None
            # The key may have been rotated a moment ago.
            return self._keyring.refresh(self._db).open(inner, self._target.key)
        except DecryptionError:
            return None

    def _reencrypt(self, values: Values, _: Values) -> Iterator[Outcome]:
        seal = self._sealer(len(values))
        for sealed in values:
            if sealed is None:
                yield None
            elif (plaintext := self._unseal(sealed)) is None:
                yield BAD_SEAL
            else:
                yield (KEPT if sealed[:1] == KEPT else b"") + seal(plaintext)

    def _rebuild(self, values: Values, oversized: Values) -> Iterator[Outcome]:
        opened = [None if sealed is None else self._unseal(sealed) for sealed in values]
        pairs = list(zip(values, opened, strict=True))
        encrypted = self._pgcrypto.encrypt(
            [
                plain
                for sealed, plain in pairs
                if sealed
                and plain is not None
                and sealed[:1] != KEPT
                and len(plain) <= MAX_PLAINTEXT_BYTES
            ]
        )
        for (sealed, plaintext), digest in zip(pairs, oversized, strict=True):
            if sealed is None:
                yield _unfetched(digest)
            elif plaintext is None:
                yield BAD_SEAL
            elif sealed[:1] == KEPT:
                yield self._restored(plaintext)
            elif len(plaintext) > MAX_PLAINTEXT_BYTES:
                yield Cause.TOO_LARGE
            else:
                yield self._fitted(next(encrypted))

    def _fitted(self, stored: bytes | str) -> bytes | str:
        """A varchar that was sized for base64 on one line has no room for PostgreSQL's breaks."""
        if isinstance(stored, bytes) and self._base64_limit and len(stored) > self._base64_limit:
            return stored.replace(b"\n", b"")
        return stored

    def _restored(self, stored: bytes) -> Outcome:
        # Anyone can put 0x00 before a sealed value; restoring that would publish its plaintext.
        was_kept = self._db.value(
            "SELECT true FROM aegis_migrate.kept WHERE target = $1 AND digest = $2",
            self._target.slug,
            sha256(stored).digest(),
        )
        if not was_kept:
            return "marked as kept, but not by `rejects keep`"
        return Special(write=True, value=stored, kept=True)

    def _check_seals(self, values: Values, _: Values) -> Iterator[Outcome]:
        for sealed in values:
            yield BAD_SEAL if sealed is not None and self._unseal(sealed) is None else None

    def _verify(self, sources: Values, copies: Values) -> Iterator[Outcome]:
        stored, sealed = (copies, sources) if self._job.mirrored else (sources, copies)
        pairs = list(zip(stored, sealed, strict=True))
        opened = self._opener.open(
            [old for old, new in pairs if old is not None and new is not None]
        )
        for source, (old, new) in zip(sources, pairs, strict=True):
            if old is None or new is None:
                cause = None if old is new else ONLY_A_COPY if source is None else NOT_CONVERTED
            else:
                cause = self._difference(old, next(opened), new)
            yield self._repaired(source, cause) if cause and self._job.repair else cause

    def _difference(self, stored: bytes, plaintext: bytes | str, sealed: bytes) -> str | None:
        unsealed = self._unseal(sealed)
        if sealed[:1] == KEPT and isinstance(plaintext, bytes) and not self._job.mirrored:
            return OPENS_NOW
        if unsealed == (stored if sealed[:1] == KEPT else plaintext):
            return None
        if isinstance(plaintext, str):
            return f"{BAD_LEGACY} ({plaintext})"
        return BAD_SEAL if unsealed is None else DIFFERENT

    def _repaired(self, source: bytes | None, cause: str) -> Outcome:
        """Where the master does not open, the copy may be all that is left: it stays."""
        if source is None:
            return Special(write=True, cause=cause)
        remake = self._rebuild if self._job.mirrored else self._fill
        made = next(remake([source], [None]))
        if isinstance(made, Special):
            return Special(write=made.write, value=made.value, cause=cause, kept=made.kept)
        return Special(write=True, value=made, cause=cause) if isinstance(made, bytes) else cause
