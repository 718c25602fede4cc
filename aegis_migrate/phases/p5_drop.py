"""Phase 5: the new column is proved complete, and the legacy column goes."""

import logging
from dataclasses import asdict, replace

from aegis_migrate.database import triggers
from aegis_migrate.database.catalog import ColumnFacts
from aegis_migrate.database.quoting import ident, literal
from aegis_migrate.database.state import Activity, State
from aegis_migrate.database.target import Target
from aegis_migrate.errors import Stale
from aegis_migrate.phases import columns, gates, proof, rebuild, verification
from aegis_migrate.phases.session import Session
from aegis_migrate.phases.steps import Change, Step, Stops, Task, for_each, tables_of
from aegis_migrate.preflight import finding, tables

log = logging.getLogger(__name__)


def forward(session: Session, state: State) -> list[Step]:
    if state.new_is_master:  # a handover or a rebuild was cut short: the proof already stood
        check = Task("Checking the gates.", lambda: gates.enforce(session, [gates.quiet(session)]))
        is_unused = state.by_application or state.activity is Activity.HANDOVER
        return [*([] if is_unused else [check]), *_finish(session, state, {})]
    targets = state.targets
    facts = {target: found for target in targets if (found := session.legacy_facts(target))}
    proving = replace(state, activity=Activity.DROP)
    return [
        Task("Checking that the soak is clean.", lambda: _check_soak(session)),
        proof.outlast_snapshots(session),
        Change(
            "drop begun",
            "Adding the CHECK that proves the new column complete.",
            proving,
            for_each(facts, lambda target: _add_checks(target, facts[target])),
            tables_of(targets),
        ),
        proof.validation(
            session,
            {target: [target.proof_check, target.format_check] for target in targets},
            "Run `aegis-migrate backfill` and `aegis-migrate verify`, then drop again.",
        ),
        Task("Looking for new partitions.", lambda: verification.cover_partitions(session)),
        *_finish(session, proving, facts),
    ]


def backward(session: Session, state: State) -> list[Step]:
    if not columns.existing(session, state):  # every table is gone, and drift was overridden
        gone = _with_names(replace(state, phase=4, activity=None), renamed=False)
        return [Change("rollback drop", "No table is left to rebuild.", gone, is_rollback=True)]
    if state.new_is_master:
        return rebuild.steps(session, state)
    after = _with_names(replace(state, activity=None), renamed=False)
    statements = for_each(state.targets, _remove_checks)
    if state.renamed:
        statements += [*_rename(state, after), *columns.readers_of(session, after)]
    return [
        Change(
            "rollback drop",
            "Calling the drop off.",
            after,
            statements,
            tables_of(state.targets),
            stops=Stops.WORKERS if state.renamed else Stops.NOTHING,
            is_rollback=True,
        )
    ]


def rehearsal(session: Session, state: State) -> list[Step]:
    """The trigger knows its columns by position, so it goes on keeping the renamed one in step."""
    after = _with_names(state, renamed=True)
    return [
        Task(
            "Checking that nothing writes the legacy column.",
            lambda: gates.enforce(session, [gates.quiet(session)]),
        ),
        Change(
            "drop rehearsed",
            "Renaming the legacy columns, so that a forgotten reader shows itself.",
            after,
            [*_rename(state, after), *columns.readers_of(session, after)],
            tables_of(state.targets),
            stops=Stops.WORKERS,
        ),
    ]


def withdrawal(state: State) -> list[Step]:
    """Takes the proof's CHECK off after a failure, since it would fail updates of unfilled rows."""
    if state.activity is Activity.DROP:
        after, statements = replace(state, activity=None), for_each(state.targets, _remove_checks)
    else:
        after, statements = state, for_each(state.targets, proof.remove)
    return [
        Change(
            "proof withdrawn",
            "Removing the proof's CHECK.",
            after,
            statements,
            tables_of(state.targets),
        )
    ]


def _check_soak(session: Session) -> None:
    soak = gates.of_soak(session)
    gates.observe_readers(session)
    gates.enforce(session, soak)
    gates.enforce(session, [gates.converted(session)])
    verification.require_clean(session)
    log.warning("Not checked: %s.", gates.blind_spots(session))


