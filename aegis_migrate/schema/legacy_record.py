"""The row of `aegis.keys` that holds a column's pgcrypto secrets, for the trigger and the reader.

The data key's name, the table and the legacy form are wrapped with the secrets, so that a caller
can't use them with another key or table. docs/formats.md lists the fields.
"""

import os
from itertools import chain, repeat

from aegis_migrate.ciphers import openpgp, storage
from aegis_migrate.ciphers.envelope import pack_fields, unpack_fields
from aegis_migrate.ciphers.legacy import LegacySecrets
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import literal
from aegis_migrate.keys import rows, tenant_secrets
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.keys.rows import LEGACY_FORMAT, NAMED_LEGACY_FORMAT, KeyRow
from aegis_migrate.schema.target import Target

Fields = list[tuple[str, bytes]]

# The fields that every record has. Format 128 holds them in this order, and then the secrets.
_FIXED = (
    *("key", "schema", "table", "oid", "form", "storage", "options", "iv", "unencrypted"),
    *("public_key", "password"),
)


def find(keyring: Keyring, target: Target) -> KeyRow | None:
    return next((r for r in keyring.rows if r.name == target.record and r.is_legacy_record), None)


def load(db: Database, keyring: Keyring, target: Target) -> LegacySecrets | None:
    row = find(keyring, target)
    if row is None:
        return None
    fields = _unpack(row.format, keyring.payload(row))
    named = dict(fields)
    keys = tuple(value for name, value in fields if name == "secret")
    key = named.get("tenant_key")
    style = storage.Style(named.get("armor_headers", b""), "one_line" in named)
    by_tenant = tenant_secrets.load(db, row.id, key) if key else {}
    plaintext = named.get("plaintext", b"").decode()
    return LegacySecrets(
        keys, named["password"], by_tenant, style, plaintext, "needs_grant" in named
    )


def store(db: Database, keyring: Keyring, target: Target, secrets: LegacySecrets) -> None:
    """Call it inside `editing.editing`."""
    oid = db.value("SELECT $1::pg_catalog.regclass::oid", target.table.sql)
    tenant_key = _tenant_key(keyring, target) if target.legacy.secret_by else b""
    fields = _fields(target, oid, secrets, tenant_key)
    payload = pack_fields(each for name, value in fields for each in (name.encode(), value))
    known = find(keyring, target)
    record_id = known.id if known else rows.new_id(keyring.rows)
    row = KeyRow(record_id, target.record, 1, NAMED_LEGACY_FORMAT, ())
    rows.store(db, row.wrap(keyring.wrapping_root, payload))
    if tenant_key:
        tenant_secrets.store(db, row.id, tenant_key, secrets.by_tenant)
    elif db.has_relation("aegis", "tenant_secrets"):  # from an attempt that was rolled back
        db.execute("DELETE FROM aegis.tenant_secrets WHERE record = $1", row.id)
    keyring.refresh(db)


def retire(target: Target) -> str:
    """While its column is gone, pg_aegis opens nothing with the record's secrets."""
    return _set_retired(target, "pg_catalog.now()")


def put_to_use(target: Target) -> str:
    return _set_retired(target, "NULL")


def _set_retired(target: Target, when: str) -> str:
    return f"UPDATE aegis.keys SET retired_at = {when} WHERE name = {literal(target.record)}"


def _tenant_key(keyring: Keyring, target: Target) -> bytes:
    """A record keeps its key, since a running statement may have read the record already."""
    row = find(keyring, target)
    named = dict(_unpack(row.format, keyring.payload(row))) if row else {}
    return named.get("tenant_key") or os.urandom(tenant_secrets.CIPHER.key_len)


def _fields(target: Target, oid: int, secrets: LegacySecrets, tenant_key: bytes) -> Fields:
    legacy = target.legacy
    described = (target.key, target.table.schema, target.table.name, str(oid))
    fixed = [
        *(text.encode() for text in (*described, legacy.form, legacy.storage, legacy.options)),
        legacy.fixed_iv,
        legacy.unencrypted.encode(),
        openpgp.public_key(secrets.keys[0]) if legacy.is_public else b"",
        secrets.password,
    ]
    optional = {
        "prefix": legacy.prefix.encode(),
        "iv_prefix": str(legacy.iv_prefix_len or "").encode(),
        "armor_headers": secrets.style.headers,
        "one_line": b"1" * secrets.style.one_line,
        "tenant_key": tenant_key,
        "plaintext": secrets.plaintext.encode(),
        "needs_grant": b"1" * secrets.needs_grant,
    }
    return [
        *zip(_FIXED, fixed, strict=True),
        *((name, value) for name, value in optional.items() if value),
        *(("secret", key) for key in secrets.keys),
    ]


def _unpack(layout: int, payload: bytes) -> Fields:
    found = unpack_fields(payload)
    if layout == LEGACY_FORMAT:
        return list(zip(chain(_FIXED, repeat("secret")), found, strict=False))
    return [(name.decode(), value) for name, value in zip(found[::2], found[1::2], strict=True)]
