"""Role names. All databases share them, so one may be in another database's encoding."""

from collections.abc import Iterable

from psycopg import errors

from aegis_migrate.database.catalog import decode_text
from aegis_migrate.database.connection import Database

_AS_STORED = "decode(replace(rolname::text, chr(92), chr(92) || chr(92)), 'escape')"


def existing(db: Database, names: Iterable[str]) -> set[str]:
    query = "SELECT rolname FROM pg_roles WHERE rolname::text = ANY ($1)"
    return set(db.column(query, list(names)))


def to_show(db: Database, condition: str, *params: object) -> list[str]:
    """The roles `r` that meet a condition. In a name, bytes that are not UTF-8 are replaced."""
    found = f"FROM pg_roles r WHERE {condition} ORDER BY rolname"
    try:
        with db.transaction():
            return db.column(f"SELECT rolname {found}", *params)
    except (errors.CharacterNotInRepertoire, errors.UntranslatableCharacter, UnicodeDecodeError):
        return list(map(decode_text, db.column(f"SELECT {_AS_STORED} {found}", *params)))
