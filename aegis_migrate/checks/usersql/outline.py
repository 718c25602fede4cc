"""Where a PL/pgSQL body's SQL, variables and guards are. The analyser notes them as it reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from aegis_migrate.checks.usersql.syntax import Token

Tokens = Sequence[Token]
Span = tuple[int, int]


class Piece(NamedTuple):
    """What PL/pgSQL hands to the SQL parser."""

    tokens: Tokens
    is_expression: bool
    into: Tokens = ()  # the clause that PL/pgSQL takes out first

    @property
    def sql(self) -> Tokens:
        return [each for each in self.tokens if each not in self.into]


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
class Outline:
    definitions: list[Definition] = field(default_factory=list)
    assigned: list[Tokens] = field(default_factory=list)  # each names variables or their fields
    guards: list[Guard] = field(default_factory=list)
