"""`doctor`: checks this host, the server, its replicas and our objects there."""

import os
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Annotated

import psycopg
import typer

from aegis_migrate.cli import output
from aegis_migrate.cli.options import (
    DEFAULT_PLAYBOOK,
    AsJson,
    DryRun,
    Dsn,
    PlaybookPath,
    open_session,
)
from aegis_migrate.database import connection
from aegis_migrate.database.connection import Database, is_named
from aegis_migrate.errors import AegisMigrateError, GateError, UsageError
from aegis_migrate.migration import steps, upkeep
from aegis_migrate.playbook import parse
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.reports import health, server_health
from aegis_migrate.reports.health import HOST, Check, Status
from aegis_migrate.reports.server_health import SERVER


def doctor(
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    repair: Annotated[
        bool, typer.Option("--repair", help="First put our triggers and readers back, if need be.")
    ] = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Check this host, the server, its replicas and our objects. A playbook is optional.

    It exits with 3 if something is wrong, and with 1 if the server can't be reached.
    """
    if dry_run and not repair:
        raise UsageError("--dry-run goes with --repair.", "Without that, nothing is changed.")
    if dry_run:
        _print_repair(playbook, dsn, as_json)
        return
    checks = [_repair(playbook, dsn)] if repair else []
    is_absent = playbook == DEFAULT_PLAYBOOK and not os.path.lexists(playbook)
    checks = [*_examine(None if is_absent else parse.load(playbook), dsn), *checks]
    problems = [check for check in checks if check.status is Status.PROBLEM]
    if as_json:
        output.say_json({"ok": not problems, "checks": [asdict(check) for check in checks]})
    else:
        _print(checks)
    if any((check.where, check.name) == (SERVER, "connection") for check in problems):
        raise SystemExit(AegisMigrateError.exit_code)
    if problems:
        raise SystemExit(GateError.exit_code)


def _print_repair(playbook: Path, dsn: str, as_json: bool) -> None:
    with open_session(playbook, dsn) as session:
        planned = upkeep.drift_repair(session)
        if as_json:
            output.say_json({"sql": list(steps.script(session, planned))})
        else:
            output.print_steps(session, planned)


def _repair(playbook: Path, dsn: str) -> Check:
    with open_session(playbook, dsn) as session:
        before = session.state.revision
        upkeep.repair_drift(session)
        detail = "nothing needed repair"
        if session.state.revision != before:
            detail = "our triggers and readers are back; the next gate verifies every row again"
    return Check(server_health.MIGRATION, "repair", Status.OK, detail)


def _examine(playbook: Playbook | None, dsn: str) -> list[Check]:
    checks = list(health.host())
    fingerprints: list[str] = []
    if playbook:
        fingerprints, about_root = health.root_key(playbook)
        checks += about_root
    else:
        detail = f"there is no {DEFAULT_PLAYBOOK}, so no root key here and no replica is checked"
        checks.append(Check(HOST, "playbook", Status.SKIPPED, detail, "Name one with -p."))
    if not (playbook or is_named(dsn)):
        remedy = "Name one with --dsn, AEGIS_MIGRATE_DSN or the PG* variables."
        return [*checks, Check(SERVER, "connection", Status.SKIPPED, "none was named", remedy)]
    try:
        with Database(dsn) as db:
            for check in server_health.checks(db, playbook, fingerprints):
                checks.append(check)
    except UsageError:
        raise
    except (AegisMigrateError, psycopg.Error) as error:
        told = error if isinstance(error, AegisMigrateError) else connection.explain(error)
        name = "connection" if connection.is_lost(error) else "state"
        checks.append(Check(SERVER, name, Status.PROBLEM, told.cause, told.remedy))
        detail = "the other checks of the server, its replicas and our objects"
        checks.append(Check(SERVER, "the rest", Status.SKIPPED, detail))
    return checks


def _print(checks: list[Check]) -> None:
    for where, group in groupby(checks, key=lambda check: check.where):
        output.say(where[0].upper() + where[1:])
        for check in group:
            label = check.status if check.status is Status.OK else check.status.upper()
            output.say(f"  {label:<8} {check.name:<13} {check.detail}")
            if check.remedy:
                output.say(f"{'':<25}{check.remedy}")
    problems, warnings, skipped = (
        sum(check.status is status for check in checks)
        for status in (Status.PROBLEM, Status.WARNING, Status.SKIPPED)
    )
    output.say(f"\nProblems: {problems}. Warnings: {warnings}. Skipped: {skipped}.")
    if problems:
        output.say("Next: apply the remedies above, then run `aegis-migrate doctor` again.")
