"""Opens a sample of both columns once more after a verify, with pgcrypto and pg_aegis."""

from collections.abc import Callable, Iterable, Sequence

import psycopg

from aegis_migrate.checks import values
from aegis_migrate.ciphers import _native
from aegis_migrate.ciphers.envelope import SealingKey
from aegis_migrate.ciphers.legacy import Failure, LegacySecrets
from aegis_migrate.database import catalog, extension
from aegis_migrate.database.connection import Database
from aegis_migrate.database.pgcrypto import Pgcrypto
from aegis_migrate.database.quoting import ROW, ident
from aegis_migrate.errors import GateError
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.schema import closing, legacy_record, spelling
from aegis_migrate.schema.target import Target

Opened = bytes | Failure
Opener = Callable[[Database, Keyring, Target, list[bytes]], list[Opened]]


def compare(
    db: Database, keyring: Keyring, target: Target, open_sealed: Opener, hidden: Sequence[str]
) -> tuple[int, list[str]]:
    """The size of the sample, and its rows whose legacy value pgcrypto opens differently.

    No row is named by one of the `hidden` columns.
    """
    secrets = legacy_record.load(db, keyring, target)
    if secrets is None:
        raise GateError(
            f"The legacy secrets of {target} are not stored.", "Run `aegis-migrate doctor`."
        )
    new = f"{ROW}.{target.new_sql}"
    key = catalog.row_key_sql(db, target.table, hidden)
    is_sealed = f"substr({new}, 1, 1) <> decode('00', 'hex') AND NOT {closing.is_marker_sql(new)}"
    rows = values.sample_rows(db, target, new, key, where=is_sealed)
    opener = target.source.opener(db, secrets)
    expected = opener.open_with_pgcrypto([stored for stored, _, _ in rows])
    actual = open_sealed(db, keyring, target, [sealed for _, sealed, _ in rows])
    expected = spelling.spelt_like(db, target, list(expected), actual)
    return len(rows), [
        row_key
        for (_, _, row_key), old, new in zip(rows, expected, actual, strict=True)
        if old != new or not isinstance(old, bytes)
    ]


def open_on_server(
    db: Database, keyring: Keyring, target: Target, sealed: list[bytes]
) -> list[Opened]:
    try:
        with db.transaction(undo=True):
            call = f"{ident(extension.home(db))}.aegis_decrypt_bytea(value, $2::text)"
            return db.column(f"SELECT {call} FROM unnest($1::bytea[]) value", sealed, target.key)
    except psycopg.errors.InsufficientPrivilege:
        # The migrating role holds the root key, but need not have a grant.
        server = Pgcrypto(db, target.legacy, LegacySecrets(()))
        return _by_key(
            keyring, target, sealed, lambda key, some: server.aegis_decrypt(some, key.secret)
        )


def open_with_c_core(
    db: Database, keyring: Keyring, target: Target, sealed: list[bytes]
) -> list[Opened]:
    """With no extension on the server, the same C code runs here."""
    return _by_key(keyring, target, sealed, lambda key, some: [_open(key, each) for each in some])


def _by_key(
    keyring: Keyring,
    target: Target,
    sealed: list[bytes],
    open_all: Callable[[SealingKey, Sequence[bytes]], Iterable[Opened]],
) -> list[Opened]:
    opened: dict[bytes, Opened] = {}
    for version in keyring.versions(target.key):
        under = [value for value in sealed if value[1:5] == version.id.to_bytes(4, "big")]
        opened.update(zip(under, open_all(keyring.key(version), under), strict=True))
    return [opened.get(value, Failure("unknown key")) for value in sealed]


def _open(key: SealingKey, sealed: bytes) -> Opened:
    nonce_at = key.format.header_len
    body_at = nonce_at + key.format.key_len
    header, nonce, body = sealed[:nonce_at], sealed[nonce_at:body_at], sealed[body_at:]
    plaintext = _native.aegis_decrypt(key.secret, nonce, body, header, key.format.tag_len)
    return Failure("bad tag") if plaintext is None else plaintext
