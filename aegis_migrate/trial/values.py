"""Opens and makes a migrated column's values, with the code that the workers use."""

import re
import string
from collections.abc import Iterator, Mapping
from functools import cache, cached_property

from aegis_migrate.ciphers.legacy import LegacySecrets, Row
from aegis_migrate.database.quoting import ROW, literal
from aegis_migrate.errors import DecryptionError
from aegis_migrate.migration.session import Session
from aegis_migrate.schema.target import Target

UNREADABLE, OUT_OF_STEP = "a value that does not open", "two columns that disagree"
_DIGITS, _LETTERS = b"1234567890", string.ascii_lowercase.encode()


class Values:
    def __init__(self, session: Session, target: Target, secrets: LegacySecrets) -> None:
        db = session.db
        self.target, self.secrets = target, secrets
        self._session = session
        self._opener = target.source.opener(db, secrets)
        self._pgcrypto = target.source.writer(db, secrets, target.table, target.legacy_column)
        self.open = cache(self._open)

    @property
    def stored_sql(self) -> str:
        """Two expressions: a row's legacy value, and the tenant that chooses its secret, if any."""
        return f"{self.target.stored_bytes()}, {self.target.source.tenant_bytes()}"

    @property
    def every_secret(self) -> list[bytes]:
        by_tenant = self.secrets.by_tenant.values()
        return [*self.secrets.keys, *(key for keys in by_tenant for key in keys)]

    def _open(self, stored: bytes, tenant: bytes | None) -> bytes | None:
        result = next(self._opener.open([Row(stored, tenant)]))
        return result if isinstance(result, bytes) else None

    def held(self, stored: bytes | None, tenant: bytes | None, sealed: bytes | None) -> str:
        """What a row holds, in a form that can be compared. The state says which column rules."""
        state = self._session.state
        old = None if stored is None else self.open(stored, tenant)
        try:
            new = None if sealed is None else self._session.keyring.open(sealed, self.target.key)
        except DecryptionError:
            return UNREADABLE
        if stored is not None and old is None:
            return UNREADABLE
        if state.has_legacy_column and new not in (None, old):
            return OUT_OF_STEP
        return repr(old if state.has_legacy_column else new)

    def varied(self, plaintext: bytes | None) -> bytes:
        """A value to write in place of this one, which `unique` will not refuse."""
        free = (each for each in _variations(plaintext) if each.lower() not in self._taken)
        return next(free, plaintext or b"1")

    @cached_property
    def _taken(self) -> set[bytes]:
        """Phase 0 can't show that a value is a duplicate, since our index comes in phase 3."""
        if self.target.unique is None:
            return set()
        query = f"SELECT {self.stored_sql} FROM {self.target.table.sql} AS {ROW}"
        opened = (self.open(*row) for row in self._session.db.rows(query) if row[0] is not None)
        return {each.lower() for each in opened if each is not None}

    def legacy_sql(self, plaintext: bytes, tenant: bytes | None = None) -> str | None:
        """A literal for the legacy column."""
        stored = next(self._pgcrypto.encrypt([Row(plaintext, tenant)]))
        return self.as_column_sql(stored) if isinstance(stored, bytes) else None

    def as_column_sql(self, raw: bytes) -> str:
        return _literal(raw, is_text=not self.target.source.holds_bytes)

    def plaintext_sql(self, plaintext: bytes) -> str:
        return _literal(plaintext, self.target.legacy.is_text)

    def sealed_sql(self, plaintext: bytes) -> str:
        """A literal for the new column. The key exists from phase 1 on."""
        key = self._session.keyring.newest(self.target.key)
        return _literal(key.sealer(1).seal(plaintext), is_text=False)


Columns = Mapping[Target, Values]


def _literal(raw: bytes, is_text: bool) -> str:
    text = raw.decode(errors="replace").replace("\0", "")
    return literal(text if is_text else f"\\x{raw.hex()}")


def _variations(plaintext: bytes | None) -> Iterator[bytes]:
    """Other values of the same shape, so that a date stays a date."""
    found = list(re.finditer(rb"[0-9]", plaintext or b"")) or list(
        re.finditer(rb"[A-Za-z]", plaintext or b"")
    )
    if not plaintext or not found:
        yield from (bytes([digit]) for digit in _DIGITS)
        return
    for place in reversed(found):
        at, old = place.start(), place[0]
        for new in _DIGITS if old.isdigit() else _LETTERS if old.islower() else _LETTERS.upper():
            if new != old[0]:
                yield plaintext[:at] + bytes([new]) + plaintext[at + 1 :]
