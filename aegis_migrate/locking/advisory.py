"""Our advisory locks. Each ends with its transaction, and the application never asks for one."""

from enum import IntEnum

from aegis_migrate.database.quoting import literal


class Key(IntEnum):
    """The first half of a lock's key, which spells "AEG" and a number. Releases share these."""

    SCHEMA = 0x41454701
    KEYS = 0x41454702
    FENCE = 0x41454703  # a worker's write takes it shared, in schema/write_batch.sql
    MIGRATION = 0x41454704
    CONNECTIONS = 0x4145470A
    BENCHMARK = 0x41454763


def _exclusive(key: Key, name: str | None = None) -> str:
    second_half = "0" if name is None else f"pg_catalog.hashtext({literal(name)})"
    return f"SELECT pg_catalog.pg_advisory_xact_lock({key}, {second_half})"


SCHEMA = _exclusive(Key.SCHEMA)  # to create or upgrade the schema aegis_migrate
KEYS = _exclusive(Key.KEYS)  # to edit aegis.keys
CONNECTIONS = _exclusive(Key.CONNECTIONS)  # so that two hosts don't count the same free slots
TRY_BENCHMARK = f"SELECT pg_catalog.pg_try_advisory_xact_lock({Key.BENCHMARK}, 0)"


def migration(name: str) -> str:
    """One change of a migration's state at a time."""
    return _exclusive(Key.MIGRATION, name)


def fence(migration: str) -> str:
    """Waits for the workers' writes in flight, and holds off further ones."""
    return _exclusive(Key.FENCE, migration)


def pg_repack(table_sql: str) -> str:
    """pg_repack's own lock, which it holds for as long as it works on a table."""
    second_half = f"(-2147483648 + {literal(table_sql)}::pg_catalog.regclass::bigint)::int"
    return f"SELECT pg_catalog.pg_advisory_xact_lock(16185446, {second_half})"
