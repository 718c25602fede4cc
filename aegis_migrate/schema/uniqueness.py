"""Whether `unique` holds. It lapses from a new lookup key until the rows have their new tags."""

import shlex

import psycopg

from aegis_migrate.database.connection import Database
from aegis_migrate.schema.position import Event
from aegis_migrate.schema.state import State

ROTATED = "keys rotate --lookup"  # the event in the history
# A rotation counts if the new column is older than it, an earlier version still reads, and no
# `keys reencrypt` has moved all of this migration's rows since.
_UNFINISHED = """SELECT DISTINCT k.name FROM aegis_migrate.history rotation
    JOIN aegis.keys k ON k.name = rotation.details->>'key' AND k.retired_at IS NULL
        AND to_jsonb(k.version) < rotation.details->'version'
    WHERE rotation.event = $3 AND k.name = ANY ($2) AND NOT EXISTS (
        SELECT FROM aegis_migrate.history later
        WHERE later.migration = $1 AND later.id > rotation.id AND (later.event = $4
            OR later.event = 'keys reencrypt' AND later.details->>'key' = k.name
            AND later.details->'version' >= rotation.details->'version'
            AND later.details->>'rejected' = '0'))
    ORDER BY 1"""


def lapsed_keys(db: Database, state: State) -> list[str]:
    """The keys whose `unique` columns wait for `keys reencrypt`, if this role may see them."""
    keys = [target.key for target in state.targets if target.unique is not None]
    if not state.is_filled or not keys or not db.has_relation("aegis", "keys"):
        return []
    try:
        with db.transaction():
            return db.column(_UNFINISHED, state.name, keys, ROTATED, Event.ADD_COLUMNS.value)
    except psycopg.errors.InsufficientPrivilege:
        return []


def reencrypt(key: str) -> str:
    """The command that makes it hold again."""
    return shlex.join(["keys", "reencrypt", key])
