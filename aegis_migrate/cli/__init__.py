"""The command line: each file parses, calls and renders. No SQL is written here."""

import io
import os
import re
import signal
import sys

import psycopg
import typer

from aegis_migrate.cli import output
from aegis_migrate.cli.app import app
from aegis_migrate.database import connection
from aegis_migrate.errors import AegisMigrateError, UsageError

_OUR_VARIABLES = {"AEGIS_MIGRATE_DSN", "AEGIS_MIGRATE_SCRATCH_DSN", "AEGIS_MIGRATE_CACHE"}
_RETYPE = "Type it again in a terminal that uses UTF-8, or save the script that sets it as UTF-8."


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM. As a KeyboardInterrupt, it makes psycopg cancel the running query."""

    seen = False


def _interrupt(*_: object) -> None:
    Interrupted.seen = True
    raise Interrupted


def _require_text() -> None:
    """Python makes a surrogate of a byte that is not text. The value may be secret."""
    libpqs = {each.envvar.decode() for each in psycopg.pq.Conninfo.get_defaults() if each.envvar}
    given = {f"Argument {number}": word for number, word in enumerate(sys.argv[1:], start=1)} | {
        f"The variable {name}": os.environ.get(name, "")
        for name in sorted(libpqs - {"PGPASSWORD"} | _OUR_VARIABLES)
    }
    for what, value in given.items():
        if re.search("[\udc80-\udcff]", value):
            raise UsageError(f"{what} is not valid UTF-8.", _RETYPE)


def main() -> None:
    run(app, "aegis-migrate")


def run(commands: typer.Typer, name: str) -> None:
    """Turns each failure into a message and one of our exit codes."""
    signal.signal(signal.SIGINT, _interrupt)
    signal.signal(signal.SIGTERM, _interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a table's name need not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    output.start_logging()
    try:
        _require_text()
        commands(prog_name=name)
    except AegisMigrateError as error:
        failure = error
    except psycopg.Error as error:
        failure = connection.explain(error)
    except OSError as error:
        failure = AegisMigrateError(f"{error}.")
    except UnicodeError:  # its message quotes the text
        cause = "An answer, a folder's name or an environment variable is not valid UTF-8."
        failure = UsageError(cause, _RETYPE)
    except (SystemExit, KeyboardInterrupt) as end:
        # Typer turns an interrupt into an exit code that is not one of ours.
        if not Interrupted.seen or (isinstance(end, SystemExit) and not end.code):
            raise
        failure = AegisMigrateError("Stopped. Nothing is lost.", "Run the same command to go on.")
    output.fail(failure)
    sys.exit(failure.exit_code)
