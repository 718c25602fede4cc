"""The steps that make the legacy columns again from AEGIS, online. Phase 5 puts them in order.

A column is filled under its private name, so that a forgotten reader fails instead of reading NULL.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import psycopg

from aegis_migrate.checks import drift, finding, preflight, publications, row_copies, tables
from aegis_migrate.database import catalog, connection
from aegis_migrate.engine.jobs.rebuild import FirstRebuild, Rebuild
from aegis_migrate.errors import GateError
from aegis_migrate.locking import locks
from aegis_migrate.migration import filling, key_setup, way_back
from aegis_migrate.migration.parts import parts, together
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Change, Stops, Task, for_each
from aegis_migrate.schema import (
    closing,
    columns,
    constraints,
    domains,
    guard,
    legacy_record,
    reader,
    rules,
    tracking,
    triggers,
)
from aegis_migrate.schema.facts import VERIFIED
from aegis_migrate.schema.position import Event
from aegis_migrate.schema.state import Activity, State
from aegis_migrate.schema.target import Target
from aegis_migrate.wording import counted

log = logging.getLogger(__name__)


def while_filling(state: State) -> State:
    """The state in which the rows are filled.

    Columns that have their own names keep them, since the application may be writing them.
    """
    private = state.renamed or state.is_cut_short_in(Event.DROP)
    private = private or not (state.has_legacy_column or state.unfinished)
    rebuilding = replace(state, phase=5, activity=Activity.REBUILD)
    return replace(rebuilding, writes="aegis" if private else "both").with_names(renamed=private)


def with_own_names(rebuilding: State) -> State:
    return replace(rebuilding, writes="both").with_names(renamed=False)


def check(session: Session) -> Task:
    def run() -> None:
        key_setup.share_with_tenants(session)
        _require_keys(session)
        for target in session.state.targets:
            finding.enforce(drift.unusable_type(session.db, target), 5)
            finding.enforce(tables.new_default(session.db, target), 5)
        if not session.state.unfinished:  # otherwise our objects differ from the state, as expected
            _require_objects(session)
        db, state = session.db, session.state
        finding.enforce(preflight.for_workers(db, session.playbook, state.targets), 5)
        if state.activity is not Activity.REBUILD and while_filling(state).renamed:
            found = publications.private_column(db, state.targets, is_rebuild=True)
            finding.enforce(finding.judged(found, session.playbook), 5)
        way_back.check(session)
        key_setup.follow_renames(session)
        session.warn_once(
            "A rebuilt column comes last in its table. Before you deploy an older version of the "
            "application, make sure that its INSERT and COPY statements name their columns."
        )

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
        finding.enforce(drift.missing_parts(db, state, target), 5)
    _require_free_names(session, state.targets)
    if state.has_legacy_column:
        finding.enforce(drift.findings(db, state), 5)
    else:
        finding.enforce(row_copies.against_rebuild(db, state.targets), 5)


def _require_free_names(session: Session, targets: Sequence[Target]) -> None:
    db, state = session.db, session.state
    for target in () if state.unfinished else targets:
        names = [target.column] if state.renamed else []
        if not state.has_legacy_column:
            names = [target.column, target.rehearsal_column]
        for name in names:
            if catalog.column(db, target.table, name):
                raise GateError(
                    f"{target.table} has a column named {name} again.",
                    "Rename that column, so that the legacy one can have its name back.",
                )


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

    def guard_if_left(target: Target) -> list[str]:
        """A drop that was cut short has stored its rules and its record, and no more."""
        if not state.mode.uses_extension or not guard.is_recorded(db, target):
            return []
        held_to = rules.stored(db, target)
        return [*closing.remove_default(db, target), *guard.install(target, held_to, schema)]

    before_column, with_column = triggers.around_added_column(rebuilding, "legacy", schema)
    preparing, switching = [before_column], []
    if state.has_legacy_column:  # those that are still there have triggers to switch
        first, *rest = triggers.installers(rebuilding, schema)
        preparing, switching = [], [together(guard_if_left, first), *rest]

    def add_if_dropped(target: Target) -> list[str]:
        is_dropped = not state.has_legacy_column
        if step and step.event is Event.DROP:
            is_dropped = target.slug not in step.next_parts
        elif step:  # when this very step is resumed, the state says which of these parts are left
            is_dropped = step.event is Event.REBUILD
        if not is_dropped:
            return []
        return [*columns.add_legacy(db, session.state, target), *with_column(target)]

    def hide_if_left(target: Target) -> list[str]:
        return columns.hide_name(target) if state.has_legacy_column and target.renamed else []

    def mark(target: Target) -> list[str]:
        """The drop stores that its columns are marked with its first part, before they are."""
        return tracking.mark(target) if state.has_legacy_column else []

    def finish_handover(target: Target) -> list[str]:
        if not _is_partly_handed_over(state):
            return []
        return [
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
            together(hide_if_left, finish_handover, reader.installer(rebuilding, schema), mark),
            *switching,
            constraints.remove_proof,
        ),
        stops=Stops.WORKERS,
        is_rollback=True,
        midway=state.with_names(rebuilding.renamed),
    )


def restore_domains(session: Session, targets: Sequence[Target]) -> list[Task]:
    """Plan this before the columns are added, which marks their domains' constraints NOT VALID."""
    db, budget = session.db, max(1, round(session.playbook.cutover.lock_timeout * 1000))
    ways = {t: domains.way_to_add(db, t) for t in targets}
    statements = sorted({sql for t in targets for sql in domains.validations(db, t)})
    with_base_type = [t for t in targets if ways[t] is domains.Way.AS_BASE_TYPE]

    def run() -> None:
        for target in with_base_type:
            log.warning(
                "%s comes back with the base type of %s, and a CHECK that casts to that domain. "
                "The domain itself needs a role that owns it, and no NOT NULL or DEFAULT.",
                *(target, target.column_type),
            )
        for statement in statements:
            try:
                with db.transaction(statement_timeout=str(budget)):
                    db.execute(statement)
            except psycopg.Error as error:
                if connection.is_lost(error):
                    raise
                log.warning(
                    "A domain's constraint checks every write, but stays marked NOT VALID (%s). "
                    "This removes the mark, and blocks writes for one scan: %s;",
                    *(error.diag.message_primary, statement),
                )

    task = Task("Looking at the domains' constraints.", run, [locks.Lock.DOMAIN], statements)
    return [task] if statements or with_base_type else []


