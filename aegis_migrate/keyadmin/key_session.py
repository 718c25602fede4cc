"""A session for key management, which outlives any migration and any table."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psycopg

from aegis_migrate.database.connection import Unreachable, is_named
from aegis_migrate.errors import UsageError
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.keys.rows import KeyRow
from aegis_migrate.migration.session import Session
from aegis_migrate.playbook.model import Playbook


class KeySession(Session):
    """It does not look for the playbook's columns: they may be long gone."""

    def reload(self) -> None:
        self.reload_state()


@contextmanager
def if_reachable(playbook: Playbook, dsn: str) -> Iterator[KeySession | None]:
    """For a command that needs no database. It guesses at none, and does not fail on one."""
    session = None
    if is_named(dsn):
        with suppress(Unreachable, psycopg.Error):
            session = KeySession(playbook, dsn).__enter__()
    try:
        yield session
    finally:
        if session:
            session.db.close()


def versions_of(keyring: Keyring, name: str) -> list[KeyRow]:
    """Oldest first. Each is unwrapped, so that we never sign what someone else put in a row."""
    versions = keyring.versions(name)
    if not versions:
        names = sorted({row.name for row in keyring.rows if row.is_data_key})
        raise UsageError(
            "No data key has this name.",
            f"This database has: {', '.join(names)}."
            if names
            else "This database has none: `add-columns` or `keys create` makes the first.",
        )
    for row in versions:
        keyring.payload(row)
    return versions
