"""Root keys and data keys."""

import os

import typer

from aegis_migrate.cli import output
from aegis_migrate.cli.options import DEFAULT_PLAYBOOK, Dsn, PlaybookPath
from aegis_migrate.keys import root
from aegis_migrate.playbook import parse

app = typer.Typer(help="Make, grant and rotate keys.", no_args_is_help=True)


@app.command()
def init(playbook: PlaybookPath = DEFAULT_PLAYBOOK, dsn: Dsn = "") -> None:
    """Make the playbook's root key."""
    source = parse.load(playbook).root.source
    key = os.urandom(root.ROOT_KEY_LEN)
    root.write_new_file(source.path, key.hex().encode() + b"\n")
    output.say(f"Wrote {source.path}, fingerprint {root.fingerprint(key)}.")
