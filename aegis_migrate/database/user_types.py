"""Enums, domains and the like, which can be altered or removed while a column holds their values.

Each function takes a type as `catalog.column` names it, where only a user's type has a schema.
"""

from typing import NamedTuple

import psycopg

from aegis_migrate.database.connection import Database

# The type $1, and every type that it is made of.
_PARTS = """WITH RECURSIVE parts (oid) AS (SELECT to_regtype($1)::oid
    UNION SELECT part FROM parts JOIN pg_type t USING (oid), LATERAL (
        SELECT t.typbasetype UNION ALL SELECT t.typelem
        UNION ALL SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)
        UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
    ) inner_types (part) WHERE part <> 0)"""
_LABELS = "FROM pg_enum e JOIN parts ON enumtypid = parts.oid"
_CHECKS = "FROM pg_constraint k JOIN parts ON contypid = parts.oid"
_STAMP = f"""{_PARTS} SELECT md5(string_agg(each, ' ' ORDER BY each)) FROM (
    SELECT concat(e.oid, '/', e.xmin) {_LABELS}
    UNION ALL SELECT k.oid::text {_CHECKS}
    UNION ALL SELECT concat(attrelid, '/', attnum, '/', atttypid) FROM parts
        JOIN pg_type USING (oid) JOIN pg_attribute ON attrelid = typrelid) stamps (each)"""
# The constraints of the domain $1, and of those that it is based on.
DOMAIN_CHECKS = """FROM pg_catalog.pg_constraint k JOIN pg_catalog.pg_type d ON d.oid = contypid
    WHERE d.oid IN (WITH RECURSIVE chain (oid) AS (SELECT pg_catalog.to_regtype($1)::oid
        UNION SELECT typbasetype FROM pg_catalog.pg_type JOIN chain USING (oid)) TABLE chain)"""


class DomainCheck(NamedTuple):
    domain: str  # in SQL, as is the next
    name: str
    is_valid: bool
    is_ours: bool  # we may alter the domain


def exists(db: Database, type_name: str) -> bool:
    return "." not in type_name or db.value("SELECT to_regtype($1)", type_name) is not None


def declared_as(db: Database, text: str) -> str | None:
    """The name, with its length or scale, that a column would have if `text` declared it."""
    try:
        with db.transaction(undo=True):
            if not (oid := db.value("SELECT to_regtype($1)::oid", text)):
                return None
            # It has parsed as a type and nothing more, so it may stand in SQL.
            result = db.connection.execute(f"SELECT NULL::{text}\n").pgresult
            assert result
            modifier = result.fmod(0) if result.ftype(0) == oid else -1  # a domain has none
            db.execute("SET LOCAL search_path = pg_catalog")
            query = """SELECT format_type(oid, $2) FROM pg_type
                WHERE oid = $1::oid AND typtype <> 'p'"""
            name: str | None = db.value(query, oid, modifier)
            return name
    except (psycopg.DataError, psycopg.ProgrammingError, psycopg.NotSupportedError):
        return None


def stamp(db: Database, type_name: str) -> str:
    """Changes with anything that gives a stored value another text, or makes its text invalid."""
    return ("." in type_name and db.value(_STAMP, type_name)) or ""


def has_labels(db: Database, type_name: str) -> bool:
    return "." in type_name and bool(db.value(f"{_PARTS} SELECT true {_LABELS}", type_name))


def has_unproved_check(db: Database, type_name: str) -> bool:
    query = f"{_PARTS} SELECT true {_CHECKS} WHERE NOT convalidated"
    return "." in type_name and bool(db.value(query, type_name))


def domain_checks(db: Database, type_name: str) -> list[DomainCheck]:
    found = db.rows(
        f"""SELECT (pg_identify_object(d.tableoid, d.oid, 0)).identity, quote_ident(conname),
            convalidated, pg_has_role(typowner, 'USAGE') {DOMAIN_CHECKS} ORDER BY 1, 2""",
        type_name,
    )
    return [DomainCheck(*row) for row in found]


def has_default(db: Database, type_name: str) -> bool:
    query = "SELECT typdefault IS NOT NULL FROM pg_type WHERE oid = to_regtype($1)"
    return bool(db.value(query, type_name))


def refuses_null(db: Database, type_name: str) -> bool:
    try:
        with db.transaction(undo=True):
            db.execute(f"SELECT NULL::{type_name}")
    except psycopg.IntegrityError:
        return True
    return False
