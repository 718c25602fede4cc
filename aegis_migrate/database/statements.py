"""What pg_stat_statements has seen. Its texts can hold secrets: never show one."""

import re
from dataclasses import dataclass, field

import psycopg

from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ident
from aegis_migrate.database.target import ROW


@dataclass(frozen=True)
class Statement:
    id: int
    role: str
    calls: int
    text: str = field(repr=False)

    def __str__(self) -> str:
        return f"queryid {self.id} (role {self.role})"


@dataclass(frozen=True)
class Seen:
    statements: list[Statement]
    blind_spot: str | None  # what could not be looked at


def mentions(text: str, name: str) -> bool:
    """True if SQL text holds this identifier, quoted or not."""
    if ident(name) in text:
        return True
    return name == name.lower() and bool(
        re.search(rf"""(?<![\w$"']){re.escape(name)}(?![\w$"'])""", text, re.IGNORECASE)
    )


def application_statements(db: Database) -> Seen:
    schema = catalog.extension_schema(db, "pg_stat_statements")
    if schema is None:
        return Seen([], "pg_stat_statements is not installed in this database")
    try:
        with db.transaction(undo=True):
            found = db.rows(
                f"""SELECT queryid, userid::regrole::text, sum(calls)::bigint,
                    {catalog.prose_sql("min(query)")}
                FROM {ident(schema)}.pg_stat_statements
                WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
                GROUP BY 1, 2"""
            )
    except (psycopg.errors.ObjectNotInPrerequisiteState, psycopg.errors.InsufficientPrivilege):
        return Seen([], "pg_stat_statements is not preloaded, or this role may not read it")
    ours = re.compile(rf"\b({ROW}|aegis_legacy_decrypt\w*|aegis_migrate)\b")
    is_dml = re.compile(
        r"(?s)(\s|/\*.*?\*/|--[^\n]*\n|\()*+(?i:select|insert|update|delete|merge|with|copy|table|declare|prepare)\b"
    )
    statements = [
        Statement(number, role, calls, text)
        for number, role, calls, raw in found
        if number and is_dml.match(text := catalog.prose(raw)) and not ours.search(text)
    ]
    hidden = any(row[0] is None for row in found)
    return Seen(statements, "other roles' statements need pg_read_all_stats" if hidden else None)
