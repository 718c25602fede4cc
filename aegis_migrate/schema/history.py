"""The append-only record of who did what and when."""

import getpass
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aegis_migrate import __version__
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import literal
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import state_store


@dataclass(frozen=True)
class History:
    db: Database
    playbook: Playbook
    is_kept: bool = True  # it is append-only, so a benchmark in a user's database stays out of it

    def sql(self, event: str, details: Mapping[str, object], sql: str | None = None) -> list[str]:
        """The statements that add an entry, for the transaction whose work it records."""
        texts = (self.playbook.name, _operator(), __version__, self.playbook.sha256, event)
        values = [
            *map(literal, texts),
            state_store.as_json(details),
            literal(sql) if sql else "NULL",
        ]
        insert = (
            "INSERT INTO aegis_migrate.history"
            " (migration, operator, version, playbook_sha256, event, details, sql)"
            f" VALUES ({', '.join(values)})"
        )
        return [insert] if self.is_kept else []

    def record(self, event: str, sql: str | None = None, **details: object) -> None:
        for statement in self.sql(event, details, sql):
            state_store.create(self.db)
            self.db.execute(statement)


def entries(db: Database, migration: str) -> list[dict[str, Any]]:
    if not state_store.exists(db):
        return []
    with db.transaction(timezone="UTC"):
        return db.column(
            "SELECT to_json(h) FROM aegis_migrate.history h WHERE migration = $1 ORDER BY id",
            migration,
        )


def _operator() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's uid may have no name
        user = f"uid {os.getuid()}"
    name = f"{os.environ.get('SUDO_USER', user)}@{socket.gethostname()}"
    return name.encode(errors="replace").decode()
