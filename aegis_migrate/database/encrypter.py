"""Makes legacy values: natively where we can, and by pgcrypto where we can't."""

import logging
from collections.abc import Iterator, Sequence

from aegis_migrate.ciphers.legacy import (
    Cause,
    Failure,
    LegacyForm,
    LegacySecrets,
    Row,
    is_plaintext,
)
from aegis_migrate.ciphers.legacy_writer import NativeWriter
from aegis_migrate.database.connection import Database
from aegis_migrate.database.pgcrypto import Pgcrypto

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 4


class Encrypter:
    def __init__(self, db: Database, form: LegacyForm, secrets: LegacySecrets) -> None:
        self._native: NativeWriter | None = NativeWriter(form, secrets, db.encoding)
        self._pgcrypto = Pgcrypto(db, form, secrets.only_those_that_write())
        self._plaintext = secrets.plaintext
        self._to_sample = _SAMPLE_ROWS

    def sample_again(self) -> None:
        """Has pgcrypto open some more of the next values that are written natively."""
        self._to_sample += _SAMPLE_ROWS

    def encrypt(self, plaintexts: Sequence[Row]) -> Iterator[bytes | Failure]:
        written = self._native.write(plaintexts) if self._native else [None] * len(plaintexts)
        if self._to_sample and not self._sample_opens(plaintexts, written):
            log.warning(
                "pgcrypto does not open a value that a worker encrypted, so it was not written. "
                "The worker has pgcrypto encrypt the rest, which is slower."
            )
            self._native, written = None, [None] * len(plaintexts)
        rest = [plain for plain, stored in zip(plaintexts, written, strict=True) if stored is None]
        from_pgcrypto = self._pgcrypto.encrypt(rest)
        for plain, stored in zip(plaintexts, written, strict=True):
            result = next(from_pgcrypto) if stored is None else stored
            yield result if is_plaintext(self._plaintext, plain.value) else Failure(Cause.NOT_TEXT)

    def _sample_opens(self, plaintexts: Sequence[Row], written: Sequence[bytes | None]) -> bool:
        pairs = [(p, stored) for p, stored in zip(plaintexts, written, strict=True) if stored]
        if not pairs:
            return True
        sample = pairs[:: -(-len(pairs) // self._to_sample)]
        self._to_sample = 0
        opened = self._pgcrypto.decrypt([plain.holding(stored) for plain, stored in sample])
        return list(opened) == [plain.value for plain, _ in sample]
