"""SQL text as PostgreSQL's own scanner and parser see it. It knows no database.

The parser takes a while to load, so each function that needs it imports it.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

UNREADABLE = "''"  # the key of text that the scanner refuses
_POSITIONS = ("location", "list_start", "list_end", "stmt_len")
_QUOTED = re.compile(r"""(?:[ebx]|u&)?'|(?:u&)?"|\$\D""", re.IGNORECASE)
# The first case passes over a quoted name. The others are spaces that nobody would type.
_NEEDLESS_SPACE = re.compile(r'("[^"]*")|(?<=[(.:]) | (?=[),.:;])|(?<=\w) (?=\()')


class Unparsable(Exception):
    """It has no message, since the parser's own quotes the text, which may be a passphrase."""


class Token(NamedTuple):
    start: int
    end: int
    key: str  # an unquoted word in lower case, a symbol, a quote mark, or -- for a comment
    name: str = ""  # the identifier that it could be
    string: str = ""  # the text of a string or a comment


@dataclass
class Node:
    """A node of the parse tree, under PostgreSQL's names. A field that is not set is ()."""

    kind: str
    fields: dict[str, Any] = field(repr=False)
    at: int = field(default=-1, compare=False)  # in bytes of UTF-8

    def __getitem__(self, name: str) -> Any:
        return self.fields.get(name, ())

    @property
    def string(self) -> str | None:
        """The value, if this is a string constant."""
        return self.fields.get("sval") if self.kind == "A_Const" else None


def walk(tree: Any) -> Iterator[Node]:
    if isinstance(tree, Node):
        yield tree
        tree = list(tree.fields.values())
    if isinstance(tree, list):
        for each in tree:
            yield from walk(each)


def parse(text: bytes, shift: int = 0) -> list[Node]:
    """The statements, with `shift` added to each position."""
    import postgast
    from google.protobuf.message import DecodeError

    try:
        # The tree can't tell position 0 from none.
        statements = postgast.parse(" " + text.decode()).stmts
        return [_convert(each.stmt, shift - 1) for each in statements]
    except (postgast.PgQueryError, DecodeError, RecursionError, UnicodeDecodeError):
        raise Unparsable from None


def _convert(message: Any, shift: int) -> Any:
    kind, fields = message.DESCRIPTOR.name, message.ListFields()
    if kind == "Node" and fields:
        return _convert(fields[0][1], shift)
    if kind == "String":
        return message.sval
    node = Node(kind, {})
    for about, value in fields:
        if about.name == "location" and value > 0:
            node.at = value + shift
        elif about.name.endswith(_POSITIONS):
            continue
        elif about.message_type and hasattr(value, "DESCRIPTOR"):
            node.fields[about.name] = _convert(value, shift)
        elif about.message_type:
            node.fields[about.name] = [_convert(each, shift) for each in value]
        elif about.enum_type:
            node.fields[about.name] = about.enum_type.values_by_number[value].name
        else:
            node.fields[about.name] = value
    return node["items"] if kind == "List" else node


def token(start: int, end: int, text: str) -> Token:
    """Describes what the scanner found there."""
    if text.startswith(("--", "/*")):
        return Token(start, end, "--", string=text)
    if not _QUOTED.match(text):
        word = text.encode(errors="replace").lower().decode()  # PostgreSQL folds only ASCII
        return Token(start, end, word, word if re.match(r"[a-z_\x80-\U0010ffff]", word) else "")
    try:
        value = parse(f"SELECT {text}".encode(errors="replace"))[0]["target_list"][0]["val"]
    except Unparsable:
        return Token(start, end, UNREADABLE)
    if value.kind == "ColumnRef":
        return Token(start, end, '"', value["fields"][0])
    return Token(start, end, "'", string=value.string or "")


def tokens(text: str) -> list[Token]:
    """Takes any text, and leaves out comments. Positions count characters."""
    import postgast

    # To the scanner, every character beyond ASCII is a letter.
    narrow, found = re.sub(r"[^\x01-\x7f]", "z", text), []
    start, end, resume = 0, len(text), len(text)
    while start < len(text):
        try:
            scanned = postgast.scan(narrow[start:end]).tokens
        except postgast.PgQueryError as error:
            is_first, end = end == len(text), min(start + max(error.cursorpos - 1, 0), end - 1)
            if is_first and not error.message.startswith("unterminated"):
                resume = text.find("\n", end) + 1 or len(text)
            continue
        spans = ((start + each.start, start + each.end) for each in scanned)
        found += [token(first, last, text[first:last]) for first, last in spans]
        found += [Token(end, resume, UNREADABLE)] * (end < resume)
        start, end, resume = resume, len(text), len(text)
    return [each for each in found if each.key != "--"]


def outer_keys(text: str) -> list[str]:
    """The keys of the tokens that are in no brackets. A pair of those counts as its first."""
    keys, depth = [], 0
    for each in tokens(text):
        keys += [each.key] * (depth <= 0)
        depth += (each.key in ("(", "[")) - (each.key in (")", "]"))
    return keys


def without_constants(text: str) -> str:
    """On one line, with a ? for each string and number, and no comment: any may hold a secret."""
    words = []
    for each in tokens(text):
        is_constant = each.key in ("'", UNREADABLE) or re.match(r"\.?\d", each.key)
        word = text[each.start : each.end] if each.key == '"' else each.key
        words.append("?" if is_constant else word)
        if each.key == UNREADABLE:
            break
    return _NEEDLESS_SPACE.sub(r"\1", " ".join(words))
