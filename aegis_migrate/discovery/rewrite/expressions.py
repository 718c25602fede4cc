"""Rewrites the expressions that read or write a legacy column, and doubts every other use."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aegis_migrate.checks.usersql.expressions import Item
from aegis_migrate.checks.usersql.syntax import Node
from aegis_migrate.checks.usersql.usage import Value
from aegis_migrate.ciphers.envelope import BLANK_MARKER, KEPT
from aegis_migrate.database.quoting import shown
from aegis_migrate.discovery.rewrite import passphrases
from aegis_migrate.discovery.rewrite.names import Names, Range
from aegis_migrate.discovery.rewrite.reading import Reading
from aegis_migrate.discovery.rewrite.source import Source
from aegis_migrate.schema.target import Target

_CALLS = {
    "pgp_sym": "pgp_sym_{}crypt",
    "pgp_sym_bytea": "pgp_sym_{}crypt_bytea",
    "pgp_pub": "pgp_pub_{}crypt",
    "pgp_pub_bytea": "pgp_pub_{}crypt_bytea",
    "raw": "{}crypt",
    "raw_iv": "{}crypt_iv",
}
_CODECS = ("decode", "encode", "dearmor", "armor")
_STORED_TYPES = ("bytea", "text", "varchar")
_COMPARISONS = {
    ("AEXPR_OP", "="): "=",
    ("AEXPR_OP", "<>"): "<>",
    ("AEXPR_DISTINCT", "="): "IS DISTINCT FROM",
    ("AEXPR_NOT_DISTINCT", "="): "IS NOT DISTINCT FROM",
}
_WOULD_SCAN = (
    "it searches {} by an index, and the reader would open every row: give the column a `lookup` "
    "that fits, or call its matcher by hand"
)


class Use(NamedTuple):
    """A mention of a legacy column."""

    row: Range
    target: Target
    at: int


@dataclass
class Expressions:
    """One instance serves one view or function. `visit` is given by the class that walks it."""

    reading: Reading
    names: Names
    path: Sequence[str] = ()
    variables: dict[str, Range] = field(default_factory=dict)
    prefers_variables: bool = False
    used: set[Target] = field(default_factory=set)
    read_keys: list[Node] = field(default_factory=list)  # of the decryptions that were removed
    copied: list[Use] = field(default_factory=list)  # stored values that are passed on unopened
    unresolved: list[Node] = field(default_factory=list)  # named like a legacy column

    def visit(self, tree: Any) -> None:
        raise NotImplementedError

    @property
    def source(self) -> Source:
        return self.reading.source

    def scope(self, reference: Node) -> list[list[Range]]:
        """The items of each FROM that a name can see, innermost first."""
        levels = self.reading.scopes.get(reference.at, [[Item("?", (None,))]])
        return [[self.range(each) for each in level if each.name or each.node] for level in levels]

    def range(self, item: Item) -> Range:
        """Only a table's own row has a reader. A subquery's has at most known names."""
        if item.is_table and item.node:
            alias, table = item.node["alias"], [item.node["schemaname"], item.node["relname"]]
            if alias and alias["colnames"]:
                return Range(item.name)
            return self.names.of_table(item.name, list(filter(None, table)), self.path)
        if item.node and item.node.kind == "JoinExpr":  # its alias passes stored values on
            return Range(item.name)
        columns = [each.name for each in item.row if isinstance(each, Value)]
        return Range(item.name, columns if len(columns) == len(item.row) else None)

    def use(self, node: Node) -> Use | None:
        """The legacy column that an expression is, in or out of its storage."""
        inner = _unwrapped(node)
        if inner.kind != "ColumnRef" or not isinstance(name := inner["fields"][-1], str):
            return None
        row = self.row_of(inner)
        if not row or not (target := row.targets.get(name)):
            return None
        return (
            Use(row, target, inner.at)
            if inner is node or not target.source.is_in_the_clear
            else None
        )

    def plain_use(self, node: Node) -> Use | None:
        use = self.use(node)
        return use if use and use.target.source.is_in_the_clear else None

    def row_of(self, reference: Node) -> Range | None:
        """None if that can't be told."""
        *qualifiers, name = reference["fields"]
        if qualifiers:
            return self.named(qualifiers[-1], reference)
        scope = self.scope(reference)
        is_certain = not (self.prefers_variables and name in self.variables)
        for level in scope:
            having = [row for row in level if name in row.targets or name in (row.columns or ())]
            if having:
                row = having[0]
                namesake = next(e for each in scope for e in each if e.name == row.name)
                if is_certain and len(having) == 1 and namesake is row:
                    return row
                targets = {c: t for each in having for c, t in each.targets.items()}
                return Range("", targets=targets, doubt="put its table's alias before it")
            is_certain &= all(row.columns is not None for row in level)
        return Range("", ()) if is_certain or name in self.variables else None

    def named(self, name: str, reference: Node) -> Range | None:
        rows = (row for level in self.scope(reference) for row in level if row.name == name)
        return next(rows, self.variables.get(name))

    def rewrite(self, node: Node, is_filter: bool) -> bool:
        """False if the node is none of ours. A filter may give false in place of NULL."""
        if is_filter and self._search(node):
            return True
        if use := self._decrypted(node) or self.plain_use(node):
            self._read(node, use)
        elif node.kind == "NullTest" and (use := self._encrypted(node["arg"])):
            self.source.replace(self.source.span(node["arg"]), self._sealed_value(use))
        elif uses := self._compared_versions(node):
            self._compare(node, uses)
        elif node.kind == "ColumnRef" and (use := self.use(node)):
            self.source.doubt(node.at, _as_stored(use.target))
        else:
            return False
        return True

    def seal(self, node: Node, target: Target) -> None:
        """Rewrites a value for the legacy column into one for the new column."""
        if node.kind == "SetToDefault":
            self.source.doubt(node.at, f"it sets {target} to its default: write NULL or a value")
            return
        inner = node if target.source.is_in_the_clear else _unwrapped(node)
        use, span = self.use(inner), self.source.span(node)
        self.used.add(target)
        if inner.kind == "A_Const" and inner["isnull"]:
            self.source.replace(span, "NULL")
        elif target.source.is_in_the_clear:
            if self.names.is_sized_array(target):
                reason = f"it writes {target}, whose elements have a length: check that by hand"
                self.source.doubt(span[0], reason)
            before, after = self.names.sealing(target)
            self.source.insert(span[0], before)
            self.visit(node)
            self.source.insert(span[1], after)
        elif self._is_call(inner, target, "en"):
            self._encrypt(node, inner, target)
        elif use and _are_alike(use.target, target):
            self.copied.append(use)
            copy = self._sealed_value(use)
            if use.target.key != target.key:
                copy = f"{self._call(use, use.target.reader)})".join(self.names.sealing(target))
            self.source.replace(span, copy)
        elif inner.kind in ("CoalesceExpr", "CaseExpr"):
            self._keep_only(node, inner)
            values = [
                each["result"] if inner.kind == "CaseExpr" else each for each in inner["args"]
            ]
            for value in filter(None, [*values, inner["defresult"]]):
                self.seal(value, target)
            self.visit([inner["arg"], *(each["expr"] for each in inner["args"])])
        else:
            call = _CALLS[target.legacy.form].format("en")
            self.source.doubt(
                span[0], f"the value for {target} does not come straight from {call}()"
            )

    def _encrypt(self, node: Node, call: Node, target: Target) -> None:
        plaintext = call["args"][0]
        again = self._decrypted(plaintext)
        if again and again.target == target and plaintext["args"][1] != call["args"][1]:
            reason = f"it changes the passphrase of {target}: `keys rotate` takes its place"
            self.source.doubt(call.at, reason)
        self._drop_keys(call["args"][1:2])
        self._keep_only(node, plaintext, *self.names.sealing(target))
        self.visit(plaintext)

    def _drop_keys(self, keys: Sequence[Node]) -> None:
        """A join that only brought the key would find no row once that is destroyed."""
        for node in (each for key in keys for each in passphrases.parts(key, self.names)):
            if node.kind == "ColumnRef" and node["fields"][0] not in self.variables:
                row = self.row_of(node)
                if not (row and row.targets):
                    reason = "it joins a table for the passphrase: take that join out by hand"
                    self.source.doubt(node.at, reason)

    def _keep_only(self, outer: Node, inner: Node, before: str = "", after: str = "") -> None:
        (start, end), (inner_start, inner_end) = self.source.span(outer), self.source.span(inner)
        self.source.replace((start, inner_start), before)
        self.source.replace((inner_end, end), after)

    def _is_call(self, node: Node, target: Target, direction: str) -> bool:
        wanted = _CALLS.get(target.legacy.form, "?").format(direction)
        return self.names.pgcrypto_call(node) == wanted and len(node["args"]) > 1

    def _decrypted(self, node: Node) -> Use | None:
        if node.kind == "FuncCall" and node["args"] and (use := self.use(node["args"][0])):
            return use if self._is_call(node, use.target, "de") else None
        return None

    def _encrypted(self, node: Node) -> Use | None:
        use = self.use(node)
        return use if use and not use.target.source.is_in_the_clear else None

    def _read(self, node: Node, use: Use) -> None:
        text, span = f"{self._call(use, use.target.reader)})", self.source.span(node)
        if use.target.source.is_in_the_clear:
            text += self.names.declaration(use.target)
            if " COLLATE " in text or self.source.key_after(span) == "[":
                text = f"({text})"
        else:
            self.read_keys += node["args"][1:]
            self._drop_keys(node["args"][1:2])
        self.source.replace(span, text)

    def _doubt_row(self, use: Use) -> None:
        if use.row.doubt:
            self.source.doubt(use.at, f"it reads {shown(use.target.column)}, but {use.row.doubt}")

    def _sealed_value(self, use: Use) -> str:
        """The new column, which is NULL only where the legacy one is."""
        self._doubt_row(use)
        return self.names.quote(use.row.name, use.target.new_column)

    def _call(self, use: Use, function: str | None) -> str:
        self.used.add(use.target)
        self._doubt_row(use)
        if not function:
            self.source.doubt(use.at, f"{use.target} has no reader")
        return self.names.row_function(use.target, function or "", use.row)

    def _compared_versions(self, node: Node) -> Sequence[Use]:
        """A trigger's test of whether the column has changed."""
        if node.kind != "A_Expr" or (node["kind"], *node["name"]) not in _COMPARISONS:
            return ()
        uses = [use for side in _sides(node) if (use := self._encrypted(side))]
        is_change = {use.row.name for use in uses} == {"old", "new"}
        return uses if is_change and uses[0].target == uses[1].target else ()

    def _compare(self, node: Node, uses: Sequence[Use]) -> None:
        """A pgp value differs each time that it is written, and so does the new column.

        A raw value differs only if its plaintext does, so there the plaintexts are compared.
        """
        operator = f" {_COMPARISONS[node['kind'], node['name'][0]]} "
        sealed = [self._sealed_value(use) for use in uses]
        text = operator.join(sealed)
        if uses[0].target.legacy.is_raw:
            opened = operator.join(f"{self._call(use, use.target.reader)})" for use in uses)
            either = " OR ".join(map(does_not_open, sealed))
            text = f"(CASE WHEN {either} THEN {text} ELSE {opened} END)"
        self.source.replace(self.source.span(node), text)

    def _search(self, node: Node) -> bool:
        """Turns a search by equality into a call of the matcher, if its lookup fits."""
        is_equality = node["kind"] == "AEXPR_OP" and node["name"] == ["="]
        sides = _sides(node)
        for column, value in (sides, sides[::-1]) if is_equality and len(sides) == 2 else ():
            kind, keys = "exact", []
            if _is_lower(column) and _is_lower(value):
                kind, column, value = "caseless", column["args"][0], value["args"][0]
            if use := self._decrypted(column):
                keys = column["args"][1:]
            elif use := self.plain_use(_as_text(column)):
                if not use.target.column_type.startswith(("text", "character varying")):
                    continue
            elif (use := self.use(column)) and use.target.legacy.is_raw and kind == "exact":
                if not self._is_call(_unwrapped(value), use.target, "en"):
                    continue
                value, *keys = _unwrapped(value)["args"]
            else:
                continue
            if use.target.lookup == kind and use.target.matcher:
                self.read_keys += keys
                self._drop_keys(keys[:1])
                self._keep_only(node, value, f"{self._call(use, use.target.matcher)}, ", ")")
                self.visit(value)
                return True
        for side in sides:
            use = self.plain_use(_as_text(side["args"][0] if _is_lower(side) else side))
            if use and self.names.is_indexed(use.target):
                self.source.doubt(use.at, _WOULD_SCAN.format(use.target))
        return False


