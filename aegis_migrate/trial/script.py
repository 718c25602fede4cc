"""Cuts pg_dump's output and the user's SQL files into statements."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from aegis_migrate import files
from aegis_migrate.checks.usersql import syntax
from aegis_migrate.database.quoting import ident
from aegis_migrate.errors import UsageError

_HEADER = re.compile(r"^-- aegis-migrate:(.*)$", re.MULTILINE)
_WHEN = re.compile(r"(apply after|undo before leaving) phase ([0-5])")
_DDL = {"create", "alter", "drop", "grant", "revoke", "comment"}
_TRANSACTION = {"begin", "start", "commit", "end", "rollback"}
_CODE = {"function", "procedure", "view", "trigger", "rule", "policy"}
_AFTER_NAME = {"(", "'", "as", "options", "default", "check", "using"}
_MEGABYTES = 10
_QUOTED = re.compile(  # strings, quoted names and comments, which may hold anything
    r"""--[^\n]* | /\*.*?(?:\*/|\Z) | \b[eE]'(?:[^'\\]|\\.|'')*+'? | '[^']*+'? | "[^"]*+"?
    | (\$\w*\$).*?(?:\1|\Z)""",
    re.VERBOSE | re.DOTALL,
)
OPEN = 3  # the first phase in which the new column can be written


@dataclass(frozen=True)
class Statement:
    line: int
    sql: str = field(repr=False)

    @property
    def words(self) -> list[str]:
        return syntax.outer_keys(self.sql[:2000]) or [""]

    @property
    def is_code(self) -> bool:
        """True for a definition that can name tables and run."""
        return self.words[0] == "create" and not _CODE.isdisjoint(self.words[1:3])

    @property
    def subject(self) -> str:
        """A definition's beginning, as far as its name. The rest can hold a password."""
        ends = (token.start for token in syntax.tokens(self.sql) if token.key in _AFTER_NAME)
        return " ".join(self.sql[: next(ends, None)].split())

    @property
    def has_parameters(self) -> bool:
        return any(re.fullmatch(r"\$\d+", token.key) for token in syntax.tokens(self.sql))

    def with_roles(self, stand_ins: Mapping[str, str]) -> str:
        """Its text for the copy, where roles have other names and all runs in a transaction."""
        tokens, edits = syntax.tokens(self.sql), []
        keys = [token.key for token in tokens]
        has_roles = keys[0] in ("grant", "revoke") or keys[1:2] in (["policy"], ["default"])
        expects_role = False
        for index, token in enumerate(tokens):
            before = tuple(keys[max(0, index - 2) : index])
            if token.key == "concurrently" and index < 5:
                edits.append((token.start, token.end, ""))
            expects_role = (
                before[-1:] == ("authorization",)
                or before in (("owner", "to"), ("set", "role"), ("local", "role"))
                or (has_roles and before[-1:] in (("to",), ("from",), ("role",), ("by",)))
                or (expects_role and "," in (token.key, keys[index - 1]))
            ) and before != ("rename", "to")
            if expects_role and token.name in stand_ins:
                edits.append((token.start, token.end, ident(stand_ins[token.name])))
        text = self.sql
        for start, end, replacement in reversed(edits):
            text = text[:start] + replacement + text[end:]
        return text


def split(text: str) -> Iterator[Statement]:
    """Leaves out psql's backslash commands, and BEGIN and COMMIT."""
    first = last = ""
    begun = depth = skip_to = counted = 0
    line = 1
    for start, _, key, *_ in (*syntax.tokens(text), syntax.Token(len(text), len(text), "")):
        if key and start < skip_to:
            continue
        if key == "\\" and not first:
            skip_to = text.find("\n", start) % (len(text) + 1)
        elif not key or (key == ";" and depth <= 0):
            if first and first not in _TRANSACTION:
                line, counted = line + text.count("\n", counted, begun), begun
                yield Statement(line, text[begun:start])
            first, depth = "", 0
        else:
            if not first:
                first, begun = key, start
            if last not in (".", "as") or key in "()":
                depth += key in ("(", "case") or (last, key) == ("begin", "atomic")
                depth -= key in (")", "end")
        last = key


@dataclass(frozen=True)
class Change:
    """DDL that is applied once, in a phase of the way forward or of the way back."""

    path: Path
    phase: int
    is_undo: bool
    statements: Sequence[Statement]


@dataclass
class UserFiles:
    changes: list[Change] = field(default_factory=list)
    queries: dict[Path, list[Statement]] = field(default_factory=dict)

    @property
    def texts(self) -> list[str]:
        lists = [*self.queries.values(), *(change.statements for change in self.changes)]
        return [statement.sql for statements in lists for statement in statements]


def _text(path: Path) -> str:
    remedy = "Give --sql a file of SQL."
    try:
        text = files.text(files.read(path, _MEGABYTES, remedy), path)
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.", remedy) from None
    if cause := files.pasted(_QUOTED.sub(lambda found: "\n" * found[0].count("\n"), text)):
        raise UsageError(f"{path} is not SQL.", cause)
    return text


def read(paths: Sequence[Path]) -> UserFiles:
    """Without a header, a file's DDL is applied after the back-fill, and the rest is queries."""
    given = UserFiles()
    for path in paths:
        text = _text(path)
        if not (statements := list(split(text))):
            raise UsageError(f"{path} has no statement to try.", "Give --sql a file of SQL.")
        leading = text[: next((token.start for token in syntax.tokens(text)), len(text))]
        if header := _HEADER.search(leading):
            if not (when := _WHEN.fullmatch(header[1].strip())):
                raise UsageError(
                    f"The line of {path} that starts with `-- aegis-migrate:` is not understood.",
                    "Go on with `apply after phase N` or `undo before leaving phase N`.",
                )
            given.changes.append(Change(path, int(when[2]), when[1][0] == "u", statements))
            continue
        if ddl := [each for each in statements if _is_ddl(each)]:
            given.changes.append(Change(path, OPEN, False, ddl))
        given.queries[path] = [each for each in statements if not _is_ddl(each)]
    return given


def _is_ddl(statement: Statement) -> bool:
    first, *rest = statement.words
    return first in _DDL and rest[:1] not in (["temp"], ["temporary"])
