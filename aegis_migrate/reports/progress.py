"""One look at a migration's progress. It reads only our small tables, never the user's."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise
from uuid import UUID

from aegis_migrate.database.connection import Database
from aegis_migrate.engine.queue import CONNECTING
from aegis_migrate.playbook import durations
from aegis_migrate.schema import state_store
from aegis_migrate.wording import counted

RATE_WINDOW_SECONDS = 30
PACE_WINDOW_SECONDS = 120  # long enough to even out checkpoints and vacuums
# A longer standstill was a pause or a restart, and says nothing about the rate to come.
_BREAK_SECONDS = 5
_ALIVE = "interval '5 seconds'"
_NO_RUN = (None, None, False, None, None, 0.0, False)

Samples = list[tuple[float, int]]  # age in seconds and rows seen by then, oldest first


@dataclass(frozen=True, kw_only=True)
class Counts:
    rows_done: int = 0
    rows_total: int = 0
    rows_rejected: int = 0
    rows_per_second: float = 0.0
    pace: float = 0.0  # the rate over a longer time, for the ETA
    trend: list[float] = field(default_factory=list)  # a rate for each second, oldest first
    finished: bool = False
    closing_seconds: float = 0.0  # the time for the sweeps that follow the last row
    is_sweeping: bool = False  # the queue is empty, though the estimated rows_total may differ

    @property
    def rows_left(self) -> int:
        return self.rows_total - self.rows_done - self.rows_rejected

    @property
    def eta_seconds(self) -> float | None:
        if self.finished:
            return 0.0
        if self.is_sweeping or (self.rows_total and not self.rows_left):
            return self.closing_seconds
        if not self.rows_per_second:
            return None
        return self.rows_left / (self.pace or self.rows_per_second) + self.closing_seconds

    def figures(self) -> dict[str, object]:
        return {
            "rows_done": self.rows_done,
            "rows_total": self.rows_total,
            "rows_rejected": self.rows_rejected,
            "rows_per_second": round(self.rows_per_second, 1),
            "eta_seconds": None if self.eta_seconds is None else round(self.eta_seconds, 1),
        }

    def __str__(self) -> str:
        text = f"{self.rows_done:,} of {counted(self.rows_total, 'row')}"
        if self.is_sweeping:
            text += ", looking for any left"
        elif self.rows_per_second and self.eta_seconds:
            eta = durations.show(max(1, self.eta_seconds))
            text += f", {self.rows_per_second:,.0f} rows/s, ETA {eta}"
        return text + (f", {self.rows_rejected:,} rejected" if self.rows_rejected else "")


@dataclass(frozen=True, kw_only=True)
class TableProgress(Counts):
    table: str


@dataclass(frozen=True)
class WorkerView:
    host: str
    pid: int
    doing: str
    rows_done: int


@dataclass(frozen=True, kw_only=True)
class Progress(Counts):
    """The progress of the job that is under way, or else of the back-fill."""

    job: str | None = None
    tables: list[TableProgress] = field(default_factory=list)
    workers: list[WorkerView] = field(default_factory=list)
    last_progress_at: datetime | None = None
    paused: bool = False
    rate_limit: float | None = None
    wal_bytes: int | None = None  # what the server wrote while this job was worked on
    wal_limit: float | None = None  # in bytes a second
    hold: str | None = None  # why the workers wait
    waiting_for: str | None = None  # what keeps a command from its lock

    @property
    def is_under_way(self) -> bool:
        return self.job is not None and not self.finished

    def summary(self) -> dict[str, object]:
        return {"job": self.job, **self.figures()}


def load(
    db: Database, migration: str, job: str | None = None, *, other_than: str | None = None
) -> Progress:
    if not state_store.exists(db):
        return Progress()
    # One snapshot, since a sweep moves counts from the chunks to the tallies.
    with db.transaction(isolation="REPEATABLE READ"):
        controls = db.rows(
            """SELECT paused, rate_limit, CASE WHEN waiting_at > now() - interval '12 seconds'
                AND waiting_at > (SELECT coalesce(max(at), '-infinity') FROM aegis_migrate.history
                    WHERE migration = $1)
                THEN waiting_for END FROM aegis_migrate.controls WHERE migration = $1""",
            migration,
        )
        paused, rate_limit, waiting_for = controls[0] if controls else (False, None, None)
        runs = db.rows(
            """SELECT id, job, finished_at IS NOT NULL, progress_at,
                CASE WHEN hold_until > now() AND finished_at IS NULL THEN hold END,
                CASE WHEN EXISTS (SELECT FROM aegis_migrate.chunks WHERE run = runs.id AND NOT done
                                  AND round = 0) THEN closing_seconds
                     ELSE greatest(0, closing_seconds / (1 + sign(round))  -- one sweep of two
                        - extract(epoch FROM now() - progress_at))
                END::float8,
                NOT EXISTS (SELECT FROM aegis_migrate.chunks WHERE run = runs.id AND NOT done)
            FROM aegis_migrate.runs WHERE migration = $1 AND job IS DISTINCT FROM $3
              AND CASE WHEN $2::text IS NULL THEN finished_at IS NULL OR job = 'fill'
                  ELSE job = $2 END
            ORDER BY finished_at IS NOT NULL, progress_at DESC LIMIT 1""",
            migration,
            job,
            other_than,
        )
        run, job, finished, progress_at, hold, closing, is_drained = runs[0] if runs else _NO_RUN
        wal_bytes, wal_limit = _wal(db, run) if run else (None, None)
        workers = _workers(db, run) if run and not finished else []
        samples = _samples(db, run) if run and not finished else {}
        is_moving = bool(workers) and not paused
        tables = _tables(db, run, samples, finished, is_moving) if run else []
    # Tables take turns, so their rates do not add up to the whole job's.
    overall: dict[float, int] = defaultdict(int)
    for of_table in samples.values():
        for age, rows in of_table:
            overall[age] += rows
    history = sorted(overall.items(), reverse=True)
    done, rejected = sum(t.rows_done for t in tables), sum(t.rows_rejected for t in tables)
    return Progress(
        job=job,
        finished=finished,
        rows_done=done,
        rows_total=sum(table.rows_total for table in tables),
        rows_rejected=rejected,
        rows_per_second=rate(history, done + rejected) if is_moving else 0.0,
        pace=rate(history, done + rejected, PACE_WINDOW_SECONDS),
        trend=_trend(history),
        closing_seconds=closing,
        is_sweeping=is_drained and is_moving,
        tables=tables,
        workers=workers,
        last_progress_at=progress_at,
        paused=paused,
        rate_limit=rate_limit,
        wal_bytes=wal_bytes,
        wal_limit=None if finished else wal_limit,
        hold="paused" if paused else hold,
        waiting_for=waiting_for,
    )


def _wal(db: Database, run: UUID) -> tuple[int | None, float | None]:
    query = "SELECT bytes, bytes_per_second FROM aegis_migrate.wal WHERE run = $1"
    found = db.has_relation("aegis_migrate", "wal") and db.rows(query, run)
    return (found[0][0], found[0][1]) if found else (None, None)


def _workers(db: Database, run: UUID) -> list[WorkerView]:
    found = db.rows(
        "SELECT host, pid, doing, rows_done FROM aegis_migrate.workers"
        f" WHERE run = $1 AND seen_at > now() - {_ALIVE} AND doing <> $2 ORDER BY host, pid",
        run,
        CONNECTING,
    )
    return [WorkerView(*row) for row in found]


def _samples(db: Database, run: UUID) -> dict[str, Samples]:
    samples: dict[str, Samples] = {}
    for name, age, rows in db.rows(
        "SELECT table_name, extract(epoch FROM now() - at)::float8, rows_seen"
        " FROM aegis_migrate.samples WHERE run = $1 ORDER BY at",
        run,
    ):
        samples.setdefault(name, []).append((age, rows))
    return samples


def _tables(
    db: Database, run: UUID, samples: dict[str, Samples], finished: bool, is_moving: bool
) -> list[TableProgress]:
    tables = []
    for name, done, total, rejected in db.rows(
        """SELECT table_name, (t.rows_done + coalesce(c.done, 0))::bigint, t.rows_total,
            (t.rows_rejected + coalesce(c.rejected, 0))::bigint
        FROM aegis_migrate.tallies t LEFT JOIN (
            SELECT table_name, sum(rows_done) AS done, sum(rows_rejected) AS rejected
            FROM aegis_migrate.chunks WHERE run = $1 GROUP BY 1) c USING (table_name)
        WHERE t.run = $1 ORDER BY 1""",
        run,
    ):
        seen, history = done + rejected, samples.get(name, [])
        tables.append(
            TableProgress(
                table=name,
                finished=finished,
                rows_done=done,
                rows_total=max(total, seen),  # until the first sweep it is an estimate
                rows_rejected=rejected,
                rows_per_second=rate(history, seen) if is_moving and seen != total else 0.0,
                pace=rate(history, seen, PACE_WINDOW_SECONDS),
                trend=_trend(history),
            )
        )
    return tables


def _trend(history: Samples) -> list[float]:
    return [max(0.0, (b[1] - a[1]) / (a[0] - b[0])) for a, b in pairwise(history) if a[0] > b[0]]


def rate(history: Samples, rows_now: int, longest: float = RATE_WINDOW_SECONDS) -> float:
    """Rows a second over the last seconds, or since the work last began to move."""
    # A job's start is slower than the rest, so its first half is left out, up to ten seconds.
    age = history[0][0] if history else 0
    window = min(longest, max(3.0, age / 2, age - 10))
    recent = [*(each for each in history if each[0] <= window), (0.0, rows_now)]
    start = moved = recent[0]
    for before, sample in pairwise(recent):
        if sample[1] != before[1] and before[0] - sample[0] <= _BREAK_SECONDS:
            moved = sample
        elif sample[1] == start[1] or moved[0] - sample[0] > _BREAK_SECONDS:
            start = sample
    return max(0.0, (rows_now - start[1]) / start[0]) if start[0] >= 0.2 else 0.0
