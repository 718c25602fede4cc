"""Whether the back-fill keeps its rate and its memory with many rows, and with large values."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from aegis_migrate.sandbox.bench import host
from aegis_migrate.sandbox.bench.backfill import Bench, Sample
from aegis_migrate.sandbox.bench.figures import Target
from aegis_migrate.sandbox.bench.rig import Source

_LARGE_BYTES = 1_000_000


class ScaleBench(Bench):
    def scale(self) -> None:
        source = self._rig.source(self._rows)
        watched = partial(self._watched, source, 2)
        samples, (once, tenfold) = self._race(
            scale_1=(f"{self._rows:,} rows: two workers", watched),
            scale_10=(f"{10 * self._rows:,} rows: two workers", partial(watched, times=10)),
        )
        label = "Ten times the rows: rate kept"
        self._report.add_ratio("scale_rate", label, "%", tenfold, once, Target(85))
        self._memory("scale_1_memory", f"{self._rows:,} rows", samples["scale_1"])
        self._memory("scale_10_memory", f"{10 * self._rows:,} rows", samples["scale_10"])
        for side, found in samples.items():
            label = f"{found[0].rows:,} rows: WAL"
            self._report.add(f"{side}_wal", label, "B/row", [s.wal_bytes / s.rows for s in found])
        self._growth("scale_10_growth", 10 * self._rows, samples["scale_10"])
        self._report.notes.append(
            f"The larger table repeats {self._rows:,} distinct ciphertexts ten times. "
            "No derived key is cached, so each row costs what a new one would."
        )

    def large_values(self) -> None:
        source = self._rig.source(max(2, min(500, self._rows // 200)), _LARGE_BYTES)
        label = f"{source.rows} values of 1 MB"
        samples, _ = self._race(large=(f"{label}: one worker", partial(self._watched, source, 1)))
        self._memory("large_memory", label, samples["large"])

    def _memory(self, id: str, label: str, samples: list[Sample]) -> None:
        if all(sample.worker_bytes for sample in samples):
            sizes = [sample.worker_bytes / 1e6 for sample in samples]
            self._report.add(id, f"{label}: a worker's peak RSS", "MB", sizes, Target(at_most=200))
        else:
            self._report.notes.append(f"Memory at {label} is left out: /proc did not show it.")

    def _watched(self, source: Source, workers: int, times: int = 1) -> Sample:
        if not host.can_list_children():
            return self._ours(source, workers, times, watch=True)
        with host.sampling(_workers_peak_bytes, 0.02) as memory:
            sample = self._ours(source, workers, times, watch=True)
        return replace(sample, worker_bytes=max(memory))


def _workers_peak_bytes() -> int:
    """The highest resident size that any of our living workers has had."""
    peaks = [0]
    for child in host.children_of(os.getpid()):
        with suppress(OSError):
            if b"aegis_migrate.engine.worker" in Path(f"/proc/{child}/cmdline").read_bytes():
                status = Path(f"/proc/{child}/status").read_text()
                peaks += [int(size) * 1024 for size in re.findall(r"VmHWM:\s*(\d+)", status)]
    return max(peaks)
