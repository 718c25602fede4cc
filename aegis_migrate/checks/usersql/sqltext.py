"""Splits SQL and PL/pgSQL text into statements and tokens. It knows no database."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

UNKNOWN = "__unknown__"  # stands for a part of dynamic SQL that is known only at run time
_MAX_DEPTH = 60
_TOKEN = re.compile(
    r"""\s+ | --[^\n]* | (?P<comment>/\*)
    | [eE]'(?P<escaped>(?:[^'\\]|\\.|'')*+)'? | '(?P<string>(?:[^']|'')*+)'?
    | (?P<tag>\$(?:[^\W\d]\w*)?\$)(?P<dollar>.*?)(?:(?P=tag)|\Z)
    | "(?P<quoted>(?:[^"]|"")*+)"? | (?P<word>[\w$\x80-\U0010ffff]+)
    | (?P<symbol>::|:=|=>|\|\||->>?|<<|>>|.)""",
    re.VERBOSE | re.DOTALL,
)
_COMMENT_MARK = re.compile(r"/\*|\*/")
_FOLD = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz")
_BLOCK_WORDS = {"declare", "begin", "atomic", "else", "loop", "exception"}
_CONDITION_WORDS = {"if", "elsif", "elseif", "when", "case", "while", "for", "foreach"}


class Token(NamedTuple):
    key: str  # an unquoted word in lower case, a symbol, an opening bracket or a quote mark
    name: str = ""  # the identifier that it could be
    string: str = ""
    inner: tuple["Token", ...] = ()  # what is between the brackets


Tokens = tuple[Token, ...]
_END = Token("")


def tokens(text: str) -> Tokens:
    """Comments are left out, and each pair of brackets is one token. Any text is accepted."""
    levels: list[tuple[str, list[Token]]] = [("", [])]

    def close() -> None:
        bracket, inner = levels.pop()
        levels[-1][1].append(Token(bracket, inner=tuple(inner)))

    for token in _flat(text):
        if token.key in ("(", "[") and len(levels) < _MAX_DEPTH:
            levels.append((token.key, []))
        elif token.key in (")", "]") and len(levels) > 1:
            close()
        else:
            levels[-1][1].append(token)
    while len(levels) > 1:
        close()
    return tuple(levels[0][1])


def without_constants(text: str) -> str:
    """On one line, with a ? for each string and number, and no comment: any may hold a secret."""
    words = []
    for token, start, end in spans(text):
        if token.key == "'" or token.key[0].isdigit():
            words.append("?")
        else:
            words.append(text[start:end] if token.key == '"' else token.key)
    # The first case passes over a quoted name. The others are spaces that nobody would type.
    return re.sub(
        r'("[^"]*")|(?<=[(.:]) | (?=[),.:;])|(?<=\w) (?=\()|(?<=[<>!@]) (?=[>=~@])',
        r"\1",
        " ".join(words),
    )


def _flat(text: str) -> Iterator[Token]:
    return (token for token, _, _ in spans(text))


def spans(text: str) -> Iterator[tuple[Token, int, int]]:
    """Each token with where it starts and ends. Brackets are not paired."""
    position = 0
    while match := _TOKEN.match(text, position):
        position = match.end()
        if match.lastgroup == "comment":
            depth = 1
            while depth and (mark := _COMMENT_MARK.search(text, position)):
                position, depth = mark.end(), depth + (1 if mark[0] == "/*" else -1)
        elif kind := match.lastgroup:
            yield _token(kind, match[kind]), match.start(), position


def _token(kind: str, value: str) -> Token:
    if kind == "word":
        return Token(value.translate(_FOLD), value.translate(_FOLD))
    if kind == "quoted":
        return Token('"', value.replace('""', '"'))
    if kind == "symbol":
        return Token(value)
    if kind == "escaped":
        return Token("'", string=re.sub(r"\\[nrt]", " ", value).replace("\\'", "'"))
    return Token("'", string=value.replace("''", "'") if kind == "string" else value)


def statements(text: str) -> Iterator[Tokens]:
    """A block's DECLARE or BEGIN, and the head of an IF or a loop, each count as a statement."""
    for rest in split(tokens(text), ";"):
        while rest:
            if rest[0].key == "<<":
                rest = rest[3:]
                continue
            end = len(rest)
            if rest[0].key in _BLOCK_WORDS:
                end = 1
            elif rest[0].key in _CONDITION_WORDS:
                end = find(rest, {"then", "loop"}, 1)
            yield rest[:end]
            rest = rest[end + (at(rest, end).key == "then") :]


