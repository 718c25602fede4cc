"""Our indexes on a column that has a lookup. They need no extension."""

import hashlib
import re
from collections.abc import Collection
from dataclasses import replace

from aegis_migrate.database import catalog
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database
from aegis_migrate.database.indexes import Index
from aegis_migrate.database.quoting import do_block, fitted, ident, literal
from aegis_migrate.schema import closing
from aegis_migrate.schema.sealed import SealedColumn
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

NAME = re.compile(r"aegis_[0-9a-f]{8}_")
# Those that PostgreSQL made for a later partition have other names, and go with their parent.
_OURS = f"""FROM pg_catalog.pg_index i JOIN pg_catalog.pg_class c ON c.oid = i.indexrelid
    WHERE i.indrelid IN {TREE} AND pg_catalog.starts_with(c.relname, $2) AND NOT c.relispartition"""
_EQUAL = """SELECT c.relname::text FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
    WHERE i.indrelid = $1::regclass AND i.indisvalid AND i.indisunique = $4
      AND NOT i.indnullsnotdistinct
      AND substring(pg_get_indexdef(i.indexrelid) FROM ' USING btree (.*)') = format(
          '(substr(%I, 6, 16)%s)', $2::text,
          (SELECT string_agg(', ' || quote_ident(name), '') FROM unnest($3::text[]) name))
    ORDER BY c.relname <> $5, 1 LIMIT 1"""


def prefix(target: SealedColumn) -> str:
    """What the name of each begins with, on a partition too."""
    return f"aegis_{target.slug[:8]}_"


def tag_sql(value: str) -> str:
    """The tag inside a sealed value."""
    return f"pg_catalog.substr({value}, 6, 16)"


def of_tags(target: SealedColumn) -> Index:
    keys = [tag_sql(target.new_sql), *map(ident, target.unique or ())]
    return Index(fitted(prefix(target), target.column, "_lookup"), keys, target.unique is not None)


def next_of_tags(target: SealedColumn) -> Index:
    """The same, under the name that it has while it is built beside the one that it replaces."""
    index = of_tags(target)
    digest = hashlib.sha256(repr(target.unique).encode()).hexdigest()[:8]
    return replace(index, name=f"{prefix(target)}next_{digest}")


def is_next(name: str) -> bool:
    return bool(re.fullmatch(rf"{NAME.pattern}next_[0-9a-f]{{8}}(_[0-9a-f]{{8}})?", name))


def put_in_place(db: Database, target: SealedColumn, present: str) -> list[str]:
    """Gives the index that is called `present` our name, and drops all our others."""
    ours, table = of_tags(target), target.table
    places = {
        (leaf.relation.schema, replace(ours, name=present).name_on(table, leaf)): ours.name_on(
            table, leaf
        )
        for leaf in catalog.leaves(db, table)
    } | {(table.schema, present): ours.name}
    renames = [
        f"ALTER INDEX IF EXISTS {ident(*old)} RENAME TO {ident(new)}"
        for old, new in places.items()
        if old[1] != new
    ]
    return [*remove(target, apart_from=[name for _, name in places]), *renames]


def of_unfilled_rows(target: Target) -> Index:
    """For the rows that have no tag. It is nearly always empty, and goes with the legacy column."""
    where = f"{target.new_sql} IS NULL AND {target.legacy_sql} IS NOT NULL"
    keys = [f"pg_catalog.num_nulls({column})" for column in (target.new_sql, target.legacy_sql)]
    return Index(fitted(prefix(target), target.column, "_unfilled"), keys, where=where)


def is_unfilled_sql(target: Target, row: str) -> str:
    """It says the same twice, once in that index's keys, so that the planner expects few rows.

    It takes the two columns' NULLs for independent. From those tests alone it would expect up to a
    quarter of the table, and give each search parallel workers and JIT.
    """
    new, legacy = f"{row}.{target.new_sql}", f"{row}.{target.legacy_sql}"
    return (
        f"{new} IS NULL AND {legacy} IS NOT NULL"
        f" AND pg_catalog.num_nulls({new}) = 1 AND pg_catalog.num_nulls({legacy}) = 0"
    )


def is_marked_sql(target: SealedColumn, row: str) -> str:
    """A marker's tag begins with eight zeros, so the index on tags finds it."""
    new = f"{row}.{target.new_sql}"
    lowest, highest = (f"pg_catalog.decode('{'00' * 8}{end * 8}', 'hex')" for end in ("00", "ff"))
    return f"{tag_sql(new)} BETWEEN {lowest} AND {highest} AND {closing.is_marker_sql(new)}"


def needed(target: Target, state: State) -> list[Index]:
    """Those that searches rely on after the flip."""
    if not target.lookup:
        return []
    return [of_tags(target), *([] if state.new_is_master else [of_unfilled_rows(target)])]


def names(db: Database, target: SealedColumn) -> set[str]:
    return set(db.column(f"SELECT c.relname::text {_OURS}", target.table.sql, prefix(target)))


def find_equal(db: Database, target: SealedColumn) -> str | None:
    """The name of a whole index that is defined as ours should be. Ours comes first."""
    index = of_tags(target)
    name: str | None = db.value(
        _EQUAL,
        target.table.sql,
        target.new_column,
        list(target.unique or ()),
        index.is_unique,
        index.name,
    )
    return name


def remove(target: SealedColumn, apart_from: Collection[str] = ()) -> list[str]:
    """They are found under the lock, since a build may begin after this was planned."""
    ours = _OURS.replace("$2", "prefix").replace("$1", "root")
    ours += f" AND c.relname NOT IN ({', '.join(map(literal, apart_from))})" * bool(apart_from)
    code = f"""DECLARE root text := {literal(target.table.sql)};
        prefix text := {literal(prefix(target))}; ours pg_catalog.regclass;
    BEGIN FOR ours IN SELECT c.oid {ours} LOOP
        EXECUTE pg_catalog.format('DROP INDEX %s', ours); END LOOP; END"""
    return [do_block(code)]
