"""Opens stored legacy values: natively where we can, and by pgcrypto where we can't."""

from collections.abc import Iterator, Sequence

from aegis_migrate.ciphers.legacy import (
    Cause,
    Compressed,
    Failure,
    LegacyForm,
    LegacySecrets,
    NativeOpener,
    Row,
    is_plaintext,
    to_utf8,
    values_of,
)
from aegis_migrate.database.connection import Database
from aegis_migrate.database.pgcrypto import Pgcrypto


class Opener:
    def __init__(
        self, db: Database, form: LegacyForm, secrets: LegacySecrets, encoding: str
    ) -> None:
        self._form = form
        self._encoding = encoding
        self._plaintext = secrets.plaintext
        self._native = NativeOpener(form, secrets, encoding)
        self._pgcrypto = Pgcrypto(db, form, secrets)

    def open(self, stored: Sequence[Row]) -> Iterator[bytes | Failure]:
        """Each value's plaintext as it is to be sealed, or else why it does not open."""
        opened = self._native.open(stored)
        unopened = [row for row, result in zip(stored, opened, strict=True) if result is None]
        from_pgcrypto = self.open_with_pgcrypto(unopened)
        for row, result in zip(stored, opened, strict=True):
            if result is None:
                yield next(from_pgcrypto)
            elif isinstance(result, Compressed):
                inflated = self._native.inflate(result)
                yield next(self.open_with_pgcrypto([row])) if inflated is None else inflated
            else:
                yield result

    def open_with_pgcrypto(self, stored: Sequence[Row]) -> Iterator[bytes | Failure]:
        blanks_are_clear = self._form.unencrypted != "reject"
        asked = [row for row in stored if row.value.strip() or not blanks_are_clear]
        answers = self._pgcrypto.decrypt(asked)
        unencrypted = self._unencrypted(values_of(asked)) if self._form.unencrypted == "any" else {}
        for value, _ in stored:
            if blanks_are_clear and not value.strip():
                yield value
            elif isinstance(answer := next(answers), bytes):
                yield answer if is_plaintext(self._plaintext, answer) else Failure(Cause.NOT_TEXT)
            else:
                yield unencrypted[value] if value in unencrypted else self._explain(value, answer)

    def messages(self, stored: Sequence[bytes]) -> dict[bytes, bytes | None]:
        """The message in each value. The server's decoders are more lenient than ours."""
        messages = {value: self._form.message(value) for value in stored}
        undecoded = [value for value, message in messages.items() if message is None]
        for value, message in zip(undecoded, self._pgcrypto.decode(undecoded), strict=True):
            messages[value] = message if isinstance(message, bytes) else None
        return messages

    def _explain(self, stored: bytes, failure: Failure) -> Failure:
        # Only the server decodes some armor.
        is_armored = self._form.storage == "armor" and b"\n-----BEGIN PGP MESSAGE" in stored
        if (
            is_armored
            or self._form.looks_encrypted(stored)
            or failure.cause == Cause.INFLATES_TOO_FAR
        ):
            return failure
        return Failure(Cause.NOT_CIPHERTEXT if stored.strip() else Cause.BLANK)

    def _unencrypted(self, stored: Sequence[bytes]) -> dict[bytes, bytes | Failure]:
        """The values that are in the clear unless they open, each as it would be sealed."""
        form = self._form
        messages = self.messages(stored)
        clear = [value for value in messages if not form.is_ciphertext(value, messages[value])]
        texts = {
            value: to_utf8(value, self._encoding) if form.is_text else value for value in clear
        }
        unconverted = [value for value, text in texts.items() if text is None]
        converted = self._pgcrypto.to_utf8(unconverted)
        return {value: next(converted) if text is None else text for value, text in texts.items()}
