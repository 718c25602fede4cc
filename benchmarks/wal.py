"""The WAL of a back-fill, on small tables that stand for large ones.

What counts is how max_wal_size compares with the table. A table of 80 MB under 16 MB logs its
pages as often as one of 20 GB does under 4 GB. So these cases run on a server of their own.
"""

import json
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

from aegis_migrate.database.connection import Database
from aegis_migrate.sandbox.bench import host
from aegis_migrate.sandbox.bench.figures import Figure, Report
from aegis_migrate.sandbox.bench.rig import COPY, LEGACY, NEW, Rig, embedded, plaintext, require
from benchmarks import other

_OPTIONS = "s2k-count=1024"  # quick to load, and as large as the default
# Without fsync, a checkpoint of a few megabytes ends before the next one is due, as large ones do.
_SETTINGS = {"fsync": "off", "autovacuum": "off", "min_wal_size": "2MB", "log_checkpoints": "off"}
_SMALL_WAL, _LARGE_WAL = 0.2, 20  # max_wal_size, in table sizes
_PLAIN_BATCH_ROWS = 1000
_CLIENTS, _CLIENT_PAUSE_SECONDS = 2, 0.02


@dataclass(frozen=True)
class Table:
    id: str
    label: str
    value_bytes: int
    random_indexes: int  # besides the primary key
    other_bytes: int = 0
    share_of_rows: float = 1


SIX_INDEXES = Table("six_indexes", "Six indexes", 24, 5, other_bytes=330)
NARROW = Table("narrow", "Narrow", 240, 0)
_SHORT_ROWS = Table("short_rows", "Short rows, three indexes", 24, 2)
_TOASTED = Table("toasted", "Values of 4 kB, two indexes", 4000, 1, share_of_rows=0.05)


@dataclass(frozen=True)
class Cost:
    """All but `hot` are in table sizes: the heap and its TOAST table, before the back-fill."""

    wal: float
    peak_size: float
    hot: float
    planned_wal: float = 0


@contextmanager
def model_server(version: int) -> Iterator[Rig]:
    with embedded(version, _SETTINGS, wal_segment_mb=1) as rig:
        yield rig


