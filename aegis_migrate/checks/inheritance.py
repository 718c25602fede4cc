"""Whether a column of a table with INHERITS relatives can move with all of them."""

from collections.abc import Iterator

from aegis_migrate.checks.finding import Finding
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import shown
from aegis_migrate.schema.target import Target

_OUTSIDE_PARENTS = f"""SELECT i.inhrelid = $1::regclass, i.inhrelid::regclass::text,
        i.inhparent::regclass::text
    FROM pg_inherits i JOIN pg_class c ON c.oid = i.inhrelid AND NOT c.relispartition
    JOIN pg_attribute a ON a.attrelid = i.inhparent AND a.attname = $2
    WHERE i.inhrelid IN {TREE} AND i.inhparent NOT IN {TREE} ORDER BY 2, 3"""


def findings(db: Database, target: Target) -> Iterator[Finding]:
    column = shown(target.column)
    for is_ours, child, parent in db.rows(_OUTSIDE_PARENTS, target.table.sql, target.legacy_column):
        remedy = (
            f"A column can't be dropped while another parent has it. Rename {column} in {parent}, "
            f"or make {parent} a child of {target.table}."
        )
        if is_ours:
            remedy = f"Name {parent}: a table and its children move together."
        yield Finding.of("inherits", target, f"{child} inherits {column} from {parent}.", remedy)
    if target.children:
        yield Finding.of(
            "inherits-later",
            target,
            f"{target.table} has INHERITS children. A child that is added during the migration "
            "refuses writes until it has our trigger.",
            "After adding one, run `aegis-migrate doctor --repair`.",
        )
