"""Walks a statement, and rewrites what it reads and writes. The analyser has resolved its names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from aegis_migrate.checks.usersql.syntax import Node, walk
from aegis_migrate.database.quoting import shown
from aegis_migrate.discovery.rewrite.expressions import Expressions
from aegis_migrate.discovery.rewrite.names import Range
from aegis_migrate.schema.target import Target

_STATEMENTS = ("SelectStmt", "InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt")
_JOIN_BY_NAME = "it joins by the name of {}: write the join with ON"


@dataclass
class Queries(Expressions):
    passes_rows: bool = False  # a migrated table's whole row goes somewhere that we don't follow
    trees: list[Node] = field(default_factory=list)
    _sealed: dict[int, Target] = field(default_factory=dict)  # by the id() of a value's node
    _filters: set[int] = field(default_factory=set)
    _expression: Node | None = None  # PL/pgSQL's own SELECT around one, whose column needs no name

    def sql(self, trees: list[Node]) -> None:
        self.reading.read_parsed("", trees)
        for tree in trees:
            self.statement(tree)

    def statement(self, tree: Node, is_expression: bool = False) -> None:
        self.trees.append(tree)
        self._expression = tree if is_expression else None
        self.visit(tree)

    def finish(self) -> None:
        """Doubts the names that may be a legacy column in a subquery's or a record's row."""
        opened = {
            id(each)
            for node in walk(self.trees)
            if "decrypt" in self.names.pgcrypto_call(node)
            for each in walk(node["args"][:1])
        }
        for node in self.unresolved:
            if self.passes_rows or id(node) in opened:
                at = max(each.at for each in walk(node))
                reason = "can't tell whether this is a migrated column: take it from its table"
                self.source.doubt(at, reason)

    def visit(self, tree: Any) -> None:
        if isinstance(tree, list):
            for each in tree:
                self.visit(each)
        elif not isinstance(tree, Node):
            return
        elif target := self._sealed.pop(id(tree), None):
            self.seal(tree, target)
        elif tree.kind in _STATEMENTS:
            self._query(tree)
        elif self.rewrite(tree, id(tree) in self._filters):
            return
        elif tree.kind == "ColumnRef":
            self._other_reference(tree)
        elif tree.kind == "MultiAssignRef" and tree["source"].kind == "RowExpr":
            self.visit(tree["source"]["args"][tree["colno"] - 1 :][:1])
        elif tree.kind != "MultiAssignRef" or tree["colno"] == 1:  # each column has a copy
            self._note_other(tree)
            self.visit(list(tree.fields.values()))

    def _note_other(self, node: Node) -> None:
        if node.kind == "A_Indirection" and self._is_legacy_name(node["indirection"][-1]):
            self.unresolved.append(node)
            self.passes_rows |= any(row.targets for row in self.variables.values())
        elif node.kind == "JoinExpr":
            self._join(node)
        elif node.kind == "RangeVar" and (targets := self._table(node).targets):
            if id(node) not in self.reading.levels:
                self._utility(node, targets)
            elif node["alias"] and node["alias"]["colnames"]:
                self.source.doubt(node.at, "it renames the columns of a migrated table by position")

    def _utility(self, table: Node, targets: Any) -> None:
        """A statement such as COPY or CREATE INDEX, whose column names we don't resolve."""
        for token in self.source.tokens_from(table.at):
            if token.key == ";":
                break
            if token.name in targets:
                self.source.doubt(token.start, f"it names {targets[token.name]} outside a query")

    def _is_legacy_name(self, name: object) -> bool:
        return isinstance(name, str) and name in self.names.legacy_columns

    def _other_reference(self, node: Node) -> None:
        *qualifiers, name = node["fields"]
        if self._is_legacy_name(name):
            row = self.row_of(node)
            if row is None or row.columns is None:
                self.unresolved.append(node)
                self.passes_rows |= qualifiers[-1:] in (["old"], ["new"])
        elif not isinstance(name, str) and not qualifiers:
            self.passes_rows |= any(row.targets for level in self.scope(node)[:1] for row in level)
        elif not isinstance(name, str) or not qualifiers:
            whole = self.named(qualifiers[-1] if qualifiers else name, node)
            is_variable = not qualifiers and whole is self.variables.get(name)  # as in RETURN NEW
            self.passes_rows |= bool(whole and whole.targets) and not is_variable

    def _query(self, node: Node) -> None:
        self._mark_filter(node["where_clause"])
        if node["relation"]:
            self._writes(node, self._table(node["relation"]))
        outputs = self._name_outputs(node)  # ORDER BY prefers these
        for name, value in node.fields.items():
            if name == "sort_clause":
                self.visit([each for each in value if each["node"]["fields"] not in outputs])
            elif name != "locking_clause":
                self.visit(value)

    def _writes(self, node: Node, row: Range) -> None:
        if node.kind == "InsertStmt":
            self._insert(node, row)
        self._assign(node["target_list"], row)
        for action in node["merge_when_clauses"]:
            if action["command_type"] == "CMD_INSERT":
                self._fill(action["target_list"], [action["values"]], row, node["relation"].at)
            else:
                self._assign(action["target_list"], row)
        if conflict := node["on_conflict_clause"]:
            self._assign(conflict["target_list"], row)
            for each in walk(conflict["infer"]):
                if each.kind == "IndexElem" and (target := row.targets.get(each["name"])):
                    self.source.doubt(-1, f"its ON CONFLICT names {target}")

    def _name_outputs(self, query: Node) -> list[list[str]]:
        """Gives the names of a query's columns. One that a plain column named keeps that name."""
        names = _outputs(query) or []
        for each in _listed(query):
            value, named_by = each["val"], _naming(each["val"])
            if each["name"] or query is self._expression:
                continue
            if id(value) in self._sealed:
                names = [name for name in names if [name] != named_by["fields"][-1:]]
            elif use := self.plain_use(named_by):
                end = self.source.item_end(value)
                self.source.insert(end, f" AS {self.names.quote(use.target.column)}")
        return [[name] for name in names]

    def _table(self, node: Node) -> Range:
        """Whatever its alias renames. A common table expression is no table."""
        if not all(each.is_table for each in self.reading.levels.get(id(node), ())):
            return Range(node["relname"])
        table = list(filter(None, [node["schemaname"], node["relname"]]))
        return self.names.of_table(node["relname"], table, self.path)

    def _join(self, join: Node) -> None:
        rows = [self.range(each) for each in self.reading.levels.get(id(join), ()) if each.node]
        self.passes_rows |= bool(join["alias"]) and any(row.targets for row in rows)
        for row in rows:
            for column, target in row.targets.items():
                others = (each.columns for each in rows if each is not row)
                is_shared = any(each is None or column in each for each in others)
                if column in join["using_clause"] or (join["is_natural"] and is_shared):
                    self.source.doubt(max(e.at for e in walk(join)), _JOIN_BY_NAME.format(target))
        self._mark_filter(join["quals"])

    def _mark_filter(self, condition: Node) -> None:
        if condition:
            self._filters.add(id(condition))
            if condition["boolop"] in ("AND_EXPR", "OR_EXPR"):
                for each in condition["args"]:
                    self._mark_filter(each)

    def _assign(self, assignments: Sequence[Node], row: Range) -> None:
        for each in assignments:
            value = each["val"]
            if value.kind == "MultiAssignRef":
                listed = value["source"]["args"] if value["source"].kind == "RowExpr" else ()
                value = listed[value["colno"] - 1] if len(listed) == value["ncolumns"] else None
            self._write(each, [value], row)

    def _insert(self, node: Node, row: Range) -> None:
        query = node["select_stmt"]
        if query:
            lists = query["values_lists"] or [[each["val"] for each in query["target_list"]]]
            self._fill(node["cols"], [[]] if _groups_by_output(query) else lists, row, query.at)
            if not node["cols"]:
                self._needs_column_list(node["relation"].at, query, row)

    def _fill(self, columns: Sequence[Node], lists: list[Any], row: Range, at: int) -> None:
        if not columns and at >= 0:
            self._needs_column_list(at, lists, row)
        for index, column in enumerate(columns):
            values = [
                each[index] if len(each) == len(columns) and not any(map(_is_star, each)) else None
                for each in lists
            ]
            self._write(column, values, row)

    def _needs_column_list(self, at: int, values: Any, row: Range) -> None:
        """A copy of whole rows is left to `plan`, which knows whether it fits."""
        if row.targets and not any(map(_is_star, walk(values))):
            self.source.doubt(at, "it inserts into a migrated table by position: name the columns")

    def _write(self, column: Node, values: list[Node | None], row: Range) -> None:
        if not (target := row.targets.get(column["name"])):
            return
        if row.doubt:
            self.source.doubt(column.at, f"it writes {shown(target.column)}, but {row.doubt}")
        name = self.source.tokens_from(column.at)[0]
        self.source.replace((name.start, name.end), self.names.quote(target.new_column))
        for value in values:
            if value is None or column["indirection"]:
                self.source.doubt(column.at, f"can't tell which value goes to {target}")
            else:
                self._sealed[id(value)] = target


