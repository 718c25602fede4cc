"""The command line of the experiments. It has the options and the reports of `bench`."""

from collections.abc import Callable
from enum import StrEnum
from functools import partial
from typing import Annotated

import typer

from aegis_migrate import cli
from aegis_migrate.cli.bench import OwnServer, Postgres, RootKeyFrom, Rows, Runs, open_rig, show
from aegis_migrate.cli.options import DEFAULT_PLAYBOOK, AsJson
from aegis_migrate.sandbox.bench import backfill
from benchmarks import applying, commands, distance, eta, guard, locks, other, traffic, wal
from benchmarks.scale import ScaleBench

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Against = Annotated[
    str | None,
    typer.Option(metavar="COMMAND", help="Another installation's command, to compare with."),
]


class Case(StrEnum):
    SCALE = "scale"
    LARGE_VALUES = "large-values"
    COMMANDS = "commands"
    REBUILD = "rebuild"
    DISTANCE = "distance"
    ETA = "eta"
    WAL_INDEXES = "wal-indexes"
    WAL_NARROW = "wal-narrow"
    WAL_PLAN = "wal-plan"


_WAL_CASES = {
    Case.WAL_INDEXES: wal.WalBench.indexes,
    Case.WAL_NARROW: wal.WalBench.narrow,
    Case.WAL_PLAN: wal.WalBench.plan,
}


@app.command("backfill")
def measure_backfill(
    case: Annotated[list[Case], typer.Option(help="What to measure. May be repeated.")],
    against: Against = None,
    rows: Rows = 100_000,
    runs: Runs = 3,
    postgres: Postgres = None,
    as_json: AsJson = False,
) -> None:
    """The back-fill's scale, memory, WAL and ETA, and its speed beside another release's."""
    if against is not None:
        other.split(against)
    with open_rig(postgres, None, DEFAULT_PLAYBOOK) as rig:
        assert rig.server
        report = backfill.new_report(rig, rows, runs)
        setting = (rig, report, rows, runs)
        cases: dict[Case, Callable[[], None]] = {
            Case.SCALE: ScaleBench(*setting).scale,
            Case.LARGE_VALUES: ScaleBench(*setting).large_values,
            Case.COMMANDS: partial(commands.compare, *setting, against),
            Case.REBUILD: partial(commands.rebuild, *setting),
            Case.DISTANCE: partial(distance.measure, *setting),
            Case.ETA: partial(eta.measure, *setting),
        }
        for name, measure in cases.items():
            if name in case:
                measure()
        if chosen := [each for name, each in _WAL_CASES.items() if name in case]:
            with wal.model_server(rig.server.version) as model:
                bench = wal.WalBench(model, report, rows, runs, against)
                for measure_wal in chosen:
                    measure_wal(bench)
        show(report, as_json)


@app.command("traffic")
def measure_traffic(
    rows: Rows = 100_000,
    runs: Runs = 3,
    seconds: Annotated[
        float, typer.Option(min=0.1, max=3600, metavar="S", help="The time in each phase.")
    ] = 5,
    clients: Annotated[int, typer.Option(min=1, max=64, metavar="N", help="pgbench clients.")] = 4,
    workers: Annotated[
        int, typer.Option(min=1, max=16, metavar="N", help="Back-fill workers.")
    ] = 1,
    postgres: Postgres = None,
    dsn: OwnServer = None,
    playbook: RootKeyFrom = DEFAULT_PLAYBOOK,
    as_json: AsJson = False,
) -> None:
    """An application's throughput and p99 latency in each phase, with pgbench."""
    with open_rig(postgres, dsn, playbook) as rig:
        show(traffic.run(rig, rows, runs, seconds, clients, workers), as_json)


@app.command("locks")
def measure_locks(
    partitions: Annotated[
        int, typer.Option(min=1, max=1400, metavar="N", help="Partitions of the table.")
    ] = 1000,
    columns: Annotated[int, typer.Option(min=1, max=50, metavar="N", help="Columns to move.")] = 6,
    runs: Runs = 3,
    postgres: Postgres = None,
    as_json: AsJson = False,
) -> None:
    """The longest wait of a query in each phase and rollback, on a table with many partitions."""
    with open_rig(postgres, None, DEFAULT_PLAYBOOK) as rig:
        show(locks.run(rig, partitions, columns, runs), as_json)


@app.command("guard")
def measure_guard(
    against: Against = None,
    rows: Rows = 100_000,
    runs: Runs = 3,
    postgres: Postgres = None,
    as_json: AsJson = False,
) -> None:
    """Writes and reads after the drop, with the guard and without it."""
    with open_rig(postgres, None, DEFAULT_PLAYBOOK) as rig:
        show(guard.run(rig, rows, runs, against), as_json)


@app.command("apply")
def measure_apply(
    rows: Annotated[int, typer.Option(min=0, metavar="N", help="Rows to give a lookup.")] = 10**6,
    schemas: Annotated[int, typer.Option(min=0, metavar="N", help="Tenants' schemas.")] = 500,
    runs: Runs = 3,
    postgres: Postgres = None,
    as_json: AsJson = False,
) -> None:
    """Adding a lookup beside `keys reencrypt`, and many schemas beside few. 0 leaves one out."""
    with open_rig(postgres, None, DEFAULT_PLAYBOOK) as rig:
        report = rig.report("apply", rows, runs)
        if rows:
            applying.lookup(rig, report, rows, runs)
        if schemas:
            applying.schemas(rig, report, max(schemas, 10), runs)
        show(report, as_json)


def main() -> None:
    cli.run(app, "python -m benchmarks")


if __name__ == "__main__":
    main()
