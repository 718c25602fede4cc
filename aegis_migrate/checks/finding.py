"""One thing that stands in a migration's way, or that its operator should know."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum

from aegis_migrate.errors import GateError
from aegis_migrate.playbook import versions
from aegis_migrate.playbook.model import Playbook


class Severity(StrEnum):
    BLOCKER = "blocker"
    RISK = "risk"  # a blocker until the playbook accepts it by name
    ACCEPTED = "accepted"
    WARNING = "warning"
    NOTE = "note"


@dataclass(frozen=True)
class Finding:
    severity: Severity
    name: str
    message: str
    remedy: str = ""
    phase: int = 1  # the first phase that it blocks
    grants: tuple[str, ...] = ()  # the SQL statements that a superuser must run

    @property
    def blocks(self) -> bool:
        return self.severity in (Severity.BLOCKER, Severity.RISK)

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}".strip()


def blocker(
    name: str, message: str, remedy: str, phase: int = 1, grants: tuple[str, ...] = ()
) -> Finding:
    return Finding(Severity.BLOCKER, name, message, remedy, phase, grants)


def risk(
    name: str, message: str, remedy: str, grants: tuple[str, ...] = (), phase: int = 1
) -> Finding:
    accept = f'To go on regardless, put accept = ["{name}"] at the top of the playbook.'
    return Finding(Severity.RISK, name, message, f"{remedy} {accept}", phase, grants)


def warning(name: str, message: str, remedy: str = "") -> Finding:
    return Finding(Severity.WARNING, name, message, remedy)


def note(name: str, message: str, remedy: str = "") -> Finding:
    return Finding(Severity.NOTE, name, message, remedy)


def judged(findings: Iterable[Finding], playbook: Playbook) -> list[Finding]:
    """Without repeats, the gravest first, and each as grave as this playbook makes it."""
    marked = [_under(playbook, each) for each in dict.fromkeys(findings)]
    return sorted(marked, key=lambda each: (list(Severity).index(each.severity), each.phase))


def _under(playbook: Playbook, finding: Finding) -> Finding:
    if finding.severity is Severity.RISK and finding.name in playbook.accept:
        return replace(finding, severity=Severity.ACCEPTED, remedy="", grants=())
    if finding.blocks and versions.only_warns(playbook.version, finding.name):
        message = f"{finding.message} {versions.WARNING_UNDER_VERSION_1}"
        return replace(finding, severity=Severity.WARNING, message=message)
    return finding


def enforce(findings: Iterable[Finding], phase: int) -> None:
    blocking = [each for each in findings if each.blocks and each.phase <= phase]
    if len(blocking) == 1:
        raise GateError(blocking[0].message, blocking[0].remedy)
    if blocking:
        listed = "".join(f"\n- {each}" for each in blocking)
        raise GateError(f"{len(blocking)} things are in the way:{listed}")
