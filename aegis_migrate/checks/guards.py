"""Whether each sealed column has its guard. Without one it works, but takes what it should not."""

from collections.abc import Iterator
from dataclasses import replace

from aegis_migrate.checks import user_triggers
from aegis_migrate.checks.finding import Finding
from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database
from aegis_migrate.database.plain import without_limit
from aegis_migrate.database.quoting import shown
from aegis_migrate.schema import guard, rules, tracking
from aegis_migrate.schema.facts import DROPPED_COLUMNS
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

_REPAIR = "Run `aegis-migrate doctor --repair`, which also lists the values that it would refuse."


def columns_to_guard(db: Database, state: State) -> list[Target]:
    guarded = state.finished.targets if state.mode.uses_extension else ()
    return [target for target in guarded if tracking.has_column(db, target)]


def findings(db: Database, state: State) -> Iterator[Finding]:
    for target in columns_to_guard(db, state):
        yield from missing(db, target)
        yield from _retyped(db, state, target)
        yield from user_triggers.fired_after_ours(db, target.table)


def missing(db: Database, target: Target) -> Iterator[Finding]:
    if table := guard.table_without(db, target):
        message = f"{shown(target.new_column)} of {table} has no guard that fires for every write."
        yield Finding.of("guard", target, message, _REPAIR)
    elif target.has_rules and not (held_to := rules.stored(db, target)):
        yield Finding.of(
            "guard",
            target,
            f"The table {target.rules_table}, with the rules of {target}, is gone or was changed.",
            "Restore it from a backup. Or drop what is left of it, and run `aegis-migrate doctor "
            "--repair`, which knows the column's type but not its CHECKs or its DEFAULT.",
        )
    elif target.has_rules and held_to and held_to.default and not _has_default(db, target):
        message = f"The rules of {target} have a DEFAULT, which its column does not give."
        yield Finding.of("guard", target, message, "Run `aegis-migrate doctor --repair`.")


def _has_default(db: Database, target: Target) -> bool:
    return bool(catalog.defaults(db, target.table, target.new_column))


def _retyped(db: Database, state: State, target: Target) -> Iterator[Finding]:
    """The reader and the matcher are made for one type, scale, padding and collation."""
    if not (held_to := rules.stored(db, target)):
        return
    facts = state.fact(DROPPED_COLUMNS).get(target.slug)
    kind = held_to.type
    if without_limit(kind) != without_limit(target.column_type):
        kind = target.column_type
    right = replace(held_to, type=kind, collation=facts.collation if facts else target.collation)
    if right != held_to:
        yield Finding.of(
            "guard",
            target,
            f"{target} is {right.declaration}, and its rules say {held_to.declaration}.",
            f"Only a varchar's length may change. Run: ALTER TABLE {target.rules_table} ALTER "
            f"{shown(target.column)} TYPE {right.declaration};",
        )
