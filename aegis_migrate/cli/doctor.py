"""`doctor`: checks this host, the server, its replicas and our objects there."""

import os
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from aegis_migrate.checks.finding import Finding, by_kind
from aegis_migrate.cli import options, output
from aegis_migrate.errors import UsageError
from aegis_migrate.migration import guarding, steps, upkeep
from aegis_migrate.playbook import parse
from aegis_migrate.reports import doctor as report


def doctor(
    playbook: options.PlaybookPath = options.DEFAULT_PLAYBOOK,
    dsn: options.Dsn = "",
    repair: Annotated[
        bool,
        typer.Option("--repair", help="First put guards, triggers, readers and policies back."),
    ] = False,
    dry_run: options.DryRun = False,
    as_json: options.AsJson = False,
) -> None:
    """Check this host, the server, its replicas and our objects. A playbook is optional.

    It exits with 3 if something is wrong, and with 1 if the server can't be reached.
    """
    if dry_run and not repair:
        raise UsageError("--dry-run goes with --repair.", "Without that, nothing is changed.")
    if dry_run:
        _print_repair(playbook, dsn, as_json)
        return
    repaired = _repair(playbook, dsn) if repair else []
    is_absent = playbook == options.DEFAULT_PLAYBOOK and not os.path.lexists(playbook)
    found = [*report.examine(None if is_absent else parse.load(playbook), dsn), *repaired]
    if as_json:
        output.say_json(report.to_json(found))
    else:
        _print(found)
    raise SystemExit(report.exit_code(found))


def _print_repair(playbook: Path, dsn: str, as_json: bool) -> None:
    with options.open_session(playbook, dsn) as session:
        planned = [
            *upkeep.bypass_closing(session),
            *upkeep.drift_repair(session),
            *guarding.repair(session),
        ]
        if as_json:
            output.say_json({"sql": list(steps.script(session, planned))})
        else:
            output.print_steps(session, planned)


def _repair(playbook: Path, dsn: str) -> list[Finding]:
    with options.open_session(playbook, dsn) as session:
        before = session.state.revision
        steps.execute(session, closing := upkeep.bypass_closing(session))
        stored = upkeep.repair_drift(session)
        done = report.repair(has_changed=session.state.revision != before, has_closed=bool(closing))
        return [done, *([report.stored_values(stored)] if stored else [])]


def _print(found: list[Finding]) -> None:
    for where, group in groupby(found, key=lambda each: each.where):
        output.say(where[0].upper() + where[1:])
        for each in by_kind(group):
            status = report.status(each)
            label = status if status == "ok" else status.upper()
            first, *rest = [*each.message.split("\n"), each.remedy]
            output.say(f"  {label:<8} {each.name:<13} {first}")
            for line in filter(None, rest):
                output.say(f"{'':<25}{line}")
    count = Counter(map(report.status, found))
    problems, warnings, skipped = count["problem"], count["warning"], count["skipped"]
    output.say(f"\nProblems: {problems}. Warnings: {warnings}. Skipped: {skipped}.")
    if problems:
        output.say("Next: apply the remedies above, then run `aegis-migrate doctor` again.")
