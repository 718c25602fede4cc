"""The conditions that a step waits for. All but `converted` are cheap enough to watch."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from aegis_migrate.backfill import runs
from aegis_migrate.backfill.jobs import Job, Kind
from aegis_migrate.database import state as state_store
from aegis_migrate.errors import GateError
from aegis_migrate.phases import readers as legacy_readers
from aegis_migrate.phases.session import Session
from aegis_migrate.playbook import durations, versions

log = logging.getLogger(__name__)

# `converted` is not among them: passing it would lose data.
OVERRIDABLE = ("soak", "quiet", "readers", "verify", "replicas", "new-writes", "drift")


@dataclass(frozen=True)
class Gate:
    name: str
    is_open: bool
    detail: str
    remedy: str = ""
    is_checked: bool = True  # False if it is open only because the playbook is at version 1


def enforce(session: Session, gates: Sequence[Gate]) -> None:
    for gate in gates:
        if not gate.is_checked:
            log.warning("The gate `%s` is %s.", gate.name, gate.detail)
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


def observe_readers(session: Session, afresh: bool = False) -> None:
    legacy_readers.observe(session, afresh)


def readers(session: Session) -> Gate:
    found = legacy_readers.look(session)
    if found.routines:
        remedy = "Rewrite each to use the new column, or remove it."
        detail = f"the legacy column is named by the {', the '.join(found.routines)}"
        return Gate("readers", False, detail, remedy)
    if session.state.by_application:
        detail = "no function names the legacy column; the application's own reads are not checked"
        return Gate("readers", True, detail)
    if (left := _quiet_left(session, bool(found.risen), found.noted.get("at"))) is not None:
        users = ", ".join((found.risen or found.noted["risen"])[:3])
        return Gate(
            "readers",
            False,
            f"pg_stat_statements shows the legacy column in use by {users}",
            f"If that has stopped, run `drop` again in {durations.show(left)}: it goes on if the "
            "counts have not risen.",
        )
    if spots := found.seen.blind_spots:
        remedies = " ".join(each.remedy for each in spots)
        remedy = f"{remedies} The next `drop` then starts a wait of `quiet`."
        return _unseen(session, "; ".join(each.cause for each in spots), remedy)
    if (left := _quiet_left(session, bool(found.gap), found.noted.get("gap_at"))) is not None:
        remedy = (
            f"Run `drop` again in {durations.show(left)}: it goes on if nothing was lost "
            "meanwhile. If statements keep being evicted, raise pg_stat_statements.max."
        )
        return _unseen(session, found.gap or found.noted["gap"], remedy)
    return Gate("readers", True, "pg_stat_statements shows no recent use of the legacy column")


def _quiet_left(session: Session, is_new: bool, seen_at: float | None) -> float | None:
    """The seconds until an event is `quiet` old, or None if it is."""
    needed = session.playbook.cutover.quiet
    if is_new:
        return needed
    left = (seen_at or 0) + needed - state_store.now(session.db)
    return left if left > 0 else None


def _unseen(session: Session, cause: str, remedy: str) -> Gate:
    detail = f"reads of the legacy column could not be seen ({cause})"
    if versions.only_warns(session.playbook.version, "readers"):
        warning = versions.WARNING_UNDER_VERSION_1.rstrip(".")
        return Gate("readers", True, f"not checked: {detail}. {warning}", is_checked=False)
    override = "If you have checked in another way, pass --override readers --reason TEXT."
    return Gate("readers", False, detail, f"{remedy} {override}")


def blind_spots(session: Session) -> str:
    if session.state.by_application:
        return (
            "whether anything still reads the legacy column (in application mode the application's "
            "own reads name it)"
        )
    return (
        "reads of the legacy column on standbys, through *, by jobs that did not run in the soak, "
        "by sessions that switch tracking off, or by functions that get its name at run time"
    )
