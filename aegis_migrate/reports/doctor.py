"""`doctor`'s report: the findings about this host, the server, its replicas and our objects."""

from collections.abc import Iterator
from dataclasses import replace

import psycopg

from aegis_migrate.checks.finding import Finding
from aegis_migrate.database import connection
from aegis_migrate.database.connection import Database
from aegis_migrate.errors import AegisMigrateError, GateError, UsageError
from aegis_migrate.migration import verification
from aegis_migrate.playbook.model import DEFAULT_PLAYBOOK, Playbook
from aegis_migrate.reports import health, server_health
from aegis_migrate.reports.health import at, ok, problem, skipped
from aegis_migrate.reports.server_health import MIGRATION, SERVER


def examine(playbook: Playbook | None, dsn: str) -> Iterator[Finding]:
    yield from at("host", health.host())
    detail = f"there is no {DEFAULT_PLAYBOOK}, so no root key here and no replica is checked"
    no_playbook = skipped("playbook", detail, "Name one with -p.")
    fingerprints, about_root = health.root_key(playbook) if playbook else ([], [no_playbook])
    yield from at("host", about_root)
    if not (playbook or connection.is_named(dsn)):
        remedy = "Name one with --dsn, AEGIS_MIGRATE_DSN or the PG* variables."
        yield from at(SERVER, [skipped("connection", "none was named", remedy)])
        return
    try:
        with Database(dsn) as db:
            yield from server_health.checks(db, playbook, fingerprints)
    except UsageError:
        raise
    except (AegisMigrateError, psycopg.Error) as error:
        told = error if isinstance(error, AegisMigrateError) else connection.explain(error)
        name = "connection" if connection.is_lost(error) else "state"
        rest = skipped("the rest", "the other checks of the server, its replicas and our objects")
        yield from at(SERVER, [problem(name, told.cause, told.remedy), rest])


def repair(has_changed: bool, has_closed: bool) -> Finding:
    done = ["your triggers and policies are as they were"] * has_closed
    if has_changed:
        done.append("our triggers and readers are back; the next gate verifies every row again")
    return replace(ok("repair", "; ".join(done) or "nothing needed repair"), where=MIGRATION)


def stored_values(verified: verification.Report) -> Finding:
    """What a new guard makes of the values that were written without it."""
    gate = verified.gate
    remedy = gate.remedy.replace("run this command again", "run `aegis-migrate verify`")
    found = ok("values", gate.detail) if gate.is_open else problem("values", gate.detail, remedy)
    return replace(found, where=MIGRATION)


def status(finding: Finding) -> str:
    """One of problem, warning, skipped and ok."""
    return "problem" if finding.blocks else finding.severity


def to_json(found: list[Finding]) -> dict[str, object]:
    checks = [
        {"where": f.where, "name": f.name, "status": status(f), "detail": f.message}
        | {"remedy": f.remedy}
        for f in found
    ]
    return {"ok": not exit_code(found), "checks": checks}


def exit_code(found: list[Finding]) -> int:
    problems = {(each.where, each.name) for each in found if each.blocks}
    if (SERVER, "connection") in problems:
        return AegisMigrateError.exit_code
    return GateError.exit_code if problems else 0
