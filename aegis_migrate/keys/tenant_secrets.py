"""The rows of `aegis.tenant_secrets`, each wrapped under a key in its column's legacy record.

They are apart from the record, so that a statement unwraps only the tenants that it meets.
"""

from hashlib import sha256

from aegis_migrate.ciphers.envelope import CIPHERS, SealingKey, pack_fields, unpack_fields
from aegis_migrate.ciphers.legacy import ByTenant
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import sql_file
from aegis_migrate.errors import DecryptionError, GateError

CIPHER = CIPHERS["aegis-256"]
_CREATE_TABLE = sql_file(__file__, "tenant_secrets.sql")


def load(db: Database, record: int, key: bytes) -> ByTenant:
    if not db.has_relation("aegis", "tenant_secrets"):
        return {}
    wrapping = SealingKey(0, CIPHER, key)
    found = db.rows("SELECT id, wrapped FROM aegis.tenant_secrets WHERE record = $1", record)
    try:
        payloads = [unpack_fields(wrapping.open(wrapped, row_id)) for row_id, wrapped in found]
    except DecryptionError:
        raise GateError(
            "A row of aegis.tenant_secrets was changed without the root key.",
            "Restore the table from a backup, together with aegis.keys.",
        ) from None
    return {tenant: tuple(secrets) for tenant, *secrets in payloads}


def store(db: Database, record: int, key: bytes, secrets: ByTenant) -> None:
    """Call it inside `editing.editing`. It writes only the tenants that have changed."""
    if not db.has_relation("aegis", "tenant_secrets"):
        db.execute(_CREATE_TABLE)
    wrapping, stored = SealingKey(0, CIPHER, key), load(db, record, key)
    changed = {
        sha256(key + tenant).digest(): pack_fields([tenant, *keys])
        for tenant, keys in secrets.items()
        if stored.get(tenant) != keys
    }
    db.execute(
        "DELETE FROM aegis.tenant_secrets WHERE id = ANY ($1::bytea[])",
        [*changed, *(sha256(key + tenant).digest() for tenant in stored.keys() - secrets.keys())],
    )
    db.execute(
        "INSERT INTO aegis.tenant_secrets SELECT *, $3::bigint"
        " FROM unnest($1::bytea[], $2::bytea[])",
        list(changed),
        [wrapping.seal(payload, row_id) for row_id, payload in changed.items()],
        record,
    )
