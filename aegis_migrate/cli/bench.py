"""The benchmarks."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from aegis_migrate.cli import output
from aegis_migrate.cli.options import DEFAULT_PLAYBOOK, AsJson
from aegis_migrate.errors import AegisMigrateError, UsageError
from aegis_migrate.playbook import parse

if TYPE_CHECKING:
    from aegis_migrate.sandbox.bench.figures import Report
    from aegis_migrate.sandbox.bench.rig import Rig

app = typer.Typer(help="Measure the back-fill, SQL or the ciphers.", no_args_is_help=True)

Rows = Annotated[int, typer.Option(min=100, max=9_999_999, metavar="N", help="Rows in the table.")]
Runs = Annotated[int, typer.Option(min=1, max=100, metavar="N", help="Times to measure each side.")]
Postgres = Annotated[
    int | None,
    typer.Option(
        metavar="VERSION", help="The embedded server's major version; default the newest."
    ),
]
# Not from AEGIS_MIGRATE_DSN: a variable left in a shell must not put this load on production.
OwnServer = Annotated[
    str | None,
    typer.Option(
        "--dsn",
        metavar="DSN",
        help="Run in a scratch schema of this database, not on the embedded server. It is a heavy "
        "load. AEGIS_MIGRATE_DSN does not count here.",
    ),
]
RootKeyFrom = Annotated[
    Path,
    typer.Option(
        "--playbook", "-p", metavar="FILE", help="With --dsn, the playbook that has its root key."
    ),
]


class BackfillCase(StrEnum):
    HEADLINE = "headline"
    AES256 = "aes256"
    S2K_MODE_1 = "s2k-mode-1"
    TABLE_SIZE = "table-size"


class SqlCase(StrEnum):
    SPEED = "speed"
    TRIGGER = "trigger"
    SIZE = "size"
    LOOKUP = "lookup"


@app.command()
def backfill(
    case: Annotated[
        list[BackfillCase] | None,
        typer.Option(help="What to measure; default the headline. May be repeated."),
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Measure every case.")] = False,
    rows: Rows = 100_000,
    runs: Runs = 3,
    postgres: Postgres = None,
    dsn: OwnServer = None,
    playbook: RootKeyFrom = DEFAULT_PLAYBOOK,
    as_json: AsJson = False,
) -> None:
    """The back-fill, against an UPDATE that does the same work in SQL."""
    from aegis_migrate.sandbox.bench.backfill import run

    cases = list(BackfillCase) if full else case or [BackfillCase.HEADLINE]
    with open_rig(postgres, dsn, playbook) as rig:
        show(run(rig, rows, runs, cases), as_json)


@app.command()
def sql(
    case: Annotated[
        list[SqlCase] | None, typer.Option(help="What to measure; default all. May be repeated.")
    ] = None,
    rows: Rows = 100_000,
    runs: Runs = 3,
    postgres: Postgres = None,
    dsn: OwnServer = None,
    playbook: RootKeyFrom = DEFAULT_PLAYBOOK,
    as_json: AsJson = False,
) -> None:
    """INSERT and SELECT against pgcrypto, the trigger's cost, table sizes, and lookups."""
    from aegis_migrate.sandbox.bench.sql import run

    with open_rig(postgres, dsn, playbook) as rig:
        show(run(rig, rows, runs, case or list(SqlCase)), as_json)


@app.command()
def ciphers(
    rows: Annotated[
        int, typer.Option(min=32, max=1_000_000, metavar="N", help="Keys to derive on each path.")
    ] = 4096,
    runs: Runs = 3,
    seconds: Annotated[
        float, typer.Option(min=0.001, max=10, metavar="S", help="The time for each measurement.")
    ] = 0.05,
    as_json: AsJson = False,
) -> None:
    """AEGIS beside other ciphers, and each path of the key derivation. Needs no database."""
    from aegis_migrate.sandbox.bench.ciphers import run

    show(run(rows, runs, seconds), as_json)


@contextmanager
def open_rig(postgres: int | None, dsn: str | None, playbook: Path) -> Iterator["Rig"]:
    from aegis_migrate.sandbox.bench import rig
    from aegis_migrate.sandbox.common import without_step_logs
    from aegis_migrate.sandbox.install import DEFAULT_VERSION

    if dsn is None:
        place = rig.embedded(DEFAULT_VERSION if postgres is None else postgres)
    elif postgres is None:
        place = rig.borrowed(dsn, parse.load(playbook))
    else:
        raise UsageError(
            "--postgres picks the embedded server, and --dsn names your own.", "Give one of them."
        )
    try:
        with without_step_logs(), place as ready:
            yield ready
    except KeyboardInterrupt:
        raise AegisMigrateError("Stopped before the benchmark's end.") from None


def show(report: "Report", as_json: bool) -> None:
    from aegis_migrate.cli import bench_report

    if as_json:
        output.say_json(report.to_json())
    else:
        output.say("\n".join(bench_report.lines(report)).rstrip())
