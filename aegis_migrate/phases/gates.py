"""The conditions that a step waits for. All but `converted` are cheap enough to watch."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass

from aegis_migrate.backfill import runs
from aegis_migrate.backfill.jobs import Job, Kind
from aegis_migrate.database import state as state_store
from aegis_migrate.database import statements
from aegis_migrate.database.quoting import ident
from aegis_migrate.database.statements import mentions
from aegis_migrate.database.target import Target
from aegis_migrate.errors import GateError
from aegis_migrate.phases.session import Session
from aegis_migrate.playbook import durations

log = logging.getLogger(__name__)

# `converted` is not among them: passing it would lose data.
OVERRIDABLE = ("soak", "quiet", "readers", "verify", "replicas", "new-writes", "drift")


@dataclass(frozen=True)
class Gate:
    name: str
    is_open: bool
    detail: str
    remedy: str = ""


def enforce(session: Session, gates: Iterable[Gate]) -> None:
    shut = [gate for gate in gates if not gate.is_open]
    if refusing := [gate for gate in shut if gate.name not in session.overrides]:
        lines = [
            f"The gate `{gate.name}` is shut: {gate.detail}. {gate.remedy}" for gate in refusing
        ]
        raise GateError("\n".join(lines))
    for gate in shut:
        if gate.name not in session.overridden:
            session.overridden.add(gate.name)
            reason = session.overrides[gate.name]
            session.record("override", gate=gate.name, found=gate.detail, reason=reason)
            log.warning("Overriding the gate `%s`: %s.", gate.name, gate.detail)


def of_soak(session: Session) -> list[Gate]:
    return [soak(session), quiet(session), readers(session)]


def soak_seconds_left(session: Session) -> float:
    elapsed = session.db.value(
        "SELECT extract(epoch FROM clock_timestamp() - $1)::float8", session.state.since
    )
    return max(0.0, session.playbook.cutover.soak - float(elapsed))


def soak(session: Session) -> Gate:
    left, whole = soak_seconds_left(session), durations.show(session.playbook.cutover.soak)
    if left:
        return Gate("soak", False, f"{durations.show(left)} of the {whole} soak are left", "Wait.")
    return Gate("soak", True, f"the {whole} soak is over")


def _latest_write(session: Session, side: str) -> tuple[float, str] | None:
    ages = [
        (age, str(target))
        for target in session.targets
        if (age := state_store.seconds_since_write(session.db, target, side)) is not None
    ]
    return min(ages, default=None)


def quiet(session: Session) -> Gate:
    latest, needed = _latest_write(session, "legacy"), session.playbook.cutover.quiet
    if latest is None:
        return Gate("quiet", True, "the application has not written the legacy column alone")
    writes = "both columns" if session.state.by_application else "the new column"
    return Gate(
        "quiet",
        latest[0] >= needed,
        f"the application wrote {latest[1]} alone {durations.show(latest[0])} ago",
        f"Deploy the version that writes {writes}, then wait {durations.show(needed)} (`quiet`).",
    )


def new_writes(session: Session) -> Gate:
    """In application mode, a write of the new column is a write of both."""
    latest, needed = _latest_write(session, "new"), session.playbook.cutover.quiet
    what = "both columns" if session.state.by_application else "the new column"
    if latest is None:
        return Gate("new-writes", True, f"the application has not written {what}")
    return Gate(
        "new-writes",
        latest[0] >= needed,
        f"the application wrote {what} of {latest[1]} {durations.show(latest[0])} ago",
        "Below phase 2 such writes fail. Deploy the old version again, then wait "
        f"{durations.show(needed)} (`quiet`).",
    )


def both_columns(session: Session) -> Gate:
    """In application mode: whether its latest write was of both columns."""
    both, alone = _latest_write(session, "new"), _latest_write(session, "legacy")
    is_open = both is not None and (alone is None or both[0] < alone[0])
    remedy = "Deploy the version that writes both."
    return Gate("both-columns", is_open, new_writes(session).detail, remedy)


def converted(session: Session) -> Gate:
    """Reads the whole table."""
    counts, _ = runs.sweep(session.db, Job(Kind.FILL, session.state.name, session.targets))
    rejected = sum(count.rejected for count in counts.values())
    untried = sum(count.pending for count in counts.values())
    if untried:
        why = (
            "The application may still write the legacy column alone. "
            * session.state.by_application
        )
        detail = f"{untried + rejected:,} rows have no AEGIS value"
        return Gate("converted", False, detail, f"{why}Run `aegis-migrate backfill` again.")
    if rejected:
        remedy = "`aegis-migrate rejects` lists them, and says how to go on."
        return Gate("converted", False, f"{rejected:,} rejected rows have no AEGIS value", remedy)
    return Gate("converted", True, "every row has its AEGIS value")


def _legacy_statements(session: Session) -> dict[str, int]:
    if session.state.by_application:  # it names the legacy column until it is told to stop
        return {}
    return {
        str(each): each.calls
        for each in statements.application_statements(session.db).statements
        if any(_uses_legacy(each.text, target) for target in session.targets)
    }


def _uses_legacy(text: str, target: Target) -> bool:
    """`p.pii_plain AS pii` is no use of pii, and nor is an ORM's outer query on that alias."""
    name = rf"(?:{re.escape(ident(target.column))}|{re.escape(target.column)}(?![\w$]))"
    text = re.sub(rf'(?i)(?:\bAS\s+|"subquery"\.){name}', "", text)
    return mentions(text, target.table.name) and mentions(text, target.column)


def _risen(session: Session, calls: dict[str, int]) -> list[str]:
    before = (session.state.notes.get("readers") or {}).get("calls", {})
    return [name for name, count in calls.items() if count != before.get(name, 0)]


def observe_readers(session: Session, afresh: bool = False) -> None:
    """pg_stat_statements has counts but no times, so a use is dated by when we first saw it."""
    calls = _legacy_statements(session)
    if afresh:
        session.note("readers", {"calls": calls})
    elif risen := _risen(session, calls):
        session.note("readers", {"calls": calls, "risen": risen, "at": state_store.now(session.db)})


def readers(session: Session) -> Gate:
    noted, needed = session.state.notes.get("readers") or {}, session.playbook.cutover.quiet
    risen = _risen(session, _legacy_statements(session))
    left = needed if risen else noted.get("at", 0) + needed - state_store.now(session.db)
    if not risen and left <= 0:
        return Gate("readers", True, "pg_stat_statements shows no recent use of the legacy column")
    users = ", ".join((risen or noted["risen"])[:3])
    return Gate(
        "readers",
        False,
        f"pg_stat_statements shows the legacy column in use by {users}",
        f"If that has stopped, run `drop` again in {durations.show(left)}: it goes on if the "
        "counts have not risen.",
    )


def blind_spots(session: Session) -> str:
    spot = statements.application_statements(session.db).blind_spot
    if session.state.by_application:
        spot = "in application mode the application's own reads name it"
    if spot:
        return f"whether anything still reads the legacy column ({spot})"
    return (
        "reads of the legacy column on standbys, through *, by jobs that did not run in the soak, "
        "or so rare that a full pg_stat_statements forgot them"
    )
