"""Copies of rows by position, which must fit in every phase, and the keys that copies need."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from aegis_migrate.checks.finding import Finding
from aegis_migrate.checks.usersql import routines
from aegis_migrate.checks.usersql.routines import Routine
from aegis_migrate.checks.usersql.tables import Tables
from aegis_migrate.checks.usersql.usage import UNKNOWN, Column, Copy, Fit, Row, Value, tables_of
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, shown
from aegis_migrate.schema.names import new_column
from aegis_migrate.schema.target import Target, by_table

# For each table, its legacy columns and their new ones, in the order in which we add them.
Moves = Mapping[Relation, Mapping[str, str]]
_BY_NAMES = (Fit.BY_NAME, Fit.DOCUMENT)


class Stage(Enum):
    NOW = "as the tables are"
    ADDED = "after `add-columns`"
    DROPPED = "after `drop`"
    REBUILT = "after a rollback of `drop`"
    UNDONE = "after a rollback from phase 5 to 0"


class _Slot(NamedTuple):
    item: int  # which part of the row it comes from
    table: Relation | None = None
    column: str = ""


class Layouts:
    """The order of each table's columns in each stage of a migration."""

    def __init__(self, names: Tables, moves: Moves) -> None:
        self.names, self.moves = names, moves

    @classmethod
    def of(cls, names: Tables, targets: Collection[Target]) -> "Layouts":
        tables = by_table(targets).items()
        return cls(names, {t: {c.column: c.new_column for c in some} for t, some in tables})

    def moved(self, row: Row) -> list[Relation]:
        return [table for table in tables_of(row) if table in self.moves]

    def next_change(self, table: Relation) -> int:
        """The next phase that adds or drops a column."""
        return 5 if set(self.moves[table].values()) <= self.names.columns(table).keys() else 1

    def lacks_legacy(self, table: Relation) -> bool:
        now = self.names.columns(table)
        return any(new in now and legacy not in now for legacy, new in self.moves[table].items())

    def is_reordered(self, table: Relation) -> bool:
        """True once a legacy column has been dropped, even if it was then rebuilt."""
        order = {name: each.number for name, each in self.names.columns(table).items()}
        return self.lacks_legacy(table) or any(
            order[legacy] > order[new] for legacy, new in self.moves[table].items() if new in order
        )

    def columns(self, table: Relation, stage: Stage) -> list[str]:
        now, moves = self.names.columns(table), self.moves.get(table, {})
        if stage is Stage.NOW:
            return list(now)
        added = [*now, *(new for new in moves.values() if new not in now)]
        if stage is Stage.ADDED:
            return added
        gone = {*moves, *(moves.values() if stage is Stage.UNDONE else ())}
        kept = [name for name in added if name not in gone]
        return kept if stage is Stage.DROPPED else [*kept, *moves]

    def is_unknown(self, copy: Copy) -> bool:
        """True if a migrated table's row is copied by position, from or to an unknown place."""
        both = copy.source + copy.into
        is_hidden = any(e is None or (isinstance(e, Value) and UNKNOWN in e.name) for e in both)
        return copy.fit not in _BY_NAMES and is_hidden and bool(self.moved(both))

    def is_unchecked(self, copy: Copy) -> bool:
        """True if the copy is known to need room for more columns, and its table is not known."""
        is_plain = bool(self.moved(copy.source)) and None not in copy.source
        return self.is_unknown(copy) and is_plain and copy.fit is not Fit.ANY

    def is_shifted(self, copy: Copy, stages: Sequence[Stage]) -> bool:
        """True if a rollback through these stages moves a column that the copy relies on."""
        if self.is_unknown(copy) or self.misfit(copy, [Stage.NOW, *stages]):
            return True
        if Stage.UNDONE not in stages or copy.fit in _BY_NAMES or any(tables_of(copy.source)):
            return False
        # A list of values that passes a dropped column may be meant for the order before the drop.
        return any(
            each.number != position
            for table in self.moved(copy.into)
            for position, each in enumerate(self.names.columns(table).values(), start=1)
            if position <= len(copy.source)
        )

    def misfit(self, copy: Copy, stages: Iterable[Stage] = Stage) -> Stage | None:
        """The first stage in which a copy fails, or puts a value in another column than it did."""
        if copy.fit in _BY_NAMES or self.is_unknown(copy):
            return None
        if not self.moved(copy.source + copy.into):
            return None
        if not self._has_room(copy, Stage.NOW) and not self._has_room(copy, Stage.UNDONE):
            return None  # it is broken whether or not the table is migrated
        went: dict[_Slot, _Slot] = {}
        came: dict[_Slot, _Slot] = {}
        for stage in stages:
            pairs = zip(
                self._slots(copy.source, stage), self._slots(copy.into, stage), strict=False
            )
            if not self._has_room(copy, stage) or not all(
                went.setdefault(source, into) == into
                and came.setdefault(into, source) == source
                and self._suits(source, into, went)
                for source, into in pairs
            ):
                return stage
        return None

    def _slots(self, row: Row, stage: Stage) -> list[_Slot]:
        found = []
        for index, each in enumerate(row):
            if isinstance(each, Relation):
                found += [_Slot(index, each, name) for name in self.columns(each, stage)]
            else:
                found.append(_Slot(index))
        return found

    def _has_room(self, copy: Copy, stage: Stage) -> bool:
        spare = len(self._slots(copy.into, stage)) - len(self._slots(copy.source, stage))
        return spare == 0 or copy.fit is Fit.ANY or (spare > 0 and copy.fit is Fit.AT_MOST)

    def _legacy_of(self, slot: _Slot) -> _Slot | None:
        moves = self.moves.get(slot.table, {}) if slot.table else {}
        return next((slot._replace(column=c) for c in moves if moves[c] == slot.column), None)

    def _suits(self, source: _Slot, into: _Slot, went: Mapping[_Slot, _Slot]) -> bool:
        """A new column goes to the new column of its legacy one's copy, or to a spare bytea."""
        legacy = self._legacy_of(source)
        if legacy is None or into.table is None:
            return True
        if other := self._legacy_of(into):
            return went.get(legacy, other) == other
        is_spare = into.column not in (legacy.column, *self.moves.get(into.table, ()))
        return is_spare and self.names.columns(into.table)[into.column].type == "bytea"


