"""A model of the WAL that filling a column writes. The engine picks its method by it.

WAL is records and page images. The records depend only on the rows. A page is logged whole at its
first change after each checkpoint, and a checkpoint follows a fixed amount of WAL. So the model
finds how many rows fit between two checkpoints, given the pages that so many rows touch.
"""

from dataclasses import dataclass, replace
from enum import StrEnum
from math import expm1, inf

from aegis_migrate.engine import passes, vacuum
from aegis_migrate.engine.shape import PAGE_BYTES, Shape

# The sizes of WAL records, without the row or the key that they carry.
_LOCK_RECORD, _UPDATE_RECORD, _INDEX_RECORD, _PRUNE_RECORD, _CHUNK_RECORDS = 56, 80, 56, 64, 140
_TOAST_CHUNK = 1996
_INDEX_FILL = 0.8  # an image leaves out the page's free space
# What wal_compression leaves of an image. Ciphertext does not compress, and the rest about halves.
_COMPRESSED = 0.55
# Passes take longer, so they must save at least this share.
_LEAST_SAVING = 0.2


class Method(StrEnum):
    BATCHES = "batches"  # every row moves, and paced vacuums free the old pages for later rows
    PASSES = "passes"  # most rows stay on their page, and no vacuum is needed


@dataclass(frozen=True)
class Work:
    shape: Shape
    rows: float  # those to fill
    value_bytes: float  # the new values of one row
    seconds: float = 0.0  # how long it takes, if that is known

    @property
    def growth(self) -> int:
        return passes.growth_on_page(self.shape.row_bytes, self.value_bytes)

    @property
    def toast_bytes(self) -> float:
        return self.value_bytes if self.growth < self.value_bytes else 0.0

    def moving_share(self, method: Method) -> float:
        in_passes = method is Method.PASSES
        return passes.moving_share(self.shape.row_bytes, self.growth) if in_passes else 1.0

    def vacuums(self, method: Method) -> float:
        """Our paced ones, and the one that autovacuum runs afterwards."""
        paced = min(1 / vacuum.SHARE_OF_ROWS - 1, self.rows // vacuum.FEWEST_ROWS)
        return 1 + (paced if method is Method.BATCHES else 0)


def best_method(work: Work) -> Method:
    if not work.shape.allows_hot or not work.shape.indexes or not work.rows:
        return Method.BATCHES
    work = replace(work, seconds=0)  # the workers do not know it, and `plan` must choose as they do
    limit = (1 - _LEAST_SAVING) * wal_bytes(work, Method.BATCHES)
    return Method.PASSES if wal_bytes(work, Method.PASSES) < limit else Method.BATCHES


def wal_bytes(work: Work, method: Method) -> float:
    """From the first write until a vacuum has cleaned up after the last."""
    if not work.rows:
        return 0.0
    settings = work.shape.wal
    by_time = work.rows * settings.checkpoint_timeout / work.seconds if work.seconds else inf
    low, high = 0.0, min(work.rows, by_time)
    for _ in range(30):
        middle = (low + high) / 2
        if _between_checkpoints(work, method, middle) < settings.checkpoint_bytes:
            low = middle
        else:
            high = middle
    return work.rows / high * _between_checkpoints(work, method, high)


def growth_bytes(work: Work, method: Method) -> float:
    """What the table, its TOAST table and its indexes grow by."""
    shape, moving = work.shape, work.moving_share(method)
    on_pages = work.rows * moving * (shape.row_bytes + work.growth)
    if method is Method.BATCHES:  # old rows give their room back, about two vacuums late
        waiting = min(1.0, max(vacuum.FEWEST_ROWS / max(1, work.rows), 2 * vacuum.SHARE_OF_ROWS))
        on_pages = work.rows * (work.growth + waiting * shape.row_bytes)
    # Once a tenth more entries have filled the pages of an index, they split and it doubles.
    leaves = shape.pages / max(1, shape.largest_leaf_pages)
    indexes = sum(index.pages for index in shape.indexes) * PAGE_BYTES * leaves
    more_entries = moving * work.rows / max(1, shape.rows)
    return on_pages + work.rows * work.toast_bytes + indexes * min(1.0, 2 * more_entries)


def _between_checkpoints(work: Work, method: Method, rows: float) -> float:
    """The WAL for this many rows, if a checkpoint came just before them and none follows."""
    shape, moving = work.shape, work.moving_share(method)
    old, new = shape.row_bytes, shape.row_bytes + work.growth
    # An update on its own page logs only the bytes that differ.
    records = _LOCK_RECORD + _UPDATE_RECORD + moving * new + (1 - moving) * work.growth
    if shape.wal.is_logical:  # but not for decoding, which also gets a FULL identity's old row
        records += (1 - moving) * old + shape.full_identity_bytes / max(1, shape.rows)
    records += work.toast_bytes * (1 + _CHUNK_RECORDS / _TOAST_CHUNK)
    prunes = passes.MOST_PASSES if method is Method.PASSES else 2
    records += prunes * _PRUNE_RECORD * old / PAGE_BYTES

    # A vacuum comes back to the pages of earlier rows. That is free within one checkpoint.
    vacuums = work.vacuums(method)
    later = min(1.0, max(0.0, work.rows / vacuums / rows - 1 / vacuums))
    filled = new + work.toast_bytes
    if method is Method.BATCHES:  # the old page is pruned, and the new one gets its hint bits
        heap_images = old + later * (old + filled * shape.wal.logs_hints)
    else:  # the sweep sets hint bits, and the vacuum prunes
        heap_images = old + later * filled * (1 + shape.wal.logs_hints)

    index_images = 0.0
    leaf_rows = max(1.0, shape.rows * shape.largest_leaf_pages / max(1, shape.pages))
    leaves = max(1.0, rows / leaf_rows)  # that these rows lie in
    for index in shape.indexes:
        entries = moving * index.share_of_rows
        entry_bytes = index.pages * PAGE_BYTES * _INDEX_FILL / leaf_rows
        # Page splits log each entry about once more.
        records += entries * _INDEX_RECORD + moving * 2 * entry_bytes
        places = max(1.0, min(index.pages, index.distinct_keys or inf))
        touched = -places * expm1(-rows / leaves * entries * index.scatter / places) * leaves
        in_order = index.pages * rows / leaf_rows
        # Each vacuum takes entries out of the pages that the rows since the last one touched.
        vacuumed = later * in_order * (1 + (vacuums - 1) * index.scatter)
        index_images += (touched + in_order + vacuumed) * PAGE_BYTES * _INDEX_FILL

    if shape.wal.compresses:
        ciphertext = min(1.0, work.growth / old) if old else 1.0
        heap_images *= ciphertext + (1 - ciphertext) * _COMPRESSED
        index_images *= _COMPRESSED
    return rows * records + shape.wal.logs_pages * (rows * heap_images + index_images)
