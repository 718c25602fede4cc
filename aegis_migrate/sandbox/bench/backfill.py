"""The back-fill, against one SQL session that does the same work."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from aegis_migrate.ciphers import _native
from aegis_migrate.database.connection import Database
from aegis_migrate.migration import runner
from aegis_migrate.sandbox.bench import host
from aegis_migrate.sandbox.bench.figures import Figure, Report, Target
from aegis_migrate.sandbox.bench.rig import COPY, LEGACY, NEW, Rig, Source, require, timed

_AES256 = "cipher-algo=aes256, compress-algo=1"
_KERNEL_ROWS = 20_000


@dataclass(frozen=True)
class Sample:
    rows: int
    seconds: float
    cpu_seconds: float = 0
    wal_bytes: float = 0
    worker_bytes: int = 0
    growth: float = 0  # the table's peak size over its first

    @property
    def rate(self) -> float:
        return self.rows / self.seconds


def run(rig: Rig, rows: int, runs: int, cases: Collection[str]) -> Report:
    report = new_report(rig, rows, runs)
    bench = Bench(rig, report, rows, runs)
    for name, case in CASES.items():
        if name in cases:
            case(bench)
    return report


def new_report(rig: Rig, rows: int, runs: int) -> Report:
    report = rig.report("backfill", rows, runs)
    report.notes += [
        "The baseline is one session's UPDATE ... SET new = aegis_encrypt(pgp_sym_decrypt(old)), "
        "with no trigger. Values are 240 bytes of JSON, under a passphrase of 32 characters.",
        "A back-fill is timed from phase 2 to phase 3: its preflight, the workers' start, its "
        "vacuums and its last sweep count. A sample of each result is checked on the server.",
    ]
    return report


class Bench:
    def __init__(self, rig: Rig, report: Report, rows: int, runs: int) -> None:
        self._rig = rig
        self._report = report
        self._rows = rows
        self._runs = runs

    def headline(self) -> None:
        source, ratio = self._rig.source(self._rows), self._report.add_ratio
        samples, (baseline, one, two, limit) = self._race(
            baseline=("Baseline", partial(self._baseline, source)),
            one_worker=("One worker", partial(self._ours, source, 1)),
            two_workers=("Two workers", partial(self._ours, source, 2)),
            kernel=("Key derivation alone, one core", partial(self._kernel, source)),
        )
        ratio("one_worker_gain", "One worker / baseline", "x", one, baseline, Target(2.7))
        ratio("two_workers_gain", "Two workers / baseline", "x", two, baseline, Target(4.5))
        ratio("share_of_limit", "One worker / key derivation", "%", one, limit, Target(85))
        if self._rig.why_no_cpu:
            self._report.notes.append(f"Database CPU is left out: {self._rig.why_no_cpu}.")
        elif all(sample.cpu_seconds for sample in samples["baseline"]):
            self._database_cpu(samples)
        else:
            self._report.notes.append("Database CPU is left out: there was too little to count.")

    def _database_cpu(self, samples: dict[str, list[Sample]]) -> None:
        baseline, one, _ = (
            self._report.add(
                f"{side}_cpu",
                f"Database CPU, {side.replace('_', ' ')}",
                "us/row",
                [1e6 * sample.cpu_seconds / sample.rows for sample in samples[side]],
            )
            for side in ("baseline", "one_worker", "two_workers")
        )
        label = "Database CPU, one worker / baseline"
        self._report.add_ratio("cpu_share", label, "%", one, baseline, Target(at_most=10))
        self._report.notes.append(
            "Database CPU is the user and system time of all the server's processes."
        )

    def aes256(self) -> None:
        source = self._rig.source(self._rows, options=_AES256)
        _, (baseline, two) = self._race(
            aes256_baseline=("aes256: baseline", partial(self._baseline, source)),
            aes256_two_workers=("aes256: two workers", partial(self._ours, source, 2)),
        )
        label = "aes256: two workers / baseline"
        self._report.add_ratio("aes256_gain", label, "x", two, baseline, Target(4.5))
        self._report.notes.append(f"aes256 stands for the options `{_AES256}`.")

    def s2k_mode_1(self) -> None:
        source, ratio = self._rig.source(self._rows, options="s2k-mode=1"), self._report.add_ratio
        _, (copy, baseline, two) = self._race(
            s2k1_copy=("s2k-mode=1: UPDATE that only copies", partial(self._copy, source)),
            s2k1_baseline=("s2k-mode=1: baseline", partial(self._baseline, source)),
            s2k1_two_workers=("s2k-mode=1: two workers", partial(self._ours, source, 2)),
        )
        ratio("s2k1_share_of_copy", "s2k-mode=1: two workers / copy", "%", two, copy, Target(50))
        ratio("s2k1_gain", "s2k-mode=1: two workers / baseline", "x", two, baseline)

    def table_size(self) -> None:
        side = partial(self._ours, self._rig.source(self._rows), 2, watch=True)
        (samples,) = self._rig.take_turns({"table size": side}, self._runs).values()
        self._growth("growth", self._rows, samples)

    def _race(
        self, **sides: tuple[str, Callable[[], Sample]]
    ) -> tuple[dict[str, list[Sample]], list[Figure]]:
        """Takes each side's label and measure. Gives its samples, and its rate as reported."""
        by_label = self._rig.take_turns(dict(sides.values()), self._runs)
        samples = {id: by_label[label] for id, (label, _) in sides.items()}
        return samples, [
            self._report.add(id, label, "rows/s", [sample.rate for sample in samples[id]])
            for id, (label, _) in sides.items()
        ]

    def _growth(self, id: str, rows: int, samples: list[Sample]) -> None:
        label = f"{rows:,} rows: peak table size / first"
        self._report.add(id, label, "x", [s.growth for s in samples], Target(at_most=2.3))
        if (note := "A table's size is pg_table_size: no index counts.") not in self._report.notes:
            self._report.notes.append(note)

    def _measure(self, rows: int, work: Callable[[], object]) -> Sample:
        position = "SELECT (pg_current_wal_insert_lsn() - '0/0')::float8"
        wal_before, cpu_before = self._rig.db.value(position), self._rig.cpu_seconds()
        seconds = timed(work)
        cpu_seconds = self._rig.cpu_seconds() - cpu_before
        return Sample(rows, seconds, cpu_seconds, self._rig.db.value(position) - wal_before)

    def _update(self, source: Source, value: str) -> Sample:
        rig = self._rig
        rig.fresh_copy(source)
        rig.db.execute(f"ALTER TABLE {COPY} ADD COLUMN {NEW} bytea")
        rig.settle()
        return self._measure(
            source.rows, lambda: rig.db.execute(f"UPDATE {COPY} SET {NEW} = {value}")
        )

    def _baseline(self, source: Source) -> Sample:
        sample = self._update(source, self._rig.aegis_encrypt(self._rig.pgp_decrypt(LEGACY)))
        self._rig.check_copy(source, source.rows)
        return sample

    def _copy(self, source: Source) -> Sample:
        return self._update(source, LEGACY)

    def _ours(self, source: Source, workers: int, times: int = 1, watch: bool = False) -> Sample:
        rig, rows = self._rig, source.rows * times
        rig.fresh_copy(source, times)
        sizes = [1]
        with rig.migrating(2, workers, source.options) as session, ExitStack() as watching:
            rig.settle()
            if watch:
                db = watching.enter_context(Database(rig.db.dsn))
                sizes = watching.enter_context(host.sampling(partial(rig.table_bytes, db), 0.2))
            sample = self._measure(rows, lambda: runner.advance(session, 3))
        rig.check_copy(source, rows)
        return replace(sample, growth=max(sizes) / sizes[0])

    def _kernel(self, source: Source) -> Sample:
        query = f"SELECT {LEGACY} FROM {source.table} LIMIT {_KERNEL_ROWS}"
        messages = [row[0] for row in self._rig.db.rows(query, binary=True)]
        passphrase = self._rig.passphrase.encode()
        require(all(_native.pgp_open(messages[:8], passphrase)[1]), "the kernel opened nothing")
        return Sample(len(messages), _native.time_s2k(messages, passphrase))


CASES: dict[str, Callable[[Bench], None]] = {
    "headline": Bench.headline,
    "aes256": Bench.aes256,
    "s2k-mode-1": Bench.s2k_mode_1,
    "table-size": Bench.table_size,
}
