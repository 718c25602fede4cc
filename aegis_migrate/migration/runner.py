"""Moves a migration forward and back. Read this first.

Where a migration stands is in the database. Each move asks the next phase for its steps from
there, runs them, and looks again. So any command can be killed and simply run again.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace

import psycopg

from aegis_migrate.errors import AegisMigrateError, GateError, Superseded
from aegis_migrate.migration import bypass, prechecks, proof, steps
from aegis_migrate.migration.phases import (
    p1_add_columns,
    p2_dual_write,
    p3_backfill,
    p4_flip,
    p5_drop,
)
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Change, Step
from aegis_migrate.schema.position import Event
from aegis_migrate.schema.state import Activity, State

log = logging.getLogger(__name__)

Planner = Callable[[Session, State], list[Step]]
_PHASES = (p1_add_columns, p2_dual_write, p3_backfill, p4_flip, p5_drop)
FORWARD: dict[int, Planner] = {n: module.forward for n, module in enumerate(_PHASES, start=1)}
BACKWARD: dict[int, Planner] = {n: module.backward for n, module in enumerate(_PHASES, start=1)}
_PLANNER_OF: dict[Event, Planner] = {
    Event.ADD_COLUMNS: FORWARD[1],
    Event.ROLLBACK_ADD_COLUMNS: BACKWARD[1],
    Event.DUAL_WRITE: FORWARD[2],
    Event.ROLLBACK_DUAL_WRITE: BACKWARD[2],
    Event.REHEARSAL: p5_drop.rehearsal,
    Event.REBUILD: BACKWARD[5],
    Event.REBUILD_NAMED: BACKWARD[5],
    Event.ROLLBACK_DROP: BACKWARD[5],
}


def advance(session: Session, to: int, repeats_warnings: bool = False) -> None:
    """Completes every phase up to `to`. Unless asked, it only names the warnings of `plan`."""
    epoch = session.state.epoch

    def move() -> None:
        nonlocal epoch
        while not session.state.position.has_completed(to):
            if session.state.epoch != epoch:
                raise superseded(session.state, "rolled back")
            if session.state.unfinished:  # its preflight passed when it began
                steps.execute(session, _rest_of_step(session, session.state))
                epoch = session.state.epoch  # that step may have been a rollback's
            else:
                steps.execute(session, _checked_steps_forward(session, repeats_warnings))
            session.reload()

    if reads_rows := not session.state.position.has_completed(to):
        prechecks.before_bypass(session)
    _withdrawing_proof_on_failure(session, move, reads_rows)


def roll_back(session: Session, to: int) -> None:
    """Undoes every phase, whole or begun, above `to`."""
    lowest = session.state.position

    def move() -> None:
        nonlocal lowest
        if session.state.position > lowest:
            raise superseded(session.state, "moved forward")
        if session.state.position.is_beyond(to):
            prechecks.before_rollback(session, to)
        while session.state.position.is_beyond(to):
            try:
                steps.execute(session, _steps_back(session, session.state))
            finally:
                lowest = min(lowest, session.state.position)

    rebuilds = session.state.new_is_master and session.state.position.is_beyond(to)
    _withdrawing_proof_on_failure(session, move, reads_rows=rebuilds)


def rehearse(session: Session) -> None:
    def attempt() -> None:
        if session.state.unfinished:
            steps.execute(session, _rest_of_step(session, session.state))
        if session.state.new_is_master or not session.state.renamed:
            prechecks.before_rehearsal(session)
            steps.execute(session, rehearsal(session))

    prechecks.before_bypass(session)
    bypass.around_command(session, attempt)


def rehearsal(session: Session) -> list[Step]:
    state = session.state
    prechecks.require_phase(state, 4, "drop --rehearse")
    prechecks.require_tables(session)
    if state.new_is_master or not state.mode.uses_extension:
        raise GateError(
            "A drop can be rehearsed only before it is done, and not in application mode, where "
            "the application needs the legacy column's name to the end."
        )
    return [] if state.renamed and not state.unfinished else p5_drop.rehearsal(session, state)


def preview(session: Session, to: int, backward: bool = False) -> Iterator[tuple[int, list[Step]]]:
    """Each phase between here and `to` with its steps, planned as if those before had run."""
    state = session.state
    while state.position.is_beyond(to) if backward else not state.position.has_completed(to):
        if backward:
            phase, planned = state.position.previous_phase + 1, _steps_back(session, state)
        else:
            phase = state.position.next_phase
            planned = (_rest_of_step if state.unfinished else FORWARD[phase])(session, state)
        yield phase, planned
        last = [step for step in planned if isinstance(step, Change)][-1]
        state = replace(last.after, unfinished=None)


def superseded(state: State, how: str) -> Superseded:
    return Superseded(
        f"Another command {how} the migration, which is now in {state}.",
        "This one has stopped. `aegis-migrate history` shows who.",
    )


def _checked_steps_forward(session: Session, repeats_warnings: bool) -> list[Step]:
    phase = session.state.position.next_phase
    if phase == 1:
        inspection = prechecks.before_first_step(session, repeats_warnings)
        return p1_add_columns.forward(session, session.state, inspection.secrets)
    prechecks.before_work(session, phase)
    return FORWARD[phase](session, session.state)


def _steps_back(session: Session, state: State) -> list[Step]:
    """A step that was cut short is undone from where it is, except the last one of a rollback."""
    if state.is_cut_short_in(Event.ROLLBACK_DROP):
        return _rest_of_step(session, state)
    return BACKWARD[state.position.previous_phase + 1](session, state)


def _rest_of_step(session: Session, state: State) -> list[Step]:
    """What is left of the step that was cut short, in the direction that it was going."""
    assert state.unfinished
    event = state.unfinished.event
    if event in (Event.HANDOVER, Event.DROP):
        return p5_drop.forward(session, state)
    planned = _PLANNER_OF[event](session, state)
    at = [isinstance(step, Change) and step.event == event for step in planned].index(True)
    # The rows of a rebuild are left to a command that asks for one.
    return planned[at : at + 1] if event in (Event.REBUILD, Event.REBUILD_NAMED) else planned[at:]


def _withdrawing_proof_on_failure(
    session: Session, move: Callable[[], None], reads_rows: bool
) -> None:
    try:
        bypass.around_command(session, move, reads_rows)
    except Superseded:
        raise
    except BaseException:
        if session.state.activity in (Activity.DROP, Activity.REBUILD):
            try:
                _withdraw_proof(session)
            except (AegisMigrateError, psycopg.Error):  # it must not hide the first failure
                log.warning(
                    "The proof's CHECK is still on the table. `aegis-migrate rollback` removes it."
                )
        raise


def _withdraw_proof(session: Session) -> None:
    session.db.close()
    session.reload()
    state = session.state
    if state.unfinished:  # a later step has begun, and relies on the proof
        return
    has_check = session.db.value(
        "SELECT true FROM pg_constraint WHERE conname = ANY ($1::name[]) LIMIT 1",
        [target.proof_check for target in state.targets],
    )
    if state.activity is Activity.DROP or (state.activity is Activity.REBUILD and has_check):
        steps.execute(session, [proof.withdrawal(state)])
