"""Cuts a PL/pgSQL body into the pieces of SQL that PL/pgSQL itself hands to the parser.

The library's PL/pgSQL parser can't serve: it has no catalog to look types up in, and gives no
positions.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from aegis_migrate.discovery.rewrite import syntax
from aegis_migrate.discovery.rewrite.syntax import Node, Source, Span, Token

Tokens = Sequence[Token]
_HEADS = {"if": "then", "elsif": "then", "elseif": "then", "when": "then", "case": "when"}
_HEADS |= {"while": "loop", "for": "loop", "foreach": "loop"}
_LEVELS = ("debug", "log", "info", "notice", "warning", "exception")
_QUERIES = ("select", "with", "values", "table", "insert", "update", "delete", "merge")
_ASSIGNS = (":=", "=")


class Piece(NamedTuple):
    tokens: Tokens
    is_expression: bool
    into: Tokens = ()  # the clause that PL/pgSQL takes out

    def parse(self, source: Source) -> list[Node]:
        start = self.tokens[0].start
        text = bytearray(source.text[start : self.tokens[-1].end])
        for each in self.into:
            text[each.start - start : each.end - start] = b" " * (each.end - each.start)
        prefix = b"SELECT " * self.is_expression
        return syntax.parse(prefix + bytes(text), start - len(prefix))


class Definition(NamedTuple):
    """A variable's declaration, or an assignment to it."""

    name: str
    span: Span
    value: Piece | None
    type: Tokens = ()  # only a declaration has one


class Guard(NamedTuple):
    """An ASSERT, or an IF that only raises."""

    span: Span
    condition: Piece


@dataclass
class Body:
    pieces: list[Piece] = field(default_factory=list)
    definitions: list[Definition] = field(default_factory=list)
    assigned: list[Tokens] = field(default_factory=list)  # each names variables or their fields
    guards: list[Guard] = field(default_factory=list)
    is_dynamic: bool = False

    def read(self, tokens: Tokens) -> "Body":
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
                    self.guards.append(Guard((span[0], last.end), self.pieces[-1]))
                index = end
        return self

    def _declaration(self, tokens: Tokens, span: Span) -> None:
        if any(each.key == "cursor" for each in tokens[1:4]):
            self._query(tokens[_find(tokens, ("for", "is")) + 1 :])
            return
        end = _find(tokens, (*_ASSIGNS, "default"), 1)
        kind = [each for each in tokens[1:end] if each.key not in ("constant", "not", "null")]
        self.definitions.append(
            Definition(tokens[0].name, span, self._add(tokens[end + 1 :]), kind)
        )

    def _statement(self, tokens: Tokens, span: Span) -> None:
        key, rest = tokens[0].key, tokens[1:]
        second = rest[0].key if rest else ""
        if second in (*_ASSIGNS, ".", "[") and key not in _HEADS:
            end = _find(tokens, _ASSIGNS)
            self.assigned.append(tokens[:end])
            value = self._add(tokens[end + 1 :])
            if end == 1:
                self.definitions.append(Definition(tokens[0].name, span, value))
        elif key in ("for", "foreach"):
            end = _find(tokens, ["in"])
            self.assigned.append(tokens[1:end])
            self._query(_after(tokens[end + 1 :], ("array", "reverse")))
        elif key == "open":
            self._query(
                tokens[end + 1 :] if (end := _find(tokens, ["for"])) < len(tokens) else rest
            )
        elif key == "return":
            self._query(_after(rest, ("query", "next")))
        elif key == "raise":
            self._query(_after(rest, _LEVELS))
        elif key in ("exit", "continue"):
            self._add(tokens[_find(tokens, ["when"]) + 1 :])
        elif key == "assert":
            self._add(rest)
            self.guards.append(Guard(span, Piece(rest[: _find(rest, [","])], is_expression=True)))
        elif key in (*_HEADS, "perform"):
            self._add(rest)
        elif key == "execute":
            self._query(tokens)
        elif key in ("fetch", "get"):
            self.assigned.append(rest)
        elif key not in ("end", "null", "move", "close"):
            self._sql(tokens)

    def _query(self, tokens: Tokens) -> None:
        """A query, or else expressions between the words of EXECUTE, RAISE or a range."""
        if tokens and tokens[0].key in _QUERIES:
            self._sql(tokens)
            return
        word = ""
        while tokens:
            end = _find(tokens, ("execute", "using", "into", "..", "by"))
            if word == "into":
                self.assigned.append(tokens[:end])
            else:
                self._add(tokens[:end])
            word = tokens[end].key if end < len(tokens) else ""
            self.is_dynamic |= word == "execute"
            tokens = tokens[end + 1 :]

    def _sql(self, tokens: Tokens) -> None:
        into: Tokens = ()
        for index, token in enumerate(tokens[1:-1], start=1):
            if token.key == "into" and tokens[index - 1].key not in ("insert", "merge"):
                end = index + 2 + (tokens[index + 1].key == "strict")
                while end + 1 < len(tokens) and tokens[end].key in (",", "."):
                    end += 2
                into = tokens[index:end]
                self.assigned.append(into)
        self.pieces.append(Piece(tokens, False, into))

    def _add(self, tokens: Tokens) -> Piece | None:
        if tokens:
            self.pieces.append(Piece(tokens, is_expression=True))
        return self.pieces[-1] if tokens else None


def _end_of_raising(tokens: Tokens, index: int) -> Token | None:
    """The semicolon after END IF, if only RAISE comes before that."""
    while index < len(tokens) and tokens[index].key == "raise":
        index = _find(tokens, [";"], index) + 1
    closing = tokens[index : index + 3]
    return closing[2] if [each.key for each in closing] == ["end", "if", ";"] else None


def _after(tokens: Tokens, words: Collection[str]) -> Tokens:
    return tokens[1:] if tokens and tokens[0].key in words else tokens


def _find(tokens: Tokens, keys: Collection[str], start: int = 0) -> int:
    """The index of the first of these words or symbols outside brackets, or else the length."""
    depth = 0
    for index in range(start, len(tokens)):
        key = tokens[index].key
        if key in keys and not depth and (key == ";" or not index or tokens[index - 1].key != "."):
            return index
        depth += (key in ("(", "[")) - (key in (")", "]"))
    return len(tokens)
