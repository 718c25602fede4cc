"""`plan`: what a migration would do, what it would cost, and what is in its way."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import psycopg
from psycopg import errors

from aegis_migrate.applying import differences, refusals
from aegis_migrate.applying.differences import Differences
from aegis_migrate.checks import (
    access,
    modes,
    preflight,
    reader_path,
    replication,
    trial,
    worker_access,
)
from aegis_migrate.checks.finding import Finding, by_kind, judged
from aegis_migrate.checks.preflight import Inspection
from aegis_migrate.ciphers.legacy import LegacyForm
from aegis_migrate.database.connection import Database, is_lost
from aegis_migrate.engine.jobs.fill import Fill
from aegis_migrate.errors import AegisMigrateError, UsageError
from aegis_migrate.finding_kinds import Severity
from aegis_migrate.keys import root, rows
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.locking import footprint
from aegis_migrate.locking.locks import Lock
from aegis_migrate.migration import bypass, gates, runner, steps
from aegis_migrate.migration.overrides import Gate
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Change, Step
from aegis_migrate.playbook import durations
from aegis_migrate.reports import estimates, next_step, progress
from aegis_migrate.schema.bypass import Kind, Opening
from aegis_migrate.schema.position import PHASE_NAMES
from aegis_migrate.schema.state import State

_NO_LOCK = "None that blocks a read or a write."


@dataclass(frozen=True)
class PlannedColumn:
    column: str
    new_column: str
    reader: str | None
    key: str
    cipher: str
    legacy: LegacyForm
    application: reader_path.Usage | None
    column_type: str


@dataclass(frozen=True)
class ExclusiveLocks:
    times: int
    longest_seconds: float
    lock_slots: int


@dataclass(frozen=True)
class Phase:
    phase: int
    command: str
    locks: list[str]
    exclusive_locks: ExclusiveLocks
    sql: list[str]


@dataclass(frozen=True)
class ShownFinding:
    severity: Severity
    name: str
    message: str
    remedy: str
    blocks: int | None  # the first phase that it blocks, of those still to come
    objects: list[str]  # as `accept` names them


@dataclass(frozen=True)
class Plan:
    """These fields, and those of its parts, are what `plan --json` prints, but for `kinds`."""

    name: str
    phase: int
    position: str
    dual_write: str
    columns: list[PlannedColumn]
    changes: list[str]  # that `apply` would make
    phases: list[Phase]
    estimates: estimates.Estimates
    access: access.Access
    grants: list[str]
    findings: list[ShownFinding]
    kinds: list[ShownFinding]  # the same, with one entry for each kind
    ready: bool
    next: str | None
    trial: str | None  # the command, until a trial of these columns was clean or the work has begun


def build(session: Session) -> Plan:
    """It takes a session only because the phases plan their steps with one. Nothing is changed."""
    db, state, playbook = session.db, session.state, session.playbook
    to_apply = differences.find(db, playbook, state)
    seen = _inspect(session, to_apply)
    estimated = estimates.of(db, state, playbook, session.targets, seen)
    if wal_bytes := sum(table.wal_bytes for table in estimated.tables):
        seen.findings = judged([*seen.findings, *replication.slots(db, wal_bytes)], playbook)
    if all(target.table in seen.tables for target in state.targets):
        seen.findings += _rejects(db, state)
    blocking = [each for each in seen.findings if each.blocks]
    mode = modes.of_playbook(playbook)
    columns = {
        **session.columns,
        **{e.wanted: e.column for e in to_apply.declared if e.column.type},
    }
    usage = mode.usage(db, columns)
    words = "plan" if blocking else "apply" if to_apply else state.next_command
    has_phases = bool(session.columns)
    last_trial = trial.last(playbook, session.targets)
    is_tried = not has_phases or (last_trial is not None and not last_trial.failures)
    return Plan(
        name=state.name,
        phase=state.phase,
        position=str(state),
        dual_write=playbook.cutover.dual_write,
        columns=[
            PlannedColumn(
                str(t),
                t.new_column,
                t.reader,
                t.key,
                t.cipher,
                t.legacy,
                usage.get(t),
                t.column_type,
            )
            for t in columns
        ],
        changes=to_apply.lines(),
        estimates=estimated,
        phases=_phases(session, may_fail=bool(blocking)) if has_phases else [],
        access=mode.plaintext_access(db, state, columns),
        grants=list(dict.fromkeys(grant for each in blocking for grant in each.grants)),
        findings=[_shown(each, state.position.next_phase) for each in seen.findings],
        kinds=[_shown(each, state.position.next_phase) for each in by_kind(seen.findings)],
        ready=not blocking,
        next=words and next_step.command(playbook.path, words),
        trial=None if state.has_begun or is_tried else next_step.command(playbook.path, "trial"),
    )


def _rejects(db: Database, state: State) -> list[Finding]:
    """Only a back-fill that left rejects makes this read the table, to see if they remain."""
    if not state.is_filled or state.new_is_master or state.unfinished:
        return []
    if not progress.load(db, state.name, Fill.name).rows_rejected:
        return []
    try:
        gate = gates.converted(db, state)
    except errors.InsufficientPrivilege:  # row security, which a finding of its own names
        gate = Gate(
            "converted", False, "the back-fill left rejects", "Run `aegis-migrate rejects`."
        )
    detail = f"{gate.detail[0].upper()}{gate.detail[1:]}."
    return [] if gate.is_open else [Finding.of("rejects", "", detail, gate.remedy)]


def build_past_row_security(session: Session) -> Plan:
    if not session.playbook.backfill.bypass:
        raise UsageError("--bypass needs the playbook's consent.", worker_access.OFFER)
    return bypass.around_command(session, partial(build, session))


def _shown(finding: Finding, next_phase: int) -> ShownFinding:
    blocks = max(finding.phase, next_phase) if finding.blocks else None
    objects = list(filter(None, (finding.about, *finding.others)))
    return ShownFinding(
        finding.severity, finding.name, finding.message, finding.remedy, blocks, objects
    )


def _inspect(session: Session, to_apply: Differences) -> Inspection:
    given = (session.db, session.playbook, session.state)

    def inspect(keyring: Keyring) -> Inspection:
        seen = (
            preflight.inspect(*given, session.columns, keyring) if session.columns else Inspection()
        )
        found = refusals.findings(*given, keyring, to_apply)
        return replace(seen, findings=judged([*seen.findings, *found], session.playbook))

    try:
        _ = session.keyring.wrapping_root
    except AegisMigrateError as error:
        no_root = _missing_root_key(session.db, error)
    else:
        return inspect(session.keyring)
    # Nobody has a root key before `keys init`. So the checks run with a throwaway key, and the
    # findings that it causes are left out.
    throwaway = os.urandom(root.ROOT_KEY_LEN)
    seen = inspect(Keyring([throwaway]))
    kept = [
        each
        for each in seen.findings
        if root.fingerprint(throwaway) not in each.message
        and not (session.state.has_begun and each.name == "legacy-secret")
    ]
    return replace(seen, findings=[no_root, *kept])


def _missing_root_key(db: Database, failure: AegisMigrateError) -> Finding:
    remedy = failure.remedy
    # A new root key is the wrong remedy once the database has keys under another.
    if in_use := sorted({row.root_fingerprint for row in rows.fetch(db)}):
        remedy = f"Point keys.root at this database's root key, whose fingerprint is {in_use[0]}."
    return Finding.of("root-key", "", failure.cause, remedy)


def _phases(session: Session, may_fail: bool) -> list[Phase]:
    """A blocker, such as a table that is gone, can make the later phases unplannable."""
    phases = []
    try:
        for number, planned in runner.preview(session, 5):
            exclusive = _exclusive_locks(session, planned)
            locks, sql = _locks(session, planned, exclusive), list(steps.script(session, planned))
            if around := bypass.foreseen(session, fills=number == 3):
                locks, exclusive = _with_bypass(session, around, locks, exclusive)
            phases.append(Phase(number, PHASE_NAMES[number], locks, exclusive, sql))
    except (psycopg.Error, AegisMigrateError) as error:
        if not may_fail or is_lost(error):
            raise
    return phases


def _exclusive_locks(session: Session, planned: list[Step]) -> ExclusiveLocks:
    changes = [step for step in planned if isinstance(step, Change)]
    batches = [batch for change in changes for batch in steps.batches(session, change)]
    counts = footprint.relations(session.db, {t for change in changes for t in change.tables})
    locked = [sum(counts[table] for table in {p.target.table for p in batch}) for batch in batches]
    work = [sum(counts[part.target.table] for part in batch) for batch in batches]
    return ExclusiveLocks(
        len(batches),
        round(footprint.hold_seconds(session.db, max(work, default=0)), 3),
        max(locked, default=0) * footprint.SLOTS_PER_RELATION,
    )


def _locks(session: Session, planned: list[Step], exclusive: ExclusiveLocks) -> list[str]:
    locks = []
    if exclusive.times:
        first = next(step for step in planned if isinstance(step, Change) and step.parts)
        budget = durations.show(session.playbook.cutover.lock_timeout)
        times = "" if exclusive.times == 1 else f", {exclusive.times} times"
        locks.append(
            f"ACCESS EXCLUSIVE on {', '.join(map(str, first.tables))}{times}, for a catalog change "
            f"with no scan. We wait at most {budget} for it, then let queries pass and try again. "
            f"We hold it for up to about {durations.show(max(0.01, exclusive.longest_seconds))}, "
            f"with up to {exclusive.lock_slots:,} lock slots."
        )
    declared = {lock for step in planned for lock in step.locks}
    locks += [lock.value.in_plan for lock in Lock if lock in declared and lock.value.in_plan]
    return locks or [_NO_LOCK]


def _with_bypass(
    session: Session, around: list[Sequence[Opening]], locks: list[str], exclusive: ExclusiveLocks
) -> tuple[list[str], ExclusiveLocks]:
    counts = footprint.relations(session.db, {some[0].table for some in around})
    work = max(
        bypass.PARTS_PER_TRIGGER * len(some) * counts[some[0].table]
        if some[0].kind is Kind.TRIGGER
        else 1
        for some in around
    )
    seconds = round(footprint.hold_seconds(session.db, work), 3)
    sentence = (
        f"ACCESS EXCLUSIVE on one table at a time, {len(around):,} times, to open and close the "
        f"bypass. We hold it for up to about {durations.show(max(0.01, seconds))}."
    )
    return [*(each for each in locks if each != _NO_LOCK), sentence], ExclusiveLocks(
        exclusive.times + len(around),
        max(exclusive.longest_seconds, seconds),
        max(exclusive.lock_slots, max(counts.values()) * footprint.SLOTS_PER_RELATION),
    )
