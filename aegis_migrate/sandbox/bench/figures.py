"""What a benchmark reports."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Target:
    at_least: float | None = None
    at_most: float | None = None

    def holds(self, value: float) -> bool:
        too_low = self.at_least is not None and value < self.at_least
        return not too_low and (self.at_most is None or value <= self.at_most)


@dataclass(frozen=True)
class Figure:
    id: str
    label: str
    unit: str
    samples: Sequence[float]
    target: Target | None = None
    table: str = ""  # with `column`, its place in a grid, where the label names the row
    column: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def met(self) -> bool | None:
        return self.target.holds(self.median) if self.target else None

    def to_json(self) -> dict[str, Any]:
        found = {
            "label": self.label,
            "unit": self.unit,
            "median": self.median,
            "min": min(self.samples),
            "max": max(self.samples),
            "samples": list(self.samples),
        }
        if self.table:
            found |= {"table": self.table, "column": self.column}
        if self.target:
            bounds = {name: at for name, at in vars(self.target).items() if at is not None}
            found |= {"target": bounds, "met": self.met}
        return found


@dataclass
class Report:
    benchmark: str
    setting: dict[str, Any]  # the machine, the code paths and the options
    figures: list[Figure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(
        self, id: str, label: str, unit: str, samples: Sequence[float], target: Target | None = None
    ) -> Figure:
        self.figures.append(Figure(id, label, unit, samples, target))
        return self.figures[-1]

    def add_ratio(
        self, id: str, label: str, unit: str, of: Figure, to: Figure, target: Target | None = None
    ) -> None:
        """Run by run, so that a machine whose speed drifts affects both sides alike."""
        scale = 100 if unit == "%" else 1
        pairs = zip(of.samples, to.samples, strict=True)
        self.add(id, label, unit, [scale * a / b for a, b in pairs], target)

    def to_json(self) -> dict[str, Any]:
        figures = {figure.id: figure.to_json() for figure in self.figures}
        return {
            "benchmark": self.benchmark,
            **self.setting,
            "figures": figures,
            "notes": self.notes,
        }


def turns(names: Sequence[str], runs: int) -> Iterator[tuple[int, str]]:
    """Measures every side once in each run, and rotates which side goes first."""
    for run in range(runs):
        first = run % len(names)
        yield from ((run + 1, name) for name in (*names[first:], *names[:first]))


def take_turns(
    sides: Mapping[str, Callable[[], T]],
    runs: int,
    announce: Callable[[int, str], None] = lambda run, name: None,
) -> dict[str, list[T]]:
    samples: dict[str, list[T]] = {name: [] for name in sides}
    for run, name in turns(list(sides), runs):
        announce(run, name)
        samples[name].append(sides[name]())
    return samples
