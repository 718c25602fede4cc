"""`plan`: what a migration would do."""

from dataclasses import asdict
from typing import Annotated

import typer

from aegis_migrate.cli import output, plan_text
from aegis_migrate.cli.options import (
    DEFAULT_PLAYBOOK,
    AsJson,
    Bypass,
    Dsn,
    PlaybookPath,
    open_session,
)
from aegis_migrate.errors import GateError
from aegis_migrate.reports.plan import build, build_past_row_security


def plan(
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    sql: Annotated[
        bool, typer.Option("--sql", help="Add all the SQL, and each step's locks.")
    ] = False,
    bypass: Bypass = False,
    as_json: AsJson = False,
) -> None:
    """Show what is in the way, and each phase's locks, time and WAL.

    Without --bypass it changes nothing. It exits with 3 if anything blocks a phase.
    """
    with open_session(playbook, dsn) as session:
        report = build_past_row_security(session) if bypass else build(session)
    if as_json:
        output.say_json({key: value for key, value in asdict(report).items() if key != "kinds"})
    else:
        output.say("\n".join(plan_text.lines(report, sql)))
    if not report.ready:
        raise SystemExit(GateError.exit_code)
