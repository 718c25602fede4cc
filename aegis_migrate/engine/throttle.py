"""Pause, the rate limit and holds: kept in the database, so they reach every host."""

from dataclasses import dataclass
from enum import StrEnum
from uuid import UUID

from aegis_migrate.database.connection import Database
from aegis_migrate.engine.queue import NO_FLUSH


class Reason(StrEnum):
    """The first words of a hold that ends by itself."""

    REPLICA = "replica lag"
    ARCHIVER = "WAL archiver"
    PUBLICATION = "publication"
    SLOT = "replication slot"

    def explains(self, hold: str | None) -> bool:
        return bool(hold and hold.startswith(self))


@dataclass(frozen=True)
class Unmeasured:
    """Why the workers can't keep to one of the playbook's limits."""

    limit: str
    what: str
    cause: str
    remedy: str
    sql: tuple[str, ...] = ()  # the statements that the remedy ends with

    @property
    def message(self) -> str:
        return f"{self.what} is unknown ({self.cause}), so {self.limit} can't be kept to."

    def __str__(self) -> str:
        return " ".join((self.message, self.remedy, *self.sql))


@dataclass(frozen=True)
class Controls:
    """What holds back or ends a run's workers at this moment."""

    hold: str | None = None  # why they must wait
    rate_limit: float | None = None
    workers: int = 1
    wal_limit: float | None = None  # in bytes a second
    slot_limit: int | None = None  # max_slot_wal_keep_size
    is_over: bool = False  # finished, or rolled back


def read_controls(db: Database, run: UUID) -> Controls:
    found = db.rows(
        """SELECT CASE WHEN c.paused THEN 'paused' WHEN r.hold_until > now() THEN r.hold END,
               c.rate_limit, greatest(1, (SELECT count(*) FROM aegis_migrate.workers w
                   WHERE w.run = r.id AND w.seen_at > now() - interval '3 seconds')),
               (SELECT bytes_per_second FROM aegis_migrate.wal WHERE run = r.id),
               CASE WHEN current_setting('max_slot_wal_keep_size') <> '-1'
                   THEN pg_size_bytes(current_setting('max_slot_wal_keep_size')) END
        FROM aegis_migrate.runs r JOIN aegis_migrate.controls c USING (migration)
        WHERE r.id = $1 AND r.finished_at IS NULL""",
        run,
    )
    return Controls(*found[0]) if found else Controls(is_over=True)


def hold(db: Database, run: UUID, reason: Reason, detail: str) -> None:
    """It lapses by itself, so a host that dies leaves no hold behind."""
    db.execute(
        "UPDATE aegis_migrate.runs SET hold = $2, hold_until = now() + interval '2 seconds'"
        f" WHERE id = $1 AND {NO_FLUSH}",
        run,
        f"{reason}: {detail}",
    )


def reserve(db: Database, migration: str, rows: int) -> float:
    """Books time for these rows on the schedule that all workers share; returns the wait."""
    wait: float | None = db.value(
        f"""UPDATE aegis_migrate.controls SET next_slot =
            greatest(next_slot, clock_timestamp()) + make_interval(secs => $2 / rate_limit)
        WHERE migration = $1 AND rate_limit IS NOT NULL AND {NO_FLUSH}
        RETURNING extract(epoch FROM next_slot - clock_timestamp())::float8 - $2 / rate_limit""",
        migration,
        float(rows),
    )
    return max(0.0, wait or 0.0)


def set_paused(db: Database, migration: str, paused: bool) -> None:
    db.execute(
        "INSERT INTO aegis_migrate.controls (migration, paused) VALUES ($1, $2)"
        " ON CONFLICT (migration) DO UPDATE SET paused = excluded.paused",
        migration,
        paused,
    )


def set_rate_limit(
    db: Database, migration: str, limit: float | None, in_playbook: float | None
) -> None:
    """The limit stands until it is set again, or the playbook's own is edited."""
    db.execute(
        """INSERT INTO aegis_migrate.controls (migration, rate_limit, playbook_rate_limit)
        VALUES ($1, $2, $3) ON CONFLICT (migration) DO UPDATE
        SET rate_limit = $2, playbook_rate_limit = $3, next_slot = '-infinity'""",
        migration,
        limit,
        in_playbook,
    )


def create_controls(db: Database, migration: str) -> None:
    """Workers read the pause and the rate limit from this row, so it must exist."""
    query = "INSERT INTO aegis_migrate.controls (migration) VALUES ($1) ON CONFLICT DO NOTHING"
    db.execute(query, migration)


def adopt_playbook(db: Database, migration: str, in_playbook: float | None) -> None:
    """A host that joins with the same playbook must not undo what the on-call operator set."""
    db.execute(
        """INSERT INTO aegis_migrate.controls AS c (migration, rate_limit, playbook_rate_limit)
        VALUES ($1, $2, $2) ON CONFLICT (migration) DO UPDATE
        SET rate_limit = $2, playbook_rate_limit = $2, next_slot = '-infinity'
        WHERE c.playbook_rate_limit IS DISTINCT FROM $2""",
        migration,
        in_playbook,
    )


def in_force(db: Database, migration: str, in_playbook: float | None) -> tuple[bool, float | None]:
    """Whether a job that started now would be paused, and its rate limit. It writes nothing."""
    found = db.has_relation("aegis_migrate", "controls") and db.rows(
        """SELECT paused, CASE WHEN playbook_rate_limit IS DISTINCT FROM $2::float8 THEN $2
            ELSE rate_limit END FROM aegis_migrate.controls WHERE migration = $1""",
        migration,
        in_playbook,
    )
    return (found[0][0], found[0][1]) if found else (False, in_playbook)
