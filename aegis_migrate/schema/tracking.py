"""Follows a finished migration's column through renames, and moves to other schemas.

`drop` leaves a marker: a statistics object in our schema, on the new column, that collects
nothing. PostgreSQL keeps it attached through renames, dumps it by name, and drops it with the
column. Unlike a constraint or a comment, it is not copied under its name by CREATE TABLE LIKE.
Where there is no marker, the reader's argument type and our format CHECK are the evidence.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, ident, literal
from aegis_migrate.schema import facts
from aegis_migrate.schema.sealed import SealedColumn
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

_TABLES = """pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    AND c.relkind IN ('r', 'p') AND c.relpersistence <> 't'"""
_MARKERS = f"""SELECT s.stxname, n.nspname, c.relname, a.attname FROM {_TABLES}
    JOIN pg_catalog.pg_statistic_ext s ON s.stxrelid = c.oid
    JOIN pg_catalog.pg_namespace ours ON ours.oid = s.stxnamespace
    JOIN pg_catalog.pg_depend d
      ON d.classid = 'pg_catalog.pg_statistic_ext'::regclass AND d.objid = s.oid
     AND d.refclassid = 'pg_catalog.pg_class'::regclass AND d.refobjid = c.oid
    JOIN pg_catalog.pg_attribute a ON a.attrelid = c.oid AND a.attnum = d.refobjsubid
    WHERE ours.nspname = 'aegis_migrate'"""
_CHECKS = f"""SELECT k.conname, n.nspname, c.relname, a.attname,
        EXISTS (SELECT FROM pg_catalog.pg_attribute WHERE attrelid = c.oid AND attisdropped)
    FROM {_TABLES} JOIN pg_catalog.pg_constraint k ON k.conrelid = c.oid AND k.contype = 'c'
    JOIN pg_catalog.pg_attribute a ON a.attrelid = c.oid AND a.attnum = k.conkey[1]
    WHERE k.conname = ANY ($1::name[]) AND k.conislocal"""
_READERS = f"""SELECT p.proname, n.nspname, c.relname, home.nspname, p.prosrc FROM {_TABLES}
    JOIN pg_catalog.pg_proc p ON p.pronargs = 1 AND p.proargtypes[0] = c.reltype
    JOIN pg_catalog.pg_namespace home ON home.oid = p.pronamespace
    WHERE p.proname = ANY ($1::name[]) ORDER BY p.oid"""

Place = tuple[Relation, str]  # a table and its column


@dataclass(frozen=True)
class _Checked:
    """A column that has our format CHECK."""

    place: Place
    has_dropped_column: bool


@dataclass(frozen=True)
class _Reader:
    schema: str
    source: str


_Readers = dict[tuple[str | None, Relation], list[_Reader]]  # by name and table


def mark(target: SealedColumn) -> list[str]:
    """These take SHARE UPDATE EXCLUSIVE on the table alone, which blocks no query."""
    name = f"aegis_migrate.{_marker(target)}"
    return [
        f"DROP STATISTICS IF EXISTS {name}",  # a rollback leaves it, until the column goes
        f"CREATE STATISTICS {name} ON ({target.new_sql} IS NULL) FROM {target.table.sql}",
        f"ALTER STATISTICS {name} SET STATISTICS 0",
    ]


def remove_copied_markers(db: Database, target: SealedColumn) -> list[str]:
    """CREATE TABLE LIKE copies one under another name, and it would stand in a rollback's way."""
    found = db.rows(
        """SELECT nspname, stxname FROM pg_statistic_ext s
        JOIN pg_namespace n ON n.oid = stxnamespace WHERE stxrelid = $1::regclass
          AND nspname <> 'aegis_migrate' AND cardinality(stxkeys::int2[]) = 0
          AND pg_get_statisticsobjdef_expressions(s.oid)
              = ARRAY[format('(%I IS NULL)', $2::text)]""",
        *(target.table.sql, target.new_column),
    )
    return [f"DROP STATISTICS IF EXISTS {ident(*name)}" for name in found]


def _marker(target: SealedColumn) -> str:
    return f"marker_{target.slug}"


def has_table(db: Database, target: SealedColumn) -> bool:
    query = f"SELECT true FROM {_TABLES} WHERE (n.nspname, c.relname) = ($1, $2)"
    return not target.lost and bool(db.value(query, target.table.schema, target.table.name))


def has_column(db: Database, target: SealedColumn) -> bool:
    """Whether its table, and not a view of that name, has its new column. Any role may ask."""
    return not target.lost and bool(
        db.value(
            f"""SELECT true FROM {_TABLES} JOIN pg_catalog.pg_attribute a ON a.attrelid = c.oid
            WHERE (n.nspname, c.relname, a.attname) = ($1, $2, $3)
              AND a.atttypid = 'pg_catalog.bytea'::regtype""",
            *(target.table.schema, target.table.name, target.new_column),
        )
    )


