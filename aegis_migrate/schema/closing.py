"""What keeps the new column closed to the application, and what marks a row in an open one.

pg_aegis holds a column closed while a certain sequence exists. It finds that with no query or
privilege, and dropping it opens the column without a lock on the table.
"""

from aegis_migrate.ciphers.envelope import BLANK_MARKER, MARKER_LEN
from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ident
from aegis_migrate.schema import clocks, guard
from aegis_migrate.schema.target import Target

NOT_GIVEN = f"pg_catalog.decode('{BLANK_MARKER.hex()}', 'hex')"


def close(db: Database, target: Target) -> list[str]:
    return clocks.create(db, target, [clocks.BOTH, clocks.UNFILLED])


def close_for_filling(db: Database, target: Target) -> list[str]:
    """From here on the trigger marks what it can't convert. It waits for those who left a NULL."""
    return [*clocks.create(db, target, [clocks.BOTH]), *clocks.remove(target, [clocks.UNFILLED])]


def open_(target: Target) -> list[str]:
    return clocks.remove(target, [clocks.BOTH, clocks.UNFILLED])


def is_held_closed(db: Database, target: Target) -> bool:
    return db.has_relation("aegis_migrate", clocks.name(target, clocks.BOTH))


def is_marker_sql(value: str) -> str:
    """The length is known without fetching a large value."""
    return f"pg_catalog.octet_length({value}) = {MARKER_LEN}"


def is_unconverted_sql(value: str) -> str:
    return f"({value} IS NULL OR {is_marker_sql(value)})"


def show_omission(db: Database, target: Target) -> list[str]:
    """Beside a legacy DEFAULT, the marker tells the trigger that an INSERT left the column out.

    It is set after the column is added, so that the existing rows stay NULL.
    """
    if not catalog.defaults(db, target.table, target.legacy_column):
        return []
    return [f"ALTER TABLE {target.table.sql} ALTER {target.new_sql} SET DEFAULT {NOT_GIVEN}"]


def restore_default(target: Target, default: str) -> list[str]:
    """At the end of a rebuild."""
    return [
        f"ALTER TABLE {target.table.sql} ALTER {ident(target.column)} SET DEFAULT {default},"
        f" ALTER {target.new_sql} SET DEFAULT {NOT_GIVEN}"
    ]


def tables_with_users_default(db: Database, target: Target) -> list[str]:
    """Those where the new column has a DEFAULT other than ours."""
    ours = (BLANK_MARKER.hex(), f"{guard.DEFAULT_FUNCTION}(")
    defaults = catalog.defaults(db, target.table, target.new_column)
    return [table for table, sql in defaults.items() if not any(each in sql for each in ours)]


def remove_default(db: Database, target: Target) -> list[str]:
    drop = f"ALTER TABLE {target.table.sql} ALTER {target.new_sql} DROP DEFAULT"
    return [drop] if catalog.defaults(db, target.table, target.new_column) else []
