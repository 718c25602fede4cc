"""What pg_stat_statements has seen. Its texts can hold secrets: never show one."""

import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import psycopg

from aegis_migrate.checks.usersql import syntax
from aegis_migrate.checks.usersql.expressions import RUNS_SQL
from aegis_migrate.checks.usersql.plpgsql import Body, Function
from aegis_migrate.checks.usersql.queries import parsed
from aegis_migrate.checks.usersql.tables import Tables
from aegis_migrate.checks.usersql.usage import Column, Row, Usage
from aegis_migrate.database import catalog, hosting
from aegis_migrate.database.connection import Database, Unreachable
from aegis_migrate.database.quoting import ROW, ident, sql_file
from aegis_migrate.locking import standbys

_OURS = re.compile(rf"\b({ROW}|aegis_migrate)\b")
_RUNS_SQL = re.compile(rf"\b(execute|{'|'.join(RUNS_SQL)})\b", re.IGNORECASE)
# Any other statement changes the schema or the session, and is not the application at work.
_AT_WORK = re.compile(
    "(Select|Insert|Update|Delete|Merge|Copy|Call|Do|Explain|Prepare|DeclareCursor|CreateTableAs)Stmt"
)
_DUMP = re.compile(r"COPY .+\) TO stdout;?|DECLARE _pg_dump_cursor .+", re.DOTALL)
_UNTRACKED = sql_file(__file__, "untracked.sql")
_CREATE = "CREATE EXTENSION IF NOT EXISTS pg_stat_statements;"
_HAS_AGE = "SELECT true FROM pg_attribute WHERE attrelid = $1::regclass AND attname = 'stats_since'"
_READERS = """SELECT r.oid FROM pg_roles r, pg_class c
    WHERE c.relname = $2 AND c.relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = $1)
      AND has_any_column_privilege(r.oid, c.oid, 'SELECT, INSERT, UPDATE')"""


@dataclass(eq=False)
class Statement:
    id: int
    role: str
    label: str  # what its count of calls is stored under
    calls: int
    rows: int
    age: float | None  # the seconds since its first call, from PostgreSQL 17 on
    sql: str = field(repr=False)  # as it was recorded
    usage: Usage = field(repr=False)
    returns: Row = field(repr=False)

    @cached_property
    def text(self) -> str:
        return syntax.without_constants(self.sql)

    def __str__(self) -> str:
        return f"`{textwrap.shorten(self.text, 120, placeholder=' ...')}`, {self.label}"


class BlindSpot(NamedTuple):
    cause: str
    remedy: str


@dataclass
class Seen:
    statements: list[Statement]
    blind_spots: list[BlindSpot]  # why it may be missing statements at this moment
    calls: dict[str, int] = field(default_factory=dict, repr=False)  # of every statement
    # The calls of each role's rarest and commonest statement.
    samples: dict[str, int] = field(default_factory=dict)
    reset_at: str = ""
    evictions: int = 0


def application_statements(
    db: Database,
    tables: Tables,
    replicas: Sequence[str] = (),
    is_wanted: Callable[[str], object] | None = None,
) -> Seen:
    """Those that `is_wanted` or that may use `tables.ours`, here and on the standbys."""
    wanted = is_wanted or (lambda text: tables.mentioned_in(text) or _RUNS_SQL.search(text))
    seen = _on_server(db, tables, wanted, "")
    for dsn in () if seen.blind_spots else replicas:
        where = f" on the replica {standbys.replica_name(dsn)}"
        try:
            with standbys.connect(dsn) as standby:
                if not standby.value("SELECT pg_is_in_recovery()"):
                    continue
                other = _on_server(standby, tables, wanted, where)
        except (Unreachable, psycopg.OperationalError):
            other = _blind("there is no answer", "Start it, or take it out of `cutover.replicas`.")
        seen.statements += other.statements
        seen.blind_spots += [BlindSpot(e.cause + where, e.remedy) for e in other.blind_spots]
        seen.calls |= other.calls
        seen.samples |= other.samples
        seen.reset_at += f", {other.reset_at}"
        seen.evictions += other.evictions
    return seen


