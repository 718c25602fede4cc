"""Rewrites views, and builds materialized views anew.

CREATE OR REPLACE keeps a view's owner, grants, comments, defaults and triggers, but not its
options. A materialized view can't be replaced, so a copy is filled while the old one is still
read, and then takes its name.
"""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from aegis_migrate.checks.usersql import syntax
from aegis_migrate.checks.usersql.syntax import Unparsable
from aegis_migrate.database import catalog
from aegis_migrate.database.quoting import Relation, sql_file
from aegis_migrate.discovery.rewrite import passphrases
from aegis_migrate.discovery.rewrite.change import Change, Context
from aegis_migrate.discovery.rewrite.fetches import Fetches
from aegis_migrate.discovery.rewrite.functions import UNPARSABLE
from aegis_migrate.discovery.rewrite.queries import Queries
from aegis_migrate.discovery.rewrite.reading import Reading
from aegis_migrate.discovery.rewrite.source import Doubt, Source

log = logging.getLogger(__name__)

MATERIALIZED = "materialized view"
_VIEW = """
    SELECT c.oid, n.nspname, c.relname, c.relkind = 'm', pg_get_userbyid(c.relowner),
        concat(' USING ' || quote_ident(nullif(a.amname, 'heap')),
               ' WITH (' || (
                   SELECT string_agg(format('%s%I = %L', of, option_name, option_value), ', ')
                   FROM (VALUES ('', c.reloptions), ('toast.', t.reloptions)) AS o (of, options),
                        pg_options_to_table(options)) || ')',
               ' TABLESPACE ' || quote_ident(s.spcname))
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    LEFT JOIN pg_am a ON a.oid = c.relam LEFT JOIN pg_tablespace s ON s.oid = c.reltablespace
    LEFT JOIN pg_class t ON t.oid = c.reltoastrelid
    WHERE c.relpersistence <> 't' AND c.oid IN (
        SELECT r.ev_class FROM pg_depend d JOIN pg_rewrite r ON r.oid = d.objid
        WHERE d.classid = 'pg_rewrite'::regclass AND r.rulename = '_RETURN'
          AND d.refclassid = 'pg_class'::regclass AND d.refobjid = ANY ($1::oid[])
          AND r.ev_class <> d.refobjid) ORDER BY 2, 3"""
# What depends on a materialized view or on its row type, other than a view's query.
_PINNING = """
    SELECT DISTINCT pg_describe_object(d.classid, d.objid, 0) FROM pg_depend d
    JOIN pg_class c ON c.oid = $1::oid JOIN pg_type t ON t.oid = c.reltype
    LEFT JOIN pg_rewrite r ON d.classid = 'pg_rewrite'::regclass AND r.oid = d.objid
    LEFT JOIN pg_class v ON v.oid = r.ev_class
    WHERE (d.deptype = 'n' OR d.classid = 'pg_statistic_ext'::regclass)
      AND (d.refclassid = c.tableoid AND d.refobjid = c.oid
           OR d.refclassid = t.tableoid AND d.refobjid IN (t.oid, t.typarray))
      AND v.oid IS DISTINCT FROM c.oid
      AND (v.relkind = 'v' AND r.rulename = '_RETURN') IS NOT TRUE ORDER BY 1"""
# The names of a view's columns that PostgreSQL writes through to the table by itself.
_WRITABLE = """SELECT attname::text FROM pg_attribute WHERE attrelid = $1::oid AND attnum > 0
    AND pg_column_is_updatable(attrelid, attnum, false) AND NOT EXISTS (
        SELECT FROM pg_trigger WHERE tgrelid = attrelid AND tgtype & 64 <> 0)"""
_WRITTEN = (
    "it may be written to, and a column that comes from the reader can't be: give the view an "
    "INSTEAD OF trigger, or write to the table"
)
_ATTRIBUTES = sql_file(__file__, "materialized.sql")


@dataclass(frozen=True)
class _View:
    oid: int
    schema: str
    name: str
    is_materialized: bool
    owner: str
    options: str

    @property
    def relation(self) -> Relation:
        return Relation(self.schema, self.name)


def changes(context: Context) -> Iterator[Change]:
    for view in _views_on(context, list(context.names.migrated)):
        change = _query(context, view)
        if change.forward == change.undo and not change.doubts:
            continue
        if change.doubts:
            yield change
        elif view.is_materialized:
            yield _rebuilt(context, view, change)
        else:
            yield _replaced(view, change)


def _views_on(context: Context, tables: list[int]) -> list[_View]:
    return [_View(*row) for row in context.db.rows(_VIEW, tables)]