class WalBench:
    def __init__(self, rig: Rig, report: Report, rows: int, runs: int, against: str | None) -> None:
        self._rig, self._report, self._rows, self._runs = rig, report, rows, runs
        self._against = against
        report.notes.append(
            "WAL is in table sizes, without indexes, and includes a closing VACUUM. Its server has "
            "WAL files of 1 MB, and no fsync or autovacuum. Unless a figure says otherwise, "
            "max_wal_size is a fifth of the table."
        )

    def indexes(self) -> None:
        for id, label, traffic in (("", "", False), ("_traffic", " under traffic", True)):
            sides = {
                "plain": ("plain batches", partial(self._plain, SIX_INDEXES, traffic)),
                "ours": ("two workers", partial(self._command, SIX_INDEXES, traffic=traffic)),
            }
            self._compare(f"six_indexes{id}", f"Six indexes{label}", sides)
        self._report.notes.append(
            f"Plain batches update {_PLAIN_BATCH_ROWS:,} rows at a time, by id. The traffic is "
            f"{_CLIENTS} clients that read, update, insert and delete in short transactions."
        )

    def narrow(self) -> None:
        baseline = "plain batches", partial(self._plain, NARROW, False)
        if self._against:
            baseline = "the other installation", partial(self._command, NARROW, self._against)
        ours = "two workers", partial(self._command, NARROW)
        self._compare("narrow", "Narrow", {"other": baseline, "ours": ours})

    def plan(self) -> None:
        for table in (SIX_INDEXES, NARROW, _SHORT_ROWS, _TOASTED):
            for size, wal_size in (("small", _SMALL_WAL), ("large", _LARGE_WAL)):
                label = f"{table.label}, max_wal_size {wal_size:g} x"
                side = partial(self._command, table, wal_size=wal_size, plans=True)
                (costs,) = self._rig.take_turns({label: side}, self._runs).values()
                cells = (
                    ("wal", "WAL", [cost.wal for cost in costs]),
                    ("planned", "Planned", [cost.planned_wal for cost in costs]),
                    ("ratio", "Planned / WAL", [cost.planned_wal / cost.wal for cost in costs]),
                )
                self._report.figures += [
                    Figure(f"plan_{table.id}_{size}_{id}", label, "x", found, None, "plan", column)
                    for id, column, found in cells
                ]

    def _compare(
        self, id: str, label: str, sides: Mapping[str, tuple[str, Callable[[], Cost]]]
    ) -> None:
        labels = {f"{label}, {name}": work for name, work in sides.values()}
        add, wal = self._report.add, []
        samples = self._rig.take_turns(labels, self._runs)
        for side, (name, costs) in zip(sides, samples.items(), strict=True):
            wal.append(add(f"{id}_{side}_wal", f"{name}: WAL", "x", [c.wal for c in costs]))
            add(f"{id}_{side}_size", f"{name}: peak size", "x", [c.peak_size for c in costs])
            add(f"{id}_{side}_hot", f"{name}: HOT", "%", [100 * c.hot for c in costs])
        ratio = f"{label}: WAL, ours / {next(iter(sides.values()))[0]}"
        self._report.add_ratio(f"{id}_wal_share", ratio, "%", wal[1], wal[0])

    def _load(self, table: Table) -> int:
        rig = self._rig
        rows = max(100, round(self._rows * table.share_of_rows))
        source = rig.source(rows, table.value_bytes, _OPTIONS)
        rig.empty_copy()
        keys = [f"md5(id || '{n}')::uuid AS key_{n}" for n in range(table.random_indexes)]
        rest = [f"rpad('', {table.other_bytes}, md5(id::text)) AS rest"] * bool(table.other_bytes)
        rig.db.execute(
            f"DROP TABLE {COPY}; CREATE TABLE {COPY} AS"
            f" SELECT {', '.join(['id', *keys, *rest, LEGACY])} FROM {source.table} ORDER BY id;"
            f" ALTER TABLE {COPY} ADD PRIMARY KEY (id)"
        )
        for number in range(table.random_indexes):
            rig.db.execute(f"CREATE INDEX ON {COPY} (key_{number})")
        rig.db.execute(f"VACUUM ANALYZE {COPY}")
        return rows

    @contextmanager
    def _max_wal_size(self, in_table_sizes: float) -> Iterator[None]:
        db, megabytes = self._rig.db, round(in_table_sizes * self._rig.table_bytes() / 2**20)
        db.execute(f"ALTER SYSTEM SET max_wal_size = '{max(2, megabytes)}MB'")
        db.execute("SELECT pg_reload_conf()")
        try:
            yield
        finally:
            db.execute("ALTER SYSTEM RESET max_wal_size")
            db.execute("SELECT pg_reload_conf()")

    def _plain(self, table: Table, traffic: bool) -> Cost:
        rig, rows = self._rig, self._load(table)
        value = rig.aegis_encrypt(rig.pgp_decrypt(LEGACY))
        rig.db.execute(f"ALTER TABLE {COPY} ADD COLUMN {NEW} bytea")

        def fill() -> None:
            for first in range(0, rows, _PLAIN_BATCH_ROWS):
                batch = f"id > {first} AND id <= {first + _PLAIN_BATCH_ROWS}"
                rig.db.execute(f"UPDATE {COPY} SET {NEW} = {value} WHERE {batch}")

        with self._max_wal_size(_SMALL_WAL):
            return self._cost(rig.db, table, rows, fill, traffic)

    def _command(
        self,
        table: Table,
        command: str = other.THIS_INSTALLATION,
        *,
        traffic: bool = False,
        wal_size: float = _SMALL_WAL,
        plans: bool = False,
    ) -> Cost:
        rows, planned = self._load(table), 0.0
        with (
            other.dual_writing(self._rig, command, options=_OPTIONS) as it,
            self._max_wal_size(wal_size),
        ):
            if plans:
                (estimate,) = json.loads(it.output("plan", "--json"))["estimates"]["tables"]
                planned = estimate["wal_bytes"] / self._rig.table_bytes(it.db)
            cost = self._cost(it.db, table, rows, partial(it.run, "backfill"), traffic)
        return Cost(cost.wal, cost.peak_size, cost.hot, planned)

    def _cost(
        self, db: Database, table: Table, rows: int, fill: Callable[[], object], traffic: bool
    ) -> Cost:
        self._rig.settle()
        start = db.value("SELECT pg_current_wal_insert_lsn()")
        with (
            Database(db.dsn) as watching,
            host.sampling(partial(self._rig.table_bytes, watching), 0.2) as sizes,
            self._traffic(db.dsn, table, rows) if traffic else nullcontext(),
        ):
            fill()
        db.execute(f"VACUUM {COPY}")
        wal = db.value("SELECT (pg_current_wal_insert_lsn() - $1::pg_lsn)::float8", start)
        db.execute("SELECT pg_stat_force_next_flush()")
        unfilled = db.value(f"SELECT count(*) FROM {COPY} WHERE {NEW} IS NULL AND id <= {rows}")
        require(not unfilled, f"{unfilled:,} rows are not filled")
        hot = db.value(
            "SELECT n_tup_hot_upd / greatest(1, n_tup_upd)::float8 FROM pg_stat_user_tables"
            " WHERE relid = $1::regclass",
            COPY,
        )
        return Cost(wal / sizes[0], max(sizes) / sizes[0], hot)

    @contextmanager
    def _traffic(self, dsn: str, table: Table, rows: int) -> Iterator[None]:
        value, stop = (
            self._rig.pgp_encrypt(plaintext(table.value_bytes), _OPTIONS),
            threading.Event(),
        )

        def keep_writing(db: Database, own_id: int) -> None:
            while not stop.wait(_CLIENT_PAUSE_SECONDS):
                id = random.randint(1, rows)
                with db.transaction():
                    db.execute(f"SELECT {LEGACY} FROM {COPY} WHERE id = $1", id)
                    if not db.execute(f"DELETE FROM {COPY} WHERE id = $1", own_id):
                        db.execute(f"INSERT INTO {COPY} (id) VALUES ($1)", own_id)
                    db.execute(f"UPDATE {COPY} SET {LEGACY} = {value} WHERE id = $1", id)

        with ExitStack() as stack:
            connections = [stack.enter_context(Database(dsn)) for _ in range(_CLIENTS)]
            threads = stack.enter_context(ThreadPoolExecutor(_CLIENTS))
            clients = [
                threads.submit(keep_writing, db, rows + 1 + number)
                for number, db in enumerate(connections)
            ]
            try:
                yield
            finally:
                stop.set()
        for client in clients:
            client.result()