def findings(
    layouts: Layouts, found: list[Routine], targets: Collection[Target]
) -> Iterator[Finding]:
    """Until `add-columns` a wrong key blocks it, since the key can't be changed afterwards."""
    names = layouts.names
    by_column = {(each.table, each.column): each for each in targets}
    for routine in found:
        for copy in routine.usage.copies:
            yield from _fit(layouts, routine, copy, targets)
            for source, into in names.pairs(copy):
                ours, theirs = by_column.get(source), by_column.get(into)
                is_unnamed = source not in routine.usage.columns and source[0] not in copy.source
                if ours and copy.fit is Fit.DOCUMENT:
                    yield _in_a_document(routine, ours, into)
                elif ours and theirs and ours.key != theirs.key:
                    yield _other_key(names, routine, ours, theirs)
                elif ours and not theirs and (copy.fit is Fit.BY_NAME or is_unnamed):
                    yield from _left_behind(names, routine, ours, into)
                if ours and not theirs and ours.source.is_in_the_clear:
                    yield _in_the_clear(routine, ours, into)


def against_rebuild(db: Database, targets: Collection[Target]) -> Iterator[Finding]:
    """The copies that work after the drop, and would not once the legacy columns are back."""
    layouts = Layouts.of(Tables.of(db, targets), targets)
    for routine in routines.scan(db, layouts.names):
        for copy in routine.usage.copies:
            if layouts.misfit(copy) is Stage.REBUILT:
                yield from _fit(layouts, routine, copy, targets)


