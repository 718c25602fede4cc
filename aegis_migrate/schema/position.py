"""The positions that a migration can be in, and the one table of moves between them."""

from enum import IntEnum, StrEnum, auto
from typing import NamedTuple

PHASE_NAMES = ("untouched", "add-columns", "dual-write", "backfill", "flip", "drop")


class Position(IntEnum):
    """In order. Each either completes a phase or lies between two that do."""

    UNTOUCHED = auto()
    ADDING_COLUMNS = auto()  # some transactions of add-columns, or of its rollback, are left
    COLUMNS_ADDED = auto()
    SWITCHING_DUAL_WRITE = auto()  # likewise for dual-write
    DUAL_WRITING = auto()
    BACKFILLING = auto()
    BACKFILLED = auto()
    FLIPPED = auto()
    REHEARSED = auto()  # the legacy columns are renamed
    PROVING = auto()  # the proof's CHECK is on the table
    REBUILDING = auto()
    HANDED_OVER = auto()  # the new column is the master, and a legacy column is still there
    DROPPED = auto()

    def has_completed(self, phase: int) -> bool:
        return self >= END_OF_PHASE[phase]

    def is_beyond(self, phase: int) -> bool:
        return self > END_OF_PHASE[phase]

    @property
    def next_phase(self) -> int:
        """The phase that a move forward completes. At the end it is still 5."""
        return END_OF_PHASE.index(TRANSITIONS[self].forward)

    @property
    def previous_phase(self) -> int:
        """The phase that a plain `rollback` ends in. At the start it is still 0."""
        return END_OF_PHASE.index(TRANSITIONS[self].back)


class Transition(NamedTuple):
    forward: Position
    back: Position


_P = Position
END_OF_PHASE = (
    _P.UNTOUCHED,
    _P.COLUMNS_ADDED,
    _P.DUAL_WRITING,
    _P.BACKFILLED,
    _P.FLIPPED,
    _P.DROPPED,
)
TRANSITIONS = {
    _P.UNTOUCHED: Transition(forward=_P.COLUMNS_ADDED, back=_P.UNTOUCHED),
    _P.ADDING_COLUMNS: Transition(forward=_P.COLUMNS_ADDED, back=_P.UNTOUCHED),
    _P.COLUMNS_ADDED: Transition(forward=_P.DUAL_WRITING, back=_P.UNTOUCHED),
    _P.SWITCHING_DUAL_WRITE: Transition(forward=_P.DUAL_WRITING, back=_P.COLUMNS_ADDED),
    _P.DUAL_WRITING: Transition(forward=_P.BACKFILLED, back=_P.COLUMNS_ADDED),
    _P.BACKFILLING: Transition(forward=_P.BACKFILLED, back=_P.DUAL_WRITING),
    _P.BACKFILLED: Transition(forward=_P.FLIPPED, back=_P.DUAL_WRITING),
    _P.FLIPPED: Transition(forward=_P.DROPPED, back=_P.BACKFILLED),
    _P.REHEARSED: Transition(forward=_P.DROPPED, back=_P.FLIPPED),
    _P.PROVING: Transition(forward=_P.DROPPED, back=_P.FLIPPED),
    _P.REBUILDING: Transition(forward=_P.DROPPED, back=_P.FLIPPED),
    _P.HANDED_OVER: Transition(forward=_P.DROPPED, back=_P.FLIPPED),
    _P.DROPPED: Transition(forward=_P.DROPPED, back=_P.FLIPPED),
}


class Event(StrEnum):
    """The steps that can be left partly done. The values are stored, and never change."""

    ADD_COLUMNS = "add-columns"
    ROLLBACK_ADD_COLUMNS = "rollback add-columns"
    DUAL_WRITE = "dual-write"
    ROLLBACK_DUAL_WRITE = "rollback dual-write"
    REHEARSAL = "drop rehearsed"
    HANDOVER = "handover"
    DROP = "drop"
    REBUILD = "rebuild begun"
    REBUILD_NAMED = "rebuild named"
    ROLLBACK_DROP = "rollback drop"


class PartlyDone(NamedTuple):
    position: Position  # unless the state names an activity
    command: str  # which finishes the step


PARTLY_DONE = {
    Event.ADD_COLUMNS: PartlyDone(_P.ADDING_COLUMNS, "add-columns"),
    Event.ROLLBACK_ADD_COLUMNS: PartlyDone(_P.ADDING_COLUMNS, "rollback --to 0"),
    Event.DUAL_WRITE: PartlyDone(_P.SWITCHING_DUAL_WRITE, "dual-write"),
    Event.ROLLBACK_DUAL_WRITE: PartlyDone(_P.SWITCHING_DUAL_WRITE, "rollback --to 1"),
    Event.REHEARSAL: PartlyDone(_P.REHEARSED, "drop --rehearse"),
    Event.HANDOVER: PartlyDone(_P.HANDED_OVER, "drop"),
    Event.DROP: PartlyDone(_P.HANDED_OVER, "drop"),
    Event.REBUILD: PartlyDone(_P.REBUILDING, "rollback --to 4"),
    Event.REBUILD_NAMED: PartlyDone(_P.REBUILDING, "rollback --to 4"),
    Event.ROLLBACK_DROP: PartlyDone(_P.REHEARSED, "rollback --to 4"),
}
