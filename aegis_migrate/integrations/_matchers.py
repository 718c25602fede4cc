"""What the catalog says of a column's reader and matcher, for the ORM types in trigger mode.

With a schema for each tenant, the search_path chooses the table. So these facts name a schema only
if the table's name did, and they may be kept when the search_path changes.
"""

from dataclasses import dataclass

from aegis_migrate.database.quoting import ident, literal
from aegis_migrate.integrations._schema import Run, extension_schema
from aegis_migrate.schema import names

# A domain gives way to its base type, since it may be a table's own. Collation 100 is the default.
_FUNCTION = """WITH RECURSIVE found AS (
        SELECT n.nspname, t.oid, t.typbasetype, t.typcategory, t.typcollation
        FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace
        JOIN pg_catalog.pg_class c ON c.reltype = p.proargtypes[0]
        JOIN pg_catalog.pg_type t ON t.oid = {type}
        WHERE c.oid = pg_catalog.to_regclass({table}) AND proname = {name} AND pronargs = {count}
        UNION ALL SELECT f.nspname, t.oid, t.typbasetype, t.typcategory, f.typcollation
        FROM found f JOIN pg_catalog.pg_type t ON t.oid = f.typbasetype)
    SELECT nspname::text, pg_catalog.format_type(oid, -1), typcategory::text,
        NULLIF(NULLIF(typcollation, 0), 100)::pg_catalog.regcollation::text
    FROM found WHERE typbasetype = 0"""

_HAS_LOOKUP = "SELECT 1 FROM aegis.keys WHERE name = {key} AND format IN (17, 18, 19)"


@dataclass(frozen=True)
class Reader:
    type: str  # with no length or scale
    category: str  # as in pg_type
    collation: str | None = None  # in SQL, unless it is the database's


@dataclass(frozen=True)
class Matcher:
    schema: str | None  # None where the search_path finds the table, and so the matcher
    name: str
    argument_type: str
    is_caseless: bool

    @property
    def path(self) -> tuple[str, ...]:
        return (self.schema, self.name) if self.schema else (self.name,)


def find_reader(run: Run, table: str, name: str) -> Reader | None:
    """`table` is in SQL."""
    query = _FUNCTION.format(table=literal(table), name=literal(name), type="prorettype", count=1)
    found = run(query)
    return Reader(*found[1:]) if found else None


def find(run: Run, table: str, legacy_column: str, key: str) -> Matcher | None:
    """`table` is in SQL. None if the column has no lookup, or its plaintext is not text."""
    name, home = names.matcher(legacy_column), extension_schema(run)
    found = run(
        _FUNCTION.format(table=literal(table), name=literal(name), type="proargtypes[1]", count=2)
    )
    # A function of the user's own may have that name.
    if not (found and found[1] != "bytea" and home and run(_HAS_LOOKUP.format(key=literal(key)))):
        return None
    upper, lower = (f"{ident(home)}.aegis_lookup('{each}', {literal(key)})" for each in "Aa")
    is_caseless = run(f"SELECT {upper} = {lower}")[0]
    schema = found[0] if names.split_table(table)[0] else None
    return Matcher(schema, name, found[1], is_caseless)
