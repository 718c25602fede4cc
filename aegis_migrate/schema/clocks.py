"""When the application last wrote each column. Our triggers keep that time in two sequences."""

from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ident
from aegis_migrate.schema.target import Target

SIDES = ("legacy", "new")


def create(db: Database, target: Target) -> list[str]:
    """By the owner's grant the clocks know their table, even if it is renamed."""
    owner = db.value(
        "SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = $1::regclass", target.table.sql
    )
    names = _names(target)
    return [
        *(f"CREATE SEQUENCE IF NOT EXISTS {name}" for name in names),
        f"GRANT SELECT ON SEQUENCE {', '.join(names)} TO PUBLIC",
        f"GRANT UPDATE ON SEQUENCE {', '.join(names)} TO {ident(owner)}",
    ]


def remove(target: Target) -> list[str]:
    return [f"DROP SEQUENCE IF EXISTS {name}" for name in _names(target)]


def _names(target: Target) -> list[str]:
    return [f"aegis_migrate.{target.clock(side)}" for side in SIDES]


def last_write(db: Database, target: Target, side: str) -> int | None:
    """In Unix milliseconds. None if the application has never written this side."""
    if not db.has_relation("aegis_migrate", target.clock(side)):
        return None
    query = f"SELECT last_value FROM aegis_migrate.{target.clock(side)} WHERE last_value > 1000"
    milliseconds: int | None = db.value(query)
    return milliseconds


def seconds_since_write(db: Database, target: Target, side: str) -> float | None:
    milliseconds = last_write(db, target, side)
    return None if milliseconds is None else max(0.0, now(db) - milliseconds / 1000)


def now(db: Database) -> float:
    """The server's time, which is the one that every host agrees on."""
    return float(db.value("SELECT extract(epoch FROM clock_timestamp())"))
