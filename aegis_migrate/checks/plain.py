"""What a column that is not encrypted yet needs, and what it loses with the drop."""

from collections.abc import Iterator

from aegis_migrate.checks.finding import Finding, run
from aegis_migrate.database import catalog, plain, user_types
from aegis_migrate.database.connection import Database
from aegis_migrate.schema.modes import Mode
from aegis_migrate.schema.target import Target

_TYPE = """SELECT t.typtype = 'c', coalesce(e.typname, t.typname) ~ '^(reg|aclitem)'
        AND t.typnamespace = 'pg_catalog'::regnamespace
    FROM pg_type t LEFT JOIN pg_type e ON e.oid = t.typelem WHERE t.oid = $1::regtype"""


def why_not_sealed(db: Database, kind: str) -> str:
    """Why no column of this type can be sealed, or nothing."""
    is_composite, names_objects = db.rows(_TYPE, plain.base_type(db, kind))[0]
    return (
        "can be NULL in part"
        if is_composite
        else "changes its text with objects' names" * names_objects
    )


def findings(db: Database, target: Target, kind: str, mode: Mode) -> Iterator[Finding]:
    """`kind` is the column's present type, which a rebuild may have changed to a domain's base."""
    base = plain.base_type(db, kind)
    refuses_null = kind != base and user_types.refuses_null(db, kind)
    table, column = catalog.quote_table(db, target.table), catalog.quote_ident(db, target.column)
    alter = f"ALTER TABLE {table} ALTER {column}"
    if why := why_not_sealed(db, kind):
        yield Finding.of(
            "column-type",
            target,
            f"{target} has the type {kind}, which {why}.",
            run("This rewrites the table. Run:", f"{alter} TYPE text;"),
        )
    elif refuses_null or (kind != base and user_types.has_default(db, kind)):
        what = "refuses NULL" if refuses_null else "has a DEFAULT"
        yield Finding.of(
            "column-type",
            target,
            f"{target} has the domain {kind}, which {what}. An INSERT that names only the new "
            "column needs the legacy one to start as NULL.",
            run(
                "Have the application give the value and make the domain's checks, then run:",
                f"{alter} TYPE {base};",
                *([f"{alter} SET NOT NULL;"] if refuses_null else []),
            ),
        )
    elif user_types.domain_checks(db, kind) and not mode.uses_extension:
        yield Finding.of(
            "domain-check",
            target,
            f"After the drop, nothing checks a write to {target} against the domain {kind}.",
            "Have the application make the check.",
        )
    if db.value(
        "SELECT attidentity <> '' FROM pg_attribute WHERE attrelid = $1::regclass AND attname = $2",
        *(target.table.sql, target.legacy_column),
    ):
        yield Finding.of(
            "column-default",
            target,
            f"{target} is an identity column, which would replace a value inserted into the new "
            "column.",
            run("Have the application give the value, then run:", f"{alter} DROP IDENTITY;"),
        )
    yield Finding.of(
        "plaintext-remains",
        target,
        f"{target} holds plaintext. After the drop, `aegis-migrate reclaim` removes it from the "
        "table's files and the statistics. It stays in WAL and backups until they expire.",
    )
