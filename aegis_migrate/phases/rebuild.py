"""The rollback of phase 5: the legacy column is made again from AEGIS, online."""

from dataclasses import replace

from aegis_migrate.backfill.jobs import Kind
from aegis_migrate.database import catalog
from aegis_migrate.database.quoting import ident, literal
from aegis_migrate.database.state import Activity, State
from aegis_migrate.database.target import Target
from aegis_migrate.errors import GateError
from aegis_migrate.keys import legacy_record
from aegis_migrate.phases import columns, gates, p3_backfill, proof, verification
from aegis_migrate.phases.session import Session
from aegis_migrate.phases.steps import Change, Step, Stops, Task, for_each, tables_of
from aegis_migrate.preflight import checks, drift, finding


def steps(session: Session, state: State) -> list[Step]:
    targets, tables = state.targets, tables_of(state.targets)
    rebuilding = replace(state, phase=5, activity=Activity.REBUILD, writes="both")
    after = replace(rebuilding, phase=4, activity=None)
    not_null = {
        target: bool(
            (facts := catalog.column(session.db, target.table, target.new_column))
            and facts.not_null
        )
        for target in targets
    }
    found: list[Step] = [
        Task("Checking that the legacy columns can be rebuilt.", lambda: _check(session))
    ]
    if state.activity is not Activity.REBUILD:
        adding = (
            [] if state.has_legacy_column else for_each(targets, lambda t: _add_legacy(session, t))
        )
        found.append(
            Change(
                "rebuild begun",
                "Adding the legacy columns again, with triggers that keep them in step.",
                rebuilding,
                [*adding, *columns.triggers_of(session, rebuilding, targets)],
                tables,
                stops=Stops.WORKERS,
                is_rollback=True,
            )
        )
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
            for_each(targets, lambda t: proof.add(t, t.legacy_sql, t.new_sql, not_null[t])),
            tables,
        ),
        proof.validation(
            session, {target: [target.proof_check] for target in targets}, "Run the rollback again."
        ),
        Change(
            "rollback drop",
            "Making the legacy columns the masters again.",
            after,
            [
                *for_each(targets, lambda t: _move_back(session, t, not_null[t]), proof.remove),
                *columns.triggers_of(session, after, targets),
                *columns.readers_of(session, after),
            ],
            tables,
            notes={"verified": None},
            stops=Stops.WORKERS,
            is_rollback=True,
        ),
        Task("Starting the soak anew.", lambda: gates.observe_readers(session, afresh=True)),
    ]


def _check(session: Session) -> None:
    db, state, keyring = session.db, session.state, session.keyring
    for target in state.targets:
        keyring.newest(target.key)
        if legacy_record.load(keyring, target) is None:
            raise GateError(
                f"The legacy secrets of {target} were forgotten, so the drop can't be rolled back.",
                "The data is whole in the new column. Only a backup of aegis.keys has them now.",
            )
        if not state.has_legacy_column and catalog.column(db, target.table, target.column):
            raise GateError(
                f"{target.table} has a column named {target.column} again.",
                "Rename that column, so that the legacy one can have its name back.",
            )
        finding.enforce(drift.missing_parts(db, state, target), 5)
    if state.has_legacy_column:
        finding.enforce(drift.findings(db, state), 5)
    finding.enforce(checks.for_workers(db, session.playbook, state.targets), 5)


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
