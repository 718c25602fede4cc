"""The server extension."""

from pathlib import Path
from typing import Annotated

import typer

from aegis_migrate.cli import output
from aegis_migrate.cli.options import DEFAULT_PLAYBOOK, Dsn, PlaybookPath
from aegis_migrate.database.extension_build import install_extension

app = typer.Typer(help="Install pg_aegis on a database host.", no_args_is_help=True)


@app.command()
def install(
    pg_config: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="The server's pg_config; by default, the one on PATH."),
    ] = None,
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
) -> None:
    """Build and install pg_aegis on this host. It needs no playbook, connection or restart."""
    installed = install_extension(pg_config)
    output.say(
        f"Installed pg_aegis for PostgreSQL {installed.postgres_version}: {installed.library}"
    )
    output.say(
        "Next: give the server its root key (pg_aegis.key_file), then run `aegis-migrate doctor`."
    )
