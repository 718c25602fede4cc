"""Moves a migration forward and back. Read this first.

Where a migration stands is in the database. Each move asks the next phase for its steps from
there, runs them, and looks again; so any command can be killed and simply run again.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import psycopg

from aegis_migrate.backfill import rejects
from aegis_migrate.backfill.jobs import Job, Kind
from aegis_migrate.database import reader, triggers
from aegis_migrate.database import state as state_store
from aegis_migrate.database.state import PHASE_NAMES, Activity, State, clock
from aegis_migrate.errors import AegisMigrateError, GateError, Superseded
from aegis_migrate.phases import (
    columns,
    erasure,
    gates,
    key_setup,
    p1_add_columns,
    p2_dual_write,
    p3_backfill,
    p4_flip,
    p5_drop,
    steps,
    verification,
)
from aegis_migrate.phases.gates import Gate
from aegis_migrate.phases.parts import parts
from aegis_migrate.phases.session import Session
from aegis_migrate.phases.steps import Change, Step
from aegis_migrate.preflight import checks, drift, finding, locks

log = logging.getLogger(__name__)

T = TypeVar("T")
Planner = Callable[[Session, State], list[Step]]
_PHASES = (p1_add_columns, p2_dual_write, p3_backfill, p4_flip, p5_drop)
FORWARD: dict[int, Planner] = {n: module.forward for n, module in enumerate(_PHASES, start=1)}
BACKWARD: dict[int, Planner] = {n: module.backward for n, module in enumerate(_PHASES, start=1)}


def advance(session: Session, to: int) -> None:
    """Completes every phase up to `to`."""
    epoch = session.state.epoch

    def move() -> None:
        nonlocal epoch
        while session.state.height < to:
            if session.state.epoch != epoch:
                raise _superseded(session, "rolled back")
            phase = int(session.state.height) + 1
            if session.state.unfinished:  # its preflight passed when it began
                steps.execute(session, _rest_of_step(session, session.state))
                epoch = session.state.epoch  # that step may have been a rollback's
            else:
                check(session, phase)
                steps.execute(session, FORWARD[phase](session, session.state))
            session.reload()
        apply_playbook_version(session)

    _withdrawing_proof(session, move)


def roll_back(session: Session, to: int) -> None:
    """Undoes every phase, whole or begun, above `to`."""
    lowest = session.state.height

    def move() -> None:
        nonlocal lowest
        if session.state.height > lowest:
            raise _superseded(session, "moved forward")
        if session.state.height > to:
            _check_rollback(session, to)
        while session.state.height > to:
            try:
                steps.execute(session, _undo(session, session.state))
            finally:
                lowest = min(lowest, session.state.height)

    _withdrawing_proof(session, move)


def _undo(session: Session, state: State) -> list[Step]:
    """A forward step that was cut short is undone from where it is. A backward one goes on."""
    if state.unfinished and state.unfinished.event == "rollback drop":
        return _rest_of_step(session, state)
    return BACKWARD[_phase_to_undo(state)](session, state)


def _rest_of_step(session: Session, state: State) -> list[Step]:
    """What is left of the step that was cut short, in the direction that it was going."""
    assert state.unfinished
    event, phase = state.unfinished.event, _phase_to_undo(state)
    if event in ("handover", "drop"):
        return p5_drop.forward(session, state)
    planners = {"add-columns": FORWARD[1], "dual-write": FORWARD[2]}
    planners["drop rehearsed"] = p5_drop.rehearsal
    planned = planners.get(event, BACKWARD[phase])(session, state)
    at = [isinstance(step, Change) and step.event == event for step in planned].index(True)
    return planned[at : at + 1] if event == "rebuild begun" else planned[at:]


def apply_playbook_version(session: Session) -> None:
    """The version may change mid-way. Only the triggers' rule for erasures is stored."""
    if session.state.phase:
        erasure.follow_playbook(session)


def one_back(state: State) -> int:
    """Where a plain `rollback` ends."""
    return max(0, _phase_to_undo(state) - 1)


def _phase_to_undo(state: State) -> int:
    return int(state.height + 0.5)


def require_no_unfinished_step(state: State) -> None:
    finding.enforce(locks.unfinished_step(state), 1)