def at(some: Tokens, index: int) -> Token:
    return some[index] if 0 <= index < len(some) else _END


def find(some: Tokens, keys: Collection[str], start: int = 0) -> int:
    """The index of the first of these words or symbols outside a CASE, or else the length."""
    depth = 0
    for index in range(start, len(some)):
        key, before = some[index].key, at(some, index - 1).key
        if before in (".", "as") and key not in (",", ";"):
            continue  # any word can be a name there
        if key in keys and not depth and (before, key) != ("distinct", "from"):
            return index
        depth = max(0, depth + (key == "case") - (key == "end"))
    return len(some)


def split(some: Tokens, *keys: str) -> list[Tokens]:
    cuts = [index for index, token in enumerate(some) if token.key in keys]
    bounds = zip([-1, *cuts], [*cuts, len(some)], strict=True)
    return [some[start + 1 : end] for start, end in bounds if end > start + 1]


def dotted(some: Tokens, start: int = 0) -> tuple[tuple[str, ...], int]:
    """The parts of the qualified name at `start`, and the index after it."""
    if not at(some, start).name:
        return (), start
    end = start + 1
    while at(some, end).key == "." and at(some, end + 1).name:
        end += 2
    return tuple(token.name for token in some[start:end:2]), end


def flattened(some: Tokens) -> Iterator[Token]:
    for token in some:
        yield token
        yield from flattened(token.inner)


def evaluate(expression: Tokens, known: Mapping[str, str]) -> str:
    """The text that an expression builds, as EXECUTE would get it. `known` has the variables."""
    return "".join(_term(term, known) for term in split(expression, "||"))[:100_000]


def _term(term: Tokens, known: Mapping[str, str]) -> str:
    term = term[: find(term, {"::"})]
    first, last = at(term, 0), at(term, len(term) - 1)
    if all(token.key == "'" for token in term):
        return "".join(token.string for token in term)
    if len(term) == 1:
        return evaluate(first.inner, known) if first.inner else known.get(first.name, UNKNOWN)
    if len(term) == 2 and last.key == "[":
        return known.get(f"{first.name}[{at(last.inner, 0).key}]", UNKNOWN)
    if last.key == "(" and dotted(term)[1] == len(term) - 1:
        function = term[-2].name
        arguments = [evaluate(each, known) for each in split(last.inner, ",")] or [""]
        if function == "format":
            return _format(arguments[0], arguments[1:])
        if function in ("quote_ident", "quote_literal"):
            return _format("%I" if function == "quote_ident" else "%L", arguments)
        if function == "concat":
            return "".join(arguments)
    phrases = [token.string for token in flattened(term) if " " in token.string.strip()]
    return ";".join(phrases) or UNKNOWN


def _format(template: str, arguments: list[str]) -> str:
    position = 0

    def fill(match: re.Match[str]) -> str:
        nonlocal position
        if match[2] == "%":
            return "%"
        position = int(match[1] or position + 1)
        value = arguments[position - 1] if 0 < position <= len(arguments) else UNKNOWN
        constant = value if value in ("new", "old") else "''"  # a trigger's row, sent as text
        return {"s": value, "I": '"' + value.replace('"', '""') + '"', "L": constant}[match[2]]

    return re.sub(r"%(?:(\d{1,3})\$)?([sIL%])", fill, template)
