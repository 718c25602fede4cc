"""Whether a unique index can have missed duplicates, since equal values have different tags.

Our triggers prevent that while the index stands. It remains after a rotation by an earlier
release, and where the back-fill was rolled back in a rotation.
"""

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
    CROSS JOIN LATERAL (
        SELECT bool_or(event = 'rollback backfill') AS lost_its_index,
            bool_or(event = $4 OR event = 'keys reencrypt' AND details->>'key' = k.name
                AND details->'version' >= rotation.details->'version'
                AND details->>'rejected' = '0') AS has_ended
        FROM aegis_migrate.history WHERE migration = $1 AND id > rotation.id) later
    WHERE rotation.event = $3 AND k.name = ANY ($2) AND later.has_ended IS NOT TRUE
      AND (later.lost_its_index OR NOT rotation.details ? 'holds_unique')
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
