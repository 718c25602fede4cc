"""Work that moves no phase: `verify`, `rejects`, and the repair of our triggers and readers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from aegis_migrate.checks import drift, finding, guards, preflight, user_triggers
from aegis_migrate.checks.applications import UserCode
from aegis_migrate.checks.finding import Finding
from aegis_migrate.database.connection import Database
from aegis_migrate.engine import rejects
from aegis_migrate.engine.jobs.fill import Fill
from aegis_migrate.engine.jobs.keep import Keep
from aegis_migrate.engine.jobs.rebuild import Rebuild
from aegis_migrate.errors import GateError, SecretUnavailable
from aegis_migrate.keys import legacy_secrets
from aegis_migrate.locking.locks import Lock
from aegis_migrate.migration import (
    bypass,
    filling,
    guarding,
    indexing,
    modes,
    prechecks,
    runner,
    steps,
    verification,
)
from aegis_migrate.migration.parts import parts
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Change, Step, Task
from aegis_migrate.schema import clocks, reader, triggers
from aegis_migrate.schema.bypass import Opening, close_sql
from aegis_migrate.schema.facts import VERIFIED
from aegis_migrate.schema.position import Position
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import by_table

T = TypeVar("T")


def verify(session: Session, repair: bool = False) -> verification.Report:
    state = session.state
    prechecks.require_phase(state, 3, "verify")
    prechecks.require_no_unfinished_step(state)
    if state.new_is_master and state.activity:
        raise GateError(f"The migration is in {state}.", "Finish that first.")
    return _in_place(session, lambda: verification.verify(session, repair), writes_rows=repair)


def refill(session: Session, keep: bool = False) -> int:
    """Converts what is left after phase 3, rejects included. Returns how many of those remain."""
    prechecks.require_phase(session.state, 3, "rejects keep" if keep else "rejects retry")
    if session.state.new_is_master:
        raise GateError(
            "The legacy column is dropped, so there is nothing left to convert.",
            "If a rebuild rejected rows, write them anew and run the rollback again.",
        )

    def fill() -> int:
        if keep:
            filling.run(session)  # only a row that was tried can be kept
            filling.run(session, Keep)
        if rejected := filling.back_fill(session):
            _warn_of_unread_secrets(session)
        steps.execute(session, indexing.after_backfill(session, session.state))
        return rejected

    return _in_place(session, fill, writes_rows=True)


def _warn_of_unread_secrets(session: Session) -> None:
    """The stored secrets serve then, so one that was just added to the playbook was not tried."""
    for target, column in session.columns.items():
        try:
            if target.source.has_secrets:
                legacy_secrets.read(session.db, column, target.legacy, [])
        except SecretUnavailable as error:
            session.warn_once(f"{error.cause} So only the stored secrets of {target} were tried.")


def frozen_rows(session: Session) -> list[Finding]:
    """The user's triggers that fail on a row whose value does not open."""
    code = UserCode(session.db, session.targets)
    return list(user_triggers.calling_reader(session.db, code.enabled, session.targets))


def _in_place(session: Session, action: Callable[[], T], writes_rows: bool) -> T:
    """Runs the preflight and then the action, unless another command has moved the migration."""
    began = session.state

    def attempt() -> T:
        if (session.state.epoch, session.state.position) != (began.epoch, began.position):
            raise runner.superseded(session.state, "changed")
        prechecks.before_work(session, 3)
        if writes_rows:
            finding.enforce(preflight.for_workers(session.db, session.playbook, session.targets), 3)
        return action()

    prechecks.before_bypass(session)
    return bypass.around_command(session, attempt)


def new_column_is_in_use(db: Database, state: State) -> bool:
    if not state.is_filled or state.new_is_master:
        return False
    return state.reads == "aegis" or any(clocks.last_write(db, t, "new") for t in state.targets)


def rejected_rows(session: Session, limit: int | None) -> rejects.Listing:
    db, state = session.db, session.state
    if not state.seals_writes or not state.has_legacy_column:
        return rejects.Listing()
    prechecks.require_tables(session)
    job = (Rebuild if state.new_is_master else Fill)(state.name, state.targets)
    # Until a back-fill has ended, a row that it has not reached is no reject.
    has_ended = state.position in (Position.BACKFILLED, Position.FLIPPED)
    return bypass.around_command(
        session, lambda: rejects.unconverted(db, job, limit, untried_too=has_ended)
    )


def bypass_closing(session: Session) -> list[Step]:
    """It closes one that is in use too. The command that needs it then opens it again."""
    db = session.db
    if not (found := bypass.closable(db, by_table(session.targets))):
        return []
    return [
        Task(
            "Putting your triggers and policies back as they were.",
            lambda: bypass.close(db, session.playbook, found),
            (Lock.WEAK, Lock.EXCLUSIVE),
            [sql for some in bypass.transactions(db, found) for sql in _in_transaction(some)],
        )
    ]


def _in_transaction(openings: Sequence[Opening]) -> list[str]:
    return ["BEGIN", *close_sql(openings), "COMMIT"]


def repair_drift(session: Session) -> verification.Report | None:
    """If a column gets a guard, this returns what the guard makes of the stored values."""
    if drift_repair(session):  # it may build an index, and then list duplicates
        bypass.around_command(session, lambda: steps.execute(session, drift_repair(session)))
    revision = session.state.revision
    steps.execute(session, guarding.repair(session))
    session.reload()
    if session.state.revision == revision:
        return None
    work = partial(
        verification.of_finished, session, guards.columns_to_guard(session.db, session.state)
    )
    return bypass.around_command(session, work)


def drift_repair(session: Session) -> list[Step]:
    """Puts our objects back as the state has them. A verify no longer stands."""
    db, state, schema = session.db, session.state, session.extension_schema
    prechecks.require_no_unfinished_step(state)
    targets = state.targets if state.has_begun else ()
    finding.enforce([each for t in targets for each in drift.missing_parts(db, state, t)], 5)
    if not any(drift.findings(db, state)):
        return []
    return [
        Change(
            "repair",
            "Installing our triggers and readers anew.",
            state,
            parts(targets, *triggers.installers(state, schema)),
            [
                *steps.for_each(targets, reader.installer(state, schema), reader.publish),
                *steps.for_each(targets, modes.of(state).door(db, state)),
            ],
            facts=[VERIFIED.to(None)],
        ),
        *(indexing.require(session, state) if state.is_flipped else []),
    ]