def _finish(session: Session, state: State, facts: dict[Target, ColumnFacts]) -> list[Step]:
    targets = state.targets
    done = _with_names(replace(state, phase=5, activity=None, writes="aegis"), renamed=False)
    moves = for_each(facts, lambda target: _move_attributes(session, target, facts[target]))
    notes = (
        {"dropped": {target.slug: asdict(each) for target, each in facts.items()}} if facts else {}
    )

    def last_look() -> None:
        finding.enforce([f for target in targets for f in tables.dependents(session.db, target)], 5)
        if session.state.new_is_master:
            return
        gates.enforce(session, [gates.quiet(session)])
        is_altered = any(session.legacy_facts(target) != each for target, each in facts.items())
        if is_altered or not verification.partitions_unchanged(session):
            raise Stale

    steps: list[Step] = []
    if state.by_application:
        handed = replace(state, activity=Activity.HANDOVER, writes="aegis")
        statements = [
            *moves,
            *for_each(targets, proof.remove),
            *columns.triggers_of(session, handed, targets),
        ]
        summary = "Telling the application to write only the new columns."
        steps = [
            Change(
                "handover",
                summary,
                handed,
                statements,
                tables_of(targets),
                notes,
                Stops.WORKERS,
                last_look=last_look,
            ),
            proof.await_application(session, "legacy", "writes the legacy column"),
        ]
        moves, notes = [], {}
    statements = [
        *moves,
        *columns.readers_of(session, done),
        *for_each(targets, triggers.remove, proof.remove, _drop_legacy),
    ]
    summary = "Stopping dual-write, and dropping the legacy columns."
    return [
        *steps,
        Change(
            "drop",
            summary,
            done,
            statements,
            tables_of(targets),
            notes,
            Stops.WORKERS,
            last_look=last_look,
        ),
    ]


def _add_checks(target: Target, facts: ColumnFacts) -> list[str]:
    new = target.new_sql
    # This one stays: it stops an INSERT with no column list from shifting other data in here.
    is_sealed = (
        f"pg_catalog.octet_length({new}) >= 37"
        f" AND pg_catalog.substr({new}, 1, 1) <= pg_catalog.decode('03', 'hex')"
    )
    check = ident(target.format_check)
    return [
        *proof.add(target, new, target.legacy_sql, facts.not_null),
        f"ALTER TABLE {target.table.sql} DROP CONSTRAINT IF EXISTS {check}",
        f"ALTER TABLE {target.table.sql} ADD CONSTRAINT {check} CHECK ({is_sealed}) NOT VALID",
    ]


def _remove_checks(target: Target) -> list[str]:
    drop_format = f"DROP CONSTRAINT IF EXISTS {ident(target.format_check)}"
    return [*proof.remove(target), f"ALTER TABLE {target.table.sql} {drop_format}"]


def _move_attributes(session: Session, target: Target, facts: ColumnFacts) -> list[str]:
    table, new = target.table.sql, target.new_sql
    statements = columns.copy_grants(session, target, new)
    if facts.not_null:
        statements.append(f"ALTER TABLE {table} ALTER COLUMN {new} SET NOT NULL")
        statements.append(f"ALTER TABLE {table} ALTER COLUMN {target.legacy_sql} DROP NOT NULL")
    if facts.comment:
        statements.append(f"COMMENT ON COLUMN {table}.{new} IS {literal(facts.comment)}")
    return statements


def _drop_legacy(target: Target) -> list[str]:
    return [f"ALTER TABLE {target.table.sql} DROP COLUMN {target.legacy_sql}"]


def _with_names(state: State, renamed: bool) -> State:
    targets = tuple(replace(target, renamed=renamed) for target in state.targets)
    return replace(state, renamed=renamed, targets=targets)


def _rename(before: State, after: State) -> list[str]:
    return [
        f"ALTER TABLE {old.table.sql} RENAME COLUMN {old.legacy_sql} TO {new.legacy_sql}"
        for old, new in zip(before.targets, after.targets, strict=True)
    ]
