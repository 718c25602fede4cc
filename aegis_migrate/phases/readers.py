"""What the `readers` gate knows: who still uses a legacy column, and whether we could tell."""

from dataclasses import dataclass
from typing import Any

from aegis_migrate.database import routines, statements
from aegis_migrate.database import state as state_store
from aegis_migrate.database.statements import Seen
from aegis_migrate.database.table_names import TableNames
from aegis_migrate.phases.session import Session

_NOTE = "readers"


@dataclass(frozen=True)
class Readers:
    """The state's note holds the counts of the last look, and when we first saw each change."""

    routines: list[str]  # the functions, triggers and rules that name a legacy column
    calls: dict[str, int]  # the statements that do
    seen: Seen
    noted: dict[str, Any]

    @property
    def risen(self) -> list[str]:
        before = self.noted.get("calls", {})
        return [name for name, count in self.calls.items() if count != before.get(name, 0)]

    @property
    def gap(self) -> str:
        """Why pg_stat_statements may have missed a statement since the last look, if it may."""
        seen, before = self.seen, self.noted.get("sight")
        if not before:
            return "pg_stat_statements was not watched for the whole soak"
        if seen.reset_at != before["reset_at"]:
            return "pg_stat_statements was reset during the soak"
        if seen.evictions != before["evictions"]:
            return "pg_stat_statements was full, and evicted statements during the soak"
        # A reset for one database, role or statement leaves no other trace.
        known = before["samples"] | self.noted["calls"]
        if any(seen.calls.get(name, 0) < count for name, count in known.items()):
            return "some of pg_stat_statements was reset during the soak"
        return ""


def look(session: Session) -> Readers:
    db, targets = session.db, session.targets
    names = TableNames(db, {target.table for target in targets})
    legacy = {(target.table, target.column) for target in targets}
    using = [each.label for each in routines.scan(db, names) if each.usage.columns & legacy]
    seen = Seen([], [])
    if not session.state.by_application:  # it names the legacy column until it is told to stop
        seen = statements.application_statements(db, names)
    calls = {str(each): each.calls for each in seen.statements if each.usage.columns & legacy}
    return Readers(using, calls, seen, session.state.notes.get(_NOTE) or {})


def observe(session: Session, afresh: bool) -> None:
    """pg_stat_statements has counts but no times, so a change is dated by when we first saw it."""
    found, now = look(session), state_store.now(session.db)
    seen = found.seen
    sight = {"reset_at": seen.reset_at, "evictions": seen.evictions, "samples": seen.samples}
    note: dict[str, Any] = {"calls": found.calls, "sight": None if seen.blind_spots else sight}
    if not afresh:
        note = found.noted | note
        if found.risen:
            note |= {"risen": found.risen, "at": now}
        if found.gap and not seen.blind_spots:
            note |= {"gap": found.gap, "gap_at": now}
    session.note(_NOTE, note)
