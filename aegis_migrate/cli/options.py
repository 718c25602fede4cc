"""The options that commands share, and the session that they open."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from aegis_migrate.cli import output
from aegis_migrate.errors import UsageError
from aegis_migrate.migration.overrides import OVERRIDABLE
from aegis_migrate.migration.session import Session
from aegis_migrate.playbook import parse
from aegis_migrate.playbook.model import DEFAULT_PLAYBOOK as DEFAULT_PLAYBOOK

PlaybookPath = Annotated[
    Path, typer.Option("--playbook", "-p", metavar="FILE", help="The playbook.")
]
Dsn = Annotated[
    str,
    typer.Option(
        "--dsn",
        envvar="AEGIS_MIGRATE_DSN",
        metavar="DSN",
        show_default=False,
        help="The connection string. Without it, libpq's variables and service files apply.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the SQL, and change nothing.")]
Bypass = Annotated[
    bool,
    typer.Option(
        "--bypass", help="Add a policy for the time of the reads, to pass forced row security."
    ),
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
# For the phases that ask nothing, so that a script can give --yes to each phase.
Unasked = Annotated[bool, typer.Option("--yes", "-y", help="For scripts. This asks nothing.")]
Workers = Annotated[
    int | None,
    typer.Option(
        min=1, max=256, metavar="N", help="Workers on this host, instead of the playbook's."
    ),
]
Override = Annotated[
    list[str] | None,
    typer.Option(
        metavar="GATE", help=f"Pass a shut gate: {', '.join(OVERRIDABLE)}. May be repeated."
    ),
]
Reason = Annotated[
    str,
    typer.Option(
        metavar="TEXT", show_default=False, help="Why a gate is overridden, for the history."
    ),
]
LOOPBACK = "127.0.0.1"
MetricsPort = Annotated[
    int | None,
    typer.Option(min=1, max=65535, metavar="PORT", help="Serve Prometheus metrics on this port."),
]
MetricsHost = Annotated[
    str, typer.Option(metavar="ADDRESS", help="Where to serve them. They have no password.")
]
LogJson = Annotated[
    bool,
    typer.Option(
        "--log-json",
        envvar="AEGIS_MIGRATE_LOG_JSON",
        callback=output.log_as_json,
        help="Log a JSON object a line, on stderr.",
    ),
]


def open_session(
    playbook: Path,
    dsn: str,
    workers: int | None = None,
    override: list[str] | None = None,
    reason: str = "",
) -> Session:
    for gate in override or ():
        if gate not in OVERRIDABLE:
            raise UsageError(
                f"`{gate}` is not a gate that can be overridden.",
                f"These are: {', '.join(OVERRIDABLE)}.",
            )
    if override and not reason.strip():
        raise UsageError(
            "An override needs a reason, which goes into the history.", 'Add --reason "...".'
        )
    loaded = parse.load(playbook)
    if workers:
        loaded = replace(loaded, backfill=replace(loaded.backfill, workers=workers))
    return Session(loaded, dsn, dict.fromkeys(override or (), reason))
