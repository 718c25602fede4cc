"""The ETA that `status` gives during a back-fill, against the time that was really left."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from aegis_migrate.database.connection import Database
from aegis_migrate.migration import runner
from aegis_migrate.reports import progress
from aegis_migrate.sandbox.bench import host
from aegis_migrate.sandbox.bench.figures import Report
from aegis_migrate.sandbox.bench.rig import Rig, Source
from aegis_migrate.sandbox.bench.scratch import SCHEMA
from benchmarks import traffic

_COPIES = 10
_FIRST_SHARE = 0.25
_LAST_SECONDS = 3  # with less left, a fifth of it is shorter than the time between two looks
_LONGEST_SECONDS = 24 * 3600  # pgbench is told to stop, so this matters only if we are killed


@dataclass(frozen=True)
class Look:
    at: float
    share_done: float
    eta_seconds: float | None


def measure(rig: Rig, report: Report, rows: int, runs: int) -> None:
    side = partial(_watched_backfill, rig, rig.source(rows))
    (found,) = rig.take_turns({"a back-fill and its ETAs": side}, runs).values()
    seconds = [looks[-1].at - looks[0].at for looks in found]
    report.add("eta_backfill", f"{_COPIES * rows:,} rows: the back-fill", "s", seconds)
    missed = [errors(looks) for looks in found]
    if not all(missed):
        report.notes.append("The ETA is left out: the back-fill was too short. Raise --rows.")
        return
    near = [100 * sum(error <= 0.2 for error in run) / len(run) for run in missed]
    report.add("eta_near", "ETAs within 20% of the truth", "%", near)
    report.add("eta_worst", "The worst ETA's error", "%", [100 * max(run) for run in missed])
    report.notes.append(
        f"The ETA is read each second, from a quarter of the way until {_LAST_SECONDS} s before "
        "the end. The back-fill has two workers, and one pgbench client reads and writes meanwhile."
    )


def errors(looks: Sequence[Look]) -> list[float]:
    """Each ETA's error, as a share of the time that was left. To have no ETA counts as 1."""
    ended = looks[-1].at
    return [
        abs((look.eta_seconds or 0) / (ended - look.at) - 1)
        for look in looks
        if look.share_done >= _FIRST_SHARE and ended - look.at >= _LAST_SECONDS
    ]


def _watched_backfill(rig: Rig, source: Source) -> list[Look]:
    """The first look is at the back-fill's start, and the last at its end."""
    rig.fresh_copy(source, _COPIES)
    looks: list[Look] = []
    with rig.migrating(2, workers=2) as session, Database(rig.db.dsn) as db:

        def backfill() -> None:
            with host.sampling(partial(_look, db), 1) as seen:
                runner.advance(session, 3)
            looks.extend(seen)

        rig.settle()
        traffic.Pgbench(rig, source.rows, 1).during(backfill, _LONGEST_SECONDS, is_deployed=False)
    rig.check_copy(source, _COPIES * source.rows)
    return looks


def _look(db: Database) -> Look:
    seen = progress.load(db, SCHEMA)
    return Look(time.monotonic(), seen.rows_done / max(1, seen.rows_total), seen.eta_seconds)
