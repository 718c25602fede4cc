"""Phase 5: the new column is proved complete, and the legacy column goes."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

from aegis_migrate.database import tracking, triggers
from aegis_migrate.database.quoting import ident
from aegis_migrate.database.state import Activity, State
from aegis_migrate.database.target import Target
from aegis_migrate.errors import Stale
from aegis_migrate.phases import columns, detached, gates, proof, rebuild, verification
from aegis_migrate.phases.parts import Builder, parts, together
from aegis_migrate.phases.session import Session
from aegis_migrate.phases.steps import Change, Step, Stops, Task
from aegis_migrate.preflight import finding, tables

log = logging.getLogger(__name__)


def forward(session: Session, state: State) -> list[Step]:
    if state.new_is_master:  # a drop or a rebuild was cut short: the proof already stood
        check = Task("Checking the gates.", lambda: gates.enforce(session, [gates.quiet(session)]))
        is_unused = state.by_application or state.activity is Activity.HANDOVER
        checks = [] if is_unused else [check]
        if left := rebuild.not_handed_over(state):
            checks.append(_cover_partitions(session, left))
        return [*checks, *_finish(session, state, left)]
    targets = state.targets
    proving = replace(state, activity=Activity.DROP)
    return [
        Task("Checking that the soak is clean.", lambda: _check_soak(session)),
        proof.outlast_snapshots(session),
        Change(
            "drop begun",
            "Adding the CHECK that proves the new column complete.",
            proving,
            parts(targets, partial(_add_proof, session), _add_format_check),
            midway=proving,
            starts_over=True,
        ),
        proof.validation(
            session,
            {target: [target.proof_check, target.format_check] for target in targets},
            "Run `aegis-migrate backfill` and `aegis-migrate verify`, then drop again.",
        ),
        _cover_partitions(session, targets),
        *_finish(session, proving, targets),
    ]


def backward(session: Session, state: State) -> list[Step]:
    if not columns.existing(session, state):  # every table is gone, and drift was overridden
        gone = replace(state, phase=4, activity=None).with_names(renamed=False)
        return [Change("rollback drop", "No table is left to rebuild.", gone, is_rollback=True)]
    if state.new_is_master:
        return rebuild.steps(session, state)
    after = replace(state, activity=None).with_names(renamed=False)
    was_rehearsed = state.renamed or state.unfinished is not None
    renaming = [together(_restore_name, columns.reader_of(session, after))] * was_rehearsed
    return [
        Change(
            "rollback drop",
            "Calling the drop off.",
            after,
            parts(after.targets, proof.remove, _remove_format_check, *renaming),
            stops=Stops.WORKERS if was_rehearsed else Stops.NOTHING,
            is_rollback=True,
            starts_over=not was_rehearsed,
        ),
        *([detached.restore_names(session, after.targets)] if was_rehearsed else []),
    ]


def rehearsal(session: Session, state: State) -> list[Step]:
    """The trigger knows its columns by position, so it goes on keeping the renamed one in step."""
    after = state.with_names(renamed=True)
    return [
        Task(
            "Checking that nothing writes the legacy column.",
            lambda: gates.enforce(session, [gates.quiet(session)]),
        ),
        Change(
            "drop rehearsed",
            "Renaming the legacy columns, so that a forgotten reader shows itself.",
            after,
            parts(after.targets, together(_hide_name, columns.reader_of(session, after))),
            stops=Stops.WORKERS,
        ),
    ]


def withdrawal(state: State) -> list[Step]:
    """Takes the proof's CHECK off after a failure, since it would fail updates of unfilled rows."""
    after, removals = state, [proof.remove]
    if state.activity is Activity.DROP:
        after, removals = replace(state, activity=None), [proof.remove, _remove_format_check]
    return [
        Change(
            "proof withdrawn",
            "Removing the proof's CHECK.",
            after,
            parts(state.targets, *removals),
            starts_over=True,
        )
    ]


def _check_soak(session: Session) -> None:
    soak = gates.of_soak(session)
    gates.observe_readers(session)
    gates.enforce(session, soak)
    gates.enforce(session, [gates.converted(session)])
    verification.require_clean(session)
    log.warning("Not checked: %s.", gates.blind_spots(session))


def _cover_partitions(session: Session, targets: Sequence[Target]) -> Task:
    return Task(
        "Looking for new partitions.",
        lambda: verification.cover_partitions(session.narrowed_to(targets)),
    )