def require_phase(session: Session, phase: int, command: str) -> None:
    if session.state.height < phase:
        needed = PHASE_NAMES[int(session.state.height) + 1]
        raise GateError(
            f"`{command}` needs phase {phase} ({PHASE_NAMES[phase]}), and the migration is in "
            f"{session.state}.",
            f"Run `aegis-migrate {needed}` first.",
        )


def check(session: Session, phase: int) -> None:
    """The preflight of a forward step. It then applies any edit of roles or secrets."""
    require_no_unfinished_step(session.state)
    inspection = session.inspect()
    found = inspection.findings
    if phase in (3, 4) or "replicas" in session.overrides:  # 3 and 4 take no exclusive lock
        found = [each for each in found if each.name != "standby-readers"]
    if "replicas" in session.overrides and phase >= 4:
        gates.enforce(
            session, [Gate(f.name, False, f.message) for f in found if f.name == "replicas"]
        )
        found = [each for each in found if each.name != "replicas"]
    finding.enforce(found, phase)
    session.secrets = inspection.secrets
    if session.state.phase:
        state_store.create(session.db)
        key_setup.apply(session, inspection.secrets)
        apply_playbook_version(session)
        return
    for each in found:
        if each.name == "standbys":
            continue  # each command that takes an exclusive lock says this
        if each.blocks or each.severity is finding.Severity.WARNING:
            later = f"Will block `{PHASE_NAMES[each.phase]}`: " if each.blocks else ""
            log.warning("%s%s", later, each)


def _check_rollback(session: Session, to: int) -> None:
    """Everything that could refuse a later step refuses now, before the first."""
    db, state = session.db, session.state
    if to < 2 <= state.phase:
        gates.enforce(session, [gates.new_writes(session)])
    targets = columns.existing(session, state)
    if state.height not in (2.5, 3, 4) or to < 2:  # otherwise no table is locked
        finding.enforce(locks.slots(db, targets, share=1.0), 5)
    for target in state.targets:
        if target not in targets:
            gone = next(drift.missing_parts(db, state, target))
            gates.enforce(session, [Gate("drift", False, gone.message.rstrip("."), gone.remedy)])
        elif not state.unfinished and session.legacy_facts(target) is None:
            # Without the legacy column, the new one may be all that is left of the data.
            finding.enforce(drift.missing_parts(db, state, target), 5)
    if to < 2:
        columns.refuse_to_orphan(session, targets, readers_too=to == 0)
    state_store.create(db)
    apply_playbook_version(session)


def _superseded(session: Session, how: str) -> Superseded:
    return Superseded(
        f"Another command {how} the migration, which is now in {session.state}.",
        "This one has stopped. `aegis-migrate history` shows who.",
    )


def _withdrawing_proof(session: Session, move: Callable[[], None]) -> None:
    try:
        session.persist(move)
    except Superseded:
        raise
    except BaseException:
        if session.state.activity in (Activity.DROP, Activity.REBUILD):
            _withdraw_proof(session)
        raise


def _withdraw_proof(session: Session) -> None:
    """A failure here must not hide the first one."""
    try:
        session.db.close()
        session.reload()
        if session.state.unfinished:  # a later step has begun, and relies on the proof
            return
        has_check = session.db.value(
            "SELECT true FROM pg_constraint WHERE conname = $1 LIMIT 1",
            session.targets[0].proof_check,
        )
        if session.state.activity is Activity.DROP or (session.state.activity and has_check):
            steps.execute(session, p5_drop.withdrawal(session.state))
    except (AegisMigrateError, psycopg.Error):
        log.warning("The proof's CHECK is still on the table. `aegis-migrate rollback` removes it.")


def _in_place(session: Session, action: Callable[[], T]) -> T:
    """Work that moves no phase, and that a change of phase ends."""
    epoch, height = session.state.epoch, session.state.height

    def attempt() -> T:
        if (session.state.epoch, session.state.height) != (epoch, height):
            raise _superseded(session, "changed")
        return action()

    return session.persist(attempt)


def verify(session: Session, repair: bool = False) -> verification.Report:
    require_phase(session, 3, "verify")
    require_no_unfinished_step(session.state)
    if session.state.new_is_master and session.state.activity:
        raise GateError(f"The migration is in {session.state}.", "Finish that first.")
    if repair and session.state.new_is_master:
        raise GateError(
            "The legacy column is dropped, so there is nothing to repair from.",
            "Leave --repair out.",
        )

    def attempt() -> verification.Report:
        check(session, 3)
        if repair:
            finding.enforce(checks.for_workers(session.db, session.playbook, session.targets), 3)
        return verification.verify(session, repair)

    return _in_place(session, attempt)


