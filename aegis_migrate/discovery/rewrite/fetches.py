"""What a rewritten object still does to get its passphrase would fail once that is destroyed."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from aegis_migrate.checks.usersql.outline import Definition, Piece
from aegis_migrate.checks.usersql.syntax import Node, Token, Unparsable, walk
from aegis_migrate.discovery.rewrite import passphrases
from aegis_migrate.discovery.rewrite.names import Names
from aegis_migrate.discovery.rewrite.reading import Reading
from aegis_migrate.discovery.rewrite.source import Source

STILL_FETCHES = (
    "it would go on fetching the passphrase, and fail once that is destroyed: take that out by hand"
)
_MEASURES = ("length", "char_length", "octet_length", "btrim")


class Fetch(NamedTuple):
    kind: str  # variable, setting or function
    name: str


def _of(node: Node) -> Fetch:
    if node.kind == "ParamRef":
        return Fetch("variable", f"${node['number']}")
    if node.kind == "ColumnRef":
        return Fetch("variable", node["fields"][0])
    if node["funcname"][-1:] == ["current_setting"]:
        argument = next(filter(None, (each.string for each in walk(node["args"][0]))), "")
        return Fetch("setting", argument.lower())
    return Fetch("function", node["funcname"][-1] if node["funcname"] else "")


def found_in(source: Source, fetches: Collection[Fetch]) -> Iterator[Token]:
    """The tokens that name one of these, in the text that is kept."""
    for before, token, after in zip(
        source.tokens, source.tokens[1:], [*source.tokens[2:], None], strict=False
    ):
        fetch = Fetch("function" if after and after.key == "(" else "variable", token.name)
        if token.string and before.key == "(":
            fetch = Fetch("setting", token.string.lower())
        is_field = before.key == "." and fetch.kind == "variable"
        if fetch.name and fetch in fetches and not is_field and source.is_kept(token.start):
            yield token


class Fetches:
    """Where the keys came from that the rewritten text needs no more."""

    def __init__(self, reading: Reading, names: Names, trees: list[Node]) -> None:
        source, self._outline, self._pieces = reading.source, reading.outline, reading.pieces
        self._source, self._names = source, names
        self.definitions = [*self._outline.definitions]
        self._whole: set[Fetch] = set()  # each gives a key alone, and is not only a part of one
        calls = [node for node in walk(trees) if names.pgcrypto_call(node)]
        keys = {
            is_kept: [
                key
                for call in calls
                if source.is_kept(call.at) == is_kept
                for key in passphrases.keys_in([call], names)[:1]
            ]
            for is_kept in (True, False)
        }
        needed = self._trace(keys[True], set())
        self.needless = self._trace(keys[False], set()) - needed

    def _trace(self, keys: Iterable[Node], found: set[Fetch], is_whole: bool = True) -> set[Fetch]:
        for key in keys:
            fetches = {_of(each) for each in passphrases.parts(key, self._names)}
            is_alone = is_whole and (len(fetches) == 1 or key.kind == "CoalesceExpr")
            for fetch in fetches - found:
                found.add(fetch)
                self._whole |= {fetch} if is_alone else set()
                if fetch.kind == "variable":
                    self.definitions += self._selected_into(fetch.name) if is_alone else ()
                    self._trace(self._values(fetch.name), found, is_alone)
        return found

    def _values(self, variable: str) -> Iterator[Node]:
        """What is assigned to a variable. A query with a FROM is not followed."""
        for each in self.definitions:
            if each.name == variable and each.value:
                with suppress(Unparsable):
                    query = self._source.parse(each.value)[0]
                    if not query["from_clause"]:
                        yield from (item["val"] for item in query["target_list"])

    def _selected_into(self, variable: str) -> Iterator[Definition]:
        """Each SELECT that fills only this variable, with the test of FOUND that follows it."""
        for piece, _trees in self._pieces:
            filled = [each.name for each in piece.into[1:] if each.key != "strict"]
            if piece.tokens[0].key != "select" or filled != [variable]:
                continue
            _, *rest = (each for each in self._source.tokens if each.start >= piece.tokens[-1].end)
            end, guards = rest[0].start, {each.span[0]: each for each in self._outline.guards}
            if guard := guards.get(end):
                words = [each.key for each in guard.condition.tokens]
                end = guard.span[1] if words in (["not", "found"], ["found"]) else end
            following = [each.key for each in rest if each.start >= end][:3]
            if "found" not in following:
                start = piece.tokens[0].start
                end = start + len(self._source.text[start:end].rstrip())
                yield Definition(variable, (start, end), piece)

    def remove_guards(self) -> None:
        """Takes out each test that only raises if there is no key."""
        for guard in self._outline.guards:
            with suppress(Unparsable):
                if self._tests_presence(guard.condition):
                    self._source.replace(guard.span, "NULL;")

    def _tests_presence(self, condition: Piece) -> bool:
        test = self._source.parse(condition)[0]["target_list"][0]["val"]
        tested = {_of(each) for each in passphrases.parts(test, self._names)}
        calls = [node for node in walk(test) if node.kind == "FuncCall"]
        are_calls_plain = all(c["funcname"][-1] in _MEASURES or _of(c) in tested for c in calls)
        names = {fetch.name for fetch in tested}
        strings = {node.string.lower() for node in walk(test) if node.string} - names
        is_of_key = len(tested) == 1 and tested <= self._whole & self.needless
        return is_of_key and are_calls_plain and not strings

    def doubt_the_rest(self, parameters: Sequence[str] = ()) -> None:
        """A parameter is no fetch: its caller can pass anything."""
        declared = {each.name for each in self._outline.definitions if each.type} - {*parameters}
        fetches = [
            each for each in self.needless if each.kind != "variable" or each.name in declared
        ]
        for token in list(found_in(self._source, fetches))[-1:]:
            self._source.doubt(token.start, STILL_FETCHES)
