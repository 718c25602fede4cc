"""What a lookup costs: finding a row by its value, and writing values with tags."""

import random
from dataclasses import replace
from functools import partial

from aegis_migrate.database.connection import Database
from aegis_migrate.migration import runner
from aegis_migrate.sandbox.bench.figures import Report, Target
from aegis_migrate.sandbox.bench.rig import (
    COPY,
    LEGACY,
    READER,
    Rig,
    plaintext,
    require,
    timed,
)
from aegis_migrate.sandbox.bench.scratch import SCHEMA

_VALUE_BYTES = 32
_MOST_READS = 2000
_KEY = "caseless"  # the migration makes it
_QUICK = "s2k-mode=1"  # the legacy values are not what is measured
_SELECT = f"SELECT id, {SCHEMA}.{READER}(t) FROM {COPY} t WHERE "
_BY_KEY = _SELECT + "id = $1"
_BY_VALUE = _SELECT + f"{SCHEMA}.{LEGACY}_is(t, $1)"
_TWICE = Target(at_most=2)


def run(rig: Rig, report: Report, rows: int, runs: int) -> None:
    rig.fresh_copy(rig.source(rows, _VALUE_BYTES, _QUICK))
    (column,) = rig.playbook.columns
    legacy = replace(column.legacy, options=_QUICK)
    column = replace(column, key=f"{SCHEMA}.{_KEY}", lookup="caseless", unique=(), legacy=legacy)
    with rig.session(replace(rig.playbook, columns=(column,))) as session:
        for phase, when in ((4, "flipped"), (5, "dropped")):
            runner.advance(session, phase)
            rig.db.execute(f"VACUUM ANALYZE {COPY}")
            _reads(rig, report, rows, runs, when)
    _inserts(rig, report, rows, runs)
    report.notes.append(
        f"Lookups are {min(rows, _MOST_READS):,} statements from Python, each for a random row, "
        f"after a real migration of {_VALUE_BYTES}-byte values with a caseless, unique lookup. "
        "Both sides return the decrypted value. The INSERT writes a logged table with no index."
    )


def _reads(rig: Rig, report: Report, rows: int, runs: int, when: str) -> None:
    ids = random.Random(0).choices(range(1, rows + 1), k=min(rows, _MOST_READS))
    wanted = rig.db.rows(f"SELECT id, {plaintext(_VALUE_BYTES)} FROM unnest($1::bigint[]) id", ids)

    def read(db: Database, query: str, field: int) -> float:
        cursor, found = db.connection.cursor(), []

        def work() -> None:
            for row in wanted:
                found.extend(cursor.execute(query, [row[field]]).fetchall())

        seconds = timed(work)
        require(found == wanted, "a read did not return its one row")
        return 1e6 * seconds / len(ids)

    for way, prepare in (("planned", False), ("prepared", True)):
        sides = {"primary key": (_BY_KEY, 0), "value": (_BY_VALUE, 1)}
        with Database(rig.db.dsn) as db:  # prepared statements end with it
            db.connection.prepare_threshold = 0 if prepare else None
            read(db, _BY_VALUE, 1)  # so that no side pays for bringing the pages in
            samples = rig.take_turns(
                {name: partial(read, db, *side) for name, side in sides.items()}, runs
            )
        id, title = f"lookup_{when}_{way}", f"Find a row, {when}, {way}"
        by_key = report.add(f"{id}_key", f"{title}: by primary key", "us", samples["primary key"])
        by_value = report.add(f"{id}_value", f"{title}: by value", "us", samples["value"])
        report.add_ratio(id, f"{title}: value / primary key", "x", by_value, by_key, _TWICE)


def _inserts(rig: Rig, report: Report, rows: int, runs: int) -> None:
    texts = f"{SCHEMA}.bench_texts"
    rig.db.execute(
        f"CREATE UNLOGGED TABLE {texts} AS SELECT id, {plaintext(_VALUE_BYTES)} AS bench_text"
        f" FROM generate_series(1, {rows}) id"
    )
    rig.db.execute(f"VACUUM ANALYZE {texts}")

    def insert(key: str) -> float:
        rig.empty_copy()
        rig.settle()
        values = f"SELECT id, {rig.aegis_encrypt('bench_text', key)} FROM {texts}"
        return 1e6 * timed(lambda: rig.db.execute(f"INSERT INTO {COPY} {values}")) / rows

    keys = {"no tags": "aegis-128l", "tags": _KEY}
    samples = rig.take_turns({name: partial(insert, key) for name, key in keys.items()}, runs)
    without = report.add("insert_untagged", "INSERT with no tags", "us/row", samples["no tags"])
    tagged = report.add("insert_tagged", "INSERT with tags", "us/row", samples["tags"])
    report.add_ratio("insert_tags", "INSERT: tags / no tags", "x", tagged, without, _TWICE)
