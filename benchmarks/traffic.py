"""An application's throughput and latency in each phase, with pgbench as the application."""

import logging
import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict, make_conninfo

from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.migration import runner
from aegis_migrate.sandbox.bench.figures import Figure, Report
from aegis_migrate.sandbox.bench.rig import COPY, LEGACY, NEW, READER, Rig, plaintext, require
from aegis_migrate.sandbox.bench.scratch import SCHEMA

log = logging.getLogger(__name__)

_WRITES_IN_100 = 20
# pgbench is told to stop. This limit matters only if we are killed.
_LONGEST_BACKFILL_SECONDS = 600


@dataclass(frozen=True)
class Stage:
    id: str
    label: str
    phase: int
    is_deployed: bool = False


STAGES = (
    Stage("none", "No migration", 0),
    Stage("phase_1", "Phase 1", 1),
    Stage("phase_2", "Phase 2", 2),
    Stage("backfill", "During the back-fill", 2),
    Stage("phase_3", "Phase 3", 3),
    Stage("phase_3_new", "Phase 3, new SQL", 3, is_deployed=True),
    Stage("phase_4", "Phase 4, new SQL", 4, is_deployed=True),
    Stage("phase_5", "Phase 5, new SQL", 5, is_deployed=True),
)


@dataclass(frozen=True)
class Load:
    per_second: float
    p99_ms: float


def run(rig: Rig, rows: int, runs: int, seconds: float, clients: int, workers: int) -> Report:
    report = rig.report("traffic", rows, runs)
    report.setting |= {"clients": clients, "seconds": seconds, "workers": workers}
    pgbench = Pgbench(rig, rows, clients)
    source = rig.source(rows)
    loads: dict[Stage, list[Load]] = {stage: [] for stage in STAGES}
    for number in range(1, runs + 1):
        rig.fresh_copy(source)
        with rig.migrating(0, workers) as session:
            for stage in STAGES:
                log.info("Run %d of %d: %s.", number, runs, stage.label)
                runner.advance(session, stage.phase)
                rig.db.execute(f"VACUUM {COPY}")
                rig.settle()
                work, longest = partial(time.sleep, seconds), seconds
                if stage.id == "backfill":
                    work = partial(runner.advance, session, 3)
                    longest = _LONGEST_BACKFILL_SECONDS
                loads[stage].append(pgbench.during(work, longest, stage.is_deployed))
        rig.check_copy(source, rows)
    for stage in STAGES:
        _add_figures(report, stage, loads[stage], loads[STAGES[0]])
    report.notes += [
        f"{clients} pgbench clients on this host, with no pause, read one random row or, "
        f"{_WRITES_IN_100} times in 100, update one. No query failed.",
        "The old SQL calls pgcrypto, and the new SQL the reader and aegis_encrypt. Each run takes "
        f"a fresh copy through the phases, vacuumed before each, for {seconds:g} s a phase. "
        f"The back-fill (workers = {workers}) has no rate limit, and is measured while it lasts.",
    ]
    return report


def _add_figures(report: Report, stage: Stage, loads: list[Load], untouched: list[Load]) -> None:
    pairs = list(zip(loads, untouched, strict=True))
    cells = (
        ("rate", "Throughput", "queries/s", [load.per_second for load in loads]),
        ("rate_share", "Against none", "x", [a.per_second / b.per_second for a, b in pairs]),
        ("p99", "p99", "ms", [load.p99_ms for load in loads]),
        ("p99_share", "p99 against none", "x", [a.p99_ms / b.p99_ms for a, b in pairs]),
    )
    report.figures += [
        Figure(f"{stage.id}_{id}", stage.label, unit, samples, None, "The application", column)
        for id, column, unit, samples in cells
    ]


class Pgbench:
    def __init__(self, rig: Rig, rows: int, clients: int) -> None:
        program = rig.program("pgbench")
        if program is None:
            raise AegisMigrateError(
                "With --dsn, this benchmark needs pgbench on the PATH.",
                "It comes with PostgreSQL: add the folder that `pg_config --bindir` prints.",
            )
        self._rig = rig
        self._rows = rows
        self._command = [program, "--no-vacuum", "--protocol=prepared", f"--client={clients}"]
        given = conninfo_to_dict(rig.db.dsn)
        # Other users can see a process's arguments.
        password = given.pop("password", None)
        self._environment = {**os.environ, **({"PGPASSWORD": str(password)} if password else {})}
        self._conninfo = make_conninfo("", **given)

    def _scripts(self, folder: Path, is_deployed: bool) -> list[str]:
        rig, text = self._rig, plaintext()
        read, write = rig.pgp_decrypt(LEGACY), f"{LEGACY} = {rig.pgp_encrypt(text)}"
        if is_deployed:
            read, write = f"{SCHEMA}.{READER}(r)", f"{NEW} = {rig.aegis_encrypt(text)}"
        scripts = {
            "read": (f"SELECT {read} FROM {COPY} r", 100 - _WRITES_IN_100),
            "write": (f"UPDATE {COPY} SET {write}", _WRITES_IN_100),
        }
        for name, (statement, _) in scripts.items():
            pick = f"\\set row random(1, {self._rows})"
            (folder / name).write_text(f"{pick}\n{statement} WHERE id = :row;\n")
        return [f"--file={name}@{weight}" for name, (_, weight) in scripts.items()]

    def during(self, work: Callable[[], object], longest: float, is_deployed: bool) -> Load:
        with tempfile.TemporaryDirectory(dir=self._rig.folder) as name:
            folder = Path(name)
            options = [*self._scripts(folder, is_deployed), f"--time={math.ceil(longest) + 60}"]
            with subprocess.Popen(
                [*self._command, *options, "--log", "--log-prefix=log", self._conninfo],
                cwd=folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            ) as process:
                try:
                    began, ended = _window(process, folder / f"log.{process.pid}", work)
                finally:
                    process.kill()
            return _load((folder / f"log.{process.pid}").read_text(), began, ended)


def _window(
    process: "subprocess.Popen[str]", log_file: Path, work: Callable[[], object]
) -> tuple[float, float]:
    # Its log is buffered, so a first line shows that it is connected and warm.
    while process.poll() is None and not (log_file.exists() and log_file.stat().st_size):
        time.sleep(0.01)
    began = time.time()
    if process.poll() is None:
        work()
    ended = time.time()
    process.send_signal(signal.SIGALRM)  # how pgbench learns that its time is up
    problem = process.communicate()[1].strip()
    if process.returncode:
        raise AegisMigrateError(f"pgbench failed: {problem}")
    return began, ended


def _load(log_text: str, began: float, ended: float) -> Load:
    """A line has: client, number, microseconds, script, and the end's second and microsecond."""
    latencies, last = [], began
    for fields in map(str.split, log_text.splitlines()):
        require(fields[2].isdigit(), "one of the application's queries failed")
        end = int(fields[4]) + int(fields[5]) / 1e6
        # A query that was still waiting when the window closed may be the slowest of all.
        if end >= began and end - int(fields[2]) / 1e6 <= ended:
            latencies.append(int(fields[2]) / 1000)
            last = max(last, end)
    if not latencies:
        raise AegisMigrateError("No query ran in so short a time.", "Raise --seconds.")
    latencies.sort()
    return Load(len(latencies) / (last - began), latencies[math.ceil(len(latencies) * 0.99) - 1])