def _fit(
    layouts: Layouts, routine: Routine, copy: Copy, targets: Collection[Target]
) -> Iterator[Finding]:
    what = " and ".join(map(str, dict.fromkeys(tables_of(copy.source)))) or "values"
    remedy = "Name the columns on both sides, in place of * or a missing column list."
    if layouts.is_unchecked(copy):
        yield Finding.of(
            "unchecked-copy",
            routine.label,
            f"The {routine.label} copies rows of {what} by position to a place that we can't "
            "work out. Unless that gains and loses the same columns, the copy will fail.",
            remedy,
        )
    elif stage := layouts.misfit(copy):
        into = " and ".join(map(str, tables_of(copy.into))) or "a fixed list of columns"
        yield Finding.of(
            "row-copy",
            routine.label,
            f"The {routine.label} puts {what} into {into} by position. {stage.value[0].upper()}"
            f"{stage.value[1:]}, that fails or puts values in the wrong columns.",
            remedy + _or_migrate(layouts, copy, targets),
            phase=1 if stage in (Stage.NOW, Stage.ADDED) else 5,
        )


def _or_migrate(layouts: Layouts, copy: Copy, targets: Collection[Target]) -> str:
    """Offers to migrate the copy too, if that keeps it aligned."""
    names, goes_to = layouts.names, dict(layouts.names.pairs(copy))
    copied = {t: goes_to[t.table, t.column] for t in targets if (t.table, t.column) in goes_to}
    moves = {table: dict(columns) for table, columns in layouts.moves.items()}
    for target, (table, column) in copied.items():
        if target.new_column in names.columns(target.table):
            return ""  # no column can join a migration under way
        moves.setdefault(table, {}).pop(column, None)
        moves[table][column] = new_column(column)
    if not copied or Layouts(names, moves).misfit(copy):
        return ""
    listed = (f'{table}.{shown(c)} with key = "{t.key}"' for t, (table, c) in copied.items())
    return f" Or have this playbook migrate, in this order, {', '.join(listed)}."


def _other_key(names: Tables, routine: Routine, source: Target, into: Target) -> Finding:
    has_begun = into.new_column in names.columns(into.table)
    return Finding.of(
        "copy-key",
        routine.label,
        f"The {routine.label} copies {source} to {into}, which has another key. After the drop, "
        "the copies would not open.",
        "Run `aegis-migrate rollback --to 0`. " * has_begun
        + f'In the playbook, set key = "{source.key}" for {into}, with the same cipher and roles.',
        phase=5 if has_begun else 1,
    )


def _in_the_clear(routine: Routine, source: Target, into: Column) -> Finding:
    copy = f"{into[0]}.{shown(into[1])}"
    return Finding.of(
        "plaintext-copy",
        routine.label,
        f"The {routine.label} copies {source} to {copy}, where it stays in plaintext.",
        f'Migrate that column too, with legacy.form = "plain" and key = "{source.key}". If this '
        "migration has begun, give it a playbook of its own.",
    )


def _in_a_document(routine: Routine, source: Target, into: Column) -> Finding:
    return Finding.of(
        "stored-row",
        routine.label,
        f"The {routine.label} stores whole rows in {into[0]}.{shown(into[1])}. After the drop, "
        f"they hold {source} only in its sealed form, under the key {shown(source.new_column)}.",
        "Have whatever reads those documents take that key too.",
    )


def _left_behind(
    names: Tables, routine: Routine, source: Target, into: Column
) -> Iterator[Finding]:
    table, column = into
    if source.new_column not in names.columns(table):
        yield Finding.of(
            "copy-by-name",
            routine.label,
            f"The {routine.label} copies {source} to {table}.{shown(column)} by name. After the "
            "drop or its rehearsal, new rows there would lack the value.",
            f"Give {table} a bytea column named "
            f"{shown(source.new_column)}, and have the copy fill it. A copy of the whole row does "
            "that by itself. Or, before `add-columns`, migrate that column in this playbook too, "
            f'with key = "{source.key}".',
            phase=5,
        )
