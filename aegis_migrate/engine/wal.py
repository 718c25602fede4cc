"""The server's WAL: how much a run has seen, the limit on its rate, and the archiver's backlog.

These count all the WAL of the server, since that is what replicas and the archive receive.
"""

import logging
from dataclasses import dataclass
from uuid import UUID

import psycopg

from aegis_migrate.database.connection import Database, is_lost
from aegis_migrate.engine import throttle
from aegis_migrate.engine.queue import NO_FLUSH
from aegis_migrate.errors import Stale
from aegis_migrate.playbook import sizes

log = logging.getLogger(__name__)

_POSITION = "pg_catalog.pg_current_wal_insert_lsn()"
# After a quiet moment, the workers may write this much of a second's allowance at once.
BURST_SECONDS = 0.25
# The application alone may pass the limit for hours. That must not hold the workers for as long.
_LONGEST_DEBT = "interval '1 minute'"
# The last 16 digits of a WAL file's name give its position.
_ARCHIVER = """SELECT pg_size_bytes(current_setting('max_wal_size')),
        greatest(0, pg_current_wal_lsn() - '0/0' - segment - CASE WHEN file IS NOT NULL
            THEN ('x' || substr(file, 9, 8))::bit(32)::int8 * 4294967296
               + ('x' || substr(file, 17, 8))::bit(32)::int8 * segment END)::int8,
        file IS NOT NULL, segment, last_failed_time > coalesce(last_archived_time, '-infinity')
    FROM pg_stat_archiver, pg_size_bytes(current_setting('wal_segment_size')) segment,
        substring(last_archived_wal FROM '^[0-9A-F]{24}$') file"""
_ARCHIVES = "SELECT current_setting('archive_mode') <> 'off'"
_READY_FILES = "SELECT count(*) FROM pg_ls_archive_statusdir() WHERE name LIKE '%.ready'"


@dataclass(frozen=True)
class Account:
    bytes: int
    wait: float  # the seconds until the limit allows another write


def open_account(db: Database, run: UUID, limit: int | None) -> bool:
    """False if the server hides its WAL position. WAL from between two commands is left out."""
    try:
        db.execute(
            f"""INSERT INTO aegis_migrate.wal AS w VALUES ($1, 0, {_POSITION}, now(), $2, now())
            ON CONFLICT (run) DO UPDATE SET bytes_per_second = $2, next_write = now(),
                position = CASE WHEN w.seen_at > now() - interval '5 seconds'
                    THEN w.position ELSE excluded.position END, seen_at = now()""",
            run,
            limit,
        )
    except psycopg.errors.ForeignKeyViolation:
        raise Stale from None
    except psycopg.Error as error:
        if not _is_hidden(error):
            raise
        if limit:
            log.warning(
                "The server does not show its WAL position, so max_wal_per_second has no effect. "
                "Set max_rows_per_second instead. %s",
                error.diag.message_primary,
            )
        return False
    return True


def settle(db: Database, run: UUID) -> Account:
    """Books the WAL since any host last did, and moves the time of the next write on by as much."""
    found = db.rows(
        f"""UPDATE aegis_migrate.wal SET (bytes, position, seen_at, next_write) = (
            SELECT bytes + written, greatest(lsn, position), at, least(at + {_LONGEST_DEBT},
                greatest(at - make_interval(secs => {BURST_SECONDS}),
                         next_write + make_interval(secs => written / bytes_per_second)))
            FROM {_POSITION} lsn, clock_timestamp() at, greatest(0, lsn - position) written)
        WHERE run = $1 AND {NO_FLUSH}
        RETURNING bytes, extract(epoch FROM next_write - seen_at)::float8""",
        run,
    )
    return Account(*found[0]) if found else Account(0, 0.0)


class ArchiveWatch:
    """Holds a run's workers while too much WAL waits for the archiver.

    The server removes no WAL file before it is archived, so the backlog fills its disk.
    """

    def __init__(self, limit: int | None) -> None:
        """A limit of None stands for max_wal_size, and 0 for no limit."""
        self._limit = limit
        self._archives: bool | None = False if limit == 0 else None
        self._has_warned = False

    def check(self, db: Database, run: UUID) -> None:
        if self._archives is None:
            self._archives = db.value(_ARCHIVES)
        if not self._archives:
            return
        try:
            max_wal_size, behind, is_known, segment, is_failing = db.rows(_ARCHIVER)[0]
            if not is_known:  # nothing was archived since the statistics began, or a backup label
                behind = db.value(_READY_FILES) * segment
        except psycopg.Error as error:
            if not _is_hidden(error):
                raise
            self._warn(error)
            return
        if behind > (limit := self._limit or max_wal_size):
            failing = ", and the last attempt failed" if is_failing else ""
            why = f"{sizes.show(behind)} is not archived yet{failing}"
            why += f" (max_archive_lag is {sizes.show(limit)})"
            throttle.hold(db, run, throttle.Reason.ARCHIVER, why)

    def _warn(self, error: psycopg.Error) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "This role can't see how far the WAL archiver is behind, so the workers may not "
                "wait for it. Grant it pg_monitor. %s",
                error.diag.message_primary,
            )


def _is_hidden(error: psycopg.Error) -> bool:
    """A privilege is missing, or a hosted service has no such function."""
    return not is_lost(error) and (error.sqlstate or "")[:2] in ("42", "0A", "55", "XX")
