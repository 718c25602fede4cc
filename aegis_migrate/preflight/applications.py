"""What adding and dropping a column does to the SQL around it. No tool can fix these."""

import re
from collections.abc import Collection, Iterator

from aegis_migrate.database import catalog, statements
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ident
from aegis_migrate.database.statements import mentions
from aegis_migrate.database.target import Target
from aegis_migrate.preflight.finding import Finding, note, warning

_GENERAL = (
    note(
        "prepared-select-star",
        'Adding or dropping a column fails a prepared SELECT * on the table once, with "cached '
        'plan must not change result type". COPY or INSERT with no column list, INSERT ... '
        "SELECT * and NEW.* break for good.",
        "Name the columns in such statements.",
    ),
    note(
        "repeatable-read",
        "A worker's write can fail a REPEATABLE READ or SERIALIZABLE transaction that then "
        "writes the same row. Change-data-capture sees every row once more.",
        "Such transactions must retry on SQLSTATE 40001, as for any other writer.",
    ),
    note(
        "stale-legacy-write",
        "An ORM that twice saves a new value along with the legacy one that it loaded brings the "
        "old plaintext back: the second save changes the legacy column, which wins.",
        'Unless dual_write is "application", the new version must not write the legacy column, '
        "not even unchanged.",
    ),
    note(
        "old-ciphertext",
        "After the drop, pgcrypto ciphertext stays in the heap until a rewrite, and in WAL "
        "archives and backups until they expire.",
        "`aegis-migrate reclaim` rewrites the heap. Guard the old passphrase like the backups.",
    ),
)


def findings(db: Database, targets: Collection[Target]) -> Iterator[Finding]:
    seen = statements.application_statements(db)
    functions = db.rows(
        f"""SELECT p.oid::regprocedure::text, {catalog.prose_sql("p.prosrc")},
               ARRAY(SELECT DISTINCT c.relname::text FROM pg_trigger t
                     JOIN pg_class c ON c.oid = t.tgrelid WHERE t.tgfoid = p.oid)
        FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang
        JOIN pg_namespace n ON n.oid = p.pronamespace
        WHERE l.lanname NOT IN ('c', 'internal')
          AND p.prosrc !~ 'aegis_(legacy_)?decrypt.*[(][$]1[.]'
          AND n.nspname NOT IN ('pg_catalog', 'information_schema', 'aegis_migrate')"""
    )
    functions = [(name, catalog.prose(source), on) for name, source, on in functions]
    for target in targets:
        table = target.table.name
        sources = [
            (f"function {name}", text)
            for name, text, on in functions
            if table in on or mentions(text, table)
        ]
        sources += [
            (str(each), each.text) for each in seen.statements if mentions(each.text, table)
        ]
        if positional := [name for name, text in sources if _is_positional(text, table)]:
            yield warning(
                "positional-sql",
                f"These rely on the order or number of {target.table}'s columns, through * or a "
                f"missing column list: {_some(positional)}.",
                "Name the columns there before `add-columns`.",
            )
        if using := [name for name, text in sources if mentions(text, target.column)]:
            yield warning(
                "legacy-users",
                f"These name {target}, and will fail after the drop: {_some(using)}.",
                "Move them to the new column at any time in phases 2 to 4.",
            )
    if seen.blind_spot:
        yield note(
            "statements", f"The application's SQL was not searched in full: {seen.blind_spot}."
        )
    yield from _GENERAL


def _is_positional(text: str, table: str) -> bool:
    name = rf"""(?:(?:\w+|"[^"]+")\.)?(?:{re.escape(table)}|{re.escape(ident(table))})"""
    patterns = (
        r"\b(?:select|returning)\s+(?:distinct\s+)?\*",
        r"""[\w")]\.\*""",
        rf"\bcopy\s+{name}\s+(?:from|to)\b",
        rf"\binsert\s+into\s+{name}\s+(?:values|select|table)\b",
    )
    return bool(re.search("|".join(patterns), text, re.IGNORECASE))


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
