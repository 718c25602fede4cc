"""The names that a playbook may leave out, and how the names that it gives are read."""

import re
from collections.abc import Container

from aegis_migrate.database.quoting import Relation, fitted, unquoted

DEFAULT_CIPHER = "aegis-128l"
NEW_COLUMN_SUFFIX = "_aegis"
_IDENTIFIER = r'"(?:[^"]|"")+"|[^.\s"]+'


def new_column(legacy: str) -> str:
    return fitted("", legacy, NEW_COLUMN_SUFFIX)


def reader(legacy: str) -> str:
    return fitted("", legacy, "_plain")


def matcher(legacy: str) -> str:
    return fitted("", legacy, "_is")


def key(table: Relation, legacy: str) -> str:
    return f"{table.schema}.{table.name}.{legacy}"


def storage(is_bytea: bool) -> str:
    return "bytea" if is_bytea else "text"


def folded(identifier: str) -> str:
    """As PostgreSQL reads an identifier: in lower case, unless it is in double quotes."""
    return unquoted(identifier) if identifier.startswith('"') else identifier.lower()


def spellings(column: str) -> list[str]:
    """What a playbook's `column` may mean, best first: the name as written, then in lower case."""
    return [unquoted(column), column, column.strip().lower()]


def legacy_column(column: str, existing: Container[str]) -> str:
    """Which spelling a table with these columns has, or had until its new column replaced it."""
    found = (name for name in spellings(column) if name in existing or new_column(name) in existing)
    return next(found, unquoted(column))


def split_table(text: str) -> tuple[str | None, str]:
    """A table's schema, if the SQL name has one, and its own name."""
    *schema, name = map(folded, re.findall(_IDENTIFIER, text) or ['""'])
    return next(iter(schema), None), name
