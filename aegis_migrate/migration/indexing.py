"""The steps that build a lookup's indexes, and that bring the user's back with a rebuild."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from psycopg import errors

from aegis_migrate.database import catalog, indexes, row_security
from aegis_migrate.database.connection import READ_SETTINGS
from aegis_migrate.database.indexes import Index
from aegis_migrate.database.quoting import ROW, shown
from aegis_migrate.errors import GateError, Stale
from aegis_migrate.locking import ddl, locks
from aegis_migrate.locking.index_builds import Builder
from aegis_migrate.migration.parts import Part, parts
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Task
from aegis_migrate.schema import columns, lookup_indexes, state_store
from aegis_migrate.schema.facts import REPLACED_INDEXES
from aegis_migrate.schema.position import Position
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target, by_table, plain_columns

log = logging.getLogger(__name__)

_LISTED_VALUES = 20
_LISTED_ROWS = 10  # for each value


class Duplicates(GateError):
    """Rows that share a value keep a unique index from being built."""


def after_backfill(session: Session, state: State) -> list[Task]:
    """Like rejected rows, duplicates let the back-fill end, and shut the flip."""

    def build() -> None:
        try:
            _build_ours(session, state)
        except Duplicates as found:
            log.warning("The flip is shut. %s", found)

    return _step(session, state, "Building the lookup indexes, concurrently.", build, True)


def require(session: Session, state: State) -> list[Task]:
    summary = "Building any lookup index that is missing."
    return _step(session, state, summary, lambda: _build_ours(session, state))


def with_rebuild(session: Session, state: State) -> list[Task]:
    """Our unique index stands throughout, so no instant is without one."""

    def build() -> None:
        _build_ours(session, state)
        for target in state.targets:
            for index in session.state.fact(REPLACED_INDEXES).get(target.slug, ()):
                _restore(_builder(session, target), target, under_present_names(index, target))

    def under_present_names(index: Index, target: Target) -> Index:
        for each in by_table(state.targets)[target.table]:
            names = (catalog.quote_ident(session.db, n) for n in (each.column, each.legacy_column))
            index = index.with_column_renamed(*names)
        return index

    return _step(session, state, "Building the legacy columns' indexes, concurrently.", build)


def build_next(session: Session, target: Target) -> None:
    """For `apply`. Until it is put in place, the index that it replaces goes on serving."""
    builder = _builder(session, target)
    if _build(builder, target, lookup_indexes.next_of_tags(target)):
        builder.analyze()


def removal(session: Session, state: State) -> list[Part]:
    """A back-fill that has built no index is rolled back with no lock on the table."""
    db = session.db
    targets = [target for target in columns.existing(db, state) if target.lookup]
    indexed = [t for t in targets if state.is_filled or lookup_indexes.names(db, t)]
    return parts(indexed, lookup_indexes.remove)


def _step(
    session: Session, state: State, summary: str, run: Callable[[], None], shows_sql: bool = False
) -> list[Task]:
    targets = [target for target in state.targets if target.lookup]
    sql = [
        index.create_sql(target.table, concurrently=True)
        for target in (targets if shows_sql else ())
        for index in lookup_indexes.needed(target, state)
    ]
    return [Task(summary, run, locks.OF_INDEXING, sql)] if targets else []


def _builder(session: Session, target: Target) -> Builder:
    return Builder(session.db, session.playbook, target.table, session.state.revision)


def _build_ours(session: Session, state: State) -> None:
    duplicates, built = [], {}
    try:
        for target in columns.existing(session.db, state):
            builder = _builder(session, target)
            for index in lookup_indexes.needed(target, state):
                try:
                    if _build(builder, target, index):
                        built[target.table] = builder
                except Duplicates as found:
                    duplicates.append(found)
        for builder in built.values():
            builder.analyze()
    except Stale:
        _remove_if_rolled_back(session)
        raise
    if duplicates:
        raise Duplicates("\n".join(map(str, duplicates)))


def _remove_if_rolled_back(session: Session) -> None:
    """A build can begin just after a rollback has looked for indexes."""
    session.reload_state()
    state = session.state
    if state.position is Position.DUAL_WRITING:
        for part in removal(session, state):
            drop = ddl.Transaction([part.target.table], part.statements, state.revision)
            ddl.run(session.db, session.playbook, drop)


def _build(builder: Builder, target: Target, index: Index) -> bool:
    """Returns whether there was anything to do."""
    if indexes.stands(builder.db, target.table, index):
        return False
    try:
        builder.build(index)
    except errors.UniqueViolation:
        _refuse_duplicates(builder, target, index)
        raise Stale from None  # they have been mended since
    except errors.UndefinedColumn as error:
        raise GateError(
            f"The index {shown(index.name)} can't be built: {error.diag.message_primary}.",
            "Give that column its name back, or create an index of this name yourself. Then run "
            "the command again.",
        ) from None
    return True


def _restore(builder: Builder, target: Target, index: Index) -> None:
    # A build that fails would put the duplicated value in the server's log.
    if index.is_unique and not indexes.validity(builder.db, target.table, index.name):
        with suppress(errors.UndefinedColumn):
            _refuse_duplicates(builder, target, index)
    if _build(builder, target, index):
        builder.analyze()


def _refuse_duplicates(builder: Builder, target: Target, index: Index) -> None:
    db, keys = builder.db, ", ".join(index.keys)
    in_use = [each for state in state_store.load_all(db) for each in state.targets]
    row = catalog.row_key_sql(db, target.table, plain_columns(in_use, target.table))
    source = (
        f"FROM {target.table.sql} AS {ROW} WHERE ROW({keys}) IS NOT NULL"
        f" GROUP BY {keys} HAVING count(*) > 1"
    )

    def read(marker: str) -> Sequence[tuple[Any, ...]]:
        with db.transaction(undo=False, **READ_SETTINGS):
            row_security.see_all_rows(db, target.table)
            return db.rows(
                f"SELECT {marker} (array_agg({row} ORDER BY {ROW}.ctid))[:{_LISTED_ROWS}],"
                f" count(*), count(*) OVER () {source} ORDER BY 1 LIMIT {_LISTED_VALUES}"
            )

    if not (groups := builder.scan(read)):
        return
    total = groups[0][2]
    lines = [
        "- " + "; ".join(rows) + (f"; and {size - len(rows):,} more" if size > len(rows) else "")
        for rows, size, _ in groups
    ]
    if total > len(groups):
        lines.append(f"This lists all {total:,}: SELECT array_agg({row}) {source};")
    raise Duplicates(
        f"{target} must be unique, and has duplicates. The rows on each line hold one value:\n"
        + "\n".join(lines)
        + "\nOf each line, change or delete all rows but one. Then run the command again."
    )
