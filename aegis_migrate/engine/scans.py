"""Reads of a whole table, which give way to DDL if there is a connection to watch for it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TypeVar

from psycopg import errors

from aegis_migrate.database.connection import Database, explain
from aegis_migrate.database.quoting import Relation
from aegis_migrate.engine import slots
from aegis_migrate.locking import giving_way, retries

T = TypeVar("T")


def giving_way_if_room(db: Database) -> AbstractContextManager[str]:
    """Watching for DDL takes a connection, which must not come out of the application's margin."""
    return giving_way.to_ddl(db) if slots.tightest(db).spare > 0 else nullcontext("")


def read_whole(db: Database, table: Relation, read: Callable[[str], T]) -> T:
    """A long read that starts again if DDL waits for it. `read` begins its SQL with the marker."""

    def attempt() -> T:
        with giving_way_if_room(db) as marker:
            return retries.until_unlocked(db, [table], partial(read, marker))

    return retries.repeat(
        attempt,
        lambda error: isinstance(error, errors.QueryCanceled),
        lambda error: f"The read of {table} starts again. {explain(error).cause}",
    )
