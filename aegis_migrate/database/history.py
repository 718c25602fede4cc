"""The append-only record of who did what and when."""

import getpass
import os
import socket
from collections.abc import Mapping
from typing import Any

from aegis_migrate import __version__
from aegis_migrate.database import state
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import literal
from aegis_migrate.playbook.model import Playbook


def entry_sql(
    playbook: Playbook, event: str, details: Mapping[str, object], sql: str | None = None
) -> str:
    texts = (playbook.name, _operator(), __version__, playbook.sha256, event)
    values = [*map(literal, texts), state.as_json(details), literal(sql) if sql else "NULL"]
    return (
        "INSERT INTO aegis_migrate.history"
        " (migration, operator, version, playbook_sha256, event, details, sql)"
        f" VALUES ({', '.join(values)})"
    )


def record(
    db: Database, playbook: Playbook, event: str, sql: str | None = None, **details: object
) -> None:
    state.create(db)
    db.execute(entry_sql(playbook, event, details, sql))


def entries(db: Database, migration: str) -> list[dict[str, Any]]:
    if not state.exists(db):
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
    return f"{os.environ.get('SUDO_USER', user)}@{socket.gethostname()}"
