"""Finds a column's matcher, so that an ORM's equality searches can use the lookup index."""

from dataclasses import dataclass

from aegis_migrate.database.quoting import ident, literal
from aegis_migrate.integrations._schema import Run, extension_schema
from aegis_migrate.schema import names

_MATCHER = """SELECT n.nspname::text, pg_catalog.format_type(p.proargtypes[1], -1)
    FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace
    JOIN pg_catalog.pg_class c ON c.reltype = p.proargtypes[0]
    WHERE c.oid = pg_catalog.to_regclass({table}) AND p.proname = {name} AND p.pronargs = 2
      AND p.proargtypes[1] <> 'pg_catalog.bytea'::pg_catalog.regtype"""

_HAS_LOOKUP = "SELECT 1 FROM aegis.keys WHERE name = {key} AND format IN (17, 18, 19)"


@dataclass(frozen=True)
class Matcher:
    schema: str
    name: str
    argument_type: str
    is_caseless: bool


def find(run: Run, table: str, legacy_column: str, key: str) -> Matcher | None:
    """`table` is in SQL. None if the column has no lookup, or its plaintext is not text."""
    name, home = names.matcher(legacy_column), extension_schema(run)
    found = run(_MATCHER.format(table=literal(table), name=literal(name)))
    # A function of the user's own may have that name.
    if not (found and home and run(_HAS_LOOKUP.format(key=literal(key)))):
        return None
    upper, lower = (f"{ident(home)}.aegis_lookup('{each}', {literal(key)})" for each in "Aa")
    is_caseless = run(f"SELECT {upper} = {lower}")[0]
    return Matcher(found[0], name, found[1], is_caseless)
