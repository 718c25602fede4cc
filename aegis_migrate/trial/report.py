"""What a trial found, and what it could not try."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Stage(NamedTuple):
    phase: int
    is_rollback: bool = False

    def __str__(self) -> str:
        return f"phase {self.phase}" + ", on the way back" * self.is_rollback


@dataclass
class Failure:
    stage: Stage  # the first in which it showed
    object: str
    error: str
    remedy: str
    tried: list[str] = field(default_factory=list)  # what brought it out


@dataclass
class Report:
    failures: list[Failure] = field(default_factory=list)
    # The application's statements that end with the legacy column. The deploy replaces them.
    to_retire: list[str] = field(default_factory=list)
    not_loaded: dict[str, str] = field(default_factory=dict)  # each with its reason
    not_exercised: dict[str, str] = field(default_factory=dict)
    exercised: list[str] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    rows: int = 0
    seconds: float = 0.0

    def fail(self, stage: Stage, what: str, error: str, remedy: str, tried: str = "") -> None:
        """One fault is listed once, however many statements and phases meet it."""
        known = next((f for f in self.failures if (f.object, f.error) == (what, error)), None)
        if known is None:
            self.failures.append(known := Failure(stage, what, error, remedy))
        if tried and tried not in known.tried:
            known.tried.append(tried)

    def not_load(self, what: str, why: str) -> None:
        self.not_loaded.setdefault(what, why)

    def not_exercise(self, what: str, why: str) -> None:
        self.not_exercised.setdefault(what, why)
