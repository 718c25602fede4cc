"""Shows long work: a bar on a terminal, and a plain line now and then elsewhere."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from uuid import UUID

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from aegis_migrate.cli import output
from aegis_migrate.database.connection import Database
from aegis_migrate.database.reminder import Reminder
from aegis_migrate.engine import engine
from aegis_migrate.engine.context import Assignment
from aegis_migrate.engine.throttle import Controls, Reason
from aegis_migrate.playbook import sizes
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.reports import progress
from aegis_migrate.reports.dashboard import job_name
from aegis_migrate.reports.progress import Progress

log = logging.getLogger(__name__)

_BAR_SECONDS, _FIRST_LINE_SECONDS, _LINE_SECONDS = 0.25, 1, 5


@contextmanager
def showing(playbook: Playbook) -> Iterator[None]:
    """Reads the progress as `status` would, so that it counts every host's work."""
    display = _Display(playbook)
    token = engine.watcher.set(display.update)
    try:
        yield
    finally:
        engine.watcher.reset(token)
        display.live.stop()


class _Display:
    def __init__(self, playbook: Playbook) -> None:
        self._playbook = playbook
        self._migration = playbook.name
        self._run: UUID | None = None
        self._controls = Controls()
        self._held = Reminder(logging.INFO)
        self._next = 0.0
        self.live = Live(
            console=output.stderr, transient=True, auto_refresh=False, redirect_stdout=False
        )

    def update(self, db: Database, assignment: Assignment, controls: Controls) -> None:
        if controls.is_over:
            self.live.stop()
            return
        now, on_terminal = time.monotonic(), output.is_interactive()
        if assignment.run != self._run:
            self._migration = assignment.job.migration
            self._run, self._controls = assignment.run, Controls()
            self._next = now + (_BAR_SECONDS if on_terminal else _FIRST_LINE_SECONDS)
        self._say_limits(controls)
        if now < self._next:
            return
        seen = progress.load(db, assignment.job.migration, assignment.job.name)
        if not seen.workers:
            self.live.stop()
        elif on_terminal:
            self._next = now + _BAR_SECONDS
            self.live.start()
            self.live.update(_bar(seen), refresh=True)
        else:
            self._next = now + _LINE_SECONDS
            fields = {**seen.summary(), "hold": seen.hold}
            log.info("%s: %s", job_name(seen), _figures(seen), extra={"fields": fields})

    def _say_limits(self, controls: Controls) -> None:
        """Someone else may have set a limit days ago, so each job says how to lift it."""
        before, self._controls = self._controls, controls
        if controls.rate_limit and controls.rate_limit != before.rate_limit:
            rate, lift = f"{controls.rate_limit:,.10g}", self._command("throttle 0")
            log.info("A rate limit of %s rows a second is in force. %s lifts it.", rate, lift)
        elif before.rate_limit and not controls.rate_limit:
            log.info("The rate limit is lifted.")
        if controls.wal_limit and controls.wal_limit != before.wal_limit:
            log.info(
                "The workers wait while the server writes more than %s of WAL a second, the "
                "application's included (max_wal_per_second).",
                sizes.show(controls.wal_limit),
            )
        if (controls.hold == "paused") != (before.hold == "paused") or not before.hold:
            self._held.reset()
        if controls.hold == "paused":
            self._held.say(f"Waiting: paused. {self._command('resume')} goes on.")
        elif Reason.ARCHIVER.explains(controls.hold):
            self._held.say(
                f"Waiting: {controls.hold}. The work goes on when the archiver catches up, or when "
                "this command is run again with a higher max_archive_lag."
            )
        elif Reason.SLOT.explains(controls.hold):
            self._held.say(
                f"Waiting: {controls.hold}. The work goes on when its consumer catches up, the "
                "slot is dropped, or max_slot_wal_keep_size is raised."
            )
        elif Reason.PUBLICATION.explains(controls.hold):
            self._held.say(f"Waiting: {controls.hold}. {self._command('plan')} has the remedy.")
        elif controls.hold:
            self._held.say(
                f"Waiting: {controls.hold}. The work goes on when the replica catches up, or when "
                "this command is run again with a higher max_replica_lag."
            )
        elif before.hold:
            log.info("Going on.")

    def _command(self, words: str) -> str:
        if self._migration != self._playbook.name:  # `keys reencrypt` works on others too
            return f"`aegis-migrate {words}`, with the playbook of {self._migration},"
        return f"`{output.command(self._playbook, words)}`"


def _bar(seen: Progress) -> Table:
    row = Table.grid(padding=(0, 1))
    done = ProgressBar(total=max(1, seen.rows_total), completed=seen.rows_done, width=12)
    row.add_row(job_name(seen), done, _figures(seen))
    return row


def _figures(seen: Progress) -> str:
    limit = seen.rate_limit and f"limited to {seen.rate_limit:,.10g} rows/s"
    return f"{seen} ({seen.hold or limit})" if seen.hold or limit else str(seen)
