"""SQL that several phases share: a column's creation and grants, and swapping our triggers."""

from collections.abc import Iterable

from aegis_migrate.database import catalog, reader, roles, tracking
from aegis_migrate.database.quoting import body, ident, literal
from aegis_migrate.database.state import State
from aegis_migrate.database.target import Target
from aegis_migrate.errors import GateError
from aegis_migrate.phases.parts import Builder
from aegis_migrate.phases.session import Session
from aegis_migrate.phases.steps import for_each


def add_new(session: Session, target: Target) -> list[str]:
    """Nullable and with no default, so nothing is rewritten."""
    add = f"ALTER TABLE {target.table.sql} ADD COLUMN {target.new_sql} bytea"
    return [add, *copy_grants(session, target, target.new_sql)]


def set_storage(target: Target) -> list[str]:
    """Ciphertext does not compress, so PostgreSQL should not try."""
    return [f"ALTER TABLE {target.table.sql} ALTER COLUMN {target.new_sql} SET STORAGE EXTERNAL"]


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


def rename(target: Target, old: str, new: str) -> list[str]:
    """If the column still has the old name: a rehearsal that was cut short renamed only some."""
    table = target.table.sql
    code = f"""BEGIN IF EXISTS (SELECT FROM pg_catalog.pg_attribute
        WHERE attrelid = {literal(table)}::pg_catalog.regclass AND attname = {literal(old)}) THEN
    ALTER TABLE {table} RENAME COLUMN {ident(old)} TO {ident(new)}; END IF; END"""
    return [f"DO {body(code)}"]


def move_attributes(session: Session, target: Target) -> list[str]:
    """Gives the new column the legacy one's grants, NOT NULL and comment."""
    table, new, facts = target.table.sql, target.new_sql, session.legacy_facts(target)
    statements = copy_grants(session, target, new)
    if facts and facts.not_null:
        statements.append(f"ALTER TABLE {table} ALTER COLUMN {new} SET NOT NULL")
    if facts and facts.comment:
        statements.append(f"COMMENT ON COLUMN {table}.{new} IS {literal(facts.comment)}")
    return statements


def allow_null_in_legacy(session: Session, target: Target) -> list[str]:
    facts = session.legacy_facts(target)
    drop = f"ALTER TABLE {target.table.sql} ALTER COLUMN {target.legacy_sql} DROP NOT NULL"
    return [drop] if facts and facts.not_null else []


def reader_of(session: Session, state: State) -> Builder:
    schema = session.extension_schema
    return lambda target: reader.install(target, state, schema)


def readers_of(session: Session, state: State) -> list[str]:
    return for_each(state.targets, reader_of(session, state))


def begun(session: Session, state: State, event: str) -> list[Target]:
    """The existing targets, less those that the step `event` was cut short before it reached."""
    step = state.unfinished
    return [
        target
        for target in existing(session, state)
        if not (step and step.event == event and step.is_left(target, 0))
    ]


def existing(session: Session, state: State) -> list[Target]:
    """A rollback can pass over a table that is gone, once the operator has overridden drift."""
    return [t for t in state.targets if tracking.has_table(session.db, t)]


def refuse_to_orphan(session: Session, targets: Iterable[Target], readers_too: bool) -> None:
    """Removing the new column would fail on a view, and silently take an index along."""
    for target in targets:
        found = catalog.dependents(session.db, target, target.new_column)
        if readers_too and target.reader:
            found += catalog.function_dependents(session.db, target.reader_signature)
        if found:
            remedy = "Point it back at the legacy column or drop it, then run the rollback again."
            if session.state.new_is_master:
                remedy = (
                    "First run `aegis-migrate rollback --to 4`, which brings the legacy column "
                    f"back. {remedy}"
                )
            raise GateError(
                f"The {', '.join(map(str, found))} depends on the new column or the reader of "
                f"{target}, which this rollback removes.",
                remedy,
            )
