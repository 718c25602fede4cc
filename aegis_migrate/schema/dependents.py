"""The user's objects that depend on one of a target's columns, or on its reader."""

from dataclasses import dataclass

from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import sql_file
from aegis_migrate.schema import domains, lookup_indexes
from aegis_migrate.schema.target import Target

_DEPENDENTS = sql_file(__file__, "dependents.sql").replace("{tree}", TREE)


@dataclass(frozen=True)
class Dependent:
    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


def of_column(db: Database, target: Target, name: str) -> list[Dependent]:
    """The user's objects that dropping this column would fail on, or silently take along."""
    ours = [target.proof_check, target.format_check]
    if domains.is_domain(db, target):  # in a later migration of the base type, it is the user's
        ours.append(target.domain_check)
    found = db.rows(_DEPENDENTS, target.table.sql, name, ours, lookup_indexes.prefix(target))
    return [Dependent(*row) for row in found]


def of_function(db: Database, signature: str) -> list[Dependent]:
    found = db.rows(
        """SELECT DISTINCT o.type, o.identity
        FROM pg_depend d, pg_identify_object(d.classid, d.objid, 0) o
        WHERE d.refclassid = 'pg_proc'::regclass AND d.refobjid = to_regprocedure($1)""",
        signature,
    )
    return [
        Dependent("view", name.split(" on ", 1)[-1]) if kind == "rule" else Dependent(kind, name)
        for kind, name in found
    ]
