"""`plan`: what a migration would do, what it would cost, and what is in its way."""

import re
from dataclasses import asdict
from typing import Any

import psycopg

from aegis_migrate import migration
from aegis_migrate.cli import output, plan_text
from aegis_migrate.cli.options import DEFAULT_PLAYBOOK, AsJson, Dsn, PlaybookPath, open_session
from aegis_migrate.database.connection import is_lost
from aegis_migrate.database.state import PHASE_NAMES
from aegis_migrate.errors import AegisMigrateError, GateError
from aegis_migrate.phases import steps
from aegis_migrate.phases.session import Session
from aegis_migrate.phases.steps import Change, Step, Task
from aegis_migrate.playbook import durations
from aegis_migrate.preflight import access, estimates, rootless
from aegis_migrate.preflight.checks import Inspection
from aegis_migrate.preflight.finding import Finding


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
    upcoming = min(5, int(state.height) + 1)
    words = "plan" if blocking else migration.next_command(state)
    return {
        "name": state.name,
        "phase": state.phase,
        "position": str(state),
        "dual_write": mode,
        "columns": [
            {"column": str(t), "new_column": t.new_column, "reader": t.reader, "key": t.key}
            | {"cipher": t.cipher, "legacy": asdict(t.legacy)}
            for t in session.targets
        ],
        "phases": _phases(session, may_fail=bool(blocking)),
        "estimates": {
            "workers": estimates.workers(playbook.backfill),
            "how_rough": estimates.HOW_ROUGH,
            "soak_seconds": playbook.cutover.soak,
            "tables": [asdict(each) for each in tables],
        },
        "access": asdict(access.to_plaintext(db, state, session.columns, mode == "application")),
        "grants": list(dict.fromkeys(grant for each in blocking for grant in _grants(each))),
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
    return session.inspect()


def _grants(finding: Finding) -> list[str]:
    return re.findall(r"\bGRANT .*;", finding.remedy)


def _phases(session: Session, may_fail: bool) -> list[dict[str, Any]]:
    """A blocker, such as a table that is gone, can make the later phases unplannable."""
    phases = []
    try:
        for number, planned in migration.preview(session, 5):
            phases.append(
                {
                    "phase": number,
                    "command": PHASE_NAMES[number],
                    "locks": _locks(session, number, planned),
                    "sql": list(steps.script(session, planned)),
                }
            )
    except (psycopg.Error, AegisMigrateError) as error:
        if not may_fail or is_lost(error):
            raise
    return phases


def _locks(session: Session, phase: int, planned: list[Step]) -> list[str]:
    locks = []
    locking = [step for step in planned if isinstance(step, Change) and step.tables]
    if locking:
        tables = ", ".join(map(str, locking[0].tables))
        budget = durations.show(session.playbook.cutover.lock_timeout)
        times = "" if len(locking) == 1 else f", {len(locking)} times"
        locks.append(
            f"ACCESS EXCLUSIVE on {tables}{times}, for a catalog change with no scan. "
            f"We wait at most {budget} for it, then let queries pass and try again."
        )
    if any("VALIDATE" in sql for step in planned if isinstance(step, Task) for sql in step.sql):
        locks.append("SHARE UPDATE EXCLUSIVE for one scan. Reads and writes pass.")
    if phase == 3:
        locks.append(
            "A batch of rows, for one statement. Rows that others have locked are skipped."
        )
    return locks or ["None that blocks a read or a write."]
