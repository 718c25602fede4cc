"""Resolves the names in an expression, and follows rows through it.

A row costs nothing while it is only handed on. Whatever takes one in a way that we don't follow
uses all its columns, and so does any node that this file does not know.
"""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aegis_migrate.checks.usersql import ciphers
from aegis_migrate.checks.usersql.syntax import Node
from aegis_migrate.checks.usersql.tables import Tables, may_be
from aegis_migrate.checks.usersql.usage import (
    UNKNOWN,
    Copy,
    Fit,
    Row,
    Usage,
    Value,
    single,
    tables_of,
)
from aegis_migrate.database.quoting import Relation


class Item(NamedTuple):
    """A row that names can refer to."""

    name: str
    row: Row
    node: Node | None = None  # if it is an item of FROM, or the table that is written
    is_table: bool = False  # and no common table expression, or table that the same body made


Level = list[Item]  # the rows of one FROM clause
Scope = tuple[Level, ...]  # innermost first
MAX_TEXTS = 32
# The functions that run their first argument as SQL, and what they put before it.
RUNS_SQL = dict.fromkeys(("query_to_xml", "query_to_xml_and_xmlschema", "ts_stat", "crosstab"), "")
RUNS_SQL |= dict.fromkeys(("table_to_xml", "table_to_xml_and_xmlschema"), "TABLE ")
_TO_DOCUMENT = re.compile(r"(row_|hstore_)?to_jsonb?(_loose)?|hstore|jsonb?_strip_nulls")
_TEMPLATES = {"quote_ident": "%I", "quote_literal": "%L", "quote_nullable": "%L"}


