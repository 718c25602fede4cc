"""What a column that is not encrypted yet needs, and what it loses with the drop."""

from collections.abc import Iterator

import psycopg

from aegis_migrate.checks.finding import Finding, run
from aegis_migrate.database import catalog, plain
from aegis_migrate.database.connection import Database
from aegis_migrate.schema import columns
from aegis_migrate.schema.target import Target

_TYPE = """SELECT t.typtype = 'c', coalesce(e.typname, t.typname) ~ '^reg'
        AND t.typnamespace = 'pg_catalog'::regnamespace, own.typdefault IS NOT NULL
    FROM pg_type own, pg_type t LEFT JOIN pg_type e ON e.oid = t.typelem
    WHERE own.oid = $1::regtype AND t.oid = $2::regtype"""


def findings(db: Database, target: Target) -> Iterator[Finding]:
    kind, base = target.column_type, plain.base_type(db, target.column_type)
    is_composite, names_objects, has_default = db.rows(_TYPE, kind, base)[0]
    table, column = catalog.quote_table(db, target.table), catalog.quote_ident(db, target.column)
    alter = f"ALTER TABLE {table} ALTER {column}"
    if is_composite or names_objects:
        why = "can be NULL in part" if is_composite else "reads differently under each search_path"
        yield Finding.of(
            "column-type",
            target,
            f"{target} has the type {kind}, which {why}.",
            run("This rewrites the table. Run:", f"{alter} TYPE text;"),
        )
    elif kind != base and ((refuses_null := _refuses_null(db, kind)) or has_default):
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
    elif columns.has_domain_checks(db, kind):
        check = f"Seal aegis_text($1::{kind}), which makes the check."
        yield Finding.of(
            "domain-check",
            target,
            f"After the drop, nothing checks a write to {target} against the domain {kind}."
            + " The reader fails on a value that breaks it." * bool(target.reader),
            f"{check if target.reader else 'Have the application make the check.'} "
            "On all but a small table, a "
            f"rollback of the drop gives the column the type {base}: adding a column of this "
            "domain would rewrite the table under an exclusive lock.",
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


def _refuses_null(db: Database, domain: str) -> bool:
    try:
        with db.transaction(undo=True):
            db.execute(f"SELECT NULL::{domain}")
    except psycopg.IntegrityError:
        return True
    return False
