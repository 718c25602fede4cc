"""What the guard costs: a finished column beside one that has no guard."""

import os
import re
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from psycopg.conninfo import conninfo_to_dict

from aegis_migrate.database.connection import Database
from aegis_migrate.sandbox.bench.figures import Report, Target
from aegis_migrate.sandbox.bench.rig import COPY, LEGACY, NEW, READER, Rig, require, timed
from aegis_migrate.sandbox.bench.scratch import SCHEMA
from benchmarks import other

_MOST_STATEMENTS = 10_000
_FIELDS = 'key = "pii"\nlegacy.form = "plain"\nlookup = "{}"\nunique = true'
_READ = f"SELECT {SCHEMA}.{READER}(t) FROM {COPY} t WHERE "
_MEMORY = "SELECT sum(total_bytes)::text FROM pg_backend_memory_contexts WHERE id > 0"


@dataclass(frozen=True)
class _Column:
    id: str
    type: str
    lookup: str
    value: str  # SQL, of the number {}

    def sealed(self, number: str) -> str:
        return f"aegis_encrypt(aegis_text({self.value.format(number)}), 'pii')"


_COLUMNS = (
    _Column("numeric", "numeric(12,2)", "exact", "(({}) / 100.0)::numeric(12,2)"),
    _Column("email", "varchar(80)", "caseless", "'Player' || ({}) || '@example.com'"),
)
# For each: what it is, and its share of the other side's rate.
_WORK = {
    "durable": ("UPDATE of one row", Target(85)),
    "update": ("The same, not waiting for the disk", None),
    "insert": ("Bulk INSERT", Target(60)),
    "read": ("Read by primary key", None),
    "scan": ("Read of all rows", None),
    "lookup": ("Read by value", None),
}


def run(rig: Rig, rows: int, runs: int, against: str | None) -> Report:
    report = rig.report("guard", rows, runs)
    for column in _COLUMNS:
        rig.empty_copy()
        rig.db.execute(f"ALTER TABLE {COPY} ALTER {LEGACY} TYPE {column.type} USING NULL")
        rig.db.execute(
            f"INSERT INTO {COPY} SELECT id, {column.value.format('id')}"
            f" FROM generate_series(1, {rows}) id"
        )
        with ExitStack() as stack:
            ours = _finish(stack, rig, column, other.THIS_INSTALLATION, "bench_guarded")
            theirs = _finish(stack, rig, column, against or other.THIS_INSTALLATION, "bench_bare")
            theirs.execute(f'DROP TRIGGER IF EXISTS "~aegis-guard_{LEGACY}" ON {COPY}')
            sides = {"guarded": ours, "bare": theirs}
            rates = rig.take_turns(
                {name: partial(_rates, rig, db, column, rows) for name, db in sides.items()}, runs
            )
            _add_figures(report, column, rates)
            few, many = (_memory(ours, column, count) for count in (rows // 10, rows))
        label = f"{column.type}: memory at the last row, for ten times the rows"
        report.add(f"{column.id}_memory", label, "x", [many / few], Target(at_most=1.1))
    report.notes.append(
        "Each column was plain, and has a unique lookup. One pgbench client sends prepared "
        "statements. The side with no guard is "
        + ("the other installation's." if against else "the same, with its guard dropped.")
    )
    return report


def _finish(stack: ExitStack, rig: Rig, column: _Column, command: str, database: str) -> Database:
    fields = _FIELDS.format(column.lookup)
    installation = stack.enter_context(other.installed(rig, command, fields, database=database))
    installation.run("run", "--to", "5", "--yes", "--override=readers", "--reason=a benchmark")
    return installation.db


def _add_figures(report: Report, column: _Column, rates: dict[str, list[dict[str, float]]]) -> None:
    guarded = {}
    for work, (label, target) in _WORK.items():
        id, title = f"{column.id}_{work}", f"{column.type}: {label}"
        guarded[work], bare = (
            report.add(f"{id}_{side}", f"{title}, {side}", "rows/s", [run[work] for run in runs])
            for side, runs in rates.items()
        )
        report.add_ratio(id, f"{title}, guarded / bare", "%", guarded[work], bare, target)
    label = f"{column.type}: time by value / by primary key"
    within = Target(at_most=1.5)
    report.add_ratio(f"{column.id}_search", label, "x", guarded["read"], guarded["lookup"], within)


def _rates(rig: Rig, db: Database, column: _Column, rows: int) -> dict[str, float]:
    db.execute(f"TRUNCATE {COPY}")
    rig.settle()
    insert = (
        f"INSERT INTO {COPY} SELECT id, {column.sealed('id')} FROM generate_series(1, {rows}) id"
    )
    rates = {"insert": rows / timed(lambda: db.execute(insert))}
    db.execute(f"VACUUM ANALYZE {COPY}")
    rig.settle()
    with db.transaction(max_parallel_workers_per_gather="0"):
        scan = f"SELECT count({SCHEMA}.{READER}(t)) FROM {COPY} t"
        rates["scan"] = rows / timed(lambda: require(db.value(scan) == rows, "a row was not read"))
    # \gset fails unless there is exactly one row.
    by_value = f"{SCHEMA}.{LEGACY}_is(t, {column.value.format(':id::int')})"
    update = f"UPDATE {COPY} SET {NEW} = {column.sealed(':id::int')} WHERE id = :id"
    pgbench = partial(_pgbench, rig, db, rows)
    return rates | {
        "read": pgbench(f"{_READ} id = :id \\gset"),
        "lookup": pgbench(f"{_READ} {by_value} \\gset"),
        "update": pgbench(update, "-c synchronous_commit=off"),
        "durable": pgbench(update),
    }


def _pgbench(rig: Rig, db: Database, rows: int, statement: str, options: str = "") -> float:
    """Statements a second."""
    given = conninfo_to_dict(db.dsn)
    login = {f"PG{name.upper()}": str(given[name]) for name in ("host", "port", "user", "password")}
    count = min(rows, _MOST_STATEMENTS)
    said = subprocess.run(
        [
            str(rig.program("pgbench")),
            "-n",
            "-Mprepared",
            f"-t{count}",
            "-f-",
            str(given["dbname"]),
        ],
        input=f"\\set id random(1, {rows})\n{statement}\n",
        env={**os.environ, **login, "PGOPTIONS": options},
        capture_output=True,
        text=True,
    )
    require(not said.returncode, f"pgbench said: {said.stderr.strip()}")
    return float(re.findall(r"tps = ([\d.]+)", said.stdout)[0])


def _memory(db: Database, column: _Column, rows: int) -> int:
    """A new backend's bytes, as it inserts the last of these rows."""
    with Database(db.dsn) as own:
        own.execute(f"TRUNCATE {COPY}")
        own.execute(
            f"""INSERT INTO {COPY} SELECT id, {column.sealed("id")}
            FROM (SELECT generate_series(1, {rows})) numbers (id)
            WHERE id < {rows} OR set_config('bench.bytes', ({_MEMORY}), false) <> ''"""
        )
        return int(own.value("SHOW bench.bytes"))