def new_column_is_in_use(session: Session) -> bool:
    state = session.state
    if state.phase < 3 or state.new_is_master:
        return False
    return state.reads == "aegis" or any(clock(session.db, t, "new") for t in state.targets)


def refill(session: Session, keep: bool = False) -> int:
    """Converts what is left after phase 3, rejects included. Returns how many of those remain."""
    require_phase(session, 3, "rejects keep" if keep else "rejects retry")
    if session.state.new_is_master:
        raise GateError("The legacy column is dropped.", "There is nothing left to convert.")

    def attempt() -> int:
        check(session, 3)
        finding.enforce(checks.for_workers(session.db, session.playbook, session.targets), 3)
        if keep:
            p3_backfill.fill(session, Kind.KEEP)
        return p3_backfill.fill(session).rows_rejected

    return _in_place(session, attempt)


def rejected_rows(session: Session, limit: int | None) -> rejects.Listing:
    state = session.state
    if state.phase < 2 or not state.has_legacy_column:
        return rejects.Listing()
    job = Job(Kind.REBUILD if state.new_is_master else Kind.FILL, state.name, state.targets)
    # Until a back-fill has ended, a row that it has not reached is no reject.
    return rejects.unconverted(session.db, job, limit, untried_too=state.height in (3, 4))


def rehearse(session: Session) -> None:
    def attempt() -> None:
        if session.state.unfinished:
            steps.execute(session, _rest_of_step(session, session.state))
        if not session.state.renamed:
            check(session, 4)
            steps.execute(session, rehearsal(session))

    session.persist(attempt)


def rehearsal(session: Session) -> list[Step]:
    require_phase(session, 4, "drop --rehearse")
    if session.state.new_is_master or session.state.by_application:
        raise GateError(
            "A drop can be rehearsed only before it is done, and not in application mode, where "
            "the application needs the legacy column's name to the end."
        )
    is_done = session.state.renamed and not session.state.unfinished
    return [] if is_done else p5_drop.rehearsal(session, session.state)


def repair_drift(session: Session) -> None:
    session.persist(lambda: steps.execute(session, drift_repair(session)))


def drift_repair(session: Session) -> list[Step]:
    """Puts our triggers and readers back as the state has them. A verify no longer stands."""
    db, state = session.db, session.state
    require_no_unfinished_step(state)
    targets = state.targets if state.phase else ()
    finding.enforce([each for t in targets for each in drift.missing_parts(db, state, t)], 5)
    if not any(drift.findings(db, state)):
        return []
    installers = triggers.installers(state, session.extension_schema)
    return [
        Change(
            "repair",
            "Installing our triggers and readers anew.",
            state,
            parts(targets, *installers) if triggers.mode(state) else (),
            [*columns.readers_of(session, state), *steps.for_each(targets, reader.publish)],
            notes={"verified": None},
            starts_over=True,
        )
    ]


def preview(session: Session, to: int, backward: bool = False) -> Iterator[tuple[int, list[Step]]]:
    """Each phase between here and `to` with its steps, planned as if those before had run."""
    state = session.state
    while state.height > to if backward else state.height < to:
        phase = _phase_to_undo(state) if backward else int(state.height) + 1
        forward = _rest_of_step if state.unfinished else FORWARD[phase]
        planned = (_undo if backward else forward)(session, state)
        yield phase, planned
        last = [step for step in planned if isinstance(step, Change)][-1]
        state = replace(last.after, unfinished=None)


def watched_gates(session: Session) -> list[Gate]:
    """The gates that matter where the migration stands, without reading the user's table."""
    state = session.state
    if state.phase < 2 or state.new_is_master:
        return []
    found = [gates.quiet(session)]
    if state.by_application:
        found.append(gates.both_columns(session))
    if state.phase >= 3:
        stands = verification.stands(session)
        detail = "a clean verify stands" if stands else "the next step verifies every row first"
        found.insert(0, Gate("verify", stands, detail))
    if state.phase == 4:
        found += [gates.soak(session), gates.readers(session)]
    return found


def next_command(state: State) -> str | None:
    if state.unfinished:
        return locks.resuming_command(state)
    if state.activity is Activity.REBUILD:
        return "rollback --to 4"
    return PHASE_NAMES[int(state.height) + 1] if state.height < 5 else None