def does_not_open(sealed: str) -> str:
    """SQL that is true for the marker and for a kept value."""
    return f"pg_catalog.get_byte({sealed}, 0) IN ({KEPT[0]}, {BLANK_MARKER[0]})"


def _as_stored(target: Target) -> str:
    call = _CALLS[target.legacy.form].format("de")
    search = '. A search needs lookup = "exact"' * (target.legacy.is_raw and not target.lookup)
    return (
        f"it uses {target} as it is stored, outside {call}(). If it copies the value to another "
        f"column, migrate that one in this playbook too{search}"
    )


def _are_alike(one: Target, other: Target) -> bool:
    """True if the reader of one gives what the other's aegis_encrypt takes."""
    forms = {one.legacy.form, other.legacy.form}
    return forms <= _CALLS.keys() and one.legacy.is_text == other.legacy.is_text


def _sides(node: Node) -> list[Node]:
    return [side for side in (node["lexpr"], node["rexpr"]) if isinstance(side, Node)]


def _is_lower(node: Node) -> bool:
    return node["funcname"] in (["lower"], ["pg_catalog", "lower"]) and len(node["args"]) == 1


def _as_text(node: Node) -> Node:
    """Without the cast that PostgreSQL prints around a varchar."""
    kind = node["type_name"] if node.kind == "TypeCast" else None
    return node["arg"] if kind and kind["names"] == ["text"] and not kind["array_bounds"] else node


def _unwrapped(node: Node) -> Node:
    """Without the casts and codecs that lead to and from a column's storage."""
    if node.kind == "TypeCast":
        kind = node["type_name"]
        if kind["names"][-1] in _STORED_TYPES and not kind["array_bounds"]:
            return _unwrapped(node["arg"])
    if node.kind == "FuncCall" and node["funcname"][-1] in _CODECS and node["args"]:
        return _unwrapped(node["args"][0])
    return node
