"""One thing that stands in a migration's way, or that its operator should know."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from aegis_migrate.errors import GateError
from aegis_migrate.finding_kinds import KINDS, Severity
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema.target import Target

_MOST_BLOCKING_CASES = 5  # that are told in full, for one remedy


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
    # The names in its text that would differ if the same were said of another column.
    names: tuple[str, ...] = field(default=(), compare=False, repr=False)
    others: tuple[str, ...] = ()  # the further objects of a finding that stands for its kind

    @classmethod
    def of(
        cls, name: str, about: object, message: str, remedy: str | Remedy = "", phase: int = 1
    ) -> "Finding":
        """`name` is one of KINDS. `about` is the column, table or the like, or "" for the whole."""
        fix = Remedy(remedy) if isinstance(remedy, str) else remedy
        found = cls(KINDS[name].severity, name, message, fix, phase, about=str(about))
        if isinstance(about, Target):
            own = (about.table, about.table.name, about.column, about.new_column, about.reader)
            names = (about, *own, about.matcher, about.key)
            return replace(found, names=tuple(str(each) for each in names if each))
        return found

    @property
    def accepted_by(self) -> list[str]:
        """The entries of `accept` that name exactly this."""
        return [f"{self.name}:{each}" if each else self.name for each in (self.about, *self.others)]

    @property
    def remedy(self) -> str:
        if self.severity is not Severity.RISK:
            return str(self.fix)
        entries = json.dumps(self.accepted_by, ensure_ascii=False)
        return (
            f"{self.fix} To go on regardless, put accept = {entries} at the top of the playbook, "
            "or add to that list."
        ).strip()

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
    if finding.severity is Severity.RISK and playbook.accept & {finding.name, *finding.accepted_by}:
        return replace(finding, severity=Severity.ACCEPTED, fix=Remedy())
    return finding


def enforce(findings: Iterable[Finding], phase: int) -> None:
    blocking = by_kind(each for each in findings if each.blocks and each.phase <= phase)
    names = [each.name for each in blocking]
    if len(blocking) == 1:
        raise GateError(blocking[0].message, blocking[0].remedy, names)
    if blocking:
        listed = "".join(f"\n- {each}" for each in blocking)
        raise GateError(f"{len(blocking)} things are in the way:{listed}", names=names)


def by_kind(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each kind, with all its objects, and each different remedy once."""
    kinds: dict[object, list[Finding]] = {}
    for each in dict.fromkeys(findings):
        apart = each.message if each.severity is Severity.OK else each.phase
        kinds.setdefault((each.where, each.severity, each.name, apart), []).append(each)
    return [_merged(some) for some in kinds.values()]


def _merged(kind: Sequence[Finding]) -> Finding:
    names = {name for each in kind for name in (each.about, *each.names) if name}
    longest_first = sorted(names, key=len, reverse=True)
    any_name = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, longest_first))})(?!\w)")
    by_remedy: dict[str, list[Finding]] = {}
    for each in kind:
        by_remedy.setdefault(any_name.sub("", each.fix.text + each.fix.rest), []).append(each)
    cases = [(_message(some, any_name), _fix(some)) for some in by_remedy.values()]
    message, fix = cases[0]
    if len(cases) > 1:  # each remedy stays next to what it mends
        message, fix = "\n".join(f"{said} {how}".strip() for said, how in cases), Remedy()
    _, *others = dict.fromkeys(each.about for each in kind)
    return replace(kind[0], message=message, fix=fix, others=tuple(others))


def _message(some: Sequence[Finding], any_name: re.Pattern[str]) -> str:
    """An object is only named if the same was said of another, or if enough has been said."""
    most = _MOST_BLOCKING_CASES if some[0].blocks else 1
    said: dict[str, str] = {}
    named: dict[str, None] = {}
    for each in some:
        is_repeat = any_name.sub("", each.message) in said.values() or len(said) >= most
        if is_repeat and each.about not in ("", some[0].about, *named):
            named[each.about] = None
        elif not is_repeat or each.blocks or not each.about:
            said[each.message] = any_name.sub("", each.message)
    likewise = ", ".join(named)
    if some[0].severity is Severity.NOTE and len(named) > 1:
        likewise = f"{len(named)} more"
    return " ".join(said) + f" Likewise for {likewise}." * bool(named)


def _fix(some: Sequence[Finding]) -> Remedy:
    first = some[0].fix
    sql = dict.fromkeys(statement for each in some for statement in each.fix.sql)
    fix = replace(first, sql=tuple(sql))
    if all((each.fix.text, each.fix.rest) == (first.text, first.rest) for each in some):
        return fix
    return fix.followed_by("Do the same for the others, with their own names.")
