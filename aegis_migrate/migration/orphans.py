"""Refuses a rollback that would remove something that the user's objects depend on."""

from collections.abc import Collection, Iterable, Iterator

from aegis_migrate.checks.finding import Finding
from aegis_migrate.checks.usersql import routines
from aegis_migrate.checks.usersql.tables import Tables
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import shown
from aegis_migrate.errors import GateError
from aegis_migrate.schema import dependents, matcher
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target


def refuse(db: Database, state: State, targets: Iterable[Target], readers_too: bool) -> None:
    """Removing the new column would fail on a view, and silently take an index along."""
    for target in targets:
        found = dependents.of_column(db, target, target.new_column)
        if readers_too and target.reader:
            found += dependents.of_function(db, target.reader_signature)
        if readers_too and target.matcher:
            found += dependents.of_function(db, matcher.signature(target))
        if found:
            raise GateError(
                f"The {' and the '.join(map(str, found))} {'depend' if found[1:] else 'depends'} "
                f"on the new column or the reader of {target}, which this rollback removes.",
                _remedy(state),
            )


def routines_that_would_fail(
    db: Database, state: State, targets: Collection[Target], readers_too: bool
) -> Iterator[Finding]:
    """PostgreSQL records no dependency for a name in a function's text."""
    ours = {(t.table, t.new_column) for t in targets}
    ours |= {(t.table, t.reader) for t in targets if t.reader and readers_too}
    ours |= {(t.table, t.matcher) for t in targets if t.matcher and readers_too}
    for routine in routines.scan(db, Tables(db, {target.table for target in targets})):
        for table, name in sorted(routine.usage.columns & ours)[:1]:
            uses = f"The {routine.label} names {shown(name)} of {table}"
            yield Finding.of(
                "new-column-users",
                routine.label,
                f"{uses}, which this rollback undoes.",
                _remedy(state),
            )


def _remedy(state: State) -> str:
    remedy = (
        "Point it back at the legacy column or drop it, then run the rollback again. For what "
        "`aegis-migrate rewrite` changed, apply its undo.sql."
    )
    first = "First run `aegis-migrate rollback --to 4`, which brings the legacy column back."
    return f"{first} {remedy}" if state.new_is_master else remedy
