"""Adds a column of a domain, for which PostgreSQL would rewrite the table under its strongest lock.

It does that only for a domain with constraints. So those are taken off for an instant, in the same
transaction, and put back NOT VALID, which still checks every write.
"""

from enum import Enum, auto

from aegis_migrate.database import catalog, plain, user_types
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import do_block, ident, literal, sql_file
from aegis_migrate.schema.target import Target

_FEW_PAGES = 64  # a table that is rewritten well within the lock budget
_WITHOUT_CONSTRAINTS = sql_file(__file__, "add_domain_column.sql")


class Way(Enum):
    DIRECTLY = auto()
    WITHOUT_CONSTRAINTS = auto()
    AS_BASE_TYPE = auto()  # with a CHECK that casts each value to the domain


def is_domain(db: Database, target: Target) -> bool:
    kind = target.column_type
    return "." in kind and user_types.exists(db, kind) and plain.base_type(db, kind) != kind


def way_to_add(db: Database, target: Target) -> Way:
    kind = target.column_type
    if not is_domain(db, target):
        return Way.DIRECTLY
    if user_types.refuses_null(db, kind) or user_types.has_default(db, kind):  # since the drop
        return Way.AS_BASE_TYPE
    checks = user_types.domain_checks(db, kind)
    if not checks or sum(leaf.pages for leaf in catalog.leaves(db, target.table)) <= _FEW_PAGES:
        return Way.DIRECTLY
    return Way.WITHOUT_CONSTRAINTS if all(each.is_ours for each in checks) else Way.AS_BASE_TYPE


def add_column(db: Database, target: Target, collation: str) -> list[str]:
    kind, column, way = target.column_type, target.legacy_sql, way_to_add(db, target)
    stored_as = plain.base_type(db, kind) if way is Way.AS_BASE_TYPE else kind
    add = f"ALTER TABLE {target.table.sql} ADD COLUMN {column} {stored_as}{collation}"
    if way is Way.AS_BASE_TYPE:
        test = f"CASE WHEN {column} IS NOT NULL THEN {column}::{kind} IS NOT NULL END"
        return [f"{add}, ADD CONSTRAINT {ident(target.domain_check)} CHECK ({test}) NOT VALID"]
    if way is Way.DIRECTLY:
        return [add]
    checks = user_types.DOMAIN_CHECKS.replace("$1", literal(kind))
    return [do_block(_WITHOUT_CONSTRAINTS.format(checks=checks, add_column=add))]


def validations(db: Database, target: Target) -> list[str]:
    """What makes the constraints as valid again as they are before `add_column`."""
    if way_to_add(db, target) is not Way.WITHOUT_CONSTRAINTS:
        return []
    checks = [each for each in user_types.domain_checks(db, target.column_type) if each.is_valid]
    return [f"ALTER DOMAIN {each.domain} VALIDATE CONSTRAINT {each.name}" for each in checks]
