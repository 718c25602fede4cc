"""The `readers` gate: who still uses a legacy column, and whether we could tell.

pg_stat_statements has counts but no times, so a change is dated by when we first saw it.
"""

from dataclasses import dataclass, replace

from aegis_migrate.checks.dependents import how_to_rewrite
from aegis_migrate.checks.usersql import routines, statements
from aegis_migrate.checks.usersql.table_names import TableNames
from aegis_migrate.database.connection import Database
from aegis_migrate.migration.overrides import Gate
from aegis_migrate.playbook import durations
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import clocks, state_store
from aegis_migrate.schema.facts import LEGACY_READS, LegacyReads
from aegis_migrate.schema.state import State


@dataclass(frozen=True)
class _Look:
    seen: statements.Seen
    calls: dict[str, int]  # of the statements that name a legacy column
    last: LegacyReads

    @property
    def risen(self) -> list[str]:
        return [name for name, n in self.calls.items() if n != self.last.calls.get(name, 0)]

    @property
    def gap(self) -> str:
        """Why pg_stat_statements may have missed a statement since the last look, if it may."""
        seen, before = self.seen, self.last.view
        if not before:
            return "pg_stat_statements was not watched for the whole soak"
        if seen.reset_at != before["reset_at"]:
            return "pg_stat_statements was reset during the soak"
        if seen.evictions != before["evictions"]:
            return "pg_stat_statements was full, and evicted statements during the soak"
        # A reset for one database, role or statement leaves no other trace.
        known = before["samples"] | self.last.calls
        if any(seen.calls.get(name, 0) < count for name, count in known.items()):
            return "some of pg_stat_statements was reset during the soak"
        return ""


def _look(db: Database, state: State) -> _Look:
    seen = statements.application_statements(db, _names(db, state))
    calls = {s.label: s.calls for s in seen.statements if s.usage.columns & _legacy_columns(state)}
    return _Look(seen, calls, state.fact(LEGACY_READS))


def _names(db: Database, state: State) -> TableNames:
    return TableNames(db, {target.table for target in state.targets})


def _legacy_columns(state: State) -> set[tuple[object, str]]:
    return {(target.table, target.column) for target in state.targets}


def observe(db: Database, state: State, afresh: bool) -> None:
    look, now = _look(db, state), clocks.now(db)
    seen = look.seen
    view = {"reset_at": seen.reset_at, "evictions": seen.evictions, "samples": seen.samples}
    reads = LegacyReads() if afresh else look.last
    reads = replace(reads, calls=look.calls, view=None if seen.blind_spots else view)
    if look.risen and not afresh:
        reads = replace(reads, risen=look.risen, risen_at=now)
    if look.gap and not afresh and not seen.blind_spots:
        reads = replace(reads, gap=look.gap, gap_at=now)
    state_store.remember(db, state, LEGACY_READS.to(reads))


def shut_by_routines(db: Database, state: State) -> Gate | None:
    """The gate, if a function, trigger or rule names a legacy column."""
    found = routines.scan(db, _names(db, state))
    using = [each.label for each in found if each.usage.columns & _legacy_columns(state)]
    if not using:
        return None
    detail = f"the legacy column is named by the {', the '.join(using)}"
    named = {column for each in found for column in each.usage.columns}
    example = next(target for target in state.targets if (target.table, target.column) in named)
    return Gate("readers", False, detail, f"Rewrite or remove each. {how_to_rewrite(db, example)}")


def by_statements(db: Database, state: State, playbook: Playbook) -> Gate:
    look, quiet = _look(db, state), playbook.cutover.quiet

    def wait_left(is_new: bool, seen_at: float | None) -> str | None:
        """How long until an event is `quiet` old, or None if it is."""
        left = quiet if is_new else (seen_at or 0) + quiet - clocks.now(db)
        return durations.show(left) if is_new or left > 0 else None

    if left := wait_left(bool(look.risen), look.last.risen_at):
        texts = {each.label: str(each) for each in look.seen.statements}
        users = "; ".join(texts.get(label, label) for label in (look.risen or look.last.risen)[:3])
        return Gate(
            "readers",
            False,
            f"pg_stat_statements shows the legacy column in use by {users}",
            f"If that has stopped, run `drop` again in {left}: it goes on if the counts have not "
            "risen.",
        )
    if spots := look.seen.blind_spots:
        remedies = " ".join(each.remedy for each in spots)
        remedy = f"{remedies} The next `drop` then starts a wait of `quiet`."
        return _unseen("; ".join(each.cause for each in spots), remedy)
    if left := wait_left(bool(look.gap), look.last.gap_at):
        remedy = (
            f"Run `drop` again in {left}: it goes on if nothing was lost meanwhile. If statements "
            "keep being evicted, raise pg_stat_statements.max."
        )
        return _unseen(look.gap or look.last.gap, remedy)
    return Gate("readers", True, "pg_stat_statements shows no recent use of the legacy column")


def _unseen(cause: str, remedy: str) -> Gate:
    detail = f"reads of the legacy column could not be seen ({cause})"
    override = "If you have checked in another way, pass --override readers --reason TEXT."
    return Gate("readers", False, detail, f"{remedy} {override}")
