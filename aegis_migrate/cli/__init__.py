"""The command line: each file parses, calls and renders. No SQL is written here."""

import io
import signal
import sys

import psycopg

from aegis_migrate.cli import output
from aegis_migrate.cli.app import app
from aegis_migrate.database import connection
from aegis_migrate.errors import AegisMigrateError


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM. As a KeyboardInterrupt, it makes psycopg cancel the running query."""

    seen = False


def _interrupt(*_: object) -> None:
    Interrupted.seen = True
    raise Interrupted


def main() -> None:
    signal.signal(signal.SIGINT, _interrupt)
    signal.signal(signal.SIGTERM, _interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a table's name need not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    output.start_logging()
    try:
        app(prog_name="aegis-migrate")
    except AegisMigrateError as error:
        failure = error
    except psycopg.Error as error:
        failure = connection.explain(error)
    except OSError as error:
        failure = AegisMigrateError(f"{error}.")
    except (SystemExit, KeyboardInterrupt) as end:
        # Typer turns an interrupt into an exit code that is not one of ours.
        if not Interrupted.seen or (isinstance(end, SystemExit) and not end.code):
            raise
        failure = AegisMigrateError("Stopped. Nothing is lost.", "Run the same command to go on.")
    output.fail(failure)
    sys.exit(failure.exit_code)