def encrypt_most_rows(session: Session) -> Task:
    """In application mode, where each write leaves its row to do until the names are back."""
    summary = "Filling the columns under their private names."
    return Task(summary, partial(fill, session, FirstRebuild), locks.OF_WRITING_JOB)


def restore_names(session: Session, rebuilding: State) -> Change:
    """In application mode. The application can write a legacy column only by its own name."""
    after = with_own_names(rebuilding)
    return Change(
        Event.REBUILD_NAMED,
        "Giving the legacy columns their names, and telling the application to write both.",
        after,
        parts(
            after.targets,
            together(columns.restore_name, *triggers.installers(after, session.extension_schema)),
        ),
        stops=Stops.WORKERS,
        is_rollback=True,
        recheck=partial(_require_free_names, session),
    )


def fill(session: Session, job: type[Rebuild] = Rebuild) -> None:
    if rejected := filling.run(session, job).rows_rejected:
        raise GateError(
            f"{counted(rejected, 'row')} could not be rebuilt.",
            "`aegis-migrate rejects` lists them. Write those rows anew and run the rollback "
            "again, or give it up with `aegis-migrate drop`.",
        )


def add_proof(session: Session, rebuilding: State, not_null: Mapping[str, bool]) -> Change:
    return Change(
        "rebuild proof",
        "Adding the CHECK that proves the legacy column complete, and its own CHECKs.",
        rebuilding,
        parts(
            rebuilding.targets,
            lambda t: constraints.add_proof(t, t.legacy_sql, t.new_sql, not_null[t.slug]),
            partial(_restore_checks, session),
        ),
    )


def _restore_checks(session: Session, target: Target) -> list[str]:
    """They know the column by its own name, so it has that for an instant that no session sees."""
    db, held_to = session.db, rules.stored(session.db, target)
    if held_to is None:
        return []
    found = [rules.of_column(db, target.table, n) for n in (target.column, target.rehearsal_column)]
    restored = {check.name for each in found if each for check in each.checks}
    adding = [
        statement
        for check in held_to.checks
        if check.name not in restored
        for statement in check.add_sql(target.table)
    ]
    if adding and target.renamed:
        return [*columns.restore_name(target), *adding, *columns.hide_name(target)]
    return adding


def checks_to_prove(session: Session, rebuilding: State) -> dict[Target, list[str]]:
    held_to = {target: rules.stored(session.db, target) for target in rebuilding.targets}
    return {
        target: [target.proof_check, *(check.name for check in (each.valid_checks if each else ()))]
        for target, each in held_to.items()
    }


def make_legacy_master(session: Session, rebuilding: State, not_null: Mapping[str, bool]) -> Change:
    after = replace(with_own_names(rebuilding), phase=4, activity=None)
    schema = session.extension_schema

    def restore(target: Target) -> list[str]:
        """The name comes first, since PostgreSQL names a NOT NULL constraint after its column."""
        return [
            *(columns.restore_name(target) if rebuilding.renamed else []),
            *columns.move_attributes_back(session.db, session.state, target, not_null[target.slug]),
        ]

    def unguard(target: Target) -> list[str]:
        held_to = rules.stored(session.db, target)
        default = (
            closing.restore_default(target, held_to.default)
            if held_to and held_to.default
            else closing.remove_default(session.db, target)
        )
        return [*guard.remove_trigger(target), *default] if after.mode.uses_extension else []

    return Change(
        Event.ROLLBACK_DROP,
        "Making the legacy columns the masters again, under their own names.",
        after,
        parts(
            after.targets,
            constraints.remove_format_check,
            restore,
            together(unguard, triggers.main(after, schema), reader.installer(after, schema)),
            constraints.remove_proof,
        ),
        for_each(after.targets, guard.remove_the_rest),
        facts=[VERIFIED.to(None)],
        stops=Stops.WORKERS,
        is_rollback=True,
        recheck=partial(_require_free_names, session),
    )
