"""Where a migration stands. It lives in the database and commits with the DDL it describes."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import StrEnum
from typing import Any, TypeVar

from aegis_migrate.schema.facts import IS_CLOSED, Fact, Unfinished, Update
from aegis_migrate.schema.modes import TRIGGER, Mode
from aegis_migrate.schema.position import END_OF_PHASE, PARTLY_DONE, PHASE_NAMES, Event, Position
from aegis_migrate.schema.target import Target

T = TypeVar("T")


class Activity(StrEnum):
    """What has begun and not ended. The values are stored, and never change."""

    BACKFILL = "backfill"
    DROP = "drop"  # the new column is being proved whole. Nothing is lost by calling that off
    # Writes no longer have to reach the legacy columns, and some of those still exist. In trigger
    # mode, that is only so between the transactions of a drop that needs several.
    HANDOVER = "handover"
    REBUILD = "rebuild"


_POSITION_DURING = {
    Activity.BACKFILL: Position.BACKFILLING,
    Activity.DROP: Position.PROVING,
    Activity.HANDOVER: Position.HANDED_OVER,
    Activity.REBUILD: Position.REBUILDING,
}


@dataclass(frozen=True)
class State:
    name: str
    revision: int = 0  # raised by every change
    epoch: int = 0  # raised by every rollback
    phase: int = 0  # the last one completed
    activity: Activity | None = None
    reads: str = "legacy"
    writes: str = "legacy"  # what an application in application mode writes: both, then aegis
    renamed: bool = False
    mode: Mode = TRIGGER
    targets: tuple[Target, ...] = ()
    born: tuple[Target, ...] = ()  # the columns that were born sealed. No phase touches them
    gone: tuple[Target, ...] = ()  # still stored, but their tenant's table is no more
    since: datetime | None = None
    unfinished: Unfinished | None = None
    stored_facts: dict[str, Any] = field(default_factory=dict, repr=False)  # read with `fact`

    def fact(self, fact: Fact[T]) -> T:
        return fact.read(self.stored_facts)

    @property
    def position(self) -> Position:
        if self.activity:
            return _POSITION_DURING[self.activity]
        if self.unfinished:
            return PARTLY_DONE[self.unfinished.event].position
        return Position.REHEARSED if self.renamed else END_OF_PHASE[self.phase]

    @property
    def has_begun(self) -> bool:
        """The new columns and the keys exist."""
        return self.phase >= 1

    @property
    def seals_writes(self) -> bool:
        """Dual-write has been turned on, so the new columns may hold values."""
        return self.phase >= 2

    @property
    def is_filled(self) -> bool:
        """The back-fill has ended."""
        return self.phase >= 3

    @property
    def is_flipped(self) -> bool:
        return self.phase >= 4

    @property
    def is_soaking(self) -> bool:
        return self.phase == 4

    @property
    def was_dropped(self) -> bool:
        """`drop` has ended. This holds until its rollback has ended too."""
        return self.phase == 5

    @property
    def is_under_way(self) -> bool:
        return self.has_begun and not self.was_dropped

    @property
    def has_legacy_column(self) -> bool:
        """Whether any may exist. In a drop or a rebuild that is partly done, only some do."""
        return self.phase < 5 or self.activity is not None

    @property
    def new_is_master(self) -> bool:
        """True once a legacy column may lack a committed write, so only a rebuild leads back."""
        return self.phase == 5 or self.activity is Activity.HANDOVER

    @property
    def is_open(self) -> bool:
        """Whether the application may use the new column, where a NULL then means NULL."""
        return self.phase >= 3 or (self.phase == 2 and not self.fact(IS_CLOSED))

    @property
    def next_command(self) -> str | None:
        """What goes on from here, in the direction that the migration was going."""
        if self.unfinished:
            return PARTLY_DONE[self.unfinished.event].command
        if self.position is Position.REBUILDING:
            return "rollback --to 4"
        return None if self.position is Position.DROPPED else PHASE_NAMES[self.position.next_phase]

    @property
    def sealed(self) -> tuple[Target, ...]:
        """The columns that may hold sealed values."""
        return (*(self.targets if self.seals_writes else ()), *self.born)

    @property
    def finished(self) -> "State":
        """The columns that have no legacy one, as a state of their own. It is never stored."""
        targets = (*(self.targets if self.position is Position.DROPPED else ()), *self.born)
        done = replace(self, phase=5, activity=None, renamed=False, unfinished=None)
        return replace(done, reads="aegis", writes="aegis", targets=targets, born=())

    @property
    def of_born(self) -> "State":
        """The same, for those that never had one."""
        return replace(self.finished, targets=self.born)

    def of(self, target: Target) -> "State":
        """Where this column stands."""
        return self if target.source.has_column else self.of_born

    def with_columns(self, changed: Iterable[Target]) -> "State":
        """Each takes the place of the one with its slug, or is added."""
        every = {target.slug: target for target in (*self.targets, *self.born, *changed)}.values()
        return replace(
            self,
            targets=tuple(target for target in every if target.source.has_column),
            born=tuple(target for target in every if not target.source.has_column),
        )

    def would_fail_new_version(self, phase: int) -> bool:
        """Whether a rollback to that phase ends the writes of the application's new version."""
        return phase < 2 <= self.phase or (self.mode.uses_extension and phase < 3 <= self.phase)

    def is_cut_short_in(self, *events: Event) -> bool:
        return self.unfinished is not None and self.unfinished.event in events

    def not_reached_by(self, event: Event) -> list[Target]:
        """If that step was cut short, the targets that it has left exactly as they were."""
        step = self.unfinished
        if step is None or step.event is not event:
            return []
        return [target for target in self.targets if step.next_parts.get(target.slug) == 0]

    def with_fact(self, update: Update) -> "State":
        """For planning. A change stores the facts that it lists."""
        return replace(self, stored_facts=self.stored_facts | dict([update]))

    def with_names(self, renamed: bool) -> "State":
        """With the legacy columns under their own names, or under their private ones."""
        targets = tuple(replace(target, renamed=renamed) for target in self.targets)
        return replace(self, renamed=renamed, targets=targets)

    def __str__(self) -> str:
        doing = ""
        if self.unfinished:
            doing = f", {self.unfinished.event} partly done"
        elif self.activity:
            doing = f", {self.activity} in progress"
        elif self.renamed:
            doing = ", drop rehearsed"
        return f"phase {self.phase} ({PHASE_NAMES[self.phase]}){doing}"
