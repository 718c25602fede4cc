"""`plan`: what a migration would do, what it would cost, and what is in its way."""

from dataclasses import asdict, dataclass
from typing import Any

import psycopg

from aegis_migrate.checks import modes, preflight
from aegis_migrate.checks.preflight import Inspection
from aegis_migrate.cli import output, plan_text
from aegis_migrate.cli.options import DEFAULT_PLAYBOOK, AsJson, Dsn, PlaybookPath, open_session
from aegis_migrate.database.connection import is_lost
from aegis_migrate.errors import AegisMigrateError, GateError
from aegis_migrate.locking import footprint
from aegis_migrate.locking.locks import Lock
from aegis_migrate.migration import runner, steps
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Change, Step
from aegis_migrate.playbook import durations
from aegis_migrate.reports import estimates, rootless
from aegis_migrate.schema.position import PHASE_NAMES


def plan(playbook: PlaybookPath = DEFAULT_PLAYBOOK, dsn: Dsn = "", as_json: AsJson = False) -> None:
    """Show each phase's SQL and locks, the time and space needed, and what is in the way.

    It changes nothing, and exits with 3 if anything blocks a phase.
    """
    with open_session(playbook, dsn) as session:
        report = _report(session)
    if as_json:
        output.say_json(report)
    else:
        output.say("\n".join(plan_text.lines(report)))
    if not report["ready"]:
        raise SystemExit(GateError.exit_code)


def _report(session: Session) -> dict[str, Any]:
    db, state, playbook = session.db, session.state, session.playbook
    seen = _inspect(session)
    blocking = [each for each in seen.findings if each.blocks]
    mode = playbook.cutover.dual_write
    tables = estimates.tables(db, state, session.targets, playbook.backfill, seen)
    usage = modes.of_playbook(playbook).usage(db, session.columns)
    upcoming = state.position.next_phase
    words = "plan" if blocking else state.next_command
    return {
        "name": state.name,
        "phase": state.phase,
        "position": str(state),
        "dual_write": mode,
        "columns": [
            {"column": str(t), "new_column": t.new_column, "reader": t.reader, "key": t.key}
            | {"cipher": t.cipher, "legacy": asdict(t.legacy)}
            | {"application": asdict(usage[t]) if t in usage else None}
            for t in session.targets
        ],
        "phases": _phases(session, may_fail=bool(blocking)),
        "estimates": {
            "workers": estimates.workers(playbook.backfill, db),
            "how_rough": estimates.HOW_ROUGH,
            "soak_seconds": playbook.cutover.soak,
            "tables": [asdict(each) for each in tables],
        },
        "access": asdict(modes.of_playbook(playbook).plaintext_access(db, state, session.columns)),
        "grants": list(dict.fromkeys(grant for each in blocking for grant in each.grants)),
        "findings": [
            {"severity": each.severity, "name": each.name, "message": each.message}
            | {"remedy": each.remedy, "blocks": max(each.phase, upcoming) if each.blocks else None}
            for each in seen.findings
        ],
        "ready": not blocking,
        "next": output.command(playbook, words) if words else None,
    }


def _inspect(session: Session) -> Inspection:
    try:
        _ = session.keyring.wrapping_root
    except AegisMigrateError as error:
        return rootless.inspect(session.db, session.playbook, session.state, session.columns, error)
    return preflight.inspect(
        session.db, session.playbook, session.state, session.columns, session.keyring
    )


def _phases(session: Session, may_fail: bool) -> list[dict[str, Any]]:
    """A blocker, such as a table that is gone, can make the later phases unplannable."""
    phases = []
    try:
        for number, planned in runner.preview(session, 5):
            exclusive = _exclusive_locks(session, planned)
            phases.append(
                {
                    "phase": number,
                    "command": PHASE_NAMES[number],
                    "locks": _locks(session, planned, exclusive),
                    "exclusive_locks": asdict(exclusive),
                    "sql": list(steps.script(session, planned)),
                }
            )
    except (psycopg.Error, AegisMigrateError) as error:
        if not may_fail or is_lost(error):
            raise
    return phases


@dataclass(frozen=True)
class _ExclusiveLocks:
    times: int
    longest_seconds: float
    lock_slots: int


def _exclusive_locks(session: Session, planned: list[Step]) -> _ExclusiveLocks:
    changes = [step for step in planned if isinstance(step, Change)]
    batches = [batch for change in changes for batch in steps.batches(session, change)]
    counts = footprint.relations(session.db, {t for change in changes for t in change.tables})
    locked = [sum(counts[table] for table in {p.target.table for p in batch}) for batch in batches]
    work = [sum(counts[part.target.table] for part in batch) for batch in batches]
    return _ExclusiveLocks(
        len(batches),
        round(footprint.hold_seconds(session.db, max(work, default=0)), 3),
        max(locked, default=0) * footprint.SLOTS_PER_RELATION,
    )


def _locks(session: Session, planned: list[Step], exclusive: _ExclusiveLocks) -> list[str]:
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
    return locks or ["None that blocks a read or a write."]
