"""Rows, time, disk and WAL for the work that is left, from a sample. All of it is rough."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import psycopg

from aegis_migrate.checks.preflight import Inspection
from aegis_migrate.ciphers import lookup
from aegis_migrate.ciphers.envelope import CIPHERS, SealingKey
from aegis_migrate.database import catalog, row_security
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import READ_SETTINGS, Database, is_lost
from aegis_migrate.database.quoting import ROW, Relation
from aegis_migrate.engine import cost, shape, slots, throttle
from aegis_migrate.engine.jobs.fill import Fill
from aegis_migrate.playbook.model import Backfill, Playbook
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target, by_table

_SAMPLE_PAGES = 1000
_MANY_COLUMNS, _SHORT_SAMPLE = 20, 32
# Writing can't be timed without changing the table, so these are allowances.
_SECONDS_PER_READ, _SECONDS_PER_WRITE, _SECONDS_PER_INDEX = 10e-6, 30e-6, 10e-6
_LARGER_WAL = 4  # times max_wal_size
_HOW_ROUGH = (
    "Decrypting and sealing were timed on this host, on up to 200 values a column; reading and "
    "writing are an allowance. Expect from half to three times as long, and more on a busy server."
)


@dataclass(frozen=True)
class TableEstimate:
    table: str
    rows: int
    is_counted: bool  # the whole table was read, so the rows are exact
    rows_to_convert: int
    table_bytes: int
    new_column_bytes: int
    growth_bytes: int  # with the vacuums that the back-fill runs
    growth_bytes_without_vacuum: int
    method: str  # "passes" keeps most rows on their page, and "batches" moves them all
    wal_bytes: int  # up to and with the vacuum that follows the back-fill
    wal_bytes_in_batches: int  # if an old snapshot stops the passes
    larger_max_wal_size: int
    wal_bytes_with_larger_max_wal_size: int
    wal_bytes_with_compression: int | None  # None if wal_compression is on already
    backfill_seconds: float | None  # None if no sampled value decrypts
    verify_seconds: float | None


@dataclass(frozen=True)
class Estimates:
    workers: int
    how_rough: str
    soak_seconds: float
    tables: list[TableEstimate]


@dataclass(frozen=True)
class _Cost:
    """What converting one value costs."""

    seconds: float | None
    sealed_bytes: float


def of(
    db: Database, state: State, playbook: Playbook, targets: Sequence[Target], seen: Inspection
) -> Estimates:
    """Leaves out a table that can't be read: a finding says why."""
    found, tuning = [], playbook.backfill
    _, rate = throttle.in_force(db, state.name, tuning.max_rows_per_second)
    tuning = replace(tuning, workers=workers(tuning, db), max_rows_per_second=rate)
    for table, columns in by_table(t for t in targets if t in seen.samples).items():
        costs = [_measure(db, target, seen, warm_up=target == targets[0]) for target in columns]
        try:
            found.append(_table(db, state, table, columns, costs, tuning))
        except psycopg.Error as error:
            if is_lost(error):
                raise
    return Estimates(tuning.workers, _HOW_ROUGH, playbook.cutover.soak, found)


def workers(tuning: Backfill, db: Database) -> int:
    """At most one for each core. If no connection is free, the command does the work itself."""
    fitting = slots.tightest(db).workers(vacuums=True)
    return max(1, min(tuning.workers, Backfill().workers, fitting))


def _measure(db: Database, target: Target, seen: Inspection, warm_up: bool) -> _Cost:
    sample, cipher = seen.samples[target], CIPHERS[target.cipher]
    if not sample:
        return _Cost(0.0, cipher.overhead)
    if len(seen.samples) > _MANY_COLUMNS:
        sample = sample[:_SHORT_SAMPLE]
    key = SealingKey.generate(1, cipher, lookup.new_key(target.lookup))
    timings, sealed = [], []
    # The first round also pays for choosing a code path.
    for _ in range(1 + warm_up if target in seen.secrets else 0):
        began = time.perf_counter()
        opened = target.source.opener(db, seen.secrets[target]).open(sample)
        seal = key.sealer(len(sample)).seal
        sealed = [len(seal(each)) for each in opened if isinstance(each, bytes)]
        timings.append(time.perf_counter() - began)
    if len(sealed) * 2 < len(sample):
        return _Cost(None, sum(len(row.value) for row in sample) / len(sample))
    return _Cost(min(timings) / len(sample), sum(sealed) / len(sealed))