def _finish(session: Session, state: State, proved: Sequence[Target]) -> list[Step]:
    """`proved` are the targets whose legacy column is still the master."""
    targets = state.targets
    done = replace(state, phase=5, activity=None, writes="aegis").with_names(renamed=False)
    facts = {target: found for target in proved if (found := session.legacy_facts(target))}
    notes: dict[str, object] = {"dropped": {t.slug: asdict(each) for t, each in facts.items()}}
    if state.new_is_master:  # they were saved by the first transaction
        notes = {}
    # From the first transaction on, some new column is the master, and only a rebuild goes back.
    midway = replace(state, activity=Activity.HANDOVER) if proved else state

    def last_look(some: Sequence[Target]) -> None:
        finding.enforce([f for target in some for f in tables.dependents(session.db, target)], 5)
        if not session.state.new_is_master:
            gates.enforce(session, [gates.quiet(session)])
            if any(session.legacy_facts(target) != each for target, each in facts.items()):
                raise Stale

    def first_look(some: Sequence[Target]) -> None:
        last_look(some)
        unverified = [target for target in some if target in proved]
        if unverified and not verification.partitions_unchanged(session.narrowed_to(unverified)):
            raise Stale

    def if_proved(*builders: Builder) -> Builder:
        return lambda target: together(*builders)(target) if target in proved else []

    move = partial(columns.move_attributes, session)
    drop = together(
        columns.reader_of(session, done),
        triggers.remove_main,
        proof.remove,
        _drop_legacy,
        tracking.mark,
    )
    summary = "Stopping dual-write, and dropping the legacy columns."
    afterwards = [detached.warn_after_drop(session, targets)]
    if state.renamed:
        afterwards.insert(0, detached.restore_names(session, targets))
    if not state.by_application:
        dropping = parts(targets, together(if_proved(move), drop))
        return [
            Change(
                "drop",
                summary,
                done,
                dropping,
                notes=notes | tracking.MARKED,
                stops=Stops.WORKERS,
                last_look=first_look,
                midway=midway,
            ),
            *afterwards,
        ]
    handed = replace(state, activity=Activity.HANDOVER, writes="aegis")
    hand_over = together(
        if_proved(move, partial(columns.allow_null_in_legacy, session)),
        proof.remove,
        partial(triggers.install_main, state=handed, extension_schema=""),
    )
    handover = Change(
        "handover",
        "Telling the application to write only the new columns.",
        handed,
        parts(targets, hand_over),
        notes=notes,
        stops=Stops.WORKERS,
        last_look=first_look,
        midway=midway,
    )
    waiting: list[Step] = [
        handover,
        proof.await_application(session, "legacy", "writes the legacy column"),
    ]
    return [
        *([] if state.unfinished and state.unfinished.event == "drop" else waiting),
        Change(
            "drop",
            summary,
            done,
            parts(targets, triggers.remove_helpers, drop),
            notes=tracking.MARKED,
            stops=Stops.WORKERS,
            last_look=last_look,
        ),
        *afterwards,
    ]


def _add_proof(session: Session, target: Target) -> list[str]:
    facts = session.legacy_facts(target)
    return proof.add(target, target.new_sql, target.legacy_sql, bool(facts and facts.not_null))


def _add_format_check(target: Target) -> list[str]:
    """This one stays: it stops an INSERT with no column list from shifting other data in here."""
    new = target.new_sql
    is_sealed = (
        f"pg_catalog.octet_length({new}) >= 37"
        f" AND pg_catalog.substr({new}, 1, 1) <= pg_catalog.decode('03', 'hex')"
    )
    check = ident(target.format_check)
    return [
        *_remove_format_check(target),
        f"ALTER TABLE {target.table.sql} ADD CONSTRAINT {check} CHECK ({is_sealed}) NOT VALID",
    ]


def _remove_format_check(target: Target) -> list[str]:
    return [
        f"ALTER TABLE {target.table.sql} DROP CONSTRAINT IF EXISTS {ident(target.format_check)}"
    ]


def _drop_legacy(target: Target) -> list[str]:
    return [f"ALTER TABLE {target.table.sql} DROP COLUMN {target.legacy_sql}"]


def _hide_name(target: Target) -> list[str]:
    old, new = ident(target.column), ident(target.rehearsal_column)
    return [f"ALTER TABLE {target.table.sql} RENAME COLUMN {old} TO {new}"]


def _restore_name(target: Target) -> list[str]:
    return columns.rename(target, target.rehearsal_column, target.column)
