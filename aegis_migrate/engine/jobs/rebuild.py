"""The rollback of a drop: encrypts each value in pgcrypto's form again, into the legacy column."""

from collections.abc import Iterator
from hashlib import sha256
from itertools import zip_longest

from aegis_migrate.ciphers.envelope import KEPT, MAX_PLAINTEXT_BYTES, MAX_SEALED_BYTES
from aegis_migrate.ciphers.legacy import Failure
from aegis_migrate.database import catalog
from aegis_migrate.engine.convert import (
    BAD_SEAL,
    TOO_LARGE,
    UNREADABLE,
    ColumnCrypto,
    Outcome,
    Oversized,
    Restored,
    Values,
)
from aegis_migrate.engine.job import Side
from aegis_migrate.engine.jobs.sweeping import FillingJob


class Rebuild(FillingJob):
    name = "rebuild"
    source, destination = Side.NEW, Side.LEGACY
    largest_source = MAX_SEALED_BYTES

    @staticmethod
    def convert(crypto: ColumnCrypto, values: Values) -> Iterator[Outcome]:
        opened = [None if sealed is None else crypto.unseal(sealed) for sealed in values.sources]
        to_encrypt = [
            plain
            if sealed and sealed[:1] != KEPT and len(plain or b"") <= MAX_PLAINTEXT_BYTES
            else None
            for sealed, plain in zip(values.sources, opened, strict=True)
        ]
        refused = set()
        if crypto.target.has_rules and crypto.rules.valid_checks:
            refused = {plain for plain, held in crypto.as_held(to_encrypt).items() if held is None}
        to_encrypt = [None if plain in refused else plain for plain in to_encrypt]
        encrypted = crypto.encrypter.encrypt(values.rows(to_encrypt))
        target = crypto.target
        limit = target.legacy.storage == "base64" and catalog.length_limit(target.column_type)
        for sealed, plaintext, digest in zip_longest(values.sources, opened, values.oversized):
            if sealed is None:
                yield None if digest is None else Oversized(digest)
            elif plaintext is None:
                yield Failure(BAD_SEAL)
            elif sealed[:1] == KEPT:
                yield _restore(crypto, plaintext)
            elif len(plaintext) > MAX_PLAINTEXT_BYTES:
                yield TOO_LARGE
            elif plaintext in refused:
                yield Failure(UNREADABLE)
            elif isinstance(stored := next(encrypted), bytes) and limit and len(stored) > limit:
                # A varchar that was sized for base64 on one line has no room for line breaks.
                yield stored.replace(b"\n", b"")
            elif isinstance(stored, bytes) and target.source.is_in_the_clear:
                yield Restored(stored)
            else:
                yield stored


class FirstRebuild(Rebuild):
    """For a column that the application can't write yet, so that rows to do keep appearing."""

    enough_sweeps = 3


def _restore(crypto: ColumnCrypto, stored: bytes) -> Restored | Failure:
    # Anyone can put 0x00 before a sealed value; restoring that would publish its plaintext.
    was_kept = not crypto.target.source.is_in_the_clear and crypto.db.value(
        "SELECT true FROM aegis_migrate.kept WHERE target = $1 AND digest = $2",
        crypto.target.slug,
        sha256(stored).digest(),
    )
    return Restored(stored) if was_kept else Failure("marked as kept, but not by `rejects keep`")
