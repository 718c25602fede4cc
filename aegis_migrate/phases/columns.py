"""SQL that several phases share: a column's creation and grants, and swapping our triggers."""

from collections.abc import Iterable

from aegis_migrate.database import catalog, reader, roles, triggers
from aegis_migrate.database.quoting import ident
from aegis_migrate.database.state import State
from aegis_migrate.database.target import Target
from aegis_migrate.errors import GateError
from aegis_migrate.phases.session import Session
from aegis_migrate.phases.steps import for_each


def add_new(session: Session, target: Target) -> list[str]:
    """Nullable and with no default, so nothing is rewritten. Ciphertext does not compress."""
    table, new = target.table.sql, target.new_sql
    return [
        f"ALTER TABLE {table} ADD COLUMN {new} bytea",
        f"ALTER TABLE {table} ALTER COLUMN {new} SET STORAGE EXTERNAL",
        *copy_grants(session, target, new),
    ]


def drop_new(target: Target) -> list[str]:
    return [f"ALTER TABLE {target.table.sql} DROP COLUMN IF EXISTS {target.new_sql}"]


def copy_grants(session: Session, target: Target, column: str) -> list[str]:
    facts = session.legacy_facts(target)
    grants = facts.grants if facts else ()
    grantees = {None, *roles.existing(session.db, filter(None, (each["role"] for each in grants)))}
    return [
        f"GRANT {grant['privilege']} ({column}) ON {target.table.sql}"
        f" TO {ident(grant['role']) if grant['role'] else 'PUBLIC'}"
        + (" WITH GRANT OPTION" if grant["grantable"] else "")
        for grant in grants
        if grant["role"] in grantees
    ]


def triggers_of(session: Session, state: State, targets: Iterable[Target]) -> list[str]:
    schema = session.extension_schema
    return for_each(
        targets, triggers.remove, lambda target: triggers.install(target, state, schema)
    )


def readers_of(session: Session, state: State) -> list[str]:
    schema = session.extension_schema
    return for_each(state.targets, lambda target: reader.install(target, state, schema))


def existing(session: Session, state: State) -> list[Target]:
    """A rollback can pass over a table that is gone, once the operator has overridden drift."""
    return [t for t in state.targets if session.db.has_relation(t.table.schema, t.table.name)]


def refuse_to_orphan(session: Session, targets: Iterable[Target], readers_too: bool) -> None:
    """Removing the new column would fail on a view, and silently take an index along."""
    for target in targets:
        found = catalog.dependents(session.db, target, target.new_column)
        if readers_too and target.reader:
            found += catalog.function_dependents(session.db, target.reader_signature)
        if found:
            raise GateError(
                f"The {', '.join(map(str, found))} depends on the new column or the reader of "
                f"{target}, which this rollback removes.",
                "Point it back at the legacy column or drop it, then run the rollback again.",
            )
