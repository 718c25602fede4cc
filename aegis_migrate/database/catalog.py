"""Facts about the user's tables."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import psycopg

from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ROW, Relation, ident, literal, sql_file

# The table $1, with all its partitions or INHERITS children, as a subquery. It takes no lock.
TREE = """(WITH RECURSIVE tree (oid) AS (SELECT $1::regclass
    UNION SELECT inhrelid::regclass FROM tree JOIN pg_inherits ON inhparent = oid) TABLE tree)"""
# An SQL_ASCII database can hold bytes that are not UTF-8, and refuses to send those as text.
_UTF8_BYTES = """pg_catalog.convert_to({}, CASE pg_catalog.getdatabaseencoding()
    WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END)"""
COLUMN = sql_file(__file__, "column.sql").replace(
    "{comment}", _UTF8_BYTES.format("col_description(a.attrelid, a.attnum)")
)
_ESCAPED_LITERAL = """CASE WHEN {0}::text COLLATE "C" ~ '^[ -~]*$'
    THEN pg_catalog.quote_literal({0})
    ELSE 'E''' || pg_catalog.replace(pg_catalog.encode(
        pg_catalog.convert_to({0}::text, 'SQL_ASCII'), 'escape'), '''', '''''') || '''' END"""


@dataclass(frozen=True)
class Leaf:
    """A table or partition that holds rows."""

    relation: Relation
    oid: int
    pages: int
    file: int  # changes with every rewrite


@dataclass(frozen=True)
class ColumnFacts:
    type: str
    not_null: bool
    generated: bool
    comment: str | None
    collation: str | None
    storage: str | None  # if not the type's own
    grants: list[dict[str, Any]]


def utf8_bytes_sql(expression: str) -> str:
    """SQL for text that people wrote, such as a function's body. `decode_text` reads the result."""
    return _UTF8_BYTES.format(expression)


def decode_text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def leaves(db: Database, table: Relation) -> list[Leaf]:
    found = db.rows(
        f"""SELECT n.nspname, c.relname, c.oid, pg_relation_filenode(c.oid),
               pg_relation_size(c.oid) / current_setting('block_size')::int
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE c.oid IN {TREE} AND c.relkind = 'r' ORDER BY 1, 2""",
        table.sql,
    )
    return [Leaf(Relation(s, name), oid, pages or 0, file) for s, name, oid, file, pages in found]


def partitioned_upwards(db: Database, table: Relation) -> list[Relation]:
    """The partitioned tables of a tree, each before its parent."""
    found = db.rows(
        """SELECT n.nspname, c.relname FROM pg_partition_tree($1::regclass) tree
        JOIN pg_class c ON c.oid = tree.relid JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE NOT tree.isleaf ORDER BY tree.level DESC, 1, 2""",
        table.sql,
    )
    return [Relation(*row) for row in found]


def column(db: Database, table: Relation, name: str) -> ColumnFacts | None:
    found = db.rows(COLUMN, table.schema, table.name, name)
    if not found:
        return None
    return replace(ColumnFacts(*found[0]), comment=decode_text(found[0][3]) or None)


def length_limit(column_type: str) -> int | None:
    found = re.fullmatch(r"character varying\((\d+)\)", column_type)
    return int(found[1]) if found else None


def quote_ident(db: Database, name: str | None = None) -> str:
    """A name, or else the current role's, for SQL that a person will run: keywords are quoted."""
    return str(db.value("SELECT quote_ident(coalesce($1::text, current_user::text))", name))


def quote_table(db: Database, table: Relation) -> str:
    """A table's name for SQL that a person will run, under any search_path."""
    return str(db.value("SELECT format('%I.%I', $1::text, $2::text)", table.schema, table.name))


def extension_schema(db: Database, name: str) -> str | None:
    schema: str | None = db.value(
        "SELECT n.nspname FROM pg_extension e JOIN pg_namespace n ON n.oid = e.extnamespace"
        " WHERE e.extname = $1",
        name,
    )
    return schema


def is_extension_available(db: Database) -> bool:
    """True if pg_aegis is installed on the server's host."""
    return bool(db.value("SELECT true FROM pg_available_extensions WHERE name = 'pg_aegis'"))


def extension_status(db: Database) -> dict[str, Any] | None:
    """What pg_aegis reports on this server; None if the database has no pg_aegis."""
    schema = extension_schema(db, "pg_aegis")
    if schema is None:
        return None
    status: dict[str, Any] = json.loads(db.value(f"SELECT {ident(schema)}.aegis_status()::text"))
    return status


def row_key_sql(db: Database, table: Relation, without: Sequence[str] = ()) -> str:
    """SQL that gives a WHERE clause for each row: on a unique key, or else on its ctid.

    A key that has one of the columns `without` is passed over. Where a row of a child or of
    another partition may have the same key, the clause names the row's table too.
    """
    found = db.rows(
        """SELECT array_agg(a.attname::text ORDER BY k.position), (
            SELECT relkind = 'I' OR relispartition FROM pg_class WHERE oid = i.indexrelid)
        FROM pg_index i, unnest(i.indkey[0:i.indnkeyatts - 1]) WITH ORDINALITY k(attnum, position),
             pg_attribute a
        WHERE i.indrelid = $1::regclass AND i.indisunique AND i.indisvalid AND i.indpred IS NULL
          AND i.indexprs IS NULL AND a.attrelid = i.indrelid AND a.attnum = k.attnum
        GROUP BY i.indexrelid, i.indisprimary
        HAVING bool_and(a.attnotnull AND a.attname <> ALL ($2::name[])
                        AND (i.indisprimary OR a.atttypid <> 'bytea'::regtype))
        ORDER BY i.indisprimary DESC, i.indexrelid LIMIT 1""",
        table.sql,
        list(without),
    )
    names, spans_partitions = found[0] if found else (["ctid"], False)
    placeholder, value = "%L", "{}"
    if db.encoding == "SQL_ASCII":
        placeholder, value = "%s", _ESCAPED_LITERAL
    pattern = " AND ".join([f"%I = {placeholder}"] * len(names))
    pairs = ", ".join(f"{literal(name)}, {value.format(f'{ROW}.{ident(name)}')}" for name in names)
    has_kin = "SELECT EXISTS (SELECT FROM pg_inherits WHERE $1::regclass IN (inhrelid, inhparent))"
    if not spans_partitions and db.value(has_kin, table.sql):
        pattern += f" AND tableoid = {placeholder}::regclass"
        pairs += ", " + value.format(f"{ROW}.tableoid::pg_catalog.regclass::text")
    return f"pg_catalog.format('{pattern}', {pairs})"


def may_silence_triggers(db: Database) -> bool:
    """Found by trying, since hosted services grant this in ways that no catalog shows."""
    try:
        with db.transaction(undo=True, session_replication_role="replica"):
            return True
    except psycopg.errors.InsufficientPrivilege:
        return False


def defaults(db: Database, table: Relation, name: str) -> dict[str, str]:
    """That column's DEFAULT in the table and each partition that has one, topmost first."""
    rows = db.rows(
        f"""SELECT (pg_identify_object('pg_class'::regclass, attrelid, 0)).identity, expression
        FROM pg_attribute JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum),
            pg_get_expr(adbin, adrelid) expression
        WHERE attrelid = ANY (ARRAY{TREE}) AND attname = $2 AND attgenerated = ''
          AND expression !~ '^NULL(::|$)' ORDER BY attinhcount""",
        table.sql,
        name,
    )
    return {row[0]: row[1] for row in rows}
