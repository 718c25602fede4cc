"""Turns a batch of rows into what is to be written and reported."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import chain, groupby, islice

from aegis_migrate.database.connection import Row
from aegis_migrate.engine.convert import Converter, Outcome, Special
from aegis_migrate.engine.queue import Chunk
from aegis_migrate.engine.reading import BATCH_BYTES, Batch, tid_text

# Enough to keep the key-derivation lanes full, and few enough that slow values are noticed soon.
_SLICE_ROWS = 2048
_FLUSH_SECONDS = 0.5

# A write: the row's ctid, the column's number, the source's digest, and the new value.
Write = tuple[bytes, int, bytes, bytes | None]
# A row, the outcome for each of its columns, and whether it is the last of its slice.
_Converted = tuple[Row, tuple[Outcome, ...], bool]


@dataclass(frozen=True)
class Reject:
    column: int
    digest: bytes
    row_key: str
    cause: str


@dataclass
class Results:
    chunk: Chunk
    writes: list[Write] = field(default_factory=list, repr=False)
    rejects: list[Reject] = field(default_factory=list)
    kept: list[tuple[int, bytes]] = field(default_factory=list)
    rows: int = 0
    failed_tids: set[bytes] = field(default_factory=set)
    last_tid: str | None = None
    is_last: bool = False


def convert(batch: Batch, converters: Sequence[Converter]) -> Iterator[Results]:
    return convert_together([batch], {batch.chunk.table_name: converters})


def convert_together(
    batches: Sequence[Batch], converters: Mapping[str, Sequence[Converter]]
) -> Iterator[Results]:
    """One Results a batch, or more if it is slow or inflates to much more than was read."""
    for table, group in groupby(batches, lambda batch: batch.chunk.table_name):
        of_table = list(group)
        rows = [row for batch in of_table for row in batch.rows]
        converted = chain.from_iterable(_slices(rows, converters[table]))
        for batch in of_table:
            yield from _collect(batch, islice(converted, len(batch.rows)))


def _slices(rows: list[Row], converters: Sequence[Converter]) -> Iterator[Iterator[_Converted]]:
    count = -(-len(rows) // _SLICE_ROWS)
    for number in range(count):
        part = rows[len(rows) * number // count : len(rows) * (number + 1) // count]
        columns = list(zip(*part, strict=True))
        outcomes = [
            converter.convert(columns[3 + 2 * index], columns[4 + 2 * index])
            for index, converter in enumerate(converters)
        ]
        ends_slice = [False] * (len(part) - 1) + [True]
        yield zip(part, zip(*outcomes, strict=True), ends_slice, strict=True)


def _collect(batch: Batch, converted: Iterator[_Converted]) -> Iterator[Results]:
    results, size, began = Results(batch.chunk), 0, time.monotonic()
    for row, outcomes, ends_slice in converted:
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, bytes):
                digest = sha256(row[3 + 2 * index]).digest()
                results.writes.append((row[0], index, digest, outcome))
                size += len(outcome)
            elif outcome is not None:
                special = Special(cause=outcome) if isinstance(outcome, str) else outcome
                _add_special(results, row, index, special)
                size += len(special.value or b"")
        results.rows += 1
        is_slow = ends_slice and time.monotonic() - began > _FLUSH_SECONDS
        if (size > 2 * BATCH_BYTES or is_slow) and row is not batch.rows[-1]:
            results.last_tid = tid_text(row[0])
            yield results
            results, size, began = Results(batch.chunk), 0, time.monotonic()
    results.last_tid = tid_text(batch.rows[-1][0]) if batch.rows else None
    results.is_last = batch.is_last
    yield results


def _add_special(results: Results, row: Row, index: int, special: Special) -> None:
    source = row[3 + 2 * index]
    digest = special.digest or (b"" if source is None else sha256(source).digest())
    if special.write:
        results.writes.append((row[0], index, digest, special.value))
    if special.kept:
        results.kept.append((index, digest))
    if special.cause:
        results.rejects.append(Reject(index, digest, row[2] or "", str(special.cause)))
        results.failed_tids.add(row[0])
