"""Changes to `aegis.keys`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from aegis_migrate.ciphers.envelope import Format, SealingKey
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import sql_file
from aegis_migrate.keys import rows
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.keys.rows import KeyRow
from aegis_migrate.locking import advisory

CREATE_TABLE = sql_file(__file__, "keys.sql")


@contextmanager
def editing(db: Database, keyring: Keyring) -> Iterator[None]:
    """A transaction that holds the lock on the keys. It refreshes the keyring at both ends."""
    with db.transaction():
        db.execute(advisory.KEYS)
        if not db.has_relation("aegis", "keys"):
            db.execute(CREATE_TABLE)
        keyring.refresh(db)
        yield
        keyring.refresh(db)


def add_version(
    db: Database,
    keyring: Keyring,
    name: str,
    cipher: Format,
    roles: Iterable[str],
    lookup_key: bytes = b"",
) -> KeyRow:
    """Makes a key, or its next version. Call it inside `editing`."""
    version = max((row.version for row in keyring.versions(name)), default=0) + 1
    key = SealingKey.generate(rows.new_id(keyring.rows), cipher, lookup_key)
    row = KeyRow(key.id, name, version, key.format.id, tuple(sorted(set(roles))))
    row = row.wrap(keyring.wrapping_root, key.payload)
    rows.store(db, row)
    keyring.refresh(db)
    return row


def change_roles(
    db: Database, keyring: Keyring, name: str, grant: Iterable[str], revoke: Iterable[str] = ()
) -> None:
    """Rewraps every version of a key with its new roles. Call it inside `editing`."""
    granted, revoked = set(grant), set(revoke)
    for row in keyring.versions(name):
        roles = tuple(sorted((set(row.roles) | granted) - revoked))
        if roles != row.roles:
            payload = keyring.payload(row)
            root = keyring.roots[row.root_fingerprint]
            rows.store(db, replace(row, roles=roles).wrap(root, payload))
    keyring.refresh(db)
