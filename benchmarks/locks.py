"""How long queries wait for our DDL on a table with many partitions, in each phase and back."""

import itertools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from aegis_migrate.database.connection import Database
from aegis_migrate.migration import runner
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.sandbox.bench.figures import Report, Target
from aegis_migrate.sandbox.bench.rig import COPY, Rig, require, timed
from aegis_migrate.schema.position import PHASE_NAMES

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.005
_OWN_ADD_COLUMNS = 5


def run(rig: Rig, partitions: int, columns: int, runs: int) -> Report:
    report = rig.report("locks", partitions, runs)
    del report.setting["rows"]
    report.setting |= {"partitions": partitions, "columns": columns}
    names = [f"bench_value_{n}" for n in range(columns)]
    (column,) = rig.playbook.columns
    playbook = replace(rig.playbook, columns=tuple(replace(column, column=n) for n in names))
    own, waits = [], []
    for number in range(1, runs + 1):
        log.info("Run %d of %d.", number, runs)
        _load(rig, partitions, names)
        own.append(_own_add_column(rig))
        waits.append(_migrate_and_roll_back(rig, playbook))
        wrong = " OR ".join(f"{rig.pgp_decrypt(name)} IS DISTINCT FROM id::text" for name in names)
        require(not rig.db.value(f"SELECT count(*) FROM {COPY} WHERE {wrong}"), "a value changed")
        # One by one, since dropping them all at once would need too many lock slots.
        for n in range(partitions):
            rig.db.execute(f"DROP TABLE {COPY}_{n}")

    def milliseconds(samples: list[float]) -> list[float]:
        return [1000 * each for each in samples]

    report.add("add_column", "PostgreSQL's own ADD COLUMN", "ms", milliseconds(own))
    for move in waits[0]:
        samples = milliseconds([each[move] for each in waits])
        report.add(move.replace(" ", "_"), f"Longest query during {move}", "ms", samples)
    budget = playbook.cutover.lock_timeout
    shares = [100 * max(w.values()) / (budget + 3 * add) for w, add in zip(waits, own, strict=True)]
    label = "Longest query, of the lock budget plus three ADD COLUMNs"
    report.add("longest", label, "%", shares, Target(at_most=100))
    report.notes.append(f"{partitions:,} partitions and {columns} columns, with a row in each.")
    return report


def _load(rig: Rig, partitions: int, names: list[str]) -> None:
    rig.empty_copy()
    definitions = ", ".join(f"{name} bytea NOT NULL" for name in names)
    rig.db.execute(
        f"DROP TABLE {COPY}; CREATE TABLE {COPY} (id bigint PRIMARY KEY, hits int, {definitions})"
        " PARTITION BY LIST (id)"
    )
    for n in range(partitions):
        rig.db.execute(f"CREATE TABLE {COPY}_{n} PARTITION OF {COPY} FOR VALUES IN ({n})")
    values = ", ".join([rig.pgp_encrypt("id::text", "s2k-count=1024")] * len(names))
    rig.db.execute(
        f"INSERT INTO {COPY} SELECT id, 0, {values} FROM generate_series(0, {partitions - 1}) id"
    )
    rig.settle()


def _own_add_column(rig: Rig) -> float:
    timings = []
    for _ in range(_OWN_ADD_COLUMNS):
        timings.append(timed(partial(rig.db.execute, f"ALTER TABLE {COPY} ADD COLUMN extra bytea")))
        rig.db.execute(f"ALTER TABLE {COPY} DROP COLUMN extra")
    return sorted(timings)[_OWN_ADD_COLUMNS // 2]


def _migrate_and_roll_back(rig: Rig, playbook: Playbook) -> dict[str, float]:
    with rig.session(playbook) as session:
        moves = {PHASE_NAMES[to]: partial(runner.advance, session, to) for to in range(1, 6)}
        for to in reversed(range(5)):
            moves[f"rollback to {to}"] = partial(runner.roll_back, session, to)
        return {name: longest_query(rig.db.dsn, move) for name, move in moves.items()}


def longest_query(dsn: str, move: Callable[[], object], id: int = 0) -> float:
    """Of one client that reads and writes a row by its key all the while."""
    done = threading.Event()
    seconds: list[float] = []

    def work(db: Database) -> None:
        for query in itertools.cycle(queries):
            if done.wait(_PAUSE_SECONDS):
                return
            seconds.append(timed(partial(db.execute, query)))

    queries = [
        f"SELECT hits FROM {COPY} WHERE id = {id}",
        f"UPDATE {COPY} SET hits = hits + 1 WHERE id = {id}",
    ]
    with Database(dsn) as db, ThreadPoolExecutor(1) as threads:
        db.execute(queries[0])
        client = threads.submit(work, db)
        try:
            move()
        finally:
            done.set()
        client.result()
    return max(seconds, default=0.0)