def _on_server(db: Database, tables: Tables, wanted: Callable[[str], object], where: str) -> Seen:
    schema = catalog.extension_schema(db, "pg_stat_statements")
    if schema is None:
        cause = "pg_stat_statements is not installed in this database"
        is_loaded = db.value("SELECT true FROM pg_settings WHERE name = 'pg_stat_statements.max'")
        remedy = f"{hosting.allow(db, 'pg_stat_statements')}{_ask(db)} {_CREATE}"
        return _blind(cause, remedy if is_loaded else f"{_preload(db)} {remedy}")
    role, views = catalog.quote_ident(db), f"{ident(schema)}.pg_stat_statements"
    try:
        with db.transaction(undo=True):
            has_info = db.has_relation(schema, "pg_stat_statements_info")
            age = "extract(epoch FROM now() - min(stats_since))::float8"
            found = db.rows(
                f"""SELECT queryid, userid, userid::regrole::text,
                    sum(calls)::bigint, sum(rows)::bigint,
                    {age if db.value(_HAS_AGE, views) else "NULL"},
                    {"bool_or(toplevel)" if has_info else "true"},
                    {catalog.utf8_bytes_sql("min(query)")}
                FROM {views}
                WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
                GROUP BY 1, 2 ORDER BY 4, 1"""
            )
            info = f"SELECT extract(epoch FROM stats_reset)::text, dealloc FROM {views}_info"
            reset_at, evictions = db.rows(info)[0] if has_info else ("", 0)
    except psycopg.errors.ObjectNotInPrerequisiteState:
        return _blind("pg_stat_statements is not preloaded", _preload(db))
    except psycopg.errors.InsufficientPrivilege:
        typed = catalog.quote_ident(db, schema)
        return _blind(
            "this role may not read pg_stat_statements",
            f"Have {hosting.grantor(db)} run, in this database: "
            f"GRANT USAGE ON SCHEMA {typed} TO {role}; Then run: GRANT SELECT ON "
            f"{typed}.pg_stat_statements, {typed}.pg_stat_statements_info TO {role};",
        )
    spots = _untracked(db, tables)
    if not has_info:
        remedy = f"{_ask(db)} ALTER EXTENSION pg_stat_statements UPDATE;"
        spots.append(BlindSpot("pg_stat_statements is too old to report resets", remedy))
    if any(number is None for number, *_ in found):
        remedy = f"{_ask(db)} GRANT pg_read_all_stats TO {role};"
        spots.append(BlindSpot("other roles' statements need pg_read_all_stats", remedy))
    seen = Seen([], spots, reset_at=reset_at, evictions=evictions)
    # From PostgreSQL 18 on, a statement may be counted under the text of one on another table.
    shared = tables.moving if db.connection.info.server_version >= 180000 else {}
    readers = {t: set(db.column(_READERS, t.schema, t.name)) for t in {t for t, _ in shared}}
    rarest: dict[str, str] = {}
    commonest = {}
    for number, user_id, user, calls, rows, age, is_top, raw in (row for row in found if row[0]):
        label, text = f"queryid {number} (role {user}){where}", catalog.decode_text(raw)
        seen.calls[label], commonest[user] = calls, label
        rarest.setdefault(user, label)
        usable, is_wanted = [c for c in shared if user_id in readers[c[0]]], wanted(text)
        if (is_wanted or usable) and not _OURS.search(text):
            usage, returns = read(tables, text, is_top)
            usage.doubts.update(_hidden(tables, usage, returns, usable))
            if is_wanted or usage.doubts:
                each = Statement(number, user, label, calls, rows, age, text, usage, returns)
                seen.statements.append(each)
    seen.samples = {name: seen.calls[name] for name in (*rarest.values(), *commonest.values())}
    return seen


def read(tables: Tables, text: str, is_top: bool = True) -> tuple[Usage, Row]:
    """What a statement uses, and the row that its client gets."""
    trees = parsed(text)
    if trees and not any(_AT_WORK.fullmatch(each.kind) for each in trees):
        return Usage(), ()
    if not is_top:  # a piece of a function, which keeps its row
        return Body(tables).analyse(Function(text, "plpgsql")).usage, ()
    body = Body(tables).analyse(Function(text))
    # pg_dump takes its columns from the catalog each time, so it lists the new one too.
    new_columns = {(table, new) for (table, _), new in tables.moving.items()}
    if _DUMP.fullmatch(text) and new_columns & body.usage.columns:
        return Usage(), ()
    return body.usage, body.result


def _hidden(tables: Tables, usage: Usage, returns: Row, usable: list[Column]) -> Iterator[Column]:
    """The columns that the same statement would use if one of its aliases meant their table.

    The query id then takes in a table's alias and its columns' numbers, but not the table.
    """
    for table, name in usable:
        ours = {each.number: each.type for each in tables.columns(table).values()}
        legacy = tables.columns(table).get(name)
        for other, alias in usage.aliases:
            if other == table or (alias == other.name and table not in tables.candidates([alias])):
                continue
            is_whole = other in usage.rows and other not in returns
            used = {
                each.number: each.type if (other, n) in usage.operands else ours.get(each.number)
                for n, each in tables.columns(other).items()
                if (other, n) in usage.columns or (other, n) in usage.reached or other in returns
            }
            if legacy and used.items() <= ours.items() and (is_whole or legacy.number in used):
                yield table, name


def _blind(cause: str, remedy: str) -> Seen:
    return Seen([], [BlindSpot(cause, remedy)])


def _ask(db: Database) -> str:
    return f"Have {hosting.administrator(db)} run, in this database:"


def _preload(db: Database) -> str:
    where = hosting.where_to_set(db)
    return f"Add pg_stat_statements to shared_preload_libraries{where}, and restart the server."


def _untracked(db: Database, names: Tables) -> list[BlindSpot]:
    """The settings that switch tracking off for a role that can use one of the tables."""
    tables = [(each.schema, each.name) for each in names.ours]
    spots = []
    for setting, value, role, database, is_servers in db.rows(
        _UNTRACKED, [schema for schema, _ in tables], [name for _, name in tables]
    ):
        wanted = {"compute_query_id": "auto", "pg_stat_statements.track": "top"}.get(setting, "on")
        where = f"for the role {role}" if role else "in this database"
        scope = f"ROLE {role}" + f" IN DATABASE {database}" * bool(database)
        if not role:  # this outranks the server's setting
            scope = f"DATABASE {catalog.quote_ident(db, db.connection.info.dbname)}"
        cause = f"{setting} is {value} {'on this server' if is_servers else where}"
        if value is None:
            cause = f"this role's own {setting} hides the server's"
        remedy = f"{_ask(db)} ALTER {scope} SET {setting} = '{wanted}';"
        if is_servers and (place := hosting.where_to_set(db)):
            remedy = f"Set {setting} to {wanted}{place}."
        spots.append(BlindSpot(cause, f"{remedy} Then have the application reconnect."))
    return spots
