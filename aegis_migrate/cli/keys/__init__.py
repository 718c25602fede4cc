"""Root keys and data keys."""

import typer

from aegis_migrate.cli.keys import data_keys, moving, root_keys, rotation, tenants

app = typer.Typer(help="Make, grant and rotate keys.", no_args_is_help=True)

ROOT, DATA, TURNOVER = "Root key", "Data keys", "Turn-over"

app.command("init", rich_help_panel=ROOT)(root_keys.init)
app.command("export", rich_help_panel=ROOT)(root_keys.export)
app.command("rewrap", rich_help_panel=ROOT)(root_keys.rewrap_keys)

app.command("list", rich_help_panel=DATA)(data_keys.list_keys)
app.command("create", rich_help_panel=DATA)(data_keys.create)
app.command("grant", rich_help_panel=DATA)(data_keys.grant)
app.command("revoke", rich_help_panel=DATA)(data_keys.revoke)
app.command("dump", rich_help_panel=DATA)(moving.dump)
app.command("load", rich_help_panel=DATA)(moving.load)

app.command("rotate", rich_help_panel=TURNOVER)(rotation.rotate)
app.command("reencrypt", rich_help_panel=TURNOVER)(rotation.reencrypt_values)
app.command("retire", rich_help_panel=TURNOVER)(rotation.retire_version)
app.command("locate", rich_help_panel=TURNOVER)(rotation.locate_columns)
app.command("store-tenants", rich_help_panel=TURNOVER)(tenants.store)
app.command("forget-legacy", rich_help_panel=TURNOVER)(rotation.forget_legacy)
