"""Tenants' schemas that come or go while a migration is under way.

Newcomers go through the phases as a migration of their own, and are then merged into this one.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import literal
from aegis_migrate.errors import Stale
from aegis_migrate.locking import advisory
from aegis_migrate.migration import bypass, indexing, modes, runner, steps, upgrade, verification
from aegis_migrate.migration.parts import parts, together
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Change, Stops, for_each
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import clocks, columns, guard, patterns, reader, resolve, state_store
from aegis_migrate.schema.facts import (
    CLEAR_COPIES,
    DROPPED_COLUMNS,
    RECLAIMED,
    REPLACED_INDEXES,
    WRITE_BACK,
    Fact,
    Reclaimed,
    Update,
)
from aegis_migrate.schema.position import Position
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

log = logging.getLogger(__name__)
T = TypeVar("T")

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
        if patterns.has_trigger(session.db, target):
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
        if state.is_flipped:  # they pass the flip's gates too
            bypass.around_command(newcomers, lambda: _check_for_flip(newcomers))
        joined = newcomers.state
    steps.execute(session, [_merger(session, joined)])
    return True


def _check_for_flip(newcomers: Session) -> None:
    steps.execute(newcomers, indexing.require(newcomers, newcomers.state))
    verification.require_clean(newcomers)


def _merger(session: Session, joined: State) -> Change:
    db, state = session.db, session.state
    targets = joined.with_names(state.renamed).targets if joined.has_begun else ()
    after = state.with_columns(targets)
    functions = together(upgrade.functions(session, after), modes.of(state).door(db, after))

    removal, recheck = _dissolving(db, joined)
    return Change(
        "schemas joined",
        "Taking the new schemas into the migration.",
        after,
        parts(targets if state.renamed else (), together(columns.hide_name, functions)),
        [*for_each(targets, functions), *removal],
        stops=Stops.WORKERS,
        recheck=recheck,
    )


def taking_over(session: Session, name: str, targets: Sequence[Target]) -> Change:
    """Merges another finished migration into this one, with what a rebuild and `reclaim` need."""
    state, other = session.state, state_store.load(session.db, name)
    removal, recheck = _dissolving(session.db, other)

    def both(fact: Fact[Mapping[str, T]]) -> Update:
        return fact.to({**other.fact(fact), **state.fact(fact)})

    reclaimed = [each.fact(RECLAIMED) for each in (state, other)]
    done = [r for r, each in zip(reclaimed, (state, other), strict=True) if r.epoch == each.epoch]
    is_clear = [each.are_statistics_clear for each in done] == [True, True]
    tables = [table for each in done for table in each.tables]
    return Change(
        "taken over",
        f"Taking over the columns of {name}.",
        state.with_columns(targets),
        statements=removal,
        facts=[
            *(both(DROPPED_COLUMNS), both(WRITE_BACK), both(REPLACED_INDEXES)),
            CLEAR_COPIES.to(state.fact(CLEAR_COPIES) | other.fact(CLEAR_COPIES)),
            RECLAIMED.to(Reclaimed(state.epoch, tables, are_statistics_clear=is_clear)),
        ],
        recheck=recheck,
    )


def _dissolving(db: Database, other: State) -> tuple[list[str], Callable[[object], None]]:
    """The statements that remove another migration's state, and the check that it has not moved."""

    def recheck(_: object) -> None:
        db.execute(advisory.migration(other.name))
        if state_store.load(db, other.name).revision != other.revision:
            raise Stale

    places = {"runs": "migration", "controls": "migration", "migrations": "name"}
    name = literal(other.name)
    return [f"DELETE FROM aegis_migrate.{t} WHERE {c} = {name}" for t, c in places.items()], recheck
