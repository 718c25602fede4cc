"""Long statements of ours that end as soon as another session waits for their lock.

A VACUUM or a scan blocks no query. But an ALTER TABLE queues behind it, and every query behind
that. Autovacuum cancels itself then, and so do we.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from uuid import uuid4

import psycopg

from aegis_migrate.database.connection import Database, Unreachable

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.05
# Our statement is found by its text, since behind a pooler its pid is not known. Only an
# autovacuum has no role, and nothing queues behind one.
_WAITER = """SELECT w.pid FROM pg_locks w JOIN pg_stat_activity waiter USING (pid)
    WHERE NOT w.granted AND w.locktype = 'relation' AND waiter.usesysid IS NOT NULL
      AND EXISTS (SELECT FROM pg_stat_activity ours
                  WHERE strpos(ours.query, $1) > 0 AND ours.pid = ANY (pg_blocking_pids(w.pid)))"""


@contextmanager
def to_ddl(db: Database) -> Iterator[str]:
    """Gives a comment for the start of a statement on `db`, which may then raise QueryCanceled.

    A second connection keeps watch. It is opened only if the statement takes a while.
    """
    marker, done = f"/* aegis-migrate {uuid4().hex} */", threading.Event()
    watcher = threading.Thread(target=_watch, args=(db, marker, done), daemon=True)
    watcher.start()
    try:
        yield marker
    finally:
        done.set()
        watcher.join()


def _watch(db: Database, marker: str, done: threading.Event) -> None:
    has_warned = False
    with Database(db.dsn) as lookout:
        while not done.wait(_LOOK_SECONDS):
            try:
                if (waiter := lookout.value(_WAITER, marker)) and not done.is_set():
                    log.info("Giving way to pid %d, which waits for the table.", waiter)
                    db.cancel()
            except (psycopg.Error, Unreachable) as error:
                if not has_warned:
                    log.warning("Can't watch for DDL that waits behind us. %s", error)
                has_warned = True
                lookout.close()
                done.wait(1)
