"""When the application last wrote each column. Our triggers keep those times in sequences."""

from collections.abc import Iterable

from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ident
from aegis_migrate.schema.target import Target

SIDES = ("legacy", "new")
BOTH = "closed"  # the last UPDATE that named both. It exists only while the new column is closed
UNFILLED = "unfilled"  # it holds no time, and exists only until the back-fill begins
_ALL = (*SIDES, BOTH, UNFILLED, "strict")  # release 0.2.0 made the last


def name(target: Target, side: str) -> str:
    """The C trigger derives the same names."""
    return target.clock(side) if side in SIDES else f"{target.clock('new')}_{side}"


def create(db: Database, target: Target, sides: Iterable[str] = SIDES) -> list[str]:
    """By the owner's grant the clocks know their table, even if it is renamed."""
    owner = db.value(
        "SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = $1::regclass", target.table.sql
    )
    names = [f"aegis_migrate.{name(target, side)}" for side in sides]
    return [
        *(f"CREATE SEQUENCE IF NOT EXISTS {each}" for each in names),
        f"GRANT SELECT ON SEQUENCE {', '.join(names)} TO PUBLIC",
        f"GRANT UPDATE ON SEQUENCE {', '.join(names)} TO {ident(owner)}",
    ]


def remove(target: Target, sides: Iterable[str] = _ALL) -> list[str]:
    return [f"DROP SEQUENCE IF EXISTS aegis_migrate.{name(target, side)}" for side in sides]


def last_write(db: Database, target: Target, side: str) -> int | None:
    """In Unix milliseconds. None if the application has never written this side."""
    if not db.has_relation("aegis_migrate", name(target, side)):
        return None
    query = f"SELECT last_value FROM aegis_migrate.{name(target, side)} WHERE last_value > 1000"
    milliseconds: int | None = db.value(query)
    return milliseconds


def seconds_since_write(db: Database, target: Target, side: str) -> float | None:
    milliseconds = last_write(db, target, side)
    return None if milliseconds is None else max(0.0, now(db) - milliseconds / 1000)


def now(db: Database) -> float:
    """The server's time, which is the one that every host agrees on."""
    return float(db.value("SELECT extract(epoch FROM clock_timestamp())"))
