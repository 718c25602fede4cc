"""Finds pgcrypto's messages wherever a column holds one: whole, or inside JSON, text or an array.

The server picks out what looks like the start of a message, and the client parses it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import psycopg

from aegis_migrate.ciphers import recognition
from aegis_migrate.database import catalog, hosting
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import READ_SETTINGS, Database, is_lost
from aegis_migrate.database.quoting import ROW, Relation, ident, literal, shown
from aegis_migrate.discovery.progress import Progress
from aegis_migrate.discovery.search import Survey, matches, past_row_security
from aegis_migrate.playbook.write import Unsearched
from aegis_migrate.schema import state_store

_PAGES_AT_ONCE = 2000
_PAGES_FOR_INIT = 200
_CANDIDATES = 50
_LONGEST_START = 4800  # the first packet under a 4096-bit key, in three layers of hex, and more
_SETTINGS = {**READ_SETTINGS, "lock_timeout": "2s", "statement_timeout": "30s"}
_SETTINGS |= {"bytea_output": "hex", "max_parallel_workers_per_gather": "0"}
_ARMOR, _ESCAPED = "-----BEGIN PGP MESSAGE", r"\\+303\\+015\\+004"
_START = rf"{_ARMOR}|{_ESCAPED}|\m{recognition.encoded_start_pattern()}"
# A partition, and a column that a child inherits, is searched with the parent.
_TABLES = """
    SELECT n.nspname, c.relname, c.relkind::text,
           array_agg(a.attname::text ORDER BY a.attnum),
           array_agg(format_type(a.atttypid, NULL) ORDER BY a.attnum),
           array_agg('bytea'::regtype IN (t.oid, t.typbasetype) ORDER BY a.attnum),
           array_agg(has_column_privilege(c.oid, a.attnum, 'SELECT')
                     AND has_schema_privilege(n.oid, 'USAGE') ORDER BY a.attnum),
           row_security_active(c.oid)
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
     AND a.attinhcount = 0
    JOIN pg_type t ON t.oid = a.atttypid
    WHERE c.relkind IN ('r', 'p', 'm') AND c.relispopulated AND NOT c.relispartition
      AND c.relpersistence <> 't' AND n.nspname !~ '^pg_'
      AND n.nspname NOT IN ('information_schema', 'aegis', 'aegis_migrate')
      AND t.typcategory IN ('S', 'U', 'A', 'C') AND t.typname NOT IN ('uuid', 'tsvector', 'vector')
    GROUP BY c.oid, n.oid ORDER BY 1, 2"""
_SIZES = f"""SELECT pg_relation_size(oid) / current_setting('block_size')::int FROM pg_class
    WHERE oid IN {TREE} AND relkind IN ('r', 'm')"""


@dataclass(frozen=True)
class Holder:
    """A column in which a message was found."""

    table: Relation
    column: str
    type: str
    is_materialized: bool

    def __str__(self) -> str:
        return f"{self.table}.{shown(self.column)}"

    @property
    def description(self) -> str:
        place = ", in a materialized view" * self.is_materialized
        return f"it holds pgcrypto values ({self.type}{place})"


@dataclass
class Copies:
    holders: list[Holder] = field(default_factory=list)
    sampled_only: list[Relation] = field(default_factory=list)
    unsearched: list[Unsearched] = field(default_factory=list)


def search(db: Database, pages: int | None, is_wanted: Callable[[Relation, str], bool]) -> Copies:
    """Reads about this many pages of each table, or with None, all of them."""
    result, tables = Copies(), db.rows(_TABLES)
    progress = Progress()
    for number, (schema, name, kind, *facts, is_filtered) in enumerate(tables, start=1):
        table = Relation(schema, name)
        columns = [each for each in zip(*facts, strict=True) if is_wanted(table, each[0])]
        if obstacles := list(_obstacles(db, table, columns, is_filtered)):
            result.unsearched += obstacles
            columns = [each for each in columns if each[3] and not is_filtered]
        try:
            parts = _parts(db, table, pages, result) if columns else []
            source = f"{table.sql} AS {ROW}"
            for done, part in enumerate(parts):
                for each in list(columns):
                    where = f"table {number} of {len(tables)}, {done / len(parts):.0%} read"
                    progress.say(f"Searching {table} ({where}).")
                    if _has_message(db, f"{source} {part}", each[0], each[2]):
                        result.holders.append(Holder(table, each[0], each[1], kind == "m"))
                        columns.remove(each)
        except psycopg.Error as error:
            if is_lost(error):
                raise
            remedy = "Correct that, or try again later."
            result.unsearched.append(Unsearched(str(table), _cause(error), remedy))
    return result


def beside(db: Database, survey: Survey, patterns: Sequence[str]) -> Copies:
    """For `init`: a quick look at the columns that the survey has not accounted for."""
    known = {(each.table, each.column) for each in survey.sampled}
    known |= {
        (target.table, name)
        for state in state_store.load_all(db)
        for target in state.targets
        for name in (target.legacy_column, target.new_column)
    }

    def is_wanted(table: Relation, column: str) -> bool:
        is_named = not patterns or any(matches(table, pattern) for pattern in patterns)
        return is_named and (table, column) not in known

    found = search(db, _PAGES_FOR_INIT, is_wanted)
    named = {each.table for each in survey.unsearched}
    return replace(found, unsearched=[e for e in found.unsearched if e.table not in named])


def _cause(error: psycopg.Error) -> str:
    if isinstance(error, psycopg.errors.LockNotAvailable):
        return "another transaction has it locked"
    return str(error.diag.message_primary)


def _obstacles(
    db: Database, table: Relation, columns: list[tuple[str, str, bool, bool]], is_filtered: bool
) -> Iterator[Unsearched]:
    if hidden := [shown(name) for name, _, _, may_read in columns if not may_read]:
        role, schema = catalog.quote_ident(db), catalog.quote_ident(db, table.schema)
        yield Unsearched(
            str(table),
            f"this role may not read {', '.join(hidden)}",
            f"Have {hosting.grantor(db)} run: GRANT USAGE ON SCHEMA {schema} TO {role}; "
            f"GRANT SELECT ON {catalog.quote_table(db, table)} TO {role};",
        )
    if columns and is_filtered:
        yield Unsearched(
            str(table),
            "its row-level security would hide rows from this role",
            _past_policies(db, table),
        )


def _past_policies(db: Database, table: Relation) -> str:
    remedy = f"Have {past_row_security(db)}"
    is_owner = "SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = $1::regclass"
    if db.value("SELECT has_schema_privilege($1, 'USAGE')", table.schema) and db.value(
        is_owner, table.sql
    ):
        remedy += " Or, as the owner, make it NO FORCE ROW LEVEL SECURITY until the search is done."
    return f"{remedy} Don't do that if an application logs in as this role."


def _parts(db: Database, table: Relation, pages: int | None, result: Copies) -> list[str]:
    """Each is read in a transaction of its own, so that none holds a snapshot for long."""
    with db.transaction(undo=False, **_SETTINGS):
        sizes = [size or 0 for size in db.column(_SIZES, table.sql)]
    if pages is not None and sum(sizes) > pages:
        result.sampled_only.append(table)
        return [f"TABLESAMPLE SYSTEM ({100 * pages / sum(sizes)}) REPEATABLE (0) WHERE true"]
    step = max(16, _PAGES_AT_ONCE * max(sizes, default=0) // max(1, sum(sizes)))
    return [
        f"WHERE {ROW}.ctid >= '({first},0)' AND {ROW}.ctid < '({first + step},0)'"
        for first in range(0, max(sizes, default=0), step)
    ]


def _has_message(db: Database, source: str, column: str, is_bytea: bool) -> bool:
    value = f"{ROW}.{ident(column)}"
    text = f'{value}::text COLLATE "C"'
    if is_bytea:  # either the message itself, or text that starts with one
        start = f"substr({value}::bytea, 1, {_LONGEST_START})"
        text = f"""(CASE WHEN {start} >= decode('80', 'hex')
            THEN encode({start}, 'hex') ELSE encode({start}, 'escape') END) COLLATE "C" """
    found = f"substr({text}, regexp_instr({text}, {literal(_START)}), {_LONGEST_START})"
    with db.transaction(undo=False, **_SETTINGS):
        candidates = db.column(
            f"SELECT {catalog.utf8_bytes_sql(found)} FROM {source}"
            f" AND {text} ~ {literal(_START)} LIMIT {_CANDIDATES}"
        )
    return any(recognition.begins_with_message(each, takes_any_armor=True) for each in candidates)
