"""The steps that give a sealed column its guard: with `drop`, and with `doctor --repair`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from aegis_migrate.checks import extension_version, finding, guards
from aegis_migrate.errors import Stale
from aegis_migrate.keys import editing
from aegis_migrate.locking.locks import Lock
from aegis_migrate.migration.parts import Builder, parts
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Change, Step, Task, for_each
from aegis_migrate.schema import columns, domains, guard, reader, rules, state_store
from aegis_migrate.schema.facts import OBJECTS_VERSION
from aegis_migrate.schema.rules import Rules
from aegis_migrate.schema.target import Target

Plan = Mapping[Target, Rules | None]  # a column that pgcrypto's values came from has no rules


def of_legacy_column(session: Session, target: Target) -> Rules | None:
    db = session.db
    found = rules.of_column(db, target.table, target.legacy_column) if target.has_rules else None
    if found and domains.is_domain(db, target):  # a rebuild may have had to use its base type
        return replace(found, type=target.column_type)
    return found


def of_sealed_column(session: Session, target: Target) -> Rules | None:
    """Those that are stored. An earlier release's `drop` remembered only the column's type."""
    if not target.has_rules or (found := rules.stored(session.db, target)):
        return found if target.has_rules else None
    facts = columns.legacy_facts(session.db, session.state.of(target), target)
    is_own = facts is not None and not domains.is_domain(session.db, target)
    kind = facts.type if facts and is_own else target.column_type
    return Rules(target.column, kind, facts.collation if facts else None)


def prepare(session: Session, plan: Plan, anew: Sequence[Target] = ()) -> Task:
    """Rules that are stored stay as they are, unless their column is among `anew`."""
    db = session.db
    statements = [
        statement
        for target, each in plan.items()
        if each and (target in anew or not rules.stored(db, target))
        for statement in rules.store(target, each)
    ]

    def store() -> None:
        keyring = session.keyring
        with editing.editing(db, keyring):
            if state_store.load(db, session.state.name).revision != session.state.revision:
                raise Stale  # another command may have put these rules to use
            for statement in statements:
                db.execute(statement)
            for target in plan:
                guard.store_record(db, keyring, target)

    return Task("Storing what the guards hold the columns to.", store, [Lock.SETUP], statements)


def installer(session: Session, plan: Plan) -> Builder:
    return lambda target: guard.install(target, plan[target], session.extension_schema)


def repair(session: Session) -> list[Step]:
    """For a finished migration. A guard that only needs a new record locks no table."""
    db, state, schema = session.db, session.state, session.extension_schema
    guarded = guards.columns_to_guard(db, state)
    unguarded = [target for target in guarded if any(guards.missing(db, target))]
    stale = [t for t in guarded if not guard.has_present_record(db, session.keyring, t)]
    if not unguarded and not stale:
        return []
    finding.enforce(
        finding.judged(extension_version.findings(db, session.playbook), session.playbook), 5
    )
    plan = {target: of_sealed_column(session, target) for target in (*unguarded, *stale)}
    installing = Change(
        "guard",
        "Putting the guards on the sealed columns.",
        state,
        parts(unguarded, installer(session, plan)),
        for_each(guarded, reader.installer(state.finished, schema)),
        facts=[OBJECTS_VERSION.to(state_store.VERSION)],
    )
    return [prepare(session, plan), *([installing] if unguarded else [])]
