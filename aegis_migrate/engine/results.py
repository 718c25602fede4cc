"""Converts batches: rows go in, and the arrays to write and the rejects to report come out."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import chain, groupby, islice
from typing import NamedTuple

from aegis_migrate.ciphers.legacy import Cause, Failure
from aegis_migrate.engine.convert import Kept, Outcome, Oversized, Repaired, Restored, Values
from aegis_migrate.engine.queue import Chunk
from aegis_migrate.engine.reading import BATCH_BYTES, Batch, Rows, tid_text

# Enough to keep the key-derivation lanes full, and few enough that slow values are noticed soon.
_SLICE_ROWS = 2048
_FLUSH_SECONDS = 0.5

Converter = Callable[[Values], Iterator[Outcome]]  # a job's `convert`, for one target
# The outcome for each of a row's targets, and whether the row is the last of its slice.
_Converted = tuple[tuple[Outcome, ...], bool]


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


def convert(
    batches: Sequence[Batch], converters: Mapping[str, Sequence[Converter]]
) -> Iterator[Results]:
    """One Results a batch, or more if it is slow or inflates to much more than was read."""
    for table, group in groupby(batches, lambda batch: batch.chunk.table_name):
        of_table = list(group)
        rows = Rows.join([batch.rows for batch in of_table])
        converted = chain.from_iterable(_slices(rows, converters[table]))
        for batch in of_table:
            yield from _collect(batch, islice(converted, len(batch.rows)))


def _slices(rows: Rows, converters: Sequence[Converter]) -> Iterator[Iterator[_Converted]]:
    count = -(-len(rows) // _SLICE_ROWS)
    for number in range(count):
        part = rows.part(len(rows) * number // count, len(rows) * (number + 1) // count)
        outcomes = [each(values) for each, values in zip(converters, part.values, strict=True)]
        ends_slice = [False] * (len(part) - 1) + [True]
        yield zip(zip(*outcomes, strict=True), ends_slice, strict=True)


def _collect(batch: Batch, converted: Iterator[_Converted]) -> Iterator[Results]:
    tids, sources = batch.rows.tids, [values.sources for values in batch.rows.values]
    results, first, size, began = Results(batch.chunk), 0, 0, time.monotonic()
    for row, (outcomes, ends_slice) in enumerate(converted):
        for target, outcome in enumerate(outcomes):
            if outcome is None:
                continue
            source = sources[target][row]
            digest = b"" if source is None else sha256(source).digest()
            if isinstance(outcome, bytes):
                results.writes.add(tids[row], target, digest, outcome)
                size += len(outcome)
            else:
                size += _add_rare(results, batch.rows, row, target, digest, outcome)
        is_slow = ends_slice and time.monotonic() - began > _FLUSH_SECONDS
        if (size > 2 * BATCH_BYTES or is_slow) and row < len(tids) - 1:
            results.rows, results.last_tid = row + 1 - first, tid_text(tids[row])
            yield results
            results, first, size, began = Results(batch.chunk), row + 1, 0, time.monotonic()
    results.rows, results.last_tid = len(tids) - first, batch.last_tid
    results.is_last = batch.is_last
    yield results


def _add_rare(
    results: Results,
    rows: Rows,
    row: int,
    target: int,
    digest: bytes,
    outcome: Failure | Oversized | Kept | Restored | Repaired,
) -> int:
    """Returns the number of bytes that it adds to the writes."""
    if isinstance(outcome, Oversized):
        digest, outcome = outcome.digest, Failure(Cause.TOO_LARGE)
    if isinstance(outcome, Failure | Repaired):
        results.rejects.append(Reject(target, digest, rows.keys[row] or "", str(outcome.cause)))
        results.failed_tids.add(rows.tids[row])
    if isinstance(outcome, Failure):
        return 0
    if isinstance(outcome, Kept):
        results.kept.append((target, digest))
    value = outcome.value if isinstance(outcome, Repaired) else outcome
    if isinstance(value, Kept | Restored):
        results.may_be_clear, value = True, value.value
    results.writes.add(rows.tids[row], target, digest, value)
    return len(value or b"")
