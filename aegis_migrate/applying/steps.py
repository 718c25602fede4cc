"""The steps of `apply`. Each can be repeated, so a command that was killed is simply run again.

1. Each column is given what will hold while its values move: `Difference.meanwhile`.
2. The keys get their new versions, and the workers move the values.
3. The indexes are built beside those that they replace.
4. A CHECK proves that every value is as it should be, and the searches begin to rely on that.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from aegis_migrate.applying import joining, values
from aegis_migrate.applying.differences import Difference, Differences
from aegis_migrate.checks import guards
from aegis_migrate.database.quoting import Relation
from aegis_migrate.errors import Stale
from aegis_migrate.locking import advisory, locks
from aegis_migrate.locking.locks import Lock
from aegis_migrate.migration import guarding, indexing, modes, proof, verification
from aegis_migrate.migration.parts import Part, parts, table_groups
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Change, Step, Task
from aegis_migrate.schema import (
    columns,
    constraints,
    guard,
    lookup_indexes,
    matcher,
    reader,
    state_store,
    tracking,
)
from aegis_migrate.schema.facts import HAS_MARKERS, OBJECTS_VERSION, UNCHECKED
from aegis_migrate.schema.modes import mode_of
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target


def of(session: Session, found: Differences) -> Iterator[Step]:
    """Each is planned when its turn comes, since it may depend on what the others have done."""
    differences, state = found.columns, replace(session.state, mode=mode_of(session.playbook))
    if not differences:
        return
    if any(each.wanted.source.has_column for each in differences) or not session.columns:
        state = replace(state, phase=5, reads="aegis", writes="aegis")
        state = state if session.state.has_begun else replace(state, targets=())
    db, versions = session.db, dict[str, int]()
    touched = [each for each in differences if each.meanwhile != each.stored or each.is_damaged]
    unguarded = [each for each in touched if _lacks_guard(session, state, each)]
    marked = {each.wanted.slug for each in unguarded if tracking.has_column(db, each.wanted)}
    marked |= set(state.fact(UNCHECKED))
    rules = {each.meanwhile: joining.rules_of(session, each) for each in touched}

    yield _set_up(session, state, touched)
    if state.mode.uses_extension and unguarded:
        yield guarding.prepare(
            session, {each.meanwhile: rules[each.meanwhile] for each in unguarded}
        )
    for group in _by_table_group(session, touched):
        state = state.with_columns(each.meanwhile for each in group)
        to_guard = {each.meanwhile: rules[each.meanwhile] for each in group if each in unguarded}
        begin = _begin(session, state, group, to_guard)
        yield replace(begin, facts=[*begin.facts, UNCHECKED.to(sorted(marked))])

    def move(key: str, of_key: Sequence[Difference]) -> None:
        versions[key] = values.move(session, of_key)

    moving = [each for each in differences if each.moves_values]
    for key in dict.fromkeys(each.wanted.key for each in moving):
        work = partial(move, key, [each for each in moving if each.wanted.key == key])
        summary = f"Bringing the values to the newest version of {key}, in short batches."
        yield Task(summary, work, locks.OF_WRITING_JOB)
    for each in differences:
        if each.wanted.lookup and not lookup_indexes.find_equal(db, each.wanted):
            yield _build(session, each.wanted)
    yield from _prove(session, state, differences)
    yield _end(session, state, differences, versions)
    if unchecked := [each.wanted for each in differences if each.wanted.slug in marked]:
        summary = "Holding the stored values to the columns' rules."
        yield Task(summary, partial(_check_values, session, unchecked), locks.OF_READING_JOB)


def _check_values(session: Session, targets: Sequence[Target]) -> None:
    session.overrides.enforce(verification.of_finished(session, targets).gate)
    state_store.remember(session.db, session.state, UNCHECKED.to([]))


def _lacks_guard(session: Session, state: State, difference: Difference) -> bool:
    if not state.mode.uses_extension:
        return False
    return not difference.stored or any(guards.missing(session.db, difference.stored))


def _set_up(session: Session, state: State, touched: Sequence[Difference]) -> Task:
    db = session.db
    statements = modes.of(state).setup_sql(db)

    def set_up() -> None:
        with db.transaction():
            db.execute(advisory.SCHEMA)
            state_store.create(db)
            for statement in statements:
                db.execute(statement)
        joining.store_keys(session, touched)

    return Task("Storing the wrapped keys that are missing.", set_up, [Lock.SETUP], statements)


def _by_table_group(session: Session, some: Sequence[Difference]) -> list[list[Difference]]:
    """Each group commits with the state, so the state never lists a column that is not there."""
    first = table_groups(session.db, {each.wanted.table for each in some})
    groups: dict[Relation, list[Difference]] = {}
    for each in some:
        groups.setdefault(first[each.wanted.table], []).append(each)
    return list(groups.values())


def _begin(
    session: Session, after: State, group: Sequence[Difference], to_guard: guarding.Plan
) -> Change:
    schema = session.extension_schema

    def statements(difference: Difference) -> Iterator[str]:
        stored, column = difference.stored, difference.meanwhile
        if stored is None:
            yield from joining.add_column(session, difference)
            yield from (*tracking.remove_copied_markers(session.db, column), *tracking.mark(column))
        elif not column.lookup:
            yield from lookup_indexes.remove(stored) if stored.lookup else ()
            yield from matcher.remove(stored) if not column.matcher else ()
        if column.pending and not column.lookup:
            yield from constraints.add_format_check(column)
        yield from (*reader.install_final(column, schema), *reader.publish(column))
        if column in to_guard:
            yield from guard.install(column, to_guard[column], schema)

    new = [each.wanted for each in group if not each.stored]
    fresh = (HAS_MARKERS.to(True), OBJECTS_VERSION.to(state_store.VERSION))
    is_first = after.has_begun and not session.state.has_begun
    return Change(
        "apply begun",
        f"Preparing {', '.join(str(each.wanted) for each in group)}.",
        after,
        [Part(each.meanwhile, 0, list(statements(each))) for each in group],
        columns.share_digests(session.db, new),
        facts=[*joining.facts_of_peers(session.state, group), *(fresh if is_first else ())],
    )


def _build(session: Session, target: Target) -> Task:
    index = lookup_indexes.next_of_tags(target)
    return Task(
        f"Building the lookup index of {target}, concurrently.",
        partial(indexing.build_next, session, target),
        locks.OF_INDEXING,
        [index.create_sql(target.table, concurrently=True)],
    )


def _prove(session: Session, state: State, differences: Sequence[Difference]) -> Iterator[Step]:
    targets = [each.wanted for each in differences if each.changes_tags]
    if not targets:
        return
    summary = "Adding the CHECK on the values' format."
    yield Change("apply proving", summary, state, parts(targets, constraints.add_format_check))
    remedy = "Write the rows anew that it refuses, and run `aegis-migrate apply` again."
    yield proof.validation(session, {target: [target.format_check] for target in targets}, remedy)
    if any(each.gains_lookup and each.stored for each in differences):
        yield proof.outlast_snapshots(session)


def _end(
    session: Session, state: State, differences: Sequence[Difference], versions: dict[str, int]
) -> Change:
    db, schema = session.db, session.extension_schema
    targets = [each.wanted for each in differences]

    def index(target: Target) -> list[str]:
        names, ours = lookup_indexes.names(db, target), lookup_indexes.of_tags(target).name
        if not target.lookup:
            return lookup_indexes.remove(target) if names else []
        present = lookup_indexes.find_equal(db, target) or lookup_indexes.next_of_tags(target).name
        is_in_place = present == ours and not any(map(lookup_indexes.is_next, names))
        return [] if is_in_place else lookup_indexes.put_in_place(db, target, present)

    def recheck(_: Sequence[Target]) -> None:
        keyring = session.keyring
        if any(keyring.newest_row(key).id != version for key, version in versions.items()):
            raise Stale

    functions = [each for target in targets for each in reader.install_final(target, schema)]
    return Change(
        "apply",
        "Putting the indexes and the matchers to use.",
        state.with_columns(targets),
        parts(targets, index),
        functions,
        recheck=recheck,
    )