def _wal_if(work: cost.Work, **settings: Any) -> int:
    """The WAL under other settings, with the method that the engine would choose then."""
    changed = replace(work.shape, wal=replace(work.shape.wal, **settings))
    work = replace(work, shape=changed)
    return round(cost.wal_bytes(work, cost.best_method(work)))


def _table(
    db: Database,
    state: State,
    table: Relation,
    targets: Sequence[Target],
    costs: Sequence[_Cost],
    tuning: Backfill,
) -> TableEstimate:
    job = Fill(state.name, tuple(targets))
    filled = [job.has_value(target) for target in targets]
    pending = [job.pending(target) for target in targets] if state.has_begun else filled
    tests = ["true", " OR ".join(pending), *pending, *filled]
    with db.transaction(undo=False, lock_timeout="5s", **READ_SETTINGS):
        row_security.see_all_rows(db, table)
        pages = sum(leaf.pages for leaf in catalog.leaves(db, table))
        share = min(1.0, _SAMPLE_PAGES / max(1, pages))
        counts = db.rows(
            f"SELECT {', '.join(f'count(*) FILTER (WHERE {test})' for test in tests)}"
            f" FROM {table.sql} AS {ROW} TABLESAMPLE SYSTEM ({100 * share})"
        )[0]
        heap, index_bytes, total, indexes = db.rows(
            f"""SELECT coalesce(sum(pg_relation_size(oid)), 0)::int8,
                   coalesce(sum(pg_indexes_size(oid)), 0)::int8,
                   coalesce(sum(pg_total_relation_size(oid)), 0)::int8,
                   coalesce(max((SELECT count(*) FROM pg_index WHERE indrelid = c.oid)), 0)
            FROM pg_class c WHERE oid IN {TREE} AND relkind = 'r'""",
            table.sql,
        )[0]
        written = [target.new_column for target in targets]
        facts = shape.read(db, table, written, counts[0] / share)
    rows, todo, *by_column = (round(count / share) for count in counts)
    to_fill, to_verify = by_column[: len(targets)], by_column[len(targets) :]

    part = todo / max(1, rows)
    new = sum(count * (each.sealed_bytes + 4) for count, each in zip(to_fill, costs, strict=True))
    # An UPDATE writes the whole row anew, with an entry in each index.
    rewritten = part * (heap + index_bytes) + new

    def seconds(values: Sequence[int], allowance: float) -> float | None:
        if any(each.seconds is None for each in costs):
            return None
        spent = sum(n * (each.seconds or 0) for n, each in zip(values, costs, strict=True))
        limited = max(values) / tuning.max_rows_per_second if tuning.max_rows_per_second else 0
        return round(max((spent + allowance) / tuning.workers, limited), 3)

    per_row = _SECONDS_PER_READ + _SECONDS_PER_WRITE + indexes * _SECONDS_PER_INDEX
    backfill_seconds = seconds(to_fill, todo * per_row)
    work = cost.Work(facts, todo, new / max(1, todo), backfill_seconds or 0)
    method, larger = cost.best_method(work), _LARGER_WAL * facts.wal.max_wal_size
    wal_bytes = _wal_if(work)
    if backfill_seconds is not None and tuning.max_wal_per_second:
        backfill_seconds = max(backfill_seconds, round(wal_bytes / tuning.max_wal_per_second, 3))
    return TableEstimate(
        table=str(table),
        rows=rows,
        is_counted=share == 1,
        rows_to_convert=todo,
        table_bytes=total,
        new_column_bytes=round(new),
        growth_bytes=round(min(rewritten, cost.growth_bytes(work, method))),
        growth_bytes_without_vacuum=round(rewritten),
        method=method,
        wal_bytes=wal_bytes,
        wal_bytes_in_batches=round(cost.wal_bytes(work, cost.Method.BATCHES)),
        larger_max_wal_size=larger,
        wal_bytes_with_larger_max_wal_size=_wal_if(work, max_wal_size=larger),
        wal_bytes_with_compression=None if facts.wal.compresses else _wal_if(work, compresses=True),
        backfill_seconds=backfill_seconds,
        verify_seconds=seconds(to_verify, rows * _SECONDS_PER_READ),
    )