def is_declared_dropped(state: State, target: Target) -> bool:
    """The operator's word holds until a rollback, after which the column may be made anew."""
    return bool(state.fact(facts.DECLARED_DROPPED).get(target.slug) == state.epoch)


def with_reader_schema(db: Database, target: Target) -> Target:
    return _with_reader_schema(target, _readers(db, [target]))


def follow(db: Database, states: list[State]) -> list[State]:
    """The states, with each finished migration's targets where they are today, or else lost."""
    finished = [target for state in states for target in _followed_in(state)]
    if not finished:
        return states
    markers = {row[0]: (Relation(*row[1:3]), row[3]) for row in db.rows(_MARKERS)}
    places = {t.slug: markers[_marker(t)] for t in finished if _marker(t) in markers}
    readers = _readers(db, finished)
    if len(places) < len(finished):
        _find_unmarked(db, states, places, readers)

    def followed(target: Target) -> Target:
        if target.slug not in places:
            return replace(target, lost=True)
        return _with_reader_schema(target.moved_to(*places[target.slug]), readers)

    return [state.with_columns(map(followed, _followed_in(state))) for state in states]


def _followed_in(state: State) -> tuple[Target, ...]:
    return (*(state.targets if state.was_dropped else ()), *state.born)


def _find_unmarked(
    db: Database, states: list[State], places: dict[str, Place], readers: _Readers
) -> None:
    """Adds to `places` those that the catalog proves. A place has one owner."""
    unmarked = [
        (target, state.fact(facts.HAS_MARKERS) or not target.source.has_column)
        for state in states
        for target in _followed_in(state)
        if target.slug not in places
    ]
    checks: dict[str, list[_Checked]] = defaultdict(list)
    for name, schema, table, column, has_dropped_column in db.rows(
        _CHECKS, [target.format_check for target, _ in unmarked]
    ):
        checks[name].append(_Checked((Relation(schema, table), column), has_dropped_column))
    taken = {(t.table, t.new_column) for s in states if s.is_under_way for t in s.targets}
    taken |= set(places.values())
    # Those that stayed come first, so that their tables are no candidates for those that moved.
    stayed = {(t.table, t.new_column) for t, _ in unmarked}
    for is_first_pass in (True, False):
        proposals: dict[Place, list[Target]] = defaultdict(list)
        for target, was_marked in unmarked:
            if target.slug in places:
                continue
            own = (target.table, target.new_column)
            excluded = taken | (stayed - {own}) if is_first_pass else taken
            free = [each for each in checks[target.format_check] if each.place not in excluded]
            place = _deduce(db, target, free, readers, was_marked)
            if place and place not in taken and (place == own or not is_first_pass):
                proposals[place].append(target)
        for place, (target, *rivals) in proposals.items():
            if not rivals:
                places[target.slug] = place
                taken.add(place)


def _deduce(
    db: Database,
    target: Target,
    checked: list[_Checked],
    readers: _Readers,
    was_marked: bool,
) -> Place | None:
    own = (target.table, target.new_column)
    key = literal(target.key)
    read = {
        table
        for (name, table), found in readers.items()
        if name == target.reader and any(key in each.source for each in found)
    }
    if with_reader := [each for each in checked if each.place[0] in read]:
        checked = with_reader
    elif target.table in read and has_column(db, target):
        return own
    rivals = [each for each in checked if each.place[0] != target.table]
    if namesake := next((each for each in checked if each.place[0] == target.table), None):
        # A copy has the CHECK too, but not the trace that the legacy column left.
        is_copy = not namesake.has_dropped_column and any(r.has_dropped_column for r in rivals)
        return None if is_copy else namesake.place
    if not rivals:  # the CHECK may have been dropped
        return own if not was_marked and has_column(db, target) else None
    if target.schemas:  # each tenant's table looks the same
        return None
    # A table keeps its marker and its reader until it is dropped: one without them is a copy.
    is_proved = bool(with_reader) or not (was_marked or target.reader)
    return rivals[0].place if is_proved and len(rivals) == 1 else None


def _readers(db: Database, targets: Sequence[Target]) -> _Readers:
    found: _Readers = defaultdict(list)
    for name, schema, table, *rest in db.rows(_READERS, [*{t.reader for t in targets} - {None}]):
        found[name, Relation(schema, table)].append(_Reader(*rest))
    return found


def _with_reader_schema(target: Target, readers: _Readers) -> Target:
    """A table that moves to another schema leaves its reader behind."""
    homes = [each.schema for each in readers.get((target.reader, target.table), ())]
    is_apart = homes and target.table.schema not in homes
    return replace(target, reader_schema=homes[0] if is_apart else None)
