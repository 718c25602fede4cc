"""Has the analyser read a view or a function, and keeps what it knew at each place in the text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from aegis_migrate.checks.usersql.expressions import Level, Scope
from aegis_migrate.checks.usersql.outline import Piece, Tokens
from aegis_migrate.checks.usersql.plpgsql import Body, Function
from aegis_migrate.checks.usersql.syntax import Node, Unparsable
from aegis_migrate.checks.usersql.usage import Row, Value
from aegis_migrate.discovery.rewrite.source import Source


@dataclass(kw_only=True)
class Reading(Body):
    """Only the source's own text is read: SQL in a string has no place in it."""

    source: Source
    pieces: list[tuple[Piece, list[Node] | None]] = field(default_factory=list)  # with their trees
    scopes: dict[int, Scope] = field(default_factory=dict)  # by the position of a name
    levels: dict[int, Level] = field(default_factory=dict)  # by the id() of an item of FROM
    is_dynamic: bool = False

    def __post_init__(self) -> None:
        self._running = Function("")

    def text(self, tokens: Tokens) -> str:
        return " ".join(self.source.text[each.start : each.end].decode() for each in tokens)

    def piece(self, piece: Piece) -> Row:
        if not piece.tokens:
            return ()
        try:
            trees = self.source.parse(piece)
        except Unparsable:
            trees = None
        self.pieces.append((piece, trees))
        return self.read_parsed("", trees)

    def read(self, text: str) -> Row:
        return (None,)

    def dynamic(self, texts: Iterable[str], arguments: Sequence[Value] = ()) -> Row:
        self.is_dynamic = True
        return (None,)

    def value(self, node: Node, scope: Scope) -> Value:
        if node.kind == "ColumnRef":
            self.scopes[node.at] = scope
        return super().value(node, scope)

    def item(self, node: Node, before: Level, outer: Scope) -> Level:
        level = super().item(node, before, outer)
        if node.kind == "RangeVar":
            self.levels[id(node)] = level
        return level

    def join(self, node: Node, before: Level, outer: Scope) -> Level:
        """A join's entry has the items inside it, even if an alias hides them."""
        self.levels[id(node)] = super().join(node, before, outer)
        return self.levels[id(node)]
