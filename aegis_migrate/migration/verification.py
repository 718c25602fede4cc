"""Compares every row's two plaintexts, and remembers for which partitions that held."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from aegis_migrate.database.connection import Database
from aegis_migrate.engine import rejects, runs
from aegis_migrate.engine.convert import UNREADABLE, WRONG_LOOKUP
from aegis_migrate.engine.jobs.base import RunnableJob
from aegis_migrate.engine.jobs.verify import (
    BAD_LEGACY,
    MISSPELT,
    NOT_CONVERTED,
    ONLY_A_COPY,
    for_state,
)
from aegis_migrate.engine.rejects import BadRow, Listing
from aegis_migrate.migration import bypass, modes, partitions, sample
from aegis_migrate.migration.overrides import Gate
from aegis_migrate.migration.session import Session
from aegis_migrate.schema import state_store, triggers
from aegis_migrate.schema.facts import VERIFIED, Verified
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target, plain_columns
from aegis_migrate.wording import counted

log = logging.getLogger(__name__)

LISTED_ROWS = 100
SERVER_DISAGREES = "the server opens the two values differently"
_LAST_COPY = (
    " A value that remains after an erasure may be a write that our trigger missed, so no repair"
    " deletes it. To erase it, set {erase} to NULL. To keep it, {keep}."
)
_KEEP_IN_SQL = (
    "SET col = aegis_encrypt(aegis_decrypt(col, 'key'), 'key'), with the new column and its key"
)
_FITTING_THE_TYPE = (
    " If the type or a CHECK was altered, undo that, or seal a value that fits: SET col ="
    " aegis_encrypt('new', 'key') WHERE aegis_decrypt(col, 'key') = 'old', with the new column and"
    " its key."
)


@dataclass(frozen=True)
class Report:
    rows: int
    found: Listing
    sampled: int = 0  # values that the server opened again
    repaired: int = 0
    masters: Sequence[Target] = ()  # those whose new column is the master
    is_dropped: bool = False
    server_has_key: bool = True
    has_kept: bool = False  # some values were sealed unread, and so have no plaintext

    @property
    def gate(self) -> Gate:
        if not self.found.total:
            return Gate("verify", True, f"{counted(self.rows, 'row is', 'rows are')} verified")
        causes = self.found.causes
        rows = "".join(f"\n  {bad.column}, {bad.row}: {bad.cause}" for bad in self.found.rows[:10])
        remedy = "`aegis-migrate verify --repair` makes the new column follow the legacy one."
        remedy += " Where the new one is right, write the row anew instead."
        if self.masters:
            remedy = self._writing_anew()
        elif set(causes) == {NOT_CONVERTED}:
            remedy = "`aegis-migrate rejects` lists the rejected ones, and what to do with them. "
            remedy += "`aegis-migrate backfill` converts any others."
        elif set(causes) <= {ONLY_A_COPY, UNREADABLE}:
            remedy = "Mend these rows, then run this command again."
        elif set(causes) == {WRONG_LOOKUP}:
            remedy = "Searches miss these rows. Correct the client that sealed them, "
            remedy += "then run `aegis-migrate verify --repair`."
        elif any(cause.startswith(BAD_LEGACY) for cause in causes):
            remedy += " Where the legacy value does not open, add its secret or write the row anew."
        if ONLY_A_COPY in causes:
            remedy += self._last_copy()
        if UNREADABLE in causes and self.server_has_key:
            remedy += _FITTING_THE_TYPE
        return Gate(
            "verify", False, f"{counted(self.found.total, 'value')} failed", f"{remedy}{rows}"
        )

    def _last_copy(self) -> str:
        if self.masters:
            erase = "both columns" if self.server_has_key else "the legacy column"
            return _LAST_COPY.format(erase=erase, keep="write it to the new column")
        keep = _KEEP_IN_SQL if self.server_has_key else "have the application write both columns"
        return _LAST_COPY.format(erase="the new column", keep=keep)

    def _writing_anew(self) -> str:
        remedy = "Write these rows anew in the new column, then run this command again."
        if {WRONG_LOOKUP, MISSPELT} & set(self.found.causes) and self.is_dropped:
            remedy += (
                " Searches can miss a value with another spelling or a wrong tag. `aegis-migrate"
                " verify --repair` seals it as the column would hold it, rounded or padded, unless"
                " it is then a duplicate."
            )
        failed = {bad.column for bad in self.found.rows}
        return remedy + "".join(
            f" For {target}, seal the text that `value::{target.column_type}::text` gives."
            for target in self.masters
            if target.has_spellings and str(target) in failed and not self.server_has_key
        )


def verify(
    session: Session,
    repair: bool = False,
    targets: Sequence[Target] = (),
    skipped: frozenset[int] = frozenset(),
) -> Report:
    """Of every target, unless some are given. The `skipped` partitions are verified already."""
    db, state = session.db, session.state
    every = state.targets if state.has_legacy_column else state.finished.targets
    job = for_state(state, tuple(targets) or every, repair, skipped)
    verified = _as_of_now(db, state, job.targets, skipped)
    state_store.remember(db, state, VERIFIED.to(None))
    report = _compare(session, job)
    if job.writes and report.found.total:
        # A repair skips a locked row, so only another pass shows what is left.
        log.info(
            "Repaired what could be of %s. Verifying again.", counted(report.found.total, "value")
        )
        again = _compare(session, replace(job, repair=False))
        report = replace(again, repaired=max(0, report.found.total - again.found.total))
    if not report.found.total and state.has_legacy_column:
        report = _with_sample(session, job.targets, report)
    if not report.found.total:
        state_store.remember(db, state, VERIFIED.to(verified))
    session.history.record(
        "verify",
        clean=not report.found.total,
        rows=report.rows,
        failed=dict(report.found.causes),
        repaired=report.repaired,
        sampled_on_server=report.sampled,
    )
    masters = job.targets if state.new_is_master else ()
    kept = "SELECT EXISTS (SELECT FROM aegis_migrate.kept WHERE target = ANY ($1))"
    report = replace(report, has_kept=db.value(kept, [target.slug for target in job.targets]))
    report = replace(report, is_dropped=not state.has_legacy_column)
    return replace(report, masters=masters, server_has_key=state.mode.uses_extension)


def of_finished(session: Session, targets: Sequence[Target]) -> Report:
    """Holds these columns to their rules, wherever the migration beside them stands."""
    job = for_state(session.state.finished, tuple(targets), False, frozenset())
    report, has_key = _compare(session, job), session.state.mode.uses_extension
    return replace(report, masters=targets, is_dropped=True, server_has_key=has_key)


def stands(db: Database, state: State) -> bool:
    _, unverified = partitions.verified_and_not(db, state, state.targets)
    return _no_write_voided_it(db, state) and not unverified


def require_clean(session: Session) -> None:
    db, state = session.db, session.state
    if stands(db, state):
        log.info("A clean verify stands.")
    elif "verify" in session.overrides:
        session.overrides.enforce(Gate("verify", False, "no clean verify stands"))
    elif _no_write_voided_it(db, state):
        cover_partitions(session, state.targets)
    else:
        log.info("Verifying every row.")
        session.overrides.enforce(verify(session).gate)


def cover_partitions(session: Session, targets: Sequence[Target]) -> None:
    """Verifies only what the last verify misses, since daily partitions outrun a whole one."""
    verified, others = partitions.verified_and_not(session.db, session.state, targets)
    if others and "verify" not in session.overrides:
        log.info(
            "Verifying the tables or partitions that are new or were changed: %d.", len(others)
        )
        session.overrides.enforce(verify(session, targets=targets, skipped=verified).gate)


def _no_write_voided_it(db: Database, state: State) -> bool:
    verified = state.fact(VERIFIED)
    clocks = modes.of(state).write_clocks(db, state.targets)
    return verified is not None and verified.write_clocks == clocks


def _as_of_now(
    db: Database, state: State, targets: Sequence[Target], skipped: frozenset[int]
) -> Verified:
    """What a clean result will stand for. Skipped partitions keep their earlier stamps."""
    stamps, earlier = triggers.stamps(db, targets), state.fact(VERIFIED)
    if not (skipped and earlier):
        return Verified(stamps, modes.of(state).write_clocks(db, state.targets))
    kept = {n: old for n, old in earlier.trigger_stamps.items() if partitions.oid_of(n) in skipped}
    return replace(earlier, trigger_stamps=stamps | kept)


def _compare(session: Session, job: RunnableJob) -> Report:
    outcome = bypass.run_job(session.db, session.state, job, session.playbook, session.keys.roots)
    found = rejects.differences(session.db, job, LISTED_ROWS)
    # Another operator's verify replaces our run, and takes its findings along.
    runs.status(session.db, outcome.run)
    return Report(outcome.rows_done + outcome.rows_rejected, found)


def _with_sample(session: Session, targets: Sequence[Target], report: Report) -> Report:
    for target in targets:
        open_sealed = modes.of(session.state).open_sample
        hidden = plain_columns(targets, target.table)
        size, differing = sample.compare(session.db, session.keyring, target, open_sealed, hidden)
        report.found.causes.update([SERVER_DISAGREES] * len(differing))
        report.found.rows.extend(BadRow(str(target), row, SERVER_DISAGREES) for row in differing)
        report = replace(report, sampled=report.sampled + size)
    return report
