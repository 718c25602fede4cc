"""What must hold before a move begins. Only `before_work` and `before_rollback` write anything."""

import logging

from aegis_migrate.checks import (
    applications,
    drift,
    finding,
    locks,
    preflight,
    publications,
    trial,
    worker_access,
)
from aegis_migrate.checks.usersql import copies
from aegis_migrate.errors import GateError
from aegis_migrate.finding_kinds import Severity
from aegis_migrate.migration import gates, key_setup, modes, orphans, publishing, upgrade, way_back
from aegis_migrate.migration.overrides import Gate
from aegis_migrate.migration.session import Session
from aegis_migrate.schema import columns, resolve, state_store
from aegis_migrate.schema.facts import CLEAR_COPIES
from aegis_migrate.schema.position import PHASE_NAMES, Position
from aegis_migrate.schema.state import State

log = logging.getLogger(__name__)


def require_phase(state: State, phase: int, command: str) -> None:
    if not state.position.has_completed(phase):
        raise GateError(
            f"`{command}` needs phase {phase} ({PHASE_NAMES[phase]}), and the migration is in "
            f"{state}.",
            f"Run `aegis-migrate {PHASE_NAMES[state.position.next_phase]}` first.",
        )


def require_no_unfinished_step(state: State) -> None:
    finding.enforce(locks.unfinished_step(state), 1)


def require_tables(session: Session) -> None:
    """For a command that has no preflight."""
    finding.enforce(drift.missing_tables(session.db, session.state).values(), 5)


def before_first_step(session: Session, repeats_warnings: bool) -> preflight.Inspection:
    """Nothing is changed yet, so this is the time to hear of what a later phase will refuse."""
    _require_legacy_columns(session)
    inspection = _preflight(session, 1)
    left_out = set()
    for each in finding.by_kind(inspection.findings):
        if each.blocks:
            log.warning("Will block `%s`: %s", PHASE_NAMES[each.phase], each)
        elif each.severity is Severity.WARNING:
            if repeats_warnings:
                session.warn_once(str(each))
            else:
                left_out.add(each.name)
    if left_out:
        log.info("`aegis-migrate plan` explains these warnings: %s.", ", ".join(sorted(left_out)))
    for each in trial.findings(session.playbook, session.targets):
        session.warn_once(str(each))
    return inspection


def _require_legacy_columns(session: Session) -> None:
    declared = resolve.migrated(session.db, session.playbook, session.state)
    if not session.columns:
        raise GateError(
            "None of the playbook's columns has a legacy column, so there is nothing to migrate.",
            "Run `aegis-migrate apply`.",
        )
    for each in declared:
        if not each.has_legacy_column and not each.column.schemas:
            raise GateError(
                f"{each.wanted} is gone, and only its new column is there.",
                "Put it in a playbook with another name, and run `aegis-migrate apply` with that.",
            )


def _require_applied(session: Session) -> None:
    """A rebuild makes the columns as the state has them."""
    state = session.state
    if state.born and not state.targets:
        raise GateError("These columns were born sealed, so there is nothing to roll back to.")
    for each in resolve.migrated(session.db, session.playbook, state):
        if each.stored and each.stored != each.wanted:
            raise GateError(
                f"{each.stored} is not yet as the playbook says.",
                "Run `aegis-migrate apply` first.",
            )


def before_bypass(session: Session) -> None:
    """The other checks read rows, and so come after the policy's exclusive lock."""
    playbook = session.playbook
    if playbook.backfill.bypass and "replicas" not in session.overrides:
        finding.enforce(finding.judged(locks.unreachable_standbys(playbook), playbook), 5)


def before_work(session: Session, phase: int) -> preflight.Inspection:
    """The preflight of a later phase. Once it passes, the playbook's edits are applied."""
    inspection = _preflight(session, phase)
    state_store.create(session.db)
    key_setup.apply(session, inspection.secrets)
    way_back.remember(session, inspection.write_back)
    _remember_clear_copies(session)
    modes.of(session.state).observe_copies(session.db, session.state)
    upgrade.run(session)
    if phase == 2:
        publishing.before_dual_write(session)
    return inspection


def before_rehearsal(session: Session) -> None:
    """A copy by name does not fail when the column is renamed. It stores NULL."""
    found = before_work(session, 4).findings
    finding.enforce([each for each in found if each.name == "copy-by-name"], 5)
    renamed = publications.private_column(session.db, session.targets, is_rebuild=False)
    finding.enforce(finding.judged(renamed, session.playbook), 5)


def _remember_clear_copies(session: Session) -> None:
    """For `leftovers`: by then, the SQL that made them may have been changed."""
    db, state = session.db, session.state
    known = state.fact(CLEAR_COPIES)
    if state.has_begun and (found := copies.in_the_clear(db, state.targets) - known):
        state_store.remember(db, state, CLEAR_COPIES.to(known | found))


def _preflight(session: Session, phase: int) -> preflight.Inspection:
    require_no_unfinished_step(session.state)
    db, playbook, state = session.db, session.playbook, session.state
    inspection = preflight.inspect(db, playbook, state, session.columns, session.keyring)
    found, passed = inspection.findings, set()
    if not locks.locks_a_table(playbook, phase) or "replicas" in session.overrides:
        passed.add("standby-readers")
    if phase >= 4 and "replicas" in session.overrides:
        passed.add("replicas")
        session.overrides.enforce(
            *(Gate(f.name, False, f.message) for f in found if f.name == "replicas")
        )
    finding.enforce([each for each in found if each.name not in passed], phase)
    if any(each.name == worker_access.NOT_SAMPLED for each in found):
        raise GateError("Our policy was removed during the checks.", "Run the command again.")
    return inspection


def before_rollback(session: Session, to: int) -> None:
    """Everything that could refuse a later step refuses now, before the first."""
    db, state = session.db, session.state
    if state.position is Position.DROPPED:
        _require_applied(session)
    if state.would_fail_new_version(to):
        session.overrides.enforce(gates.new_writes(db, state, session.playbook.cutover))
    targets = columns.existing(db, state)
    if to < 2 or state.position > Position.FLIPPED:  # otherwise no table is locked
        finding.enforce(locks.slots(db, targets, share=1.0), 5)
    for target in state.targets:
        if target not in targets:
            gone = next(drift.missing_parts(db, state, target))
            session.overrides.enforce(Gate("drift", False, gone.message.rstrip("."), gone.remedy))
        elif not state.unfinished and columns.legacy_facts(db, state, target) is None:
            # Without the legacy column, the new one may be all that is left of the data.
            finding.enforce(drift.missing_parts(db, state, target), 5)
    shifted = applications.against_rollback(db, targets, session.playbook.cutover.quiet, to)
    finding.enforce(finding.judged(shifted, session.playbook), 5)
    if to < 2 and not state.new_is_master:
        finding.enforce(publications.against_rollback(db, targets), 1)
    if to < 2:
        orphans.refuse(db, state, targets, readers_too=to == 0)
        broken = orphans.routines_that_would_fail(db, state, targets, readers_too=to == 0)
        finding.enforce(finding.judged(broken, session.playbook), 1)
    state_store.create(db)
    if state.new_is_master:
        modes.of(state).observe_copies(db, state)
