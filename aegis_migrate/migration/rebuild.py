"""The steps that make the legacy columns again from AEGIS, online. Phase 5 puts them in order."""

from collections.abc import Mapping
from dataclasses import replace

from aegis_migrate.checks import drift, finding, preflight, row_copies
from aegis_migrate.database import catalog
from aegis_migrate.engine.jobs.rebuild import Rebuild
from aegis_migrate.errors import GateError
from aegis_migrate.locking import locks
from aegis_migrate.migration import filling, key_setup, verification, way_back
from aegis_migrate.migration.parts import parts, together
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Change, Stops, Task
from aegis_migrate.schema import columns, constraints, legacy_record, reader, triggers
from aegis_migrate.schema.facts import VERIFIED
from aegis_migrate.schema.position import Event
from aegis_migrate.schema.state import Activity, State
from aegis_migrate.schema.target import Target


def check(session: Session) -> Task:
    def run() -> None:
        _require_keys(session)
        if not session.state.unfinished:  # otherwise our objects differ from the state, as expected
            _require_objects(session)
        db, state = session.db, session.state
        finding.enforce(preflight.for_workers(db, session.playbook, state.targets), 5)
        way_back.check(session)
        key_setup.follow_renames(session)

    return Task("Checking that the legacy columns can be rebuilt.", run, [locks.Lock.SETUP])


def _require_keys(session: Session) -> None:
    db, keyring = session.db, session.keyring
    for target in session.state.targets:
        keyring.newest(target.key)
        if legacy_record.load(db, keyring, target) is None:
            raise GateError(
                f"The legacy secrets of {target} were forgotten, so the drop can't be rolled back.",
                "The data is whole in the new column. Only a backup of aegis.keys has them now.",
            )


def _require_objects(session: Session) -> None:
    db, state = session.db, session.state
    for target in state.targets:
        if not state.has_legacy_column and catalog.column(db, target.table, target.column):
            raise GateError(
                f"{target.table} has a column named {target.column} again.",
                "Rename that column, so that the legacy one can have its name back.",
            )
        finding.enforce(drift.missing_parts(db, state, target), 5)
    if state.has_legacy_column:
        finding.enforce(drift.findings(db, state), 5)
    else:
        finding.enforce(row_copies.against_rebuild(db, state.targets), 5)


def not_null(session: Session, state: State) -> dict[str, bool]:
    """By slug, whether the legacy column must become NOT NULL."""

    def facts(target: Target) -> catalog.ColumnFacts | None:
        if _is_partly_handed_over(state):  # NOT NULL has not reached every new column yet
            return columns.legacy_facts(session.db, session.state, target)
        return catalog.column(session.db, target.table, target.new_column)

    return {t.slug: bool((found := facts(t)) and found.not_null) for t in state.targets}


def _is_partly_handed_over(state: State) -> bool:
    return state.unfinished is not None and state.activity is Activity.HANDOVER


def add_legacy_columns(session: Session, state: State, rebuilding: State) -> Change:
    """Brings each column to the same point, wherever a `drop` that was cut short has left it."""
    db, step, schema = session.db, state.unfinished, session.extension_schema

    before_column, with_column = triggers.around_added_column(rebuilding, "legacy", schema)
    preparing, switching = [before_column], []
    if state.has_legacy_column:  # those that are still there have triggers to switch
        preparing, switching = [], triggers.installers(rebuilding, schema)

    def add_if_dropped(target: Target) -> list[str]:
        is_dropped = not state.has_legacy_column
        if step and step.event is Event.DROP:
            is_dropped = target.slug not in step.next_parts
        elif step:  # when this very step is resumed, the state says which of these parts are left
            is_dropped = step.event is Event.REBUILD
        if not is_dropped:
            return []
        return [*columns.add_legacy(db, session.state, target), *with_column(target)]

    def finish_handover(target: Target) -> list[str]:
        if not _is_partly_handed_over(state):
            return []
        return [
            *(columns.restore_name(target) if state.renamed else []),
            *columns.move_attributes_to_new(db, session.state, target),
            *columns.allow_null_in_legacy(db, session.state, target),
        ]

    return Change(
        Event.REBUILD,
        "Adding the legacy columns again, with triggers that keep them in step.",
        rebuilding,
        parts(
            rebuilding.targets,
            *preparing,
            add_if_dropped,
            together(finish_handover, reader.installer(rebuilding, schema)),
            *switching,
            constraints.remove_proof,
        ),
        stops=Stops.WORKERS,
        is_rollback=True,
    )


def encrypt_rows(session: Session) -> Task:
    def run() -> None:
        if rejected := filling.run(session, Rebuild).rows_rejected:
            raise GateError(
                f"{rejected:,} rows could not be rebuilt.",
                "`aegis-migrate rejects` lists them. Write those rows anew and run the rollback "
                "again, or give it up with `aegis-migrate drop`.",
            )
        session.overrides.enforce(verification.verify(session, repair=True).gate)

    ways = {
        "writing every row's plaintext back"
        if target.legacy.is_plain
        else "encrypting every row with pgcrypto"
        for target in session.targets
    }
    return Task(f"{', and '.join(sorted(ways)).capitalize()}.", run, locks.OF_WRITING_JOB)


def add_proof(rebuilding: State, not_null: Mapping[str, bool]) -> Change:
    return Change(
        "rebuild proof",
        "Adding the CHECK that proves the legacy column complete.",
        rebuilding,
        parts(
            rebuilding.targets,
            lambda t: constraints.add_proof(t, t.legacy_sql, t.new_sql, not_null[t.slug]),
        ),
    )


def make_legacy_master(session: Session, rebuilding: State, not_null: Mapping[str, bool]) -> Change:
    after, schema = replace(rebuilding, phase=4, activity=None), session.extension_schema
    return Change(
        Event.ROLLBACK_DROP,
        "Making the legacy columns the masters again.",
        after,
        parts(
            after.targets,
            constraints.remove_format_check,
            lambda t: columns.move_attributes_back(session.db, session.state, t, not_null[t.slug]),
            together(triggers.main(after, schema), reader.installer(after, schema)),
            constraints.remove_proof,
        ),
        facts=[VERIFIED.to(None)],
        stops=Stops.WORKERS,
        is_rollback=True,
    )
