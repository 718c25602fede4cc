"""Shows long work: a bar on a terminal, and a plain line now and then elsewhere."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psycopg
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from aegis_migrate.cli import output
from aegis_migrate.database.connection import Database
from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.monitor import progress
from aegis_migrate.monitor.dashboard import job_name
from aegis_migrate.monitor.progress import Progress
from aegis_migrate.phases.session import Session

log = logging.getLogger(__name__)

_LINE_SECONDS = 5


@contextmanager
def showing(session: Session) -> Iterator[None]:
    """Watches from the side, as `status` would, so that it counts every host's work."""
    stop = threading.Event()
    thread = threading.Thread(
        target=_watch, args=(session.db.dsn, session.playbook.name, stop), daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(2)


def _watch(dsn: str, name: str, stop: threading.Event) -> None:
    on_terminal = output.is_interactive()
    live = Live(console=output.stderr, transient=True, auto_refresh=False, redirect_stdout=False)
    next_line = time.monotonic() + 1
    with Database(dsn) as db:
        while not stop.wait(0.25 if on_terminal else max(1.0, next_line - time.monotonic())):
            try:
                seen = progress.load(db, name)
            except (psycopg.Error, AegisMigrateError):
                db.close()  # the command itself reports a lost connection
                continue
            if not seen.workers:
                live.stop()
            elif on_terminal:
                live.start()
                live.update(_bar(seen), refresh=True)
            else:
                next_line = time.monotonic() + _LINE_SECONDS
                fields = {**seen.summary(), "hold": seen.hold}
                log.info("%s: %s", job_name(seen), _figures(seen), extra={"fields": fields})
    live.stop()


def _bar(seen: Progress) -> Table:
    row = Table.grid(padding=(0, 1))
    done = ProgressBar(total=max(1, seen.rows_total), completed=seen.rows_done, width=12)
    row.add_row(job_name(seen), done, _figures(seen))
    return row


def _figures(seen: Progress) -> str:
    return f"{seen} ({seen.hold})" if seen.hold else str(seen)