def _is_star(node: Node) -> bool:
    last = [*node["fields"], *node["indirection"]][-1:]
    return any(isinstance(each, Node) and each.kind == "A_Star" for each in last)


def _outputs(query: Node) -> list[str] | None:
    """The names of a query's columns, as far as one could be a legacy column's."""
    if query["larg"]:
        return _outputs(query["larg"])
    if any(_is_star(each["val"]) for each in _listed(query)):
        return None
    return [each["name"] or ["", *_naming(each["val"])["fields"]][-1] for each in _listed(query)]


def _listed(query: Node) -> Sequence[Node]:
    returning = query["returning_clause"]
    is_select = query.kind == "SelectStmt"
    return returning["exprs"] if returning else query["target_list"] if is_select else ()


def _naming(value: Node) -> Node:
    """The part of an expression that PostgreSQL takes its name from."""
    is_subscript = value.kind == "A_Indirection" and str not in map(type, value["indirection"])
    if is_subscript or value.kind in ("TypeCast", "CollateClause"):
        return _naming(value["arg"])
    return _naming(value["defresult"]) if value["defresult"] else value


def _groups_by_output(query: Node) -> bool:
    """A sealed value differs each time, so it can't stand in for its plaintext there."""
    aliases = [[each["name"]] for each in query["target_list"]]
    items = [*query["group_clause"], *(each["node"] for each in query["sort_clause"])]
    is_listed = any(each.kind == "A_Const" or each["fields"] in aliases for each in items)
    return is_listed or bool(query["distinct_clause"])
