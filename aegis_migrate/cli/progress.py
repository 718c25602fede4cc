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
from aegis_migrate.monitor.progress import Progress
from aegis_migrate.phases.session import Session
from aegis_migrate.playbook import durations

log = logging.getLogger(__name__)

_LINE_SECONDS = 5


def figures(seen: Progress) -> str:
    eta = "?" if seen.eta_seconds is None else durations.show(round(seen.eta_seconds))
    text = f"{seen.rows_done:,} of {seen.rows_total:,} rows, "
    text += f"{seen.rows_per_second:,.0f} rows/s, ETA {eta}"
    return text + (f", {seen.rows_rejected:,} rejected" if seen.rows_rejected else "")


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
    live = Live(console=output.stderr, transient=True, auto_refresh=False)
    next_line = time.monotonic() + 1
    with Database(dsn) as db:
        while not stop.wait(0.25 if on_terminal else max(1.0, next_line - time.monotonic())):
            try:
                seen = progress.load(db, name)
            except (psycopg.Error, AegisMigrateError):
                db.close()  # the command itself reports a lost connection
                continue
            if seen.job is None or seen.finished:
                live.stop()
            elif on_terminal:
                live.start()
                live.update(_bar(seen), refresh=True)
            else:
                next_line = time.monotonic() + _LINE_SECONDS
                log.info("%s: %s", seen.job, figures(seen), extra={"fields": seen.summary()})
    live.stop()


def _bar(seen: Progress) -> Table:
    row = Table.grid(padding=(0, 1))
    done = ProgressBar(total=max(1, seen.rows_total), completed=seen.rows_done, width=18)
    row.add_row(seen.job, done, figures(seen))
    return row
