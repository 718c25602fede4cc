"""A table's INHERITS children. Unlike partitions, they don't get its triggers."""

from collections.abc import Iterable
from dataclasses import replace

from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import (
    Relation,
    body,
    do_block,
    fitted,
    ident,
    literal,
    sql_file,
)
from aegis_migrate.schema.target import Target

REQUIRE_TRIGGER = "aegis_migrate.require_trigger_"  # how the name of each such function begins
_REQUIRE_TRIGGER_CODE = sql_file(__file__, "require_trigger.sql")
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


def require_trigger(target: Target) -> list[str]:
    """A child does get the table's CHECKs. This one refuses writes until it has our trigger too.

    The table's own rows pass without a call. A partitioned table can have no such child.
    """
    function, table = f"{REQUIRE_TRIGGER}{target.slug}", literal(target.table.sql)
    name = ident(fitted("aegis_", target.column, "_watched"))
    code = _REQUIRE_TRIGGER_CODE.format(
        trigger=literal(target.trigger()),
        legacy=literal(target.column),
        new=literal(target.new_column),
    )
    statements = [
        f"CREATE OR REPLACE FUNCTION {function}(oid) RETURNS boolean LANGUAGE plpgsql STABLE"
        f" AS {body(code)}",
        f"GRANT EXECUTE ON FUNCTION {function} TO PUBLIC",
        # An adopted child has a copy of its own, which a restore would check its rows against.
        *(
            f"ALTER TABLE {each.sql} DROP CONSTRAINT IF EXISTS {name}"
            for each in (target.table, *target.children)
        ),
        f"ALTER TABLE {target.table.sql} ADD CONSTRAINT {name}"
        f" CHECK (tableoid = {table}::pg_catalog.regclass OR {function}(tableoid)) NOT VALID",
    ]
    kind = f"SELECT relkind FROM pg_catalog.pg_class WHERE oid = {table}::pg_catalog.regclass"
    block = ";\n".join(statements)
    return [do_block(f"BEGIN IF ({kind}) = 'r' THEN\n{block};\nEND IF; END")]


def remove_requirement(target: Target) -> list[str]:
    """CASCADE takes the CHECK along, from copies of the table too."""
    return [f"DROP FUNCTION IF EXISTS {REQUIRE_TRIGGER}{target.slug}(oid) CASCADE"]
