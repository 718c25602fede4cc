"""The rows of `aegis.keys`, and how a payload is wrapped into one."""

import secrets
from dataclasses import dataclass, field, replace
from datetime import datetime

from aegis_migrate.ciphers.envelope import CIPHERS, FORMATS, SealingKey, pack_fields
from aegis_migrate.ciphers.lookup import normaliser_by_length
from aegis_migrate.database.connection import Database
from aegis_migrate.errors import DecryptionError, GateError
from aegis_migrate.keys.root import fingerprint

# Legacy records: with a fixed list of fields, which are only read, and with named fields.
LEGACY_FORMAT = 128
NAMED_LEGACY_FORMAT = 129
GUARD_FORMAT = 130
_WRAP = CIPHERS["aegis-256"]


@dataclass(frozen=True)
class KeyRow:
    id: int
    name: str
    version: int
    format: int
    roles: tuple[str, ...]
    root_fingerprint: str = ""
    wrapped: bytes = field(default=b"", repr=False)
    created_at: datetime | None = None
    retired_at: datetime | None = None

    @property
    def is_data_key(self) -> bool:
        return self.format < LEGACY_FORMAT

    @property
    def is_legacy_record(self) -> bool:
        return self.format in (LEGACY_FORMAT, NAMED_LEGACY_FORMAT)

    @property
    def lookup(self) -> str | None:
        """The key's `lookup`, as a playbook gives it."""
        name = self.normaliser
        return name and ("caseless" if name.startswith("caseless") else "exact")

    @property
    def normaliser(self) -> str | None:
        """That of the key's lookup, if it has one. It needs no root key."""
        if (cipher := FORMATS.get(self.format)) is None or not cipher.has_lookup:
            return None
        return normaliser_by_length(len(self.wrapped) - _WRAP.overhead - cipher.key_len)

    def key(self, payload: bytes) -> SealingKey:
        return SealingKey.from_payload(self.id, FORMATS[self.format], payload)

    def wrap(self, root: bytes, payload: bytes) -> "KeyRow":
        wrapped = wrapping_key(root).seal(payload, self._associated_data())
        return replace(self, root_fingerprint=fingerprint(root), wrapped=wrapped)

    def unwrap(self, root: bytes) -> bytes:
        try:
            return wrapping_key(root).open(self.wrapped, self._associated_data())
        except (DecryptionError, OverflowError, ValueError):
            raise GateError(
                f"The row of aegis.keys with id {self.id} was changed without the root key.",
                "Restore it from a backup. Use `aegis-migrate keys grant` to change roles.",
            ) from None

    def _associated_data(self) -> bytes:
        """The wrap's associated data, so that renaming or granting a key takes the root key."""
        return pack_fields(
            [
                self.id.to_bytes(4, "big"),
                self.name.encode(),
                self.version.to_bytes(4, "big"),
                bytes([self.format]),
                *(role.encode() for role in self.roles),
            ]
        )


def wrapping_key(root: bytes) -> SealingKey:
    return SealingKey(0, _WRAP, root)


def new_id(taken: list[KeyRow]) -> int:
    while True:
        candidate = secrets.randbits(32)
        if candidate and all(row.id != candidate for row in taken):
            return candidate


def fetch(db: Database) -> list[KeyRow]:
    if not db.has_relation("aegis", "keys"):
        return []
    found = db.rows(
        "SELECT id, name, version, format, roles, root_fingerprint, wrapped, created_at,"
        " retired_at FROM aegis.keys ORDER BY name, version"
    )
    return [KeyRow(*row[:4], tuple(row[4]), *row[5:]) for row in found]  # type: ignore[call-arg]


def store(db: Database, row: KeyRow) -> None:
    db.execute(
        "INSERT INTO aegis.keys (id, name, version, format, roles, root_fingerprint, wrapped,"
        " created_at, retired_at)"
        " VALUES ($1, $2, $3, $4, $5, $6, $7, coalesce($8, pg_catalog.now()), $9)"
        " ON CONFLICT (id) DO UPDATE SET"
        " version = excluded.version, format = excluded.format, roles = excluded.roles,"
        " root_fingerprint = excluded.root_fingerprint, wrapped = excluded.wrapped",
        *(row.id, row.name, row.version, row.format, list(row.roles)),
        *(row.root_fingerprint, row.wrapped, row.created_at, row.retired_at),
    )


def set_retired(db: Database, row: KeyRow, retired: bool) -> bool:
    """Returns whether the row changed."""
    return bool(
        db.execute(
            "UPDATE aegis.keys SET retired_at = CASE WHEN $2 THEN pg_catalog.now() END"
            " WHERE id = $1 AND (retired_at IS NOT NULL) <> $2",
            row.id,
            retired,
        )
    )


def put_to_use_sql(row: KeyRow) -> str:
    """For a version that was stored as retired. Its age, which others wait on, starts now."""
    now = "pg_catalog.clock_timestamp()"
    return f"UPDATE aegis.keys SET retired_at = NULL, created_at = {now} WHERE id = {row.id}"


def delete(db: Database, row: KeyRow) -> None:
    db.execute("DELETE FROM aegis.keys WHERE id = $1", row.id)
