"""The rollback of phase 5: the legacy column is made again from AEGIS, online."""

from dataclasses import replace
from functools import partial

from aegis_migrate.backfill.jobs import Kind
from aegis_migrate.database import catalog, tracking, triggers
from aegis_migrate.database.quoting import ident, literal
from aegis_migrate.database.state import Activity, State
from aegis_migrate.database.target import Target
from aegis_migrate.errors import GateError
from aegis_migrate.keys import legacy_record
from aegis_migrate.phases import columns, gates, key_setup, p3_backfill, proof, verification
from aegis_migrate.phases.parts import parts, together
from aegis_migrate.phases.session import Session
from aegis_migrate.phases.steps import Change, Step, Stops, Task
from aegis_migrate.preflight import checks, drift, finding, row_copies


def steps(session: Session, state: State) -> list[Step]:
    rebuilding = replace(state, phase=5, activity=Activity.REBUILD, writes="both")
    rebuilding = rebuilding.with_names(renamed=False)
    targets, after = rebuilding.targets, replace(rebuilding, phase=4, activity=None)
    not_null = {target: _is_not_null(session, state, target) for target in targets}
    schema = session.extension_schema
    found: list[Step] = [
        Task("Checking that the legacy columns can be rebuilt.", lambda: _check(session))
    ]
    if state.activity is not Activity.REBUILD or _is_cut_short(state):
        found.append(_begin(session, state, rebuilding))
    if state.by_application:
        found.append(proof.await_application(session, "new", "writes the new column alone"))
    return [
        *found,
        Task("Encrypting every row with pgcrypto.", lambda: _fill(session)),
        proof.outlast_snapshots(session),
        Change(
            "rebuild proof",
            "Adding the CHECK that proves the legacy column complete.",
            rebuilding,
            parts(targets, lambda t: proof.add(t, t.legacy_sql, t.new_sql, not_null[t])),
            starts_over=True,
        ),
        proof.validation(
            session, {target: [target.proof_check] for target in targets}, "Run the rollback again."
        ),
        Change(
            "rollback drop",
            "Making the legacy columns the masters again.",
            after,
            parts(
                targets,
                lambda target: _move_back(session, target, not_null[target]),
                together(
                    proof.remove,
                    tracking.unmark,
                    partial(triggers.install_main, state=after, extension_schema=schema),
                    columns.reader_of(session, after),
                ),
            ),
            notes={"verified": None},
            stops=Stops.WORKERS,
            is_rollback=True,
        ),
        Task("Starting the soak anew.", lambda: gates.observe_readers(session, afresh=True)),
    ]


def not_handed_over(state: State) -> list[Target]:
    """The targets that a `drop`, which was cut short, has left exactly as they were."""
    step, first = state.unfinished, "handover" if state.by_application else "drop"
    if not step or step.event != first or state.activity is not Activity.HANDOVER:
        return []
    return [target for target in state.targets if step.is_left(target, 0)]


def _is_cut_short(state: State) -> bool:
    return state.unfinished is not None and state.unfinished.event != "rollback drop"


def _is_not_null(session: Session, state: State, target: Target) -> bool:
    """A `drop` that was cut short has not moved NOT NULL to every new column yet."""
    facts = catalog.column(session.db, target.table, target.new_column)
    if state.unfinished and state.activity is Activity.HANDOVER:
        facts = session.legacy_facts(target)
    return bool(facts and facts.not_null)


def _begin(session: Session, state: State, rebuilding: State) -> Change:
    """Brings each column to the same point, wherever a `drop` that was cut short has left it."""
    step = state.unfinished

    def add_if_dropped(target: Target) -> list[str]:
        if step and step.event == "drop":
            is_dropped = target.slug not in step.left
        else:  # when this step is resumed, the state says which of these parts are left
            is_dropped = step.event == "rebuild begun" if step else not state.has_legacy_column
        return _add_legacy(session, target) if is_dropped else []

    def catch_up(target: Target) -> list[str]:
        if not step or state.activity is not Activity.HANDOVER:
            return []
        return [
            *(columns.rename(target, target.rehearsal_column, target.column) * state.renamed),
            *columns.move_attributes(session, target),
            *columns.allow_null_in_legacy(session, target),
        ]

    return Change(
        "rebuild begun",
        "Adding the legacy columns again, with triggers that keep them in step.",
        rebuilding,
        parts(
            rebuilding.targets,
            add_if_dropped,
            together(catch_up, columns.reader_of(session, rebuilding)),
            *triggers.installers(rebuilding, session.extension_schema),
            proof.remove,
        ),
        stops=Stops.WORKERS,
        is_rollback=True,
    )


def _check(session: Session) -> None:
    db, state, keyring = session.db, session.state, session.keyring
    for target in state.targets:
        keyring.newest(target.key)
        if legacy_record.load(keyring, target) is None:
            raise GateError(
                f"The legacy secrets of {target} were forgotten, so the drop can't be rolled back.",
                "The data is whole in the new column. Only a backup of aegis.keys has them now.",
            )
        if state.unfinished:
            continue  # the columns differ from the state, as expected
        if not state.has_legacy_column and catalog.column(db, target.table, target.column):
            raise GateError(
                f"{target.table} has a column named {target.column} again.",
                "Rename that column, so that the legacy one can have its name back.",
            )
        finding.enforce(drift.missing_parts(db, state, target), 5)
    if state.has_legacy_column and not state.unfinished:
        finding.enforce(drift.findings(db, state), 5)
    finding.enforce(checks.for_workers(db, session.playbook, state.targets), 5)
    if not state.has_legacy_column and not state.unfinished:
        finding.enforce(row_copies.against_rebuild(db, state.targets), 5)
    key_setup.follow_renames(session)


def _fill(session: Session) -> None:
    if rejected := p3_backfill.fill(session, Kind.REBUILD).rows_rejected:
        raise GateError(
            f"{rejected:,} rows could not be rebuilt.",
            "`aegis-migrate rejects` lists them. Write those rows anew and run the rollback again, "
            "or give it up with `aegis-migrate drop`.",
        )
    report = verification.verify(session, repair=True)
    gates.enforce(session, [report.gate])


def _add_legacy(session: Session, target: Target) -> list[str]:
    facts, table, legacy = session.legacy_facts(target), target.table.sql, target.legacy_sql
    definition = facts.type if facts else target.column_type
    if facts and facts.collation:
        definition += f" COLLATE {facts.collation}"
    statements = [f"ALTER TABLE {table} ADD COLUMN {legacy} {definition}"]
    if facts and facts.storage:
        statements.append(f"ALTER TABLE {table} ALTER COLUMN {legacy} SET STORAGE {facts.storage}")
    return statements + columns.copy_grants(session, target, legacy)


def _move_back(session: Session, target: Target, not_null: bool) -> list[str]:
    facts, table = session.legacy_facts(target), target.table.sql
    statements = [f"ALTER TABLE {table} DROP CONSTRAINT IF EXISTS {ident(target.format_check)}"]
    if not_null:
        statements.append(f"ALTER TABLE {table} ALTER COLUMN {target.legacy_sql} SET NOT NULL")
        statements.append(f"ALTER TABLE {table} ALTER COLUMN {target.new_sql} DROP NOT NULL")
    if facts and facts.comment:
        statements.append(
            f"COMMENT ON COLUMN {table}.{target.legacy_sql} IS {literal(facts.comment)}"
        )
        statements.append(f"COMMENT ON COLUMN {table}.{target.new_sql} IS NULL")
    return statements
