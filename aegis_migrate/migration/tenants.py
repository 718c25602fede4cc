"""Tenants' schemas that come or go while a migration is under way.

Newcomers go through the phases as a migration of their own, and are then merged into this one.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

from aegis_migrate.database.quoting import literal
from aegis_migrate.errors import Stale
from aegis_migrate.locking import advisory
from aegis_migrate.migration import bypass, modes, runner, steps, upgrade, verification
from aegis_migrate.migration.parts import parts, together
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Change, Stops, for_each
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import clocks, columns, guard, reader, resolve, state_store
from aegis_migrate.schema.position import Position
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

log = logging.getLogger(__name__)

_IS_IN_A_TRIGGER = """SELECT true FROM pg_trigger, unnest(ARRAY[$1, $2]::text[]) record
    WHERE position(convert_to(record, getdatabaseencoding()) || '\\x00'::bytea IN tgargs) = 1"""
_MID_STEP = (Position.PROVING, Position.HANDED_OVER, Position.REBUILDING)


def catch_up(session: Session, lets_new_join: bool = True) -> None:
    """Brings newcomers to the migration's phase, and forgets the tenants that are gone."""

    def attempt() -> bool:
        state = session.state
        if state.unfinished or state.position in _MID_STEP:
            return False
        steps.execute(session, forgetting(session, state.gone))
        session.reload()
        return _take_in(session, lets_new_join)

    has_patterns = any(column.schemas for column in session.playbook.columns)
    while has_patterns and session.retry(attempt):
        session.reload()


def name_of_newcomers(playbook: Playbook) -> str:
    return f"{playbook.name} (new schemas)"


def forgetting(session: Session, gone: Sequence[Target]) -> list[Change]:
    def removal(target: Target) -> list[str]:
        """A copy of its table that still has our triggers keeps what those need."""
        if session.db.value(_IS_IN_A_TRIGGER, guard.record_name(target), target.record):
            return []
        record = f"DELETE FROM aegis.keys WHERE name = {literal(target.record)}"
        return [
            *reader.remove(target),
            *clocks.remove(target),
            *guard.remove_the_rest(target),
            record,
        ]

    if not gone:
        return []
    after = replace(session.state, born=tuple(t for t in session.state.born if t not in gone))
    statements = for_each(gone, removal)
    summary = f"Forgetting {', '.join(map(str, gone))}."
    return [Change("forgotten", summary, after, statements=statements)]


def _take_in(session: Session, lets_new_join: bool) -> bool:
    """Returns whether there was anything to do."""
    db, playbook, state = session.db, session.playbook, session.state
    name = name_of_newcomers(playbook)
    waiting = state_store.load(db, name)
    may_join = lets_new_join and state.is_under_way
    new = [each for each in resolve.migrated(db, playbook, state) if each.has_legacy_column]
    if waiting.position is Position.UNTOUCHED and not (may_join and new):
        return False
    # The key exists, and keeps the grants that it has.
    entries = tuple(replace(c, roles=None) for c in playbook.columns if c.schemas and not c.type)
    own = replace(playbook, name=name, columns=entries)
    phase = min(state.phase, 3) if state.is_under_way else 0
    with Session(own, db.dsn, roots=session.keys.roots) as newcomers:
        if not (newcomers.targets or newcomers.state.has_begun):
            return False  # their tables have no legacy column yet
        log.info("Bringing %s to phase %d.", ", ".join(map(str, newcomers.targets)), phase)
        runner.roll_back(newcomers, phase)
        if not lets_new_join and not newcomers.state.position.has_completed(phase):
            return False
        runner.advance(newcomers, phase)
        joined = newcomers.state
    steps.execute(session, [_merger(session, joined)])
    if state.is_flipped and joined.has_begun:
        session.reload()
        bypass.around_command(
            session, lambda: verification.cover_partitions(session, session.targets)
        )
    return True


def _merger(session: Session, joined: State) -> Change:
    db, state = session.db, session.state
    targets = joined.with_names(state.renamed).targets if joined.has_begun else ()
    after = state.with_columns(targets)
    functions = together(upgrade.functions(session, after), modes.of(state).door(db, after))

    def recheck(_: Sequence[Target]) -> None:
        db.execute(advisory.migration(joined.name))
        if state_store.load(db, joined.name).revision != joined.revision:
            raise Stale

    name = literal(joined.name)
    removal = [
        f"DELETE FROM aegis_migrate.{table} WHERE {column} = {name}"
        for table, column in (
            ("runs", "migration"),
            ("controls", "migration"),
            ("migrations", "name"),
        )
    ]
    return Change(
        "schemas joined",
        "Taking the new schemas into the migration.",
        after,
        parts(targets if state.renamed else (), together(columns.hide_name, functions)),
        [*for_each(targets, functions), *removal],
        stops=Stops.WORKERS,
        recheck=recheck,
    )
