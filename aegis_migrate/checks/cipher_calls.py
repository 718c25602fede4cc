"""How the user's functions, views and recorded statements call pgcrypto for each column.

What is found here is evidence of a column's form. SQL that does not parse just gives none.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import postgast
import psycopg
from postgast import pg_query_pb2 as pg

from aegis_migrate.ciphers import storage
from aegis_migrate.ciphers.legacy import LegacyForm
from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, ident

_CIPHER = re.compile(r"(pgp_sym_|pgp_pub_)?(en|de)crypt(_bytea|_iv)?")
_USERS = "n.nspname !~ '^pg_' AND n.nspname NOT IN ('information_schema', 'aegis', 'aegis_migrate')"
_FUNCTIONS = f"""
    SELECT p.proname, {catalog.utf8_bytes_sql("pg_get_functiondef(p.oid)")}, l.lanname = 'sql',
        ARRAY(SELECT c.relname::text FROM pg_trigger t JOIN pg_class c ON c.oid = t.tgrelid
              WHERE t.tgfoid = p.oid)
    FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang AND l.lanname IN ('sql', 'plpgsql')
    JOIN pg_namespace n ON n.oid = p.pronamespace AND {_USERS}
    WHERE coalesce(pg_get_function_sqlbody(p.oid), p.prosrc) ~* $1"""
# Only those views that call such a function are opened, since that waits for their tables' locks.
_VIEWS = f"""
    SELECT {catalog.utf8_bytes_sql("pg_get_viewdef(c.oid)")} FROM pg_class c
    WHERE c.relkind IN ('v', 'm') AND c.oid IN (
        SELECT r.ev_class FROM pg_rewrite r
        JOIN pg_depend d ON d.classid = r.tableoid AND d.objid = r.oid
        JOIN pg_proc p ON d.refclassid = p.tableoid AND d.refobjid = p.oid WHERE p.proname ~* $1)"""
_STATEMENTS = f"""
    SELECT DISTINCT {catalog.utf8_bytes_sql("query")} FROM {{}}.pg_stat_statements
    WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database()) AND query ~* $1"""
_COLUMNS = f"""
    SELECT n.nspname, array_agg(a.attname::text ORDER BY a.attnum)
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace AND {_USERS}
    JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
    WHERE c.relname = $1 AND c.relkind IN ('r', 'p') GROUP BY 1"""


@dataclass(frozen=True)
class Call:
    """An argument is None if it is not a constant. pg_stat_statements hides all constants."""

    is_raw: bool
    encrypts: bool
    iv: bytes | None  # empty if the function takes none
    options: str | None

    @property
    def converts_crlf(self) -> bool:
        return LegacyForm(options=self.options or "").converts_crlf


_Use = tuple[Relation, str, Call]  # with the column that the call is for


@dataclass
class _Code:
    statements: list[Any]
    name: str = ""
    trigger_tables: Sequence[str] = ()
    constants: Mapping[str, Any] = field(default_factory=dict)  # variables, with their expressions


class CipherCalls:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._found: dict[tuple[Relation, str], set[Call]] = defaultdict(set)
        self._tables: dict[str, dict[str, list[str]]] = {}
        # A function that calls pgcrypto, but not for a column, stands for that call.
        self._wrappers: dict[str, set[Call]] = {}
        for code in _functions(db, "crypt"):
            calls = {call for _, call in self._calls(code.statements, code)}
            if calls and not any(any(self._uses(each, code)) for each in code.statements):
                self._wrappers.setdefault(code.name, set()).update(calls)
        names = "|".join(["crypt", *map(re.escape, self._wrappers)])
        for code in (*_functions(db, names), *_queries(db, names)):
            for statement in code.statements:
                for table, column, call in self._uses(statement, code):
                    self._found[table, column].add(call)

    def of(self, table: Relation, column: str) -> frozenset[Call]:
        return frozenset(self._found.get((table, column), ()))

    def _uses(self, statement: Any, code: _Code) -> Iterator[_Use]:
        tables = [*_all([statement], pg.RangeVar)]
        for name in code.trigger_tables:
            tables += [pg.RangeVar(relname=name, alias={"aliasname": a}) for a in ("new", "old")]

        def of(call: Call, names: Sequence[str], among: Sequence[Any] = tables) -> Iterator[_Use]:
            for table in among:
                if names[-2:-1] in ([], [table.alias.aliasname or table.relname]):
                    for relation, columns in self._resolve(table):
                        if names[-1] in columns:
                            yield relation, names[-1], call

        def encrypting(node: Any) -> list[Call]:
            return [call for _, call in self._calls([node], code) if call.encrypts]

        for node, call in self._calls([statement], code):
            data = node.args if _name(node) in self._wrappers else node.args[:1]
            for names in () if call.encrypts else _columns(data):
                yield from of(call, names)
        for compared in _all([statement], pg.A_Expr):
            for one, other in ((compared.lexpr, compared.rexpr), (compared.rexpr, compared.lexpr)):
                if compared.name[-1].string.sval == "=" and one.HasField("column_ref"):
                    for call in encrypting(other):
                        yield from of(call, next(_columns([one])))
        for write in (*_all([statement], pg.UpdateStmt), *_all([statement], pg.InsertStmt)):
            written = tables if write.relation.relname == "new" else [write.relation]
            for column, value in self._assignments(write):
                for call in encrypting(value):
                    yield from of(call, [column], written)

    def _assignments(self, write: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(write, pg.UpdateStmt):
            return ((each.res_target.name, each) for each in write.target_list)
        select = write.select_stmt.select_stmt
        rows = [each.list.items for each in select.values_lists] or [select.target_list]
        listed = [each.res_target.name for each in write.cols]
        orders = [listed] if listed else [names for _, names in self._resolve(write.relation)]
        return (pair for row in rows for names in orders for pair in zip(names, row, strict=False))

    def _resolve(self, table: Any) -> list[tuple[Relation, list[str]]]:
        """Each table that the name may mean, with its columns."""
        if table.relname not in self._tables:
            self._tables[table.relname] = dict(self._db.rows(_COLUMNS, table.relname))
        return [
            (Relation(schema, table.relname), columns)
            for schema, columns in self._tables[table.relname].items()
            if table.schemaname in ("", schema)
        ]

    def _calls(self, nodes: Sequence[Any], code: _Code) -> Iterator[tuple[Any, Call]]:
        for node in _all(nodes, pg.FuncCall):
            name, arguments = _name(node), [_constant(each, code) for each in node.args]
            if name in self._wrappers:
                yield from ((node, call) for call in self._wrappers[name])
            elif (found := _CIPHER.fullmatch(name)) and len(arguments) >= 2 + (not found[1]):
                has_iv = name.endswith("_iv")
                at = 2 + (has_iv or name.startswith("pgp_pub_de"))
                options = arguments[at] if at < len(arguments) else b""
                text = None if options is None else options.decode(errors="replace")
                yield (
                    node,
                    Call(not found[1], found[2] == "en", arguments[2] if has_iv else b"", text),
                )


def _all(nodes: Sequence[Any], kind: Any) -> Iterator[Any]:
    return (found for node in nodes for found in postgast.find_nodes(node, kind))


def _name(call: Any) -> str:
    return str(call.funcname[-1].string.sval)


def _columns(nodes: Sequence[Any]) -> Iterator[list[str]]:
    return ([part.string.sval for part in each.fields] for each in _all(nodes, pg.ColumnRef))


def _constant(node: Any, code: _Code, as_text: bool = False) -> bytes | None:
    """The bytes of a literal, as it is or through a cast, `decode` or `convert_to`."""
    match node.WhichOneof("node"):
        case "a_const" if node.a_const.HasField("sval"):
            text: bytes = node.a_const.sval.sval.encode()
            return text if as_text else storage.decode("text", text)
        case "type_cast":
            return _constant(node.type_cast.arg, code, as_text)
        case "column_ref" if (name := ".".join(next(_columns([node])))) in code.constants:
            return _constant(code.constants[name], _Code([]), as_text)
        case "func_call" if len(node.func_call.args) == 2:
            value, how = (_constant(each, code, as_text=True) for each in node.func_call.args)
            if value is None or how is None or not value.isascii():
                return None
            if _name(node.func_call) == "decode":
                layer = {b"hex": "hex", b"base64": "base64"}.get(how.lower(), "text")
                return storage.decode(layer, value)
            return value if _name(node.func_call) == "convert_to" else None
    return None


def _parsed(sql: str) -> list[Any]:
    try:
        return list(postgast.parse(sql).stmts)
    except postgast.PgQueryError:
        return []


def _queries(db: Database, names: str) -> Iterator[_Code]:
    texts = db.column(_VIEWS, names)
    if schema := catalog.extension_schema(db, "pg_stat_statements"):
        unusable = psycopg.errors.ObjectNotInPrerequisiteState, psycopg.errors.InsufficientPrivilege
        with suppress(*unusable), db.transaction(undo=True):
            texts += db.column(_STATEMENTS.replace("{}", ident(schema)), names)
    return (_Code(_parsed(catalog.decode_text(text))) for text in texts)


def _functions(db: Database, names: str) -> Iterator[_Code]:
    for name, raw, is_sql, tables in db.rows(_FUNCTIONS, names):
        trees = _parsed(catalog.decode_text(raw))
        quoted = [each.arg for each in _all(trees, pg.DefElem) if each.defname == "as"]
        body = "".join(each.sval for each in _all(quoted, pg.String))
        if is_sql:
            yield _Code(_parsed(body) or trees, name)
        else:
            with suppress(postgast.PgQueryError):
                yield _plpgsql(body.encode(), name, tables)


def _plpgsql(body: bytes, name: str, tables: Sequence[str]) -> _Code:
    words = [body[each.start : each.end].decode() for each in postgast.scan(body.decode()).tokens]
    statements, constants = [], {}
    for piece in " ".join(w for w in words if w[:2] not in ("--", "/*")).split(" ;"):
        piece = re.sub(r"(?is)^.*\b(begin|declare)\b|\bstrict\b", "", piece)
        if found := re.match(r"(?is).*\bnew \. (\S+) :?= (.*)", piece):
            statements += _parsed(f"UPDATE new SET {found[1]} = {found[2]}")
        elif found := re.match(r"(?is) *(\w+) [\w ]*:?= (.*)", piece):
            statements += (value := _parsed(f"SELECT {found[2]}"))
            constants[found[1]] = next((each.val for each in _all(value, pg.ResTarget)), None)
        statements += _parsed(piece) or _parsed(re.sub(r"(?i)^ *return( query)?", "SELECT", piece))
    return _Code(statements, name, tables, {k: v for k, v in constants.items() if v})
