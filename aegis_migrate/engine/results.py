"""Converts batches: rows go in, and the arrays to write and the rejects to report come out."""

import heapq
import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import chain, compress, groupby, repeat
from operator import is_not, itemgetter
from typing import NamedTuple, cast

from aegis_migrate.ciphers.fast_path import Finished
from aegis_migrate.ciphers.legacy import Cause, Failure
from aegis_migrate.engine.convert import (
    ColumnCrypto,
    Kept,
    Outcome,
    Oversized,
    Repaired,
    Restored,
    Values,
)
from aegis_migrate.engine.job import Job
from aegis_migrate.engine.queue import Chunk
from aegis_migrate.engine.reading import BATCH_BYTES, Batch, Rows, tid_text

# Enough to keep the key-derivation lanes full, and few enough that slow values are noticed soon.
_SLICE_ROWS = 2048
_FLUSH_SECONDS = 0.5


@dataclass
class Writes:
    """Parallel arrays, with an item for each value to write."""

    tids: list[bytes] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)  # numbered within the table
    digests: list[bytes] = field(default_factory=list)  # of the sources
    values: list[bytes | None] = field(default_factory=list, repr=False)

    def __len__(self) -> int:
        return len(self.tids)

    def __iter__(self) -> Iterator[tuple[bytes, int, bytes, bytes | None]]:
        return zip(self.tids, self.targets, self.digests, self.values, strict=True)

    def add(self, tid: bytes, target: int, digest: bytes, value: bytes | None) -> None:
        self.tids.append(tid)
        self.targets.append(target)
        self.digests.append(digest)
        self.values.append(value)

    def of_rows(self, tids: Collection[bytes]) -> "Writes":
        part = Writes()
        for tid, target, digest, value in self:
            if tid in tids:
                part.add(tid, target, digest, value)
        return part


class Reject(NamedTuple):
    target: int
    digest: bytes
    row_key: str
    cause: str


@dataclass
class Results:
    chunk: Chunk
    writes: Writes = field(default_factory=Writes)
    rejects: list[Reject] = field(default_factory=list)
    kept: list[tuple[int, bytes]] = field(default_factory=list)  # target and digest
    may_be_clear: bool = False  # a write is, or holds, bytes that were never encrypted
    rows: int = 0
    failed_tids: set[bytes] = field(default_factory=set)
    last_tid: str | None = None
    is_last: bool = False


class Converter:
    """A job's conversion, for one target."""

    def __init__(self, job: Job, crypto: ColumnCrypto) -> None:
        self._job = job
        self._crypto = crypto
        self._chunk: Chunk | None = None

    def enter(self, chunk: Chunk) -> None:
        if chunk != self._chunk:
            self._chunk = chunk
            self._crypto.encrypter.sample_again()

    def convert(self, values: Values) -> tuple[Finished, Iterator[Outcome]]:
        """What the native call finished, and an outcome for each row that it left."""
        finished = self._job.convert_natively(self._crypto, values)
        if finished is None:
            return Finished(range(len(values.sources))), self._job.convert(self._crypto, values)
        if not finished.left:
            return finished, iter(())
        return finished, self._job.convert(self._crypto, values.of_rows(finished.left))


def convert(
    batches: Sequence[Batch], converters: Mapping[str, Sequence[Converter]]
) -> Iterator[Results]:
    """One Results a batch, or more if it is slow or inflates to much more than was read."""
    for table, group in groupby(batches, lambda batch: batch.chunk.table_name):
        yield from _convert_table(list(group), converters[table])


