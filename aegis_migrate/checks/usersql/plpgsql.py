"""Follows rows and dynamic SQL through a function's body, and into the functions it calls.

The library's PL/pgSQL parser can't serve, since it has no catalog to look types up in. So we cut
a body where PL/pgSQL does, and hand each piece to the SQL parser.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from aegis_migrate.checks.usersql import syntax
from aegis_migrate.checks.usersql.expressions import Scope
from aegis_migrate.checks.usersql.outline import Definition, Guard, Outline, Piece, Span, Tokens
from aegis_migrate.checks.usersql.queries import Queries, parsed
from aegis_migrate.checks.usersql.syntax import Node, Token
from aegis_migrate.checks.usersql.usage import (
    Answer,
    Column,
    Fit,
    Row,
    Usage,
    Value,
    single,
    tables_of,
)

NUMBER = Value(texts=("0",))  # in dynamic SQL, it can't name anything
_NUMBERS = ("int", "integer", "bigint", "smallint", "numeric", "int2", "int4", "int8")
_MAX_DEPTH = 8
_HEADS = {"if": "then", "elsif": "then", "elseif": "then", "when": "then", "case": "when"}
_HEADS |= {"while": "loop", "for": "loop", "foreach": "loop"}
_QUERIES = ("select", "with", "values", "table", "insert", "update", "delete", "merge", "(")
_NOISE = ("query", "next", "reverse", "debug", "log", "info", "notice", "warning", "exception")
_ASSIGNS = (":=", "=")
_tokens = lru_cache(maxsize=256)(syntax.tokens)


@dataclass(frozen=True)
class Function:
    source: str
    language: str = "sql"
    name: str = ""
    label: str = ""
    schemas: Sequence[str] = ()  # where its unqualified names most likely are
    has_path: bool = False  # it sets its own search_path
    parameters: Sequence[tuple[str, Value]] = ()  # its input, as far as the types tell
    outputs: Row = ()
    returns: Row = ()
    is_trigger: bool = False
    is_extensions: bool = False


@dataclass
class Body(Queries):
    """Statements are read in order, as if every branch were taken."""

    functions: Mapping[str, list[Function]] = field(default_factory=dict)  # calls to follow
    followed: dict[tuple[object, ...], Value] = field(default_factory=dict)
    depth: int = 0
    changed: set[Column] = field(default_factory=set, init=False)  # in a row that is returned
    result: Row = field(default=(), init=False)  # of the last statement, if it is SQL
    outline: Outline = field(default_factory=Outline, init=False)
    _returned: Value = field(default=Value(), init=False)  # only what it is computed from
    _running: Function = field(init=False)
    # The row that a variable's type is: () for a scalar. A record has no entry.
    _types: dict[str, Row] = field(default_factory=dict, init=False)
    _aliases: dict[str, str] = field(default_factory=dict, init=False)
    _branches: int = field(default=0, init=False)

    def analyse(self, function: Function) -> "Body":
        """If a name could also mean one of our tables, what it would then use is in doubt."""
        guess = replace(self, usage=Usage(), is_guessing=True, followed={})
        guess.variables, guess.queries = dict(self.variables), dict(self.queries)
        self.run(function)
        if self.usage.is_ambiguous:
            guess.run(function)
            answers = {column: guess.usage.answer(column) for column in self.tables.moving}
            self.usage.doubts.update(c for c in answers if answers[c] is not Answer.DOES_NOT)
        return self

    def run(self, function: Function) -> None:
        self._running, source = function, function.source
        self.has_path = function.has_path
        self.schemas = [*(() if function.has_path else self.schemas), *function.schemas]
        for number, (name, value) in enumerate(function.parameters, start=1):
            given = self.variables.get(name) or self.variables.get(f"${number}") or value
            self.variables |= {name: given, f"${number}": given}
        for name, value in self.variables.items():
            self._types[name] = value.row if value.form == "row" else ()
        for each in self.tables.values(function.outputs):
            self.variables.setdefault(each.name, each)
            self._types.setdefault(each.name, each.row)
        if function.language == "plpgsql":
            self.block(_tokens(source))
        elif function.language == "sql":
            self.result = self.read(source)
            self._return(single(self.result))
        else:  # its SQL is in its strings, and it gets its rows in a form of its own
            self.doubt(self.tables.mentioned_in(source))
            self.doubt(table for value in self.variables.values() for table in tables_of(value.row))
            for string in re.split(r"""['"`]""", source):
                self.use(*(self.read(string) if parsed(string) else ()))
        outputs = [each.name for each in self.tables.values(function.outputs)]
        self.use(*(self.variables[name] for name in outputs if not self._types.get(name)))
        for name in ("new", *dict(function.parameters), *outputs):
            self.changed |= self.variables.get(name, Value()).changed

    def query(self, node: Node, scope: Scope) -> Row:
        if node.kind == "CreateFunctionStmt" and (body := node["sql_body"]):
            row: Row = ()
            for each in body[0] or () if isinstance(body, list) else [body]:
                row = self.query(each, scope)
            return row
        if node.kind == "ReturnStmt":
            return (self.value(node["returnval"], scope),)
        if node.kind == "RuleStmt":
            self.visit([node["where_clause"], node["actions"]], scope)
        elif node.kind == "DoStmt" and self.depth < _MAX_DEPTH:
            options = {each["defname"]: each["arg"] for each in node["args"]}
            self._inner().run(Function(options.get("as", ""), options.get("language", "plpgsql")))
        else:
            return super().query(node, scope)
        return ()

    def follow(self, name: Sequence[str], arguments: Sequence[tuple[str, Value]]) -> Value | None:
        result = None
        for function in self.functions.get(name[-1], ()) if self.depth < _MAX_DEPTH else ():
            declared = [*function.parameters]
            is_elsewhere = name[1:] and not function.has_path and name[-2] not in function.schemas
            if len(arguments) > len(declared) or (is_elsewhere and function.schemas):
                continue
            callee = self._inner()
            for (label, value), (own, kind) in zip(arguments, declared, strict=False):
                if value.row and kind.row not in ((), value.row) and not label:
                    break  # another function of the same name, or a row that is cast
                callee.variables[label or own or f"${len(callee.variables) + 1}"] = value
            else:
                call = (function.label, *callee.variables.items())
                if call not in self.followed:
                    self.followed[call] = Value()
                    callee.run(function)
                    self.followed[call] = callee._returned._replace(
                        changed=frozenset(callee.changed)
                    )
                result = self.followed[call]._replace(row=function.returns)
        return result

    def _inner(self) -> "Body":
        shared = self.tables, self.usage, self.schemas, self.is_guessing
        return Body(*shared, functions=self.functions, followed=self.followed, depth=self.depth + 1)

    def block(self, tokens: Tokens) -> None:
        index, is_declaring = 0, False
        while index < len(tokens):
            key = tokens[index].key
            if key in ("<<", "#"):  # a label or a compiler option
                index += 3
            elif key in ("declare", "begin", "else", "loop", "exception", "then", ";"):
                is_declaring = key == "declare" or (is_declaring and key == ";")
                index += 1
            else:
                is_head = key in _HEADS and not is_declaring
                end = _find(tokens, [_HEADS[key] if is_head else ";"], index + 1)
                span = tokens[index].start, tokens[min(end, len(tokens) - 1)].end
                (self._declaration if is_declaring else self._statement)(tokens[index:end], span)
                if key == "if" and (last := _end_of_raising(tokens, end + 1)):
                    condition = Piece(tokens[index + 1 : end], is_expression=True)
                    self.outline.guards.append(Guard((span[0], last.end), condition))
                index = end

    def _declaration(self, tokens: Tokens, span: Span) -> None:
        name, end = tokens[0].name, _find(tokens, (*_ASSIGNS, "default", "for", "is"), 1)
        kind = [e for e in tokens[1:end] if e.key not in ("constant", "not", "null", "[", "]")]
        keys, path = [e.key for e in kind], [e.name for e in kind[: _find(kind, ["%"])] if e.name]
        value = tokens[end + 1 :]
        self._types.pop(name, None)
        self.variables[name] = NUMBER if keys and keys[0] in _NUMBERS else Value(texts=())
        if keys == ["alias"] and value:
            self._define(name, span, (), tokens[1:])
            self._aliases[name] = self._aliases.get(value[0].key, value[0].name or value[0].key)
            self.variables[name] = self.variables.get(self._aliases[name], Value())
            return
        if "cursor" not in keys:
            self._define(name, span, value, kind)
        if keys[-2:] == ["%", "type"] and path:
            table = self.table(path[:-1]) if path[1:] else ()
            found = self.name(table, path[-1]) or single(
                self.read(f"SELECT {self.text(kind[:-2])}")
            )
            self._types[name] = found.row
        elif path and keys != ["record"] and "cursor" not in keys:
            self._types[name] = tuple(tables_of(self.table(path)))
        self.variables[name] = self.variables[name]._replace(row=self._types.get(name, ()))
        if value:
            self._set(
                [name],
                Value(row=self._query(value)) if "cursor" in keys else self._expression(value),
                value,
            )

    def _define(self, name: str, span: Span, value: Tokens, kind: Tokens = ()) -> None:
        piece = Piece(value, is_expression=True) if value else None
        self.outline.definitions.append(Definition(name, span, piece, kind))

    def _statement(self, tokens: Tokens, span: Span) -> None:
        key, rest = tokens[0].key, tokens[1:]
        second = rest[0].key if rest else ""
        self._branches += (key in ("if", "case")) - (key == "end" and second in ("if", "case"))
        if second in (*_ASSIGNS, ".", "[") and key not in _HEADS:
            end = _find(tokens, _ASSIGNS)
            if end == 1:
                self._define(tokens[0].name, span, tokens[2:])
            self._set(self._target(tokens[:end]), self._expression(tokens[end + 1 :]), tokens[end:])
        elif key in ("for", "foreach"):
            end = _find(tokens, ["in"])
            targets, source = rest[: min(end - 1, _find(rest, ["slice"]))], tokens[end + 1 :]
            row = self._query(source[key == "foreach" :])
            if len(row) == 1 and not (source and source[0].key in (*_QUERIES, "execute")):
                row = single(row).row or row  # of a cursor or an array
            self._store(targets, row, is_certain=True)
        elif key == "open" and (end := _find(tokens, ["for"])) < len(tokens):
            row = self._query(tokens[end + 1 :])
            self.variables[rest[0].name] = Value(row=row)
            self.use(*(row if rest[0].name in dict(self._running.parameters) else ()))
        elif key == "fetch" and (end := _find(rest, ["into"])) > 0:
            self._store(rest[end + 1 :], self._expression(rest[end - 1 : end]).row or (None,))
        elif key == "return":
            self._return(single(self._query(rest)))
        elif key == "perform":
            self.piece(Piece(rest, is_expression=True))
        elif key in ("exit", "continue"):
            self.use(self._expression(tokens[_find(tokens, ["when"]) + 1 :]))
        elif key in (*_HEADS, "assert"):
            self.use(*self.piece(Piece(rest, is_expression=True)))
            if key == "assert":
                condition = Piece(rest[: _find(rest, [","])], is_expression=True)
                self.outline.guards.append(Guard(span, condition))
        elif key in ("raise", "open"):
            self.use(*self._query(rest))
        elif key == "get":
            self.outline.assigned.append(rest)
        elif key not in ("end", "null", "move", "close"):
            piece = Piece(tokens, is_expression=False, into=_into_clause(tokens))
            row = self._query(piece.sql) if key == "execute" else self.piece(piece)
            self.changed |= single(row).changed if key == "call" else set()
            self._store([each for each in piece.into[1:] if each.key != "strict"], row)

    def text(self, tokens: Tokens) -> str:
        return " ".join(self._running.source[each.start : each.end] for each in tokens)

    def piece(self, piece: Piece) -> Row:
        return self.read("SELECT " * piece.is_expression + self.text(piece.sql))

    def _expression(self, tokens: Tokens) -> Value:
        return single(self.piece(Piece(tokens, is_expression=True)))

    def _query(self, tokens: Tokens) -> Row:
        """A query, an EXECUTE, or else expressions between the words of RAISE or a range."""
        if tokens[1:] and tokens[0].key in _NOISE and tokens[1].key not in (".", "["):
            tokens = tokens[1:]
        if tokens and tokens[0].key in _QUERIES and parsed(self.text(tokens)):
            return self.piece(Piece(tokens, is_expression=False))
        end = _find(tokens, ("using", "..", "by"))
        rest = self._query(tokens[end + 1 :]) if tokens[end + 1 :] else ()
        if tokens and tokens[0].key == "execute":
            command = self._expression(tokens[1:end])
            return self.dynamic(command.texts or Value().texts, [single((each,)) for each in rest])
        if tokens[1:] and tokens[0].name in self.variables and tokens[1].key == "(":
            self.use(self._expression(tokens[:end]))  # a cursor's arguments
            return (self.variables[tokens[0].name],)
        self.use(*rest)
        row = self.piece(Piece(tokens[:end], is_expression=True))
        return (NUMBER,) if tokens[end:] and tokens[end].key == ".." else row

    def _target(self, tokens: Tokens) -> list[str]:
        """The variable and its field."""
        self.outline.assigned.append(tokens)
        path = [each.name or each.key for each in tokens[: _find(tokens, ["["])] if each.key != "."]
        if tokens[1:] and len(path) * 2 - 1 < len(tokens):
            self._expression(tokens)
        return path[1:] if path[1:] and path[0] not in self.variables else path or [""]

    def _store(self, tokens: Tokens, row: Row, is_certain: bool = False) -> None:
        """Puts a query's row into the variables of INTO or FOR."""
        targets = []
        while tokens:
            end = _find(tokens, [","])
            targets.append(self._target(tokens[:end]))
            tokens = tokens[end + 1 :]
        name = self._aliases.get(targets[0][0], targets[0][0]) if targets else ""
        is_known = len(targets) == 1 and not targets[0][1:]
        if is_known and row != (NUMBER,) and self._types.get(name, True):
            self._set(targets[0], Value(row=row), is_certain=is_certain)
        elif targets:
            if any(tables_of(row)) or None in row:
                self.copy(row, tuple(Value(path[-1]) for path in targets), Fit.ANY)
            values = self.tables.values(row) + [Value()] * len(targets)
            for path, value in zip(targets, values, strict=False):
                self._set(path, value)

    def _set(
        self, path: Sequence[str], value: Value, said: Tokens = (), is_certain: bool = False
    ) -> None:
        name = self._aliases.get(path[0], path[0])
        old, kind = self.variables.get(name, Value(texts=())), self._types.get(name)
        if path[1:]:
            into = self._listed(old.row, path[1:2])
            self.copy((value,), into, Fit.ANY)
            value = old._replace(changed=old.changed | {(t, path[1]) for t in tables_of(old.row)})
        elif kind:
            changed = old.changed | value.changed
            if value.row and value.row != kind:
                self.copy(value.row, kind, Fit.ANY)
                pairs = zip(self.tables.values(kind), value.row, strict=False)
                changed |= {
                    a.column
                    for a, b in pairs
                    if a.column and isinstance(b, Value) and b.column != a.column
                }
            value = Value(row=kind, texts=old.texts, changed=changed)
        elif old != NUMBER:
            if self._branches and not is_certain:  # another branch may leave it as it was
                self.doubt(set(tables_of(old.row)) - set(tables_of(value.row)))
            if all(each.name != name for each in said):
                texts = self.merged([Value(texts=value.texts), Value(texts=old.texts)]).texts
                value = value._replace(texts=texts)
        else:
            return
        names = [name, *(alias for alias, own in self._aliases.items() if own == name)]
        self.variables |= dict.fromkeys(names, value)

    def _return(self, value: Value) -> None:
        self.changed |= value.changed
        self._returned = self._returned.computed_from([value])
        wanted = self._running.returns or self._running.outputs
        if value.row and value.form == "row" and (self._running.returns or wanted[1:]):
            self.copy(value.row, wanted, Fit.EXACT)
        elif not self._running.is_trigger:
            self.use(value)


def _find(tokens: Tokens, keys: Collection[str], start: int = 0) -> int:
    """The index of the first of these words or symbols outside brackets and CASE, or the length."""
    depth = 0
    for index in range(start, len(tokens)):
        key = tokens[index].key
        if index and tokens[index - 1].key in (".", "as") and tokens[index].name:
            continue  # any word can be a name there
        if key in keys and (key == ";" or not depth):
            return index
        depth += (key in ("(", "[", "case")) - (key in (")", "]", "end"))
    return len(tokens)


def _into_clause(tokens: Tokens) -> Tokens:
    start = _find(tokens, ["into"], 1)
    while start < len(tokens) and tokens[start - 1].key in ("insert", "merge"):
        start = _find(tokens, ["into"], start + 1)
    end = start + 2 + any(each.key == "strict" for each in tokens[start + 1 : start + 2])
    while end < len(tokens) and tokens[end].key in (",", "."):
        end += 2
    return tokens[start:end]


def _end_of_raising(tokens: Tokens, index: int) -> Token | None:
    """The semicolon after END IF, if only RAISE comes before that."""
    while index < len(tokens) and tokens[index].key == "raise":
        index = _find(tokens, [";"], index) + 1
    closing = tokens[index : index + 3]
    return closing[2] if [each.key for each in closing] == ["end", "if", ";"] else None
