"""A table's INHERITS children. Unlike partitions, they don't get its triggers."""

from collections.abc import Iterable
from dataclasses import replace

from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation
from aegis_migrate.schema.target import Target

# Names are compared, since resolving one needs a privilege on its schema. Parents come first.
_CHILDREN = """WITH RECURSIVE family (root, oid, depth) AS (
        SELECT c.oid, c.oid, 0 FROM pg_class c
        WHERE c.relname = ANY ($1::name[]) AND c.relkind = 'r' AND c.relhassubclass
        UNION ALL SELECT root, inhrelid, depth + 1 FROM family JOIN pg_inherits ON inhparent = oid)
    SELECT rn.nspname, r.relname, n.nspname, c.relname FROM family
    JOIN pg_class r ON r.oid = root JOIN pg_namespace rn ON rn.oid = r.relnamespace
    JOIN pg_class c ON c.oid = family.oid JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE depth > 0 AND c.relkind = 'r' AND c.relpersistence <> 't'
    GROUP BY 1, 2, 3, 4 ORDER BY max(depth), 3, 4"""


def with_children(db: Database, targets: Iterable[Target]) -> tuple[Target, ...]:
    targets = tuple(targets)
    children: dict[Relation, list[Relation]] = {}
    for row in db.rows(_CHILDREN, [target.table.name for target in targets]) if targets else ():
        children.setdefault(Relation(*row[:2]), []).append(Relation(*row[2:]))
    return tuple(replace(t, children=tuple(children.get(t.table, ()))) for t in targets)