def _convert_table(batches: Sequence[Batch], converters: Sequence[Converter]) -> Iterator[Results]:
    for batch in batches:
        for converter in converters:
            converter.enter(batch.chunk)
    rows = Rows.join([batch.rows for batch in batches])
    collector = _Collector(batches, rows)
    count = -(-len(rows) // _SLICE_ROWS)
    for number in range(count):
        start, end = len(rows) * number // count, len(rows) * (number + 1) // count
        left = []
        for target, values in enumerate(rows.part(start, end).values):
            finished, outcomes = converters[target].convert(values)
            collector.add_finished(start, target, finished)
            left.append(zip(finished.left, repeat(target), outcomes))
        last_row = -1
        for row, target, outcome in heapq.merge(*left, key=itemgetter(0)):
            if row != last_row:
                yield from collector.release(start + row)
                last_row = row
            if outcome is not None:
                collector.add(start + row, target, outcome)
        yield from collector.release(end, ends_slice=True)
    yield from collector.release(len(rows))  # for batches that have no row


class _Collector:
    """Takes the outcomes for one table's joined batches, and cuts them into Results, in order."""

    def __init__(self, batches: Sequence[Batch], rows: Rows) -> None:
        self._batches = deque(batches)
        self._rows = rows
        self._width = len(rows.values)
        # Row by row, and within a row target by target. Without a digest there is nothing to write.
        self._digests: list[bytes | None] = [None] * (len(rows) * self._width)
        self._values = self._digests.copy()
        self._batch_end = len(batches[0].rows)
        self._begin(0)

    def _begin(self, row: int) -> None:
        self._results = Results(self._batches[0].chunk)
        self._first, self._size, self._began = row, 0, time.monotonic()

    def add_finished(self, start: int, target: int, finished: Finished) -> None:
        width = self._width
        places = slice(start * width + target, (start + len(finished.digests)) * width, width)
        if finished.digests:
            self._digests[places], self._values[places] = finished.digests, finished.sealed

    def add(self, row: int, target: int, outcome: Outcome) -> None:
        values = self._rows.values[target]
        if values.versions:
            digest = values.versions[row] or b""
        else:
            digest = b"" if (source := values.sources[row]) is None else sha256(source).digest()
        if isinstance(outcome, Oversized):
            digest, outcome = digest or outcome.digest, Failure(Cause.TOO_LARGE)
        results = self._results
        if isinstance(outcome, Failure | Repaired):
            key = self._rows.keys[row] or ""
            results.rejects.append(Reject(target, digest, key, str(outcome.cause)))
            results.failed_tids.add(self._rows.tids[row])
        if isinstance(outcome, Failure):
            return
        if isinstance(outcome, Kept):
            results.kept.append((target, digest))
        value = outcome.value if isinstance(outcome, Repaired) else outcome
        if isinstance(value, Kept | Restored):
            results.may_be_clear, value = True, value.value
        place = row * self._width + target
        self._digests[place], self._values[place] = digest, value
        self._size += len(value or b"")

    def release(self, end: int, ends_slice: bool = False) -> Iterator[Results]:
        """The Results that are due, now that every row before `end` has its outcomes."""
        while self._batches and end >= self._batch_end:
            batch, row = self._batches.popleft(), self._batch_end
            yield self._cut(row, batch.last_tid, batch.is_last)
            if self._batches:
                self._batch_end += len(self._batches[0].rows)
                self._begin(row)
        is_slow = ends_slice and time.monotonic() - self._began > _FLUSH_SECONDS
        if self._batches and end > self._first and (is_slow or self._size > 2 * BATCH_BYTES):
            yield self._cut(end, tid_text(self._rows.tids[end - 1]), is_last=False)
            self._begin(end)

    def _cut(self, end: int, last_tid: str | None, is_last: bool) -> Results:
        """No step here loops in Python."""
        results, width, count = self._results, self._width, end - self._first
        results.rows, results.last_tid, results.is_last = count, last_tid, is_last
        places = slice(self._first * width, end * width)
        digests = self._digests[places]
        is_written = list(map(is_not, digests, repeat(None)))
        if any(is_written):
            tids = chain.from_iterable(
                zip(*[self._rows.tids[self._first : end]] * width, strict=True)
            )
            results.writes = Writes(
                list(compress(tids, is_written)),
                list(compress(list(range(width)) * count, is_written)),
                cast(list[bytes], list(compress(digests, is_written))),
                list(compress(self._values[places], is_written)),
            )
            self._values[places] = [None] * len(digests)
        return results