@dataclass
class Expressions:
    tables: Tables
    usage: Usage = field(default_factory=Usage)
    schemas: Sequence[str] = ()  # where unqualified names most likely are
    is_guessing: bool = False  # a name that could mean one of our tables does
    has_path: bool = False  # `schemas` is certain
    variables: dict[str, Value] = field(default_factory=dict)

    def query(self, node: Node, scope: Scope) -> Row:
        raise NotImplementedError

    def dynamic(self, texts: Iterable[str], arguments: Sequence[Value] = ()) -> Row:
        raise NotImplementedError

    def follow(self, name: Sequence[str], arguments: Sequence[tuple[str, Value]]) -> Value | None:
        """Reads the function that is called, if it can, and gives its result."""
        return None

    def use(self, *row: Relation | Value | None) -> None:
        for each in row:
            if isinstance(each, Relation):
                self.usage.rows.add(each)
                self.usage.rows.update(*(tables_of(v.row) for v in self.tables.values((each,))))
            elif each:
                self.usage.reached.update([each.column] if each.column else ())
                self.use(*each.row)

    def doubt(self, tables: Iterable[Relation], name: str = UNKNOWN) -> None:
        some = set(tables)
        self.usage.doubts |= {c for c in self.tables.moving if c[0] in some and may_be(name, c[1])}

    def copy(self, source: Row, into: Row, fit: Fit) -> None:
        """A legacy column may go unnamed only to or from another, which goes when it does."""
        sources, intos = self.tables.values(source), self.tables.values(into)
        if any(each.column for each in sources) or any(tables_of(into)):
            self.usage.copies.append(Copy(source, into, fit))
        if None in source or None in into:
            self.use(*source, *into)
        for a, b in zip(sources, intos, strict=False):
            self._encrypts(a, b)
            if (a.column in self.tables.moving) != (b.column in self.tables.moving):
                self.usage.reached.update(each.column for each in (a, b) if each.column)
            if a.row and a.form == "document" and b.column:  # the new column is in it too
                self.usage.copies.append(Copy(a.row, (b,), Fit.DOCUMENT))
            elif a.row != b.row:
                self.use(*a.row)
        if fit is not Fit.ANY:
            self.use(*sources[len(intos) :])

    def _encrypts(self, value: Value, stored: Value) -> None:
        """The value is put in a column, or compared with one."""
        if stored.column:
            self.usage.ciphers.update(itertools.product(stored.columns, value.made_by))

    def table(self, name: Sequence[str]) -> Row:
        found, others = self.tables.find(name, self.schemas), self.tables.candidates(name)
        if self.has_path and UNKNOWN not in "".join(name):
            return (found,)
        self.usage.is_ambiguous |= any(each != found for each in others)
        return tuple(others) if self.is_guessing and others else (found,)

    def name(self, row: Row, name: str) -> Value | None:
        """The column of that name in a row, which is thereby named."""
        if UNKNOWN in name:
            self.doubt((v.column[0] for v in self.tables.values(row) if v.column), name)
        names = {name, *(self.tables.column(table, name)[1] for table in tables_of(row))}
        found = [each for each in self.tables.values(row) if each.name in names]
        self.usage.columns.update(each.column for each in found if each.column)
        return self.merged(found) if found else None

    def merged(self, values: Sequence[Value]) -> Value:
        """What is one of several values."""
        first = next((each for each in values if each.row), values[0])
        self.use(*(item for each in values if each.row != first.row for item in each.row))
        return first.computed_from(values)._replace(
            column=next((each.column for each in values if each.column), None),
            texts=_capped(text for each in values for text in each.texts),
            changed=frozenset().union(*(each.changed for each in values)),
        )

    def visit(self, tree: Any, scope: Scope) -> None:
        """For a part whose value goes somewhere that we don't follow."""
        if isinstance(tree, Node):
            self.use(self.value(tree, scope))
        elif isinstance(tree, list):
            for each in tree:
                self.visit(each, scope)

    def items(self, nodes: Sequence[Node], scope: Scope) -> Row:
        """The row of a select list, of VALUES or of ROW(), in which a star is expanded."""
        row: Row = ()
        for each in nodes:
            node = each["val"] if each.kind == "ResTarget" else each
            value, path = self.value(node, scope), node["fields"] or node["indirection"]
            if path and isinstance(path[-1], Node) and path[-1].kind == "A_Star":
                row += value.row or (None,)
            else:
                row += (
                    value._replace(name=each["name"])
                    if node is not each and each["name"]
                    else value,
                )
        return row

    def value(self, node: Node, scope: Scope) -> Value:
        match node.kind:
            case "A_Const":
                number = str(node["ival"]["ival"] or 0) if node["ival"] else UNKNOWN
                texts = (number if node.string is None else node.string,)
                return Value(texts=() if node["isnull"] else texts)
            case "ParamRef":
                return self.variables.get(f"${node['number']}", Value())
            case "ColumnRef":
                return self._reference(node["fields"], scope)
            case "A_Indirection" if node["arg"]["fields"] == ["tg_argv"]:
                index = node["indirection"][0]["uidx"]
                numbers = self.value(index, scope).texts if index and index["ival"] else ()
                names = [*(f"tg_argv[{each}]" for each in numbers), "tg_argv"]
                return self.variables.get(names[0], Value())
            case "A_Indirection":
                return self._fields(self.value(node["arg"], scope), node["indirection"], scope)
            case "TypeCast":
                return self._cast(self.value(node["arg"], scope), node["type_name"]["names"])
            case "FuncCall":
                return self._call(node, scope)
            case "A_Expr":
                return self._operator(node, scope)
            case "RowExpr":
                return Value(row=self.items(node["args"], scope))
            case "NullTest":  # the new column is NULL where the legacy one is
                self.value(node["arg"], scope)
            case "CoalesceExpr" | "A_ArrayExpr" | "CaseExpr":
                whens = node["args"] if node.kind == "CaseExpr" else []
                self.visit([node["arg"], *(each["expr"] for each in whens)], scope)
                results = [each["result"] for each in whens] or node["args"] or node["elements"]
                found = [self.value(each, scope) for each in (*results, node["defresult"]) if each]
                return self.merged(found or [Value()])._replace(name="")
            case "SubLink" if node["sub_link_type"] == "EXISTS_SUBLINK":
                self.query(node["subselect"], scope)
            case "SubLink" if node["sub_link_type"] == "EXPR_SUBLINK":
                row = self.query(node["subselect"], scope)
                self.use(*tables_of(row))
                return single(row)
            case kind if kind.endswith("Stmt"):
                self.use(*self.query(node, scope))
            case _:
                self.visit(list(node.fields.values()), scope)
        return Value()

    def _reference(self, path: Sequence[Any], scope: Scope) -> Value:
        first = path[0]
        if not isinstance(first, str):
            return Value(row=row_of(scope[0]) if scope else ())
        if len(path) == 1:
            for level in scope:
                if found := self.name(row_of(level), first):
                    self.use(self.variables.get(first))
                    return found
        elif len(path) > 2 and any(row := self.table(path[-3:-1])):
            return self._fields(Value(row=row), path[-1:], scope)
        for level in scope:
            if row := row_of([each for each in level if each.name == first]):
                return self._fields(Value(first, row=row), path[1:], scope)
        for index, name in enumerate(path[:2]):  # a block's label may come first
            if isinstance(name, str) and name in self.variables:
                value = self.variables[name]._replace(name=name)
                if not value.row and path[index + 1 :]:  # a record that a loop may fill later
                    self.doubt(self.tables.ours, str(path[index + 1]))
                return self._fields(value, path[index + 1 :], scope)
        if len(path) == 1:  # it may be a column that has been dropped
            self.usage.columns.update((t, first) for each in scope for t in tables_of(row_of(each)))
        return Value()

    def _fields(self, value: Value, path: Sequence[Any], scope: Scope) -> Value:
        for step in path:
            if isinstance(step, str):
                found = self.name(value.row, step)  # or else it is a call: p.f means f(p)
                value = found or self._function([step], [("", value)])._replace(name=step)
            elif step.kind != "A_Star":
                self.visit([step["lidx"]], scope)
                key = self.value(step["uidx"], scope) if step["uidx"] else Value()
                value = self._key(value, key) if value.form == "document" else value
        return value

    def _key(self, document: Value, key: Value) -> Value:
        if all(text.lstrip("-").isdigit() for text in key.texts):
            return document
        values = self.tables.values(document.row)
        found = [each for each in values if any(may_be(text, each.name) for text in key.texts)]
        self.use(*found)
        return Value(column=found[0].column if len(found) == 1 else None)

    def _cast(self, value: Value, name: Sequence[str]) -> Value:
        if any(row := self.table(name)):
            if value.texts and value.row != row:  # NULL has no columns
                self.copy(value.row or (None,), row, Fit.EXACT)
            return Value(value.name, row=row)
        return value._replace(form="text") if value.row and value.form == "row" else value

    def _operator(self, node: Node, scope: Scope) -> Value:
        symbol, listed = node["name"][-1], node["rexpr"]
        left = self.value(node["lexpr"], scope) if node["lexpr"] else Value()
        rights = [self.value(e, scope) for e in (listed if isinstance(listed, list) else [listed])]
        right = rights[0]
        self.usage.operands.update(each.column for each in (left, right) if each.column)
        if symbol == "=":
            self.usage.searches.update(each.opened for each in (left, right) if each.opened)
            self._encrypts(left, right)
            self._encrypts(right, left)
        if symbol in ("=", "<>", "*=", "*<>") and all(each.row == left.row for each in rights):
            return Value()  # the new column differs where the legacy one does
        if symbol == "#=":
            return self._populate(left, right)
        if left.form == "document" and symbol in ("->", "->>", "?"):
            return self._key(left, right)
        if left.form == "document" and symbol == "-":
            is_certain = len(right.texts) == 1 or listed.kind == "A_ArrayExpr"
            values = self.tables.values(left.row)
            kept = [each for each in values if not (is_certain and each.name in right.texts)]
            return left if kept == values else left._replace(row=tuple(kept))
        if symbol == "||" and "document" in (left.form, right.form):
            return Value(row=(left.row or (None,)) + (right.row or (None,)), form="document")
        self.use(left, *rights)
        if symbol == "||":
            return _formatted([Value(texts=("%s%s",)), left, right]).computed_from([left, right])
        return Value()

    def _call(self, node: Node, scope: Scope) -> Value:
        name = node["funcname"]
        arguments: list[tuple[str, Value]] = []
        self.visit([node["agg_order"], node["agg_filter"], node["over"]], scope)
        for each in node["args"]:
            label, given = (
                (each["name"], each["arg"]) if each.kind == "NamedArgExpr" else ("", each)
            )
            if "populate_record" in name[-1] and not arguments and given.kind == "TypeCast":
                self.visit(given["arg"], scope)  # pg_stat_statements shows NULL::t as $1::t
                arguments.append(("", Value(row=self.table(given["type_name"]["names"]))))
            else:
                arguments.append((label, self.value(given, scope)))
        if node["agg_distinct"]:
            self.use(*(value for _, value in arguments))
        return self._function(name, arguments)._replace(name=name[-1])

    def _function(self, qualified: Sequence[str], arguments: Sequence[tuple[str, Value]]) -> Value:
        name, values = qualified[-1], [value for _, value in arguments]
        first, is_generic = (values or [Value()])[0], name in self.tables.generic
        if not is_generic:
            self.usage.operands.update(each.column for each in values if each.column)
        if len(values) == 1 and first.form == "row":  # f(p) may mean p.f
            if found := self.name(first.row, name):
                return found
            self.usage.columns.update((table, name) for table in tables_of(first.row))
        if name in ("count", "pg_typeof"):
            return Value()
        if len(values) == 1 and name in ("unnest", "array_agg"):
            return Value(row=first.row, form=first.form)
        if len(values) == 1 and first.row and _TO_DOCUMENT.fullmatch(name):
            return Value(row=first.row, form="document")
        if len(values) % 2 == 0 and re.fullmatch(r"jsonb?_build_object|hstore", name):
            self.use(*values[::2])
            pairs = zip(values[::2], values[1::2], strict=True)
            row = tuple(v._replace(name=text) for key, v in pairs for text in key.texts)
            return Value(row=row, form="document")
        if len(values) > 1 and "populate_record" in name:
            return self._populate(first, values[1])
        result = self.follow(qualified, arguments)
        if result is None:
            # A function that declares the row's type is read by itself.
            is_plain = [e.form == "row" and e.row == tuple(tables_of(e.row))[:1] for e in values]
            self.use(*(e for e, ok in zip(values, is_plain, strict=True) if is_generic or not ok))
        if name in self.tables.results:
            return (result or Value())._replace(row=(self.tables.results[name],))
        if name in RUNS_SQL:
            self.use(*self.dynamic(RUNS_SQL[name] + text for text in first.texts))
        elif (call := ciphers.call(name, values)) and call.encrypts:
            return Value(made_by=frozenset([call]))
        elif call:
            self.usage.ciphers.update((column, call) for column in first.columns)
            return Value(opened=(first.column, False) if first.column else None)
        elif name in ("lower", "upper", "convert_from", "encode") and first.opened:
            return Value(opened=(first.opened[0], first.opened[1] or name in ("lower", "upper")))
        elif name in ("decode", "dearmor", "convert_to") and values:
            return ciphers.as_bytes(name, values).computed_from([first])
        elif name in ("format", "concat", *_TEMPLATES) and values:
            template = Value(texts=(_TEMPLATES.get(name, "%s" * len(values)),))
            text = _formatted(values if name == "format" else [template, *values])
            return text.computed_from(values)
        return result or Value().computed_from(values)

    def _populate(self, base: Value, document: Value) -> Value:
        """A row whose fields are taken from a document, by their names."""
        copy, moving = Copy(document.row, base.row, Fit.BY_NAME), self.tables.moving
        if not any(base.row) or document.form != "document":
            self.use(document)
        else:
            self.usage.copies.append(copy)
            self.use(*(item for each in self.tables.values(document.row) for item in each.row))
        for source, into in self.tables.pairs(copy):
            has_room = moving.get(source) in self.tables.columns(into[0])
            if (source in moving) != (into in moving) and not has_room:
                self.usage.reached.update((source, into))
        keys = [each.name for each in document.row if isinstance(each, Value)]
        changed = {(table, key) for table in tables_of(base.row) for key in keys}
        self.usage.reached |= changed
        return base._replace(changed=base.changed | changed)


def row_of(level: Level) -> Row:
    return tuple(item for each in level for item in each.row)


def _capped(texts: Iterable[str]) -> tuple[str, ...]:
    """Too many texts, or too long a one, can be anything."""
    found = list(dict.fromkeys(itertools.islice(texts, MAX_TEXTS**2)))
    kept = [each for each in found[:MAX_TEXTS] if len(each) < 100_000]
    return (*kept, *[UNKNOWN] * (len(kept) < len(found)))


def _formatted(values: Sequence[Value]) -> Value:
    """What format() gives."""

    def text(template: str, *arguments: str) -> str:
        position = 0

        def fill(match: re.Match[str]) -> str:
            nonlocal position
            if match[2] == "%":
                return "%"
            position = int(match[1] or position + 1)
            given = arguments[position - 1] if 0 < position <= len(arguments) else UNKNOWN
            constant = given if given in ("new", "old") else "'" + given.replace("'", "''") + "'"
            return {"s": given, "I": '"' + given.replace('"', '""') + '"', "L": constant}[match[2]]

        return re.sub(r"%(?:(\d{1,3})\$)?([sIL%])", fill, template)

    choices = itertools.product(*(each.texts or ("",) for each in values))
    return Value(texts=_capped(text(*choice) for choice in choices))