def _query(context: Context, view: _View, is_rebound: bool = False) -> Change:
    """A change whose statements are only the view's query, new and old.

    A view that is bound to a new materialized view goes into the files even with no edit.
    """
    names = context.names
    change = Change(MATERIALIZED if view.is_materialized else "view", names.relation(view.relation))
    printed = catalog.utf8_bytes_sql("pg_get_viewdef($1::oid)")
    try:
        source = Source(context.db.value(f"SELECT {printed}", view.oid).removesuffix(b";"))
        queries = Queries(Reading(names.catalog, source=source), names, path=["pg_catalog"])
        queries.sql(syntax.parse(source.text))
    except Unparsable:
        return replace(change, doubts=[Doubt(0, UNPARSABLE)])
    queries.finish()
    keys = passphrases.Origins().trace(passphrases.keys_in(queries.trees, names), source, [])
    holding = passphrases.holding(source.tokens, {*context.secrets, *keys.constants})
    kept = [token for token in holding if source.is_kept(token.start)]
    for token in kept if (source.edits or is_rebound) and not source.doubts else ():
        source.doubt(token.start, passphrases.HOLDS_ONE)
    fetched = Fetches(queries.reading, names, queries.trees)
    fetched.doubt_the_rest()
    if _loses_writes(context, view, queries):
        source.doubt(-1, _WRITTEN)
    if view.is_materialized:
        source.doubts += context.owner_doubts(view.owner, queries.used)
    elif readers := context.readers_without_key(view.oid, queries.used):
        log.warning(
            "Once the %s is rewritten, these roles can't read its plaintext: %s. "
            "Add those that need it to `roles`.",
            change,
            ", ".join(readers),
        )
    if source.doubts:
        return replace(change, doubts=source.doubts)
    context.fetches.update(fetched.needless)
    return replace(change, forward=[source.edited().decode()], undo=[source.text.decode()])


def _loses_writes(context: Context, view: _View, queries: Queries) -> bool:
    """True if a plain column can be written through the view, and some SQL seems to do that."""
    rewritten = {
        item["name"] or item["val"]["fields"][-1]
        for item in queries.trees[0]["target_list"]
        if item["val"].kind == "ColumnRef" and not queries.source.is_kept(item["val"].at)
    }
    if rewritten.isdisjoint(context.db.column(_WRITABLE, view.oid)):
        return False
    name = re.escape(view.name.replace('"', '""'))
    writes = re.compile(rf'(?i)\b(into|update|copy)\s+(only\s+)?(\S+\.)?"?{name}(?!\w)')
    bodies = context.db.column(f"SELECT {catalog.utf8_bytes_sql('prosrc')} FROM pg_proc")
    return any(writes.search(catalog.decode_text(each)) for each in bodies)


def _replaced(view: _View, change: Change) -> Change:
    head = f"CREATE OR REPLACE VIEW {change.name}{view.options} AS\n"
    return replace(change, forward=[head + change.forward[0]], undo=[head + change.undo[0]])


def _rebuilt(context: Context, view: _View, change: Change) -> Change:
    db, quote = context.db, context.names.quote
    pinning, readers = db.column(_PINNING, view.oid), []
    for each in _views_on(context, [view.oid]):
        if not each.is_materialized:
            query = _query(context, each, is_rebound=True)
            pinning += [f"{query}, which is left alone,"] * bool(query.doubts)
            readers += [] if query.doubts else [_replaced(each, query)]
    if pinning:
        reasons = (f"it must be made anew, and the {each} depends on it" for each in pinning)
        return Change(change.kind, change.name, doubts=[Doubt(0, each) for each in reasons])

    new, old = f"aegis_new_{view.oid}", f"aegis_old_{view.oid}"
    attributes = db.rows(_ATTRIBUTES, view.oid, new)

    def statements(query: str, rebinding: list[str]) -> list[str]:
        copy = quote(view.schema, new)
        return [
            f"CREATE MATERIALIZED VIEW {copy}{view.options} AS\n{query}\nWITH NO DATA",
            *(sql for is_late, sql in attributes if not is_late),
            f"ALTER MATERIALIZED VIEW {change.name} RENAME TO {old}",
            f"ALTER MATERIALIZED VIEW {copy} RENAME TO {quote(view.name)}",
            *rebinding,
            f"DROP MATERIALIZED VIEW {quote(view.schema, old)}",
            *(sql for is_late, sql in attributes if is_late),
        ]

    return replace(
        change,
        forward=statements(change.forward[0], [each.forward[0] for each in readers]),
        undo=statements(change.undo[0], [each.undo[0] for each in readers]),
    )
