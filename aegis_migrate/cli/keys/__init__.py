"""Root keys and data keys."""

import typer

from aegis_migrate.cli.keys import root_keys

app = typer.Typer(help="Make, grant and rotate keys.", no_args_is_help=True)

ROOT = "Root key"

app.command("init", rich_help_panel=ROOT)(root_keys.init)
app.command("export", rich_help_panel=ROOT)(root_keys.export)
