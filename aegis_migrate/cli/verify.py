"""Comparing the two columns."""

from dataclasses import asdict
from typing import Annotated

import typer

from aegis_migrate.cli import options, output, progress
from aegis_migrate.migration import tenants, upkeep
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.verification import Report
from aegis_migrate.wording import counted


def verify(
    playbook: options.PlaybookPath = options.DEFAULT_PLAYBOOK,
    dsn: options.Dsn = "",
    repair: Annotated[
        bool,
        typer.Option(
            "--repair",
            help="Rewrite the new column from the legacy one where they differ. "
            "After the drop, seal misspelt values again.",
        ),
    ] = False,
    workers: options.Workers = None,
    as_json: options.AsJson = False,
    yes: options.Yes = False,
    log_json: options.LogJson = False,
) -> None:
    """Compare every row's two plaintexts. After the drop, hold each to the column's rules."""
    with options.open_session(playbook, dsn, workers) as session:
        if repair and upkeep.new_column_is_in_use(session.db, session.state):
            output.confirm(
                yes,
                "The application uses the new column. If it wrote there while our trigger was off, "
                "a repair undoes those writes; `verify` alone lists the rows. Repair?",
            )
        with progress.showing(session.playbook):
            tenants.catch_up(session)
            report = upkeep.verify(session, repair)
        if not as_json:
            conclude(session, report)
            return
        output.say_json(
            {
                "clean": not report.found.total,
                "rows": report.rows,
                "mismatches": report.found.total,
                "repaired": report.repaired,
                "sampled_on_server": report.sampled,
                "causes": report.found.causes,
                "failed": [asdict(row) for row in report.found.rows],
            }
        )
        session.overrides.enforce(report.gate)


def conclude(session: Session, report: Report) -> None:
    session.overrides.enforce(report.gate)
    every = "the 1 row" if report.rows == 1 else f"all {report.rows:,} rows"
    if not session.state.has_legacy_column:
        but = ", apart from those that `rejects keep` sealed unread" * report.has_kept
        output.conclude(session, f"The values of {every} open{but}.")
        return
    repaired = f"Repaired {counted(report.repaired, 'value')}. " if report.repaired else ""
    agree = f"{every.capitalize()} {'agrees' if report.rows == 1 else 'agree'}"
    confirmed = f"the server confirmed {counted(report.sampled, 'value')}"
    output.conclude(session, f"{repaired}{agree}; {confirmed}.")
