"""Vacuum, paced through a job, so that new row versions reuse the room of the old ones."""

import logging
import threading
from collections.abc import Iterable
from uuid import UUID

import psycopg

from aegis_migrate.database.connection import Database, Unreachable
from aegis_migrate.database.quoting import Relation
from aegis_migrate.engine.queue import NO_FLUSH
from aegis_migrate.locking import giving_way

log = logging.getLogger(__name__)

# Each vacuum reads every index once, so it must not come too often.
SHARE_OF_ROWS = 0.125
FEWEST_ROWS = 10_000


def vacuum(db: Database, table: Relation) -> None:
    """It does not truncate, which takes the lock that blocks the application."""
    with giving_way.to_ddl(db) as marker:
        db.execute_alone(f"{marker} VACUUM (SKIP_LOCKED, TRUNCATE false, PARALLEL 0) {table.sql}")


class PacedVacuum:
    def __init__(self, dsn: str, run: UUID, tables: Iterable[Relation]) -> None:
        self._db = Database(dsn)
        self._run = run
        self._tables = {str(table): table for table in tables}
        self._thread: threading.Thread | None = None

    def start_if_due(self, db: Database) -> None:
        if self._thread and self._thread.is_alive():
            return
        # Whichever host moves the mark does the vacuum. Rows that were written in passes do not
        # count, since they leave no room to reuse.
        due = db.column(
            f"""UPDATE aegis_migrate.tallies t SET vacuumed_at_rows = t.rows_done + c.rows_done
            FROM (SELECT table_name, sum(rows_done - rows_in_passes) AS rows_done
                  FROM aegis_migrate.chunks WHERE run = $1 GROUP BY 1) c
            WHERE t.run = $1 AND t.table_name = c.table_name AND {NO_FLUSH}
              AND t.rows_done + c.rows_done - t.vacuumed_at_rows
                  >= greatest({FEWEST_ROWS}, t.rows_total * {SHARE_OF_ROWS})
            RETURNING t.table_name""",
            self._run,
        )
        if due:
            self._thread = threading.Thread(target=self._vacuum, args=(due,), daemon=True)
            self._thread.start()

    def stop(self) -> None:
        """A vacuum of ours must never keep a rollback from its lock."""
        for _ in range(20):
            if not (self._thread and self._thread.is_alive()):
                self._db.close()
                return
            self._db.cancel()
            self._thread.join(0.25)

    def _vacuum(self, names: list[str]) -> None:
        try:
            for name in names:
                vacuum(self._db, self._tables[name])
        except Unreachable as error:
            log.warning("A vacuum was skipped. %s", error.cause)
        except psycopg.Error as error:
            log.debug("A vacuum stopped: %s", type(error).__name__)
        finally:
            self._db.close()
