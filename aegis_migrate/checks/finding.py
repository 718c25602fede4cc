"""One thing that stands in a migration's way, or that its operator should know."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from aegis_migrate.errors import GateError
from aegis_migrate.finding_kinds import KINDS, Severity
from aegis_migrate.playbook.model import Playbook


@dataclass(frozen=True)
class Remedy:
    """What to do. It is shown as the text, then the statements, then the rest."""

    text: str = ""
    sql: tuple[str, ...] = ()  # each ends in a semicolon
    rest: str = ""
    is_grant: bool = False  # the statements give privileges, and a superuser must run them

    def followed_by(self, sentence: str) -> "Remedy":
        return replace(self, rest=f"{self.rest} {sentence}".strip())

    def __str__(self) -> str:
        return " ".join(filter(None, (self.text, *self.sql, self.rest)))


def run(text: str, *sql: str, rest: str = "") -> Remedy:
    return Remedy(text, sql, rest)


def grant(*sql: str, text: str = "Have a superuser run:") -> Remedy:
    return Remedy(text, sql, is_grant=True)


@dataclass(frozen=True)
class Finding:
    severity: Severity
    name: str
    message: str
    fix: Remedy = Remedy()
    phase: int = 1  # the first phase that it blocks
    where: str = ""  # for `doctor`: the host, the server, a replica or the migration
    about: str = ""  # the object, as `accept` names it

    @classmethod
    def of(
        cls, name: str, about: object, message: str, remedy: str | Remedy = "", phase: int = 1
    ) -> "Finding":
        """`name` is one of KINDS. `about` is the column, table or the like, or "" for the whole."""
        fix = Remedy(remedy) if isinstance(remedy, str) else remedy
        severity = KINDS[name].severity
        if severity is Severity.RISK:
            fix = fix.followed_by(
                f'To go on regardless, put accept = ["{name}"] at the top of the playbook.'
            )
        return cls(severity, name, message, fix, phase, about=str(about))

    @property
    def remedy(self) -> str:
        return str(self.fix)

    @property
    def grants(self) -> tuple[str, ...]:
        return self.fix.sql if self.fix.is_grant else ()

    @property
    def blocks(self) -> bool:
        return self.severity in (Severity.BLOCKER, Severity.RISK)

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}".strip()


def judged(findings: Iterable[Finding], playbook: Playbook) -> list[Finding]:
    """Applies the playbook's `accept`, drops repeats, and sorts by severity."""
    marked = [_as_in_playbook(playbook, each) for each in dict.fromkeys(findings)]
    return sorted(marked, key=lambda each: (list(Severity).index(each.severity), each.phase))


def _as_in_playbook(playbook: Playbook, finding: Finding) -> Finding:
    if finding.severity is Severity.RISK and finding.name in playbook.accept:
        return replace(finding, severity=Severity.ACCEPTED, fix=Remedy())
    return finding


def enforce(findings: Iterable[Finding], phase: int) -> None:
    blocking = [each for each in findings if each.blocks and each.phase <= phase]
    if len(blocking) == 1:
        raise GateError(blocking[0].message, blocking[0].remedy)
    if blocking:
        listed = "".join(f"\n- {each}" for each in blocking)
        raise GateError(f"{len(blocking)} things are in the way:{listed}")
