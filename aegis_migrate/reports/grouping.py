"""Gathers a plan's findings, so that each kind is shown once, with its objects."""

from dataclasses import dataclass, field

from aegis_migrate.finding_kinds import Severity
from aegis_migrate.reports.plan import Plan


@dataclass
class Case:
    message: str
    remedy: str
    others: list[str] = field(default_factory=list)  # columns of which the very same is said


@dataclass
class FindingKind:
    severity: Severity
    name: str
    blocks: int | None
    cases: list[Case] = field(default_factory=list)


def by_kind(plan: Plan) -> list[FindingKind]:
    """Findings share a case only if they differ in nothing but their column's name."""
    longest_first = sorted((column.column for column in plan.columns), key=len, reverse=True)
    kinds: dict[object, FindingKind] = {}
    cases: dict[object, Case] = {}
    for each in plan.findings:
        key = (each.severity, each.name, each.blocks)
        kind = kinds.setdefault(key, FindingKind(*key))
        column = next((name for name in longest_first if name in each.message), "\0")
        words = (key, each.message.replace(column, ""), each.remedy)
        if words in cases:
            cases[words].others.append(column)
        else:
            cases[words] = Case(each.message, each.remedy)
            kind.cases.append(cases[words])
    return list(kinds.values())
