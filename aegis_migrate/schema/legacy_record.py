"""The row of `aegis.keys` that holds a column's pgcrypto secrets, for the trigger and the reader.

The data key's name, the table and the legacy form are wrapped with the secrets, so that a caller
can't use them with another key or table. docs/formats.md lists the fields.
"""

from aegis_migrate.ciphers import openpgp
from aegis_migrate.ciphers.envelope import pack_fields, unpack_fields
from aegis_migrate.ciphers.legacy import LegacySecrets
from aegis_migrate.database.connection import Database
from aegis_migrate.keys import rows
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.keys.rows import LEGACY_FORMAT, KeyRow
from aegis_migrate.schema.target import Target

_PASSWORD_FIELD = 10


def find(keyring: Keyring, target: Target) -> KeyRow | None:
    return next((r for r in keyring.rows if r.name == target.record and not r.is_data_key), None)


def load(keyring: Keyring, target: Target) -> LegacySecrets | None:
    row = find(keyring, target)
    if row is None:
        return None
    fields = unpack_fields(keyring.payload(row))
    return LegacySecrets(tuple(fields[_PASSWORD_FIELD + 1 :]), fields[_PASSWORD_FIELD])


def store(db: Database, keyring: Keyring, target: Target, secrets: LegacySecrets) -> None:
    """Call it inside `editing.editing`."""
    legacy = target.legacy
    oid = db.value("SELECT $1::pg_catalog.regclass::oid", target.table.sql)
    described = (target.key, target.table.schema, target.table.name, str(oid))
    fields = [
        *(text.encode() for text in (*described, legacy.form, legacy.storage, legacy.options)),
        bytes.fromhex(legacy.iv),
        legacy.unencrypted.encode(),
        openpgp.public_key(secrets.keys[0]) if legacy.is_public else b"",
        secrets.password,
        *secrets.keys,
    ]
    row = find(keyring, target) or KeyRow(
        rows.new_id(keyring.rows), target.record, 1, LEGACY_FORMAT, ()
    )
    rows.store(db, row.wrap(keyring.wrapping_root, pack_fields(fields)))
    keyring.refresh(db)
