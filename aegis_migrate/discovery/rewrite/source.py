"""SQL text, and edits to it that leave the rest as it is.

All positions count bytes of UTF-8, as the parser does. The parser takes a while to load, so each
function that needs it imports it.
"""

from typing import NamedTuple

from aegis_migrate.checks.usersql.outline import Piece, Span
from aegis_migrate.checks.usersql.syntax import Node, Token, Unparsable, parse, token, walk

_OPENERS, _CLOSERS = ("(", "["), (")", "]")


def scan(text: bytes) -> list[Token]:
    import postgast

    try:
        found = postgast.scan(text.decode()).tokens
    except (postgast.PgQueryError, UnicodeDecodeError):
        raise Unparsable from None
    return [token(each.start, each.end, text[each.start : each.end].decode()) for each in found]


class Doubt(NamedTuple):
    """Why a line can't be rewritten with certainty. It never quotes the line."""

    line: int  # 0 for the object as a whole
    reason: str


class Source:
    """A view's query or a function's body, with the edits and doubts that are gathered for it."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        everything = scan(text)
        self.tokens = [each for each in everything if each.key != "--"]
        self.comments = [each for each in everything if each.key == "--"]
        self.edits: list[tuple[int, int, str]] = []
        self.doubts: list[Doubt] = []
        self._index = {each.start: index for index, each in enumerate(self.tokens)}

    def parse(self, piece: Piece) -> list[Node]:
        """Its nodes have their positions in the whole text."""
        start, prefix = piece.tokens[0].start, b"SELECT " * piece.is_expression
        text = bytearray(self.text[start : piece.tokens[-1].end])
        for each in piece.into:
            text[each.start - start : each.end - start] = b" " * (each.end - each.start)
        return parse(prefix + bytes(text), start - len(prefix))

    def doubt(self, at: int, reason: str) -> None:
        self.doubts.append(Doubt(self.text.count(b"\n", 0, at) + 1 if at >= 0 else 0, reason))

    def replace(self, span: Span, text: str) -> None:
        self.edits.append((*span, text))

    def insert(self, at: int, text: str) -> None:
        self.replace((at, at), text)

    def is_kept(self, at: int) -> bool:
        return not any(start <= at < end for start, end, _ in self.edits)

    def tokens_from(self, at: int) -> list[Token]:
        return self.tokens[self._index[at] :]

    def key_before(self, span: Span) -> str:
        return next((each.key for each in reversed(self.tokens) if each.end <= span[0]), "")

    def key_after(self, span: Span) -> str:
        return next((each.key for each in self.tokens if each.start >= span[1]), "")

    def edited(self) -> bytes:
        parts, position = [], 0
        for start, end, text in sorted(self.edits, key=lambda e: (e[0], e[1] > e[0], -e[1])):
            if start >= position:  # otherwise it lies in a part that is gone
                parts += [self.text[position:start], text.encode()]
                position = end
        return b"".join([*parts, self.text[position:]])

    def span(self, node: Node) -> Span:
        """Where an expression is: the shortest run of tokens that parses to the same tree."""
        places = [self._index[each.at] for each in walk(node) if each.at in self._index]
        first, depth = min(places), 0
        for last in range(first, len(self.tokens)):
            key = self.tokens[last].key
            depth += (key in _OPENERS) - (key in _CLOSERS)
            if depth < 0:
                first, depth = first - 1, 0
            if depth == 0 and last >= max(places):
                span = self.tokens[first].start, self.tokens[last].end
                if self._expression(span) == node:
                    return span
            if key == ";":
                break
        raise Unparsable

    def item_end(self, node: Node) -> int:
        """Where an item of a SELECT list ends, with any brackets around it."""
        start, end = self.span(node)
        while (self.key_before((start, end)), self.key_after((start, end))) == ("(", ")"):
            start = self.tokens[self._index[start] - 1].start
            end = next(each.end for each in self.tokens if each.start >= end)
        return end

    def _expression(self, span: Span) -> Node | None:
        try:
            select = parse(b"SELECT " + self.text[span[0] : span[1]])[0]
        except Unparsable:
            return None
        return select["target_list"][0]["val"] if select["target_list"] else None
