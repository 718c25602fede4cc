"""The `readers` gate: who still uses a legacy column, and whether we could tell.

pg_stat_statements has counts but no times, so a change is dated by when we first saw it.
Whatever we can't tell is settled by a rehearsal, which makes every reader by name fail.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from aegis_migrate.checks.applications import NAME_THE_COLUMNS
from aegis_migrate.checks.dependents import how_to_rewrite
from aegis_migrate.checks.usersql import routines, statements
from aegis_migrate.checks.usersql.tables import Tables
from aegis_migrate.checks.usersql.usage import Answer, Usage
from aegis_migrate.database.connection import Database
from aegis_migrate.migration.overrides import Gate
from aegis_migrate.playbook import durations
from aegis_migrate.playbook.model import Cutover
from aegis_migrate.schema import clocks, state_store
from aegis_migrate.schema.facts import LEGACY_READS, LegacyReads
from aegis_migrate.schema.position import Event
from aegis_migrate.schema.state import State

_OVERRIDE = "If you have checked in another way, pass --override readers --reason TEXT."
_NAME_COLUMNS = f"{NAME_THE_COLUMNS} A rehearsal can't show such a use. {_OVERRIDE}"
_REHEARSED_FOR = """SELECT extract(epoch FROM clock_timestamp() - max(at))::float8
    FROM aegis_migrate.history WHERE migration = $1 AND event = $2"""


@dataclass(frozen=True)
class _Look:
    seen: statements.Seen
    answers: Mapping[statements.Statement, Answer]  # of those that may use a legacy column
    last: LegacyReads

    def risen(self, *answers: Answer) -> list[statements.Statement]:
        return [
            each
            for each, answer in self.answers.items()
            if answer in answers and each.calls != self.last.calls.get(each.label, 0)
        ]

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
        if doubtful := self.risen(Answer.CANT_TELL):
            return f"these, or others that are counted with them, may use it: {_some(doubtful)}"
        return ""


def _answer(usage: Usage, state: State) -> Answer:
    answers = {usage.answer((target.table, target.column)) for target in state.targets}
    return next(each for each in Answer if each in answers)


def _look(db: Database, state: State, cutover: Cutover) -> _Look:
    seen = statements.application_statements(db, Tables.of(db, state.targets), cutover.replicas)
    answers = {each: _answer(each.usage, state) for each in seen.statements}
    using = {each: answer for each, answer in answers.items() if answer is not Answer.DOES_NOT}
    return _Look(seen, using, state.fact(LEGACY_READS))


def observe(db: Database, state: State, cutover: Cutover, afresh: bool) -> None:
    look, now = _look(db, state, cutover), clocks.now(db)
    seen, calls = look.seen, {each.label: each.calls for each in look.answers}
    view = {"reset_at": seen.reset_at, "evictions": seen.evictions, "samples": seen.samples}
    reads = LegacyReads() if afresh else look.last
    reads = replace(reads, calls=calls, view=None if seen.blind_spots else view)
    if not afresh and (risen := look.risen(Answer.BY_NAME, Answer.BY_ROW)):
        reads = replace(reads, risen=[each.label for each in risen], risen_at=now)
    if look.gap and not afresh and not seen.blind_spots:
        reads = replace(reads, gap=look.gap, gap_at=now)
    state_store.remember(db, state, LEGACY_READS.to(reads))


def gate(db: Database, state: State, cutover: Cutover, reads_statements: bool) -> Gate:
    """A use that is known comes first, since no rehearsal clears it."""
    found = routines.scan(db, Tables.of(db, state.targets))
    named, by_row, doubtful, _ = (
        [each for each in found if _answer(each.usage, state) is answer] for answer in Answer
    )
    if named:
        example = next(t for t in state.targets if (t.table, t.column) in named[0].usage.columns)
        remedy = f"Rewrite or remove each. {how_to_rewrite(db, example)}"
        return Gate("readers", False, f"the legacy column is named by {_listed(named)}", remedy)
    if by_row:
        detail = f"the legacy column is used in a whole row, or by position, by {_listed(by_row)}"
        return Gate("readers", False, detail, _NAME_COLUMNS)
    causes, remedies = [f"it may be used by {_listed(doubtful)}"] * bool(doubtful), []
    if not reads_statements:
        if doubtful:
            return _unseen(causes, [])
        detail = "no function uses the legacy column; the application's own reads are not checked"
        return Gate("readers", True, detail)
    look, quiet = _look(db, state, cutover), cutover.quiet

    def wait_left(is_new: bool, seen_at: float | None) -> str | None:
        """How long until an event is `quiet` old, or None if it is."""
        left = quiet if is_new else (seen_at or 0) + quiet - clocks.now(db)
        return durations.show(left) if is_new or left > 0 else None

    risen = look.risen(Answer.BY_NAME, Answer.BY_ROW)
    if left := wait_left(bool(risen), look.last.risen_at):
        risen = risen or [each for each in look.answers if each.label in look.last.risen]
        remedy = (
            f"If that has stopped, run `drop` again in {left}: it goes on if the counts have not "
            "risen."
        )
        if any(look.answers[each] is Answer.BY_ROW for each in risen):
            remedy += f" A statement that uses a whole row or positions counts. {_NAME_COLUMNS}"
        detail = "pg_stat_statements shows the legacy column in use by "
        return Gate("readers", False, detail + _some(risen or look.last.risen), remedy)
    if spots := look.seen.blind_spots:
        causes += [each.cause for each in spots]
        remedies = [
            *(each.remedy for each in spots),
            "The next `drop` then starts a wait of `quiet`.",
        ]
    elif left := wait_left(bool(look.gap), look.last.gap_at):
        causes.append(look.gap or look.last.gap)
        remedies = [f"Run `drop` again in {left}: it goes on if that has not happened again."]
        remedies += ["Raise pg_stat_statements.max."] * ("evicted" in causes[-1])
    if not causes:
        return Gate("readers", True, "pg_stat_statements shows no recent use of the legacy column")
    is_rehearsed = state.renamed and not state.unfinished and not state.new_is_master
    stood = db.value(_REHEARSED_FOR, state.name, str(Event.REHEARSAL)) if is_rehearsed else None
    if stood is None:
        rehearse = (
            "Run `aegis-migrate drop --rehearse`, which makes a forgotten reader fail, and `drop` "
            f"again once that has stood for {durations.show(quiet)} (`quiet`)."
        )
        return _unseen(
            causes, [rehearse, *(["Or:", *remedies] if remedies and not doubtful else [])]
        )
    if stood < quiet:
        left = durations.show(quiet - stood)
        return _unseen(causes, [f"Let the rehearsal stand, and run `drop` again in {left}."])
    return Gate("readers", True, f"the rehearsal has stood for {durations.show(stood)}")


def _unseen(causes: list[str], remedies: list[str]) -> Gate:
    detail = f"reads of the legacy column could not be seen ({'; '.join(causes)})"
    return Gate("readers", False, detail, " ".join([*remedies, _OVERRIDE]))


def _listed(found: list[routines.Routine]) -> str:
    return ", ".join(f"the {each.label}" for each in found)


def _some(users: Iterable[object]) -> str:
    return "; ".join(map(str, list(users)[:3]))
