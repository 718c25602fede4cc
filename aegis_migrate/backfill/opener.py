"""Opens stored legacy values: natively where we can, and by pgcrypto where we can't."""

from collections.abc import Iterator, Sequence

from aegis_migrate.ciphers.legacy import (
    Cause,
    Compressed,
    LegacyForm,
    LegacySecrets,
    NativeOpener,
    to_utf8,
)
from aegis_migrate.database.connection import Database
from aegis_migrate.database.pgcrypto import Pgcrypto


class Opener:
    def __init__(
        self, db: Database, form: LegacyForm, secrets: LegacySecrets, encoding: str
    ) -> None:
        self._form = form
        self._encoding = encoding
        self._native = NativeOpener(form, secrets, encoding)
        self._pgcrypto = Pgcrypto(db, form, secrets)

    def open(self, stored: Sequence[bytes]) -> Iterator[bytes | str]:
        """Each value's plaintext as it is to be sealed, or else the cause of failure."""
        opened = self._native.open(stored)
        unopened = [value for value, result in zip(stored, opened, strict=True) if result is None]
        judged = self.open_with_pgcrypto(unopened)
        for value, result in zip(stored, opened, strict=True):
            if result is None:
                yield next(judged)
            elif isinstance(result, Compressed):
                inflated = self._native.inflate(result)
                yield next(self.open_with_pgcrypto([value])) if inflated is None else inflated
            else:
                yield result

    def open_with_pgcrypto(self, stored: Sequence[bytes]) -> Iterator[bytes | str]:
        blanks_are_clear = self._form.unencrypted != "reject"
        asked = [value for value in stored if value.strip() or not blanks_are_clear]
        answers = self._pgcrypto.decrypt(asked)
        for value in stored:
            if blanks_are_clear and not value.strip():
                yield value
            else:
                answer = next(answers)
                yield self._unopened(value, answer) if isinstance(answer, str) else answer

    def _unopened(self, stored: bytes, cause: str) -> bytes | str:
        if self._form.looks_encrypted(stored) or cause == Cause.INFLATES_TOO_FAR:
            return cause
        if self._form.unencrypted != "any":
            return Cause.NOT_CIPHERTEXT if stored.strip() else Cause.BLANK
        if not self._form.is_text:
            return stored
        return to_utf8(stored, self._encoding) or next(self._pgcrypto.to_utf8([stored]))
