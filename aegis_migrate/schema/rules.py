"""A plain column's rules: its type, its own CHECKs and its DEFAULT.

`drop` copies them to an empty table in the schema aegis. The guard applies them from there, a
rebuild copies them back, and PostgreSQL keeps what they depend on.
"""

import json
import re
from dataclasses import dataclass
from typing import NamedTuple

from aegis_migrate.database import catalog, plain
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, ident, literal, sql_file
from aegis_migrate.schema.sealed import SealedColumn

_QUERY = sql_file(__file__, "rules.sql").split("\n", 1)[1]
_PLACEHOLDER = re.compile(r"\{(\w+)\}|\$(\d)\b")


class Check(NamedTuple):
    name: str
    test: str
    is_valid: bool
    comment: str | None
    identity: str  # as `Dependent` names it

    def add_sql(self, table: Relation) -> list[str]:
        """NOT VALID, so that it reads no row."""
        name = ident(self.name)
        added = [f"ALTER TABLE {table.sql} ADD CONSTRAINT {name} CHECK ({self.test}) NOT VALID"]
        if self.comment:
            added.append(f"COMMENT ON CONSTRAINT {name} ON {table.sql} IS {literal(self.comment)}")
        return added


@dataclass(frozen=True)
class Rules:
    column: str  # the name by which the checks know it
    type: str
    collation: str | None = None
    default: str | None = None
    checks: tuple[Check, ...] = ()

    @property
    def declaration(self) -> str:
        return self.type + (f" COLLATE {self.collation}" if self.collation else "")

    @property
    def valid_checks(self) -> list[Check]:
        """Those that the stored values are known to meet."""
        return [check for check in self.checks if check.is_valid]

    @property
    def test(self) -> str:
        """Those checks, as `PlainValues` takes them."""
        tests = " AND ".join(f"({check.test})" for check in self.valid_checks)
        return (
            f"SELECT {tests} FROM (SELECT aegis_value) AS t ({ident(self.column)})"
            if tests
            else "true"
        )


def query(table: Relation, column: str) -> str:
    """SQL with no parameters, which gives the text for `parse`, or no row."""
    names = {"1": table.schema, "2": table.name, "3": column, "table": table.sql, "column": column}
    whole = _QUERY.replace("{facts}", catalog.COLUMN)
    return _PLACEHOLDER.sub(lambda found: literal(names[found[1] or found[2]]), whole)


def parse(text: str) -> Rules:
    found = json.loads(text)
    return Rules(**found | {"checks": tuple(Check(*each) for each in found["checks"])})


def of_column(db: Database, table: Relation, column: str) -> Rules | None:
    """Their SQL means the same in any session."""
    with db.transaction(undo=True, search_path="pg_catalog", **plain.TEXT_SETTINGS):
        text = db.value(query(table, column))
    return parse(text) if text else None


def stored(db: Database, column: SealedColumn) -> Rules | None:
    """Those that the guard applies."""
    table = column.rules_table
    exists = column.has_rules and db.has_relation(table.schema, table.name)
    return of_column(db, table, column.column) if exists else None


def store(column: SealedColumn, rules: Rules) -> list[str]:
    table, name = column.rules_table, ident(rules.column)
    alter = f"ALTER TABLE {table.sql}"
    default = f" DEFAULT {rules.default}" if rules.default else ""
    about = f"The rules that the guard of {column.stable_name} applies. This table stays empty."
    statements = [
        *remove(column),
        f"CREATE TABLE {table.sql} ({name} {rules.declaration}{default})",
        f"COMMENT ON TABLE {table.sql} IS {literal(about)}",
        f"GRANT SELECT ON {table.sql} TO PUBLIC",  # any role may dump the schema
        *(statement for check in rules.checks for statement in check.add_sql(table)),
        *(f"{alter} VALIDATE CONSTRAINT {ident(check.name)}" for check in rules.valid_checks),
    ]
    if rules.column != column.column:  # it has its private name
        statements.append(f"{alter} RENAME COLUMN {name} TO {ident(column.column)}")
    return statements


def remove(column: SealedColumn) -> list[str]:
    return [f"DROP TABLE IF EXISTS {column.rules_table.sql}"] if column.has_rules else []
