"""Which rows of a page to update in which pass, so that most of them stay on that page.

A row that moves to another page gets a new entry in every index, and one that stays gets none.
The first pass moves just enough rows away to make room for the growth of all the others. Each
later pass updates as many rows as fit into the room that pruning has freed since the last one.
"""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from math import ceil
from operator import itemgetter

from aegis_migrate.engine.shape import ROOM_ON_A_PAGE

MOST_PASSES = 18  # each is a transaction, and waits for older snapshots to end
_PRUNED_BELOW = 819  # a read prunes a page with less room than this, or one that a row had to leave
_TOAST_THRESHOLD, _TOAST_POINTER = 2032, 18
_LINE_POINTER, _HEADER_AND_PADDING = 4, 8
_page_of = itemgetter(slice(0, 4))


def growth_on_page(row_bytes: float, value_bytes: float) -> int:
    """What new values of this size add to a row on its page. Large ones go to the TOAST table."""
    inline = value_bytes if row_bytes + value_bytes < _TOAST_THRESHOLD else _TOAST_POINTER
    return ceil(inline) + _HEADER_AND_PADDING + _LINE_POINTER


@lru_cache(maxsize=1024)
def sizes(rows: int, row_bytes: int, growth: int) -> tuple[int, ...]:
    """The number of rows in each pass, for a page with this many rows to update."""
    old = min(row_bytes, ROOM_ON_A_PAGE // rows)
    new = old + growth
    if old + new > _PRUNED_BELOW:
        # Rows this large can leave a page with too much room to be pruned, and too little for two
        # of them. So they go one at a time. Then a row moves only if there is no room for it.
        first = min(rows, max(1, _must_move(rows, old, growth) - 1, rows + 1 - MOST_PASSES))
        return (first, *[1] * (rows - first))
    for moving in range(_must_move(rows, old, growth), rows):
        found, room, left = [moving], moving * old, rows - moving
        while left and room >= new and len(found) < MOST_PASSES:
            found.append(min(left, room // new))
            room, left = room - found[-1] * growth, left - found[-1]
        if not left:
            return tuple(found)
    return (rows,)


def _must_move(rows: int, row_bytes: float, growth: int) -> int:
    """So many leave room for the growth of the others, and for one row's two versions."""
    return ceil((rows * growth + row_bytes) / (row_bytes + growth))


def moving_share(row_bytes: float, growth: int) -> float:
    """The share of the rows of a full page that move all the same."""
    rows = max(1, round(ROOM_ON_A_PAGE / max(1.0, row_bytes)))
    first = sizes(rows, round(row_bytes), growth)[0]
    return min(1.0, max(first, _must_move(rows, row_bytes, growth) - 0.5) / rows)


def assign(tids: Iterable[bytes], row_bytes: float, growth: int) -> bytes:
    """The number of each row's pass. The rows come in page order."""
    pages = Counter(map(_page_of, tids)).values()
    return b"".join([_numbers(rows, round(row_bytes), growth) for rows in pages])


@lru_cache(maxsize=1024)
def _numbers(rows: int, row_bytes: int, growth: int) -> bytes:
    counts = sizes(rows, row_bytes, growth)
    return b"".join(bytes([number]) * count for number, count in enumerate(counts))
