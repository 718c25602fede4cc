"""One look at a migration's progress. It reads only our small tables, never the user's."""

from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise
from uuid import UUID

from aegis_migrate.database import state as state_store
from aegis_migrate.database.connection import Database

RATE_WINDOW_SECONDS = 30
_ALIVE = "interval '5 seconds'"


@dataclass(frozen=True)
class TableProgress:
    table: str
    rows_done: int
    rows_total: int
    rows_rejected: int
    rows_per_second: float
    eta_seconds: float | None
    trend: list[float]  # rows a second, about one figure a second, oldest first


@dataclass(frozen=True)
class WorkerView:
    host: str
    pid: int
    doing: str
    rows_done: int


@dataclass(frozen=True)
class Progress:
    """Of the job that is under way; with none, of the back-fill."""

    job: str | None = None
    finished: bool = False
    tables: list[TableProgress] = field(default_factory=list)
    workers: list[WorkerView] = field(default_factory=list)
    last_progress_at: datetime | None = None
    paused: bool = False
    rate_limit: float | None = None
    hold: str | None = None  # why the workers wait
    waiting_for: str | None = None  # what keeps a command from its lock

    @property
    def rows_done(self) -> int:
        return sum(table.rows_done for table in self.tables)

    @property
    def rows_total(self) -> int:
        return sum(table.rows_total for table in self.tables)

    @property
    def rows_rejected(self) -> int:
        return sum(table.rows_rejected for table in self.tables)

    @property
    def rows_per_second(self) -> float:
        return sum(table.rows_per_second for table in self.tables)

    @property
    def eta_seconds(self) -> float | None:
        if self.finished:
            return 0.0
        left = self.rows_total - self.rows_done - self.rows_rejected
        return left / self.rows_per_second if self.rows_per_second else None

    def summary(self) -> dict[str, object]:
        return {
            "job": self.job,
            "rows_done": self.rows_done,
            "rows_total": self.rows_total,
            "rows_rejected": self.rows_rejected,
            "rows_per_second": round(self.rows_per_second, 1),
            "eta_seconds": None if self.eta_seconds is None else round(self.eta_seconds, 1),
        }


def load(db: Database, migration: str, job: str | None = None) -> Progress:
    if not state_store.exists(db):
        return Progress()
    # One snapshot, since a sweep moves counts from the chunks to the tallies.
    with db.transaction(isolation="REPEATABLE READ"):
        controls = db.rows(
            """SELECT paused, rate_limit, CASE WHEN waiting_at > now() - interval '12 seconds'
                AND waiting_at > (SELECT coalesce(max(at), '-infinity') FROM aegis_migrate.history)
                THEN waiting_for END FROM aegis_migrate.controls WHERE migration = $1""",
            migration,
        )
        paused, rate_limit, waiting_for = controls[0] if controls else (False, None, None)
        runs = db.rows(
            """SELECT id, job, finished_at IS NOT NULL, progress_at,
                CASE WHEN hold_until > now() THEN hold END
            FROM aegis_migrate.runs WHERE migration = $1
              AND CASE WHEN $2::text IS NULL THEN finished_at IS NULL OR job = 'fill'
                  ELSE job = $2 END
            ORDER BY finished_at IS NOT NULL, progress_at DESC LIMIT 1""",
            migration,
            job,
        )
        if not runs:
            return Progress(paused=paused, rate_limit=rate_limit, waiting_for=waiting_for)
        run, job, finished, progress_at, hold = runs[0]
        workers = db.rows(
            "SELECT host, pid, doing, rows_done FROM aegis_migrate.workers"
            f" WHERE run = $1 AND seen_at > now() - {_ALIVE} AND NOT $2 ORDER BY host, pid",
            run,
            finished,
        )
        return Progress(
            job=job,
            finished=finished,
            tables=_tables(db, run, finished, is_moving=bool(workers)),
            workers=[WorkerView(*row) for row in workers],
            last_progress_at=progress_at,
            paused=paused,
            rate_limit=rate_limit,
            hold="paused" if paused else hold,
            waiting_for=waiting_for,
        )


def _tables(db: Database, run: UUID, finished: bool, is_moving: bool) -> list[TableProgress]:
    samples: dict[str, list[tuple[float, int]]] = {}
    for name, age, rows in db.rows(
        "SELECT table_name, extract(epoch FROM now() - at)::float8, rows_seen"
        " FROM aegis_migrate.samples WHERE run = $1 ORDER BY at",
        run,
    ):
        samples.setdefault(name, []).append((age, rows))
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
        total = max(total, done + rejected)  # until the first sweep it is an estimate
        history = samples.get(name, [])
        rate = _rate(history, done + rejected) if is_moving else 0.0
        left = total - done - rejected
        eta = 0.0 if finished or not left else left / rate if rate else None
        trend = [max(0.0, (b[1] - a[1]) / (a[0] - b[0])) for a, b in pairwise(history)]
        tables.append(TableProgress(name, done, total, rejected, rate, eta, trend))
    return tables


def _rate(history: list[tuple[float, int]], rows_now: int) -> float:
    recent = [sample for sample in history if sample[0] <= RATE_WINDOW_SECONDS]
    # Start from when this table last began to move, not from a wait that is over.
    while len(recent) > 2 and recent[0][1] == recent[1][1]:
        recent.pop(0)
    if not recent or recent[0][0] < 0.2:
        return 0.0
    return max(0.0, (rows_now - recent[0][1]) / recent[0][0])
