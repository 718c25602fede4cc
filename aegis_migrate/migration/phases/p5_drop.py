"""Phase 5: the new column is proved complete, and the legacy column goes.

The last changes are in migration/dropping.py. Trigger mode takes `without_waiting`. Application
mode takes `handover`, waits for the application, and then takes `after_handover`.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

from aegis_migrate.locking import locks
from aegis_migrate.migration import (
    detached,
    gates,
    indexing,
    modes,
    proof,
    rebuild,
    verification,
    watching,
)
from aegis_migrate.migration.dropping import Drop
from aegis_migrate.migration.parts import parts, together
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Change, Step, Stops, Task, for_each
from aegis_migrate.schema import columns, constraints, guard, reader
from aegis_migrate.schema.position import Event
from aegis_migrate.schema.state import Activity, State
from aegis_migrate.schema.target import Target

log = logging.getLogger(__name__)


def forward(session: Session, state: State) -> list[Step]:
    if state.new_is_master:  # a drop or a rebuild was cut short, and the proof already stood
        return _finish(session, state, _not_handed_over(state))
    targets, proving = state.targets, replace(state, activity=Activity.DROP)

    def add_proof(target: Target) -> list[str]:
        facts = columns.legacy_facts(session.db, session.state, target)
        not_null = bool(facts and facts.not_null)
        return constraints.add_proof(target, target.new_sql, target.legacy_sql, not_null)

    return [
        Task(
            "Checking the gates, and that every row is converted and verified.",
            lambda: _check_soak(session),
            locks.OF_READING_JOB,
        ),
        proof.outlast_snapshots(session),
        Change(
            "drop begun",
            "Adding the CHECK that proves the new column complete.",
            proving,
            parts(targets, add_proof, constraints.add_format_check),
            midway=proving,
        ),
        proof.validation(
            session,
            {target: [target.proof_check, target.format_check] for target in targets},
            "Run `aegis-migrate backfill` and `aegis-migrate verify`, then drop again.",
        ),
        *_finish(session, proving, targets),
    ]


def _not_handed_over(state: State) -> list[Target]:
    """The targets whose legacy column is still the master, though the drop has begun to end."""
    step = state.unfinished
    if not step or state.activity is not Activity.HANDOVER or state.writes == "aegis":
        return []
    return [target for target in state.targets if target.slug in step.next_parts]


def _check_soak(session: Session) -> None:
    db, state, mode = session.db, session.state, modes.of(session.state)
    soak = watching.soak_gates(db, state, session.playbook)
    mode.observe_reads(session)
    session.overrides.enforce(*soak, gates.unique(db, state))
    session.overrides.enforce(gates.converted(db, state))
    verification.require_clean(session)
    log.warning("Not checked: %s.", mode.unseen_reads)


def _finish(session: Session, state: State, to_hand_over: Sequence[Target]) -> list[Step]:
    def verify_new_partitions() -> None:
        verification.cover_partitions(session, to_hand_over)

    return [
        Task("Looking for new partitions.", verify_new_partitions, locks.OF_READING_JOB),
        *modes.of(state).drop_steps(session, Drop(session, state, to_hand_over)),
        *([detached.restore_names(session, state.targets)] if state.renamed else []),
        detached.warn_after_drop(session, state.targets),
    ]


def rehearsal(session: Session, state: State) -> list[Step]:
    """The trigger knows its columns by position, so it goes on keeping the renamed one in step."""
    after = state.with_names(renamed=True)
    rename = together(columns.hide_name, reader.installer(after, session.extension_schema))
    return [
        Task(
            "Checking that nothing writes the legacy column.",
            lambda: session.overrides.enforce(
                gates.quiet(session.db, state, session.playbook.cutover)
            ),
        ),
        Change(
            Event.REHEARSAL,
            "Renaming the legacy columns, so that a forgotten reader shows itself.",
            after,
            parts(after.targets, rename),
            stops=Stops.WORKERS,
        ),
    ]


def backward(session: Session, state: State) -> list[Step]:
    after = replace(state, phase=4, activity=None).with_names(renamed=False)
    if not columns.existing(session.db, state):  # every table is gone, and drift was overridden
        return [
            Change(Event.ROLLBACK_DROP, "No table is left to rebuild.", after, is_rollback=True)
        ]
    return _rebuild(session, state) if state.new_is_master else _call_off(session, state, after)


def _call_off(session: Session, state: State, after: State) -> list[Step]:
    """Before any legacy column is gone, only the CHECKs and a rehearsal's names are undone."""
    was_rehearsed = state.renamed or state.unfinished is not None
    builders = [constraints.remove_proof, constraints.remove_format_check]
    rename = together(columns.restore_name, reader.installer(after, session.extension_schema))
    return [
        Change(
            Event.ROLLBACK_DROP,
            "Calling the drop off.",
            after,
            parts(after.targets, *builders, *([rename] if was_rehearsed else [])),
            for_each(after.targets, guard.remove_the_rest),
            stops=Stops.WORKERS if was_rehearsed else Stops.NOTHING,
            is_rollback=True,
        ),
        *([detached.restore_names(session, after.targets)] if was_rehearsed else []),
    ]


def _rebuild(session: Session, state: State) -> list[Step]:
    filling, mode = rebuild.while_filling(state), modes.of(state)
    not_null = rebuild.not_null(session, state)
    has_begun = state.activity is Activity.REBUILD and not state.is_cut_short_in(
        Event.DROP, Event.HANDOVER, Event.REBUILD
    )
    adding: list[Step] = []
    if not has_begun:
        adding.append(rebuild.add_legacy_columns(session, state, filling))
        adding += rebuild.restore_domains(session, state.targets)
    first_steps, rebuilding = mode.before_rebuilding_rows(session, filling)
    return [
        rebuild.check(session),
        *adding,
        *first_steps,
        _rebuild_rows(session),
        *indexing.with_rebuild(session, replace(rebuilding, phase=4, activity=None)),
        proof.outlast_snapshots(session),
        rebuild.add_proof(session, rebuilding, not_null),
        proof.validation(
            session, rebuild.checks_to_prove(session, rebuilding), "Run the rollback again."
        ),
        rebuild.make_legacy_master(session, rebuilding, not_null),
        detached.restore_names(session, state.targets),
        Task(
            "Starting the soak anew.",
            lambda: mode.observe_reads(session, afresh=True),
        ),
    ]


def _rebuild_rows(session: Session) -> Task:
    def run() -> None:
        rebuild.fill(session)
        session.overrides.enforce(verification.verify(session, repair=True).gate)

    ways = {target.source.rebuilt_by for target in session.targets}
    return Task(f"{', and '.join(sorted(ways)).capitalize()}.", run, locks.OF_WRITING_JOB)
