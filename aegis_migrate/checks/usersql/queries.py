"""Reads a statement: which rows its names can see, which row it gives, and what it copies."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from aegis_migrate.checks.usersql import syntax
from aegis_migrate.checks.usersql.expressions import Expressions, Item, Level, Scope, row_of
from aegis_migrate.checks.usersql.syntax import Node, Unparsable, walk
from aegis_migrate.checks.usersql.tables import words
from aegis_migrate.checks.usersql.usage import UNKNOWN, Fit, Row, Usage, Value, tables_of

_CLAUSES = ("where_clause", "having_clause", "window_clause", "limit_offset", "limit_count")
_WRITES = ("InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt")
_WRAPPERS = ("ExplainStmt", "PrepareStmt", "DeclareCursorStmt", "CreateTableAsStmt", "ViewStmt")
_STAR = re.compile(r"(select|returning|[,.])\s*\*", re.IGNORECASE)


@lru_cache(maxsize=1024)
def parsed(text: str) -> list[Node] | None:
    try:
        return syntax.parse(text.encode(errors="replace"))
    except Unparsable:
        return None


@dataclass
class Queries(Expressions):
    queries: dict[str, Row] = field(default_factory=dict)  # CTEs, transition and temporary tables

    def read(self, text: str) -> Row:
        """Gives the last statement's row. The caller says where that goes."""
        return self.read_parsed(text, parsed(text))

    def read_parsed(self, text: str, trees: list[Node] | None) -> Row:
        row = Row()
        if trees is None:
            self.unreadable(text)
        for tree in trees or ():
            self.use(*row)
            row = self.query(tree, ())
        return (None,) if trees is None else row

    def unreadable(self, text: str) -> None:
        """Text that we can't parse may use any table that it mentions, or whose row it does."""
        said = set(words(text))
        known = [(n, v.row) for n, v in self.variables.items()] + list(self.queries.items())
        rows = row_of([Item(name, row) for name, row in known if name.lstrip("$") in said])
        tables = {*self.tables.mentioned_in(text), *tables_of(rows)}
        self.doubt(tables)
        self.use(*(tables if _STAR.search(text) else ()))
        if text.lstrip().startswith(UNKNOWN):
            self.doubt(self.tables.ours)
        elif UNKNOWN in text:
            self.usage.doubts |= {c for c in self.tables.moving if said >= set(words(c[1]))}

    def dynamic(self, texts: Iterable[str], arguments: Sequence[Value] = ()) -> Row:
        own, rows = self.variables, []
        self.variables = own | {f"${n}": value for n, value in enumerate(arguments, start=1)}
        for text in texts:
            rows.append(Value(row=self.read(text)))
        self.variables = own
        return self.merged(rows or [Value()]).row

    def query(self, node: Node, scope: Scope) -> Row:
        if node.kind == "SelectStmt" or node.kind in _WRITES:
            known = dict(self.queries)
            self._with(node["with_clause"], scope)
            row = self._write(node, scope) if node.kind in _WRITES else self._select(node, scope)
            self.queries = known
            return self._created(node["into_clause"]["rel"], row) if node["into_clause"] else row
        if node.kind in _WRAPPERS:
            row = self.query(node["query"], scope)
            made = node["view"] or (node["into"] and node["into"]["rel"])
            return self._created(made, row) if made else row
        if node.kind == "CallStmt":
            return (self.value(node["funccall"], scope),)
        if node.kind == "CopyStmt":
            row = (
                self._table(node["relation"]) if node["relation"] else self.query(node["query"], ())
            )
            self.visit(node["where_clause"], ([Item("", row)],))
            self.copy(self._listed(row, node["attlist"]) or row, (None,), Fit.ANY)
        elif node.kind == "CreateStmt":
            self.queries[node["relation"]["relname"]] = row_of([
                Item("", self._table(e["relation"]) if e["relation"] else (Value(e["colname"]),))
                for e in node["table_elts"]
                if e.kind != "Constraint"
            ])  # fmt: skip
        else:  # such as CREATE INDEX or ANALYZE
            tables = [
                t for e in walk(node) if e.kind == "RangeVar" for t in tables_of(self._table(e))
            ]
            for value in (value for each in walk(node) for value in each.fields.values()):
                for name in value if isinstance(value, list) else [value]:
                    if isinstance(name, str) and UNKNOWN not in name:
                        self.doubt(tables, name)
            self.visit(node["params"] if node.kind == "ExecuteStmt" else (), scope)
        return ()

    def _created(self, table: Node, row: Row) -> Row:
        self.use(*row)
        self.queries[table["relname"]] = row
        return ()

    def _with(self, clause: Node, scope: Scope) -> None:
        ctes = clause["ctes"] if clause else ()
        if ctes and clause["recursive"]:  # each can see all, so their rows are worked out first
            draft = replace(self, usage=Usage())
            for cte in ctes * len(ctes):
                draft._common_table(cte, scope)
            self.queries = draft.queries
        for cte in ctes:
            self._common_table(cte, scope)

    def _common_table(self, cte: Node, scope: Scope) -> None:
        row = self._renamed(self.query(cte["ctequery"], scope), cte["aliascolnames"])
        self.queries[cte["ctename"]] = row
        for clause in filter(None, (cte["search_clause"], cte["cycle_clause"])):
            self._listed(row, clause["search_col_list"] or clause["cycle_col_list"])

    def _select(self, node: Node, outer: Scope) -> Row:
        level = self._from(node["from_clause"], outer)
        scope = (level, *outer)
        rows = [self.items(each, scope) for each in node["values_lists"]]
        rows += [self.query(node[side], outer) for side in ("larg", "rarg") if node[side]]
        row = rows[0] if rows else self.items(node["target_list"], scope)
        for other in rows[1:]:
            self.copy(other, row, Fit.UNION)
        self.visit([node[each] for each in _CLAUSES], scope)
        keys = [*(each["node"] for each in node["sort_clause"]), *node["distinct_clause"]]
        if node["larg"] and not (node["all"] and node["op"] == "SETOP_UNION"):
            self.use(*row)
        for key in keys:  # a bare name is first looked for in the output
            is_bare = key.kind == "ColumnRef" and len(key["fields"]) == 1
            self.visit(key, ([Item("", row)], *scope) if is_bare or rows else scope)
        self.visit(node["group_clause"], (level, [Item("", row)], *outer))
        for each in walk([*keys, *node["group_clause"]]):
            if each.kind == "Node":  # DISTINCT, with no ON
                self.use(*row)
            elif each.kind == "A_Const" and each["ival"]:
                last = None if None in row else each["ival"]["ival"] or 0
                self.use(*self.tables.values(row)[:last])
        return row

    def _from(self, items: Sequence[Node], outer: Scope) -> Level:
        level: Level = []
        for item in items:
            level += self.item(item, level, outer)
        return level

    def item(self, node: Node, before: Level, outer: Scope) -> Level:
        name, scope = "", (before, *outer)
        row: Row = (None,)
        if node.kind == "JoinExpr":
            level = self.join(node, before, outer)
            if not node["alias"]:
                return level
            row = row_of(level)
        elif node.kind == "RangeTableSample":
            self.visit([node["args"], node["repeatable"]], outer)
            return self.item(node["relation"], before, outer)
        elif node.kind == "RangeVar":
            name, row = node["relname"], self._table(node)
        elif node.kind == "RangeSubselect":
            row = self.query(node["subquery"], scope if node["lateral"] else outer)
        elif node.kind == "RangeFunction":
            row = ()
            for call, columns in node["functions"]:
                value, listed = self.value(call, scope), node["coldeflist"] or columns
                is_row = value.form == "row" and not isinstance(listed, list)
                self.use(None if is_row else value)
                name, row = name or value.name, row + ((is_row and value.row) or (None,))
                row += (
                    tuple(Value(e["colname"]) for e in listed) if isinstance(listed, list) else ()
                )
            row += (Value("ordinality"),) * bool(node["ordinality"])
        else:
            self.visit(node, scope)
        if alias := node["alias"]:
            name, row = alias["aliasname"], self._renamed(row, alias["colnames"])
        if node.kind == "RangeVar":
            self.usage.aliases.update((table, name) for table in tables_of(self._table(node)))
        if UNKNOWN in name:  # the rest of the statement may have been put there
            known = self.table([node["relname"].removesuffix(UNKNOWN)]) if not alias else row
            self.doubt(tables_of(known) if name != UNKNOWN or alias else ())
        return [Item(name, row, node, node.kind == "RangeVar" and not self._is_query(node))]

    def join(self, node: Node, before: Level, outer: Scope) -> Level:
        left = self.item(node["larg"], before, outer)
        right = self.item(node["rarg"], before + left, outer)
        self.visit(node["quals"], (left + right, *outer))
        sides, shared = (row_of(left), row_of(right)), list(node["using_clause"])
        if node["is_natural"]:  # no statement fails when such a column goes
            for side, other in (sides, sides[::-1]):
                names = {each.name for each in self.tables.values(other)}
                self.use(*(e for e in self.tables.values(side) if e.name in names or None in other))
        for name in shared:
            self.use(self.name(sides[0] + sides[1], name))
        # The shared columns come first, and only once, so positions are no longer known.
        return left + right + [Item("", (None,))] * bool(shared or node["is_natural"])

    def _is_query(self, node: Node) -> bool:
        return not node["schemaname"] and node["relname"] in self.queries

    def _table(self, node: Node) -> Row:
        if self._is_query(node):
            return self.queries[node["relname"]]
        return self.table([each for each in (node["schemaname"], node["relname"]) if each])

    def _renamed(self, row: Row, names: Sequence[str]) -> Row:
        """A list of aliases names the first columns by their positions."""
        if not names:
            return row
        self.copy(row, tuple(map(Value, names)), Fit.ANY)
        values = self.tables.values(row)
        renamed = [v._replace(name=n) for v, n in zip(values, names, strict=False)]
        return (*renamed, *values[len(names) :], *[None] * (None in row))

    def _listed(self, table: Row, names: Iterable[str]) -> Row:
        found = []
        for name in names:
            found.append(self.name(table, name) or Value(name))
            self.usage.columns.update(self.tables.column(t, name) for t in tables_of(table))
        return tuple(found)

    def _write(self, node: Node, outer: Scope) -> Row:
        relation, known = node["relation"], self.queries
        self.queries = {} if node["with_clause"] else known  # a CTE is never written to
        target = self.item(relation, [], outer)
        table, self.queries = target[0].row, known
        others = [*node["from_clause"], *node["using_clause"], node["source_relation"]]
        sources = self._from([each for each in others if each], outer)
        scope = (target + sources, *outer)
        self.visit([node["where_clause"], node["join_condition"]], scope)
        self._assign(table, node["target_list"], scope)
        if node["select_stmt"]:
            self._insert(table, node["cols"], self.query(node["select_stmt"], outer))
        if conflict := node["on_conflict_clause"]:
            both = ([*target, target[0]._replace(name="excluded")], *outer)
            self.visit([conflict["infer"], conflict["where_clause"]], both)
            self._assign(table, conflict["target_list"], both)
            for each in walk(conflict["infer"]):
                self._listed(
                    table, [each["name"]] if each.kind == "IndexElem" and each["name"] else ()
                )
                for owner in tables_of(table if each["conname"] else ()):
                    self._listed(table, self.tables.constrained(owner, each["conname"]))
        for when in node["merge_when_clauses"]:
            if when["command_type"] == "CMD_INSERT":
                self.visit(when["condition"], (sources, *outer))
                self._insert(
                    table, when["target_list"], self.items(when["values"], (sources, *outer))
                )
            else:
                self.visit(when["condition"], scope)
                self._assign(table, when["target_list"], scope)
        if not (returning := node["returning_clause"]):
            return ()
        names = {"old", "new", *(each["value"] for each in returning["options"])}
        versions = [Item(name, table) for name in names - self.variables.keys()]
        return self.items(returning["exprs"], (*scope, versions))

    def _insert(self, table: Row, listed: Sequence[Node], row: Row) -> None:
        into = self._listed(table, (each["name"] for each in listed))
        self.copy(row, into or table, Fit.EXACT if into else Fit.AT_MOST)

    def _assign(self, table: Row, targets: Sequence[Node], scope: Scope) -> None:
        for index, each in enumerate(targets):
            self.visit(each["indirection"], scope)
            given, count = each["val"], each["val"]["ncolumns"] or 1
            if given.kind != "MultiAssignRef":
                row: Row = (self.value(given, scope),)
            elif given["colno"] > 1:  # each column has a copy of the source
                continue
            elif query := given["source"]["subselect"]:
                row = self.query(query, scope)
            else:
                row = self.value(given["source"], scope).row
            into = self._listed(table, (e["name"] for e in targets[index : index + count]))
            self.copy(row, into, Fit.EXACT)
            called = [node["funcname"][-1] for node in walk(given) if node.kind == "FuncCall"]
            if any("encrypt" in name and not name.startswith("aegis_") for name in called):
                self.usage.encrypted.update(v.column for v in self.tables.values(into) if v.column)
