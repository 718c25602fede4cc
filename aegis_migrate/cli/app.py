"""Puts the commands together, in the order of the help text."""

from typing import Annotated

import typer

from aegis_migrate import __version__
from aegis_migrate.cli import (
    apply,
    bench,
    demo,
    doctor,
    drop,
    extension,
    forward,
    history,
    init,
    keys,
    leftovers,
    plan,
    reclaim,
    rejects,
    rewrite,
    rollback,
    schema,
    status,
    steer,
    trial,
    verify,
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # its tracebacks can show local variables, and so keys
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"aegis-migrate {__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Move a live PostgreSQL column from pgcrypto to AEGIS, with no downtime and a way back.

    Exit codes: 0 done, 1 failed, 2 bad usage or playbook, 3 a safety gate said no.
    """


PREPARE, MIGRATE, OPERATE = "Prepare", "Migrate", "Watch and steer"

app.command("demo", rich_help_panel=PREPARE)(demo.demo)
app.command("init", rich_help_panel=PREPARE)(init.init)
app.command("plan", rich_help_panel=PREPARE)(plan.plan)
app.command("rewrite", rich_help_panel=PREPARE)(rewrite.rewrite)
app.command("trial", rich_help_panel=PREPARE)(trial.trial)
app.command("doctor", rich_help_panel=PREPARE)(doctor.doctor)
app.add_typer(keys.app, name="keys", rich_help_panel=PREPARE)
app.add_typer(extension.app, name="extension", rich_help_panel=PREPARE)
app.add_typer(bench.app, name="bench", rich_help_panel=PREPARE)

app.command("add-columns", rich_help_panel=MIGRATE)(forward.add_columns)
app.command("dual-write", rich_help_panel=MIGRATE)(forward.dual_write)
app.command("backfill", rich_help_panel=MIGRATE)(forward.backfill)
app.command("verify", rich_help_panel=MIGRATE)(verify.verify)
app.command("flip", rich_help_panel=MIGRATE)(forward.flip)
app.command("drop", rich_help_panel=MIGRATE)(drop.drop)
app.command("run", rich_help_panel=MIGRATE)(forward.run)
app.command("rollback", rich_help_panel=MIGRATE)(rollback.rollback)
app.command("apply", rich_help_panel=MIGRATE)(apply.apply)
app.command("schema", rich_help_panel=MIGRATE)(schema.schema)
app.command("reclaim", rich_help_panel=MIGRATE)(reclaim.reclaim)
app.add_typer(rejects.app, name="rejects", rich_help_panel=MIGRATE)

app.command("status", rich_help_panel=OPERATE)(status.status)
app.command("history", rich_help_panel=OPERATE)(history.history)
app.command("leftovers", rich_help_panel=OPERATE)(leftovers.leftovers)
app.command("pause", rich_help_panel=OPERATE)(steer.pause)
app.command("resume", rich_help_panel=OPERATE)(steer.resume)
app.command("throttle", rich_help_panel=OPERATE)(steer.throttle)
