"""The jobs that write: their run ends when a sweep of the tables finds no row left to do."""

import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar
from uuid import uuid4

from aegis_migrate.database.connection import APPLICATION_NAME, Database
from aegis_migrate.database.quoting import ROW
from aegis_migrate.database.reminder import Reminder
from aegis_migrate.engine import results, runs, shape
from aegis_migrate.engine.context import Assignment, WorkerContext
from aegis_migrate.engine.job import Tally
from aegis_migrate.engine.jobs.base import EndRound, RunnableJob
from aegis_migrate.engine.queue import Chunk, PageRange
from aegis_migrate.errors import GateError
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.locking import blockers, retries
from aegis_migrate.locking.waiting import show_in_status
from aegis_migrate.schema.target import Target, by_table
from aegis_migrate.wording import counted

# Sweeps that made progress and still found new rows, before we conclude that they won't stop.
MAX_ROUNDS = 25
_BUSY_ROWS_AT_ONCE = 10


class SweepingJob(RunnableJob):
    closing_scans = 2
    enough_sweeps: ClassVar[int | None] = None  # after which it leaves the rest to a later job
    endless_remedy: ClassVar[str] = (
        "Either the application does not yet write both columns (in application mode), or the "
        "trigger can't seal: see `aegis-migrate doctor`. Then run this command again."
    )

    def tally(self, rows: int, rejected: int, also_written: int) -> Tally:
        """A row with one column written and another rejected counts once, as written."""
        return Tally(None, rejected - also_written)

    def known_done(self, count: runs.Count) -> int:
        """The rows that a sweep shows to be done, whoever did them."""
        return 0

    def round_ender(self, db: Database, assignment: Assignment) -> EndRound:
        return _Sweeper(db, assignment, self).end_round


class FillingJob(SweepingJob):
    """It fills an empty column from the other one, as the trigger does for the rows it sees."""

    closing_scans = 4  # two sweeps under traffic, of a table that the second column has doubled
    largest_source: ClassVar[int]  # of a larger value, only the digest is fetched

    def pending(self, target: Target) -> str:
        return f"({self.has_value(target)} AND {ROW}.{self.destination.sql(target)} IS NULL)"

    def fetched(self, target: Target, read: Sequence[str]) -> dict[str, str]:
        value = self.source.to_bytes(target, read[0])
        fits = f"octet_length({read[0]}) <= {self.largest_source}"
        return {
            "sources": f"CASE WHEN {fits} THEN {value} END",
            "oversized": f"CASE WHEN NOT {fits} THEN sha256({value}) END",
        }

    def known_done(self, count: runs.Count) -> int:
        return count.converted

    def shapes(self, db: Database) -> dict[str, shape.Shape]:
        found = {}
        for table, targets in by_table(self.targets).items():
            read = partial(shape.read, db, table, [self.destination.column(t) for t in targets])
            found[str(table)] = retries.until_unlocked(db, [table], read)
        return found


def _again(context: WorkerContext, chunk: Chunk, tid: str) -> Iterable[results.Results]:
    return results.convert([context.readers[chunk.table_name].at(chunk, tid)], context.converters)


class _Sweeper:
    def __init__(self, db: Database, assignment: Assignment, job: SweepingJob) -> None:
        self._db = db
        self._assignment = assignment
        self._job = job
        self._stuck = Reminder(logging.INFO)
        self._fruitful_rounds = self._stuck_rounds = self._sweeps = 0

    def end_round(self, status: runs.RunStatus) -> float:
        db, job, run = self._db, self._job, self._assignment.run
        began, pause = time.monotonic(), 0.0
        written = db.value("SELECT sum(rows_done) FROM aegis_migrate.chunks WHERE run = $1", run)
        counts, ranges = runs.sweep(db, job)
        pending = sum(count.pending for count in counts.values())
        if pending and self._has_done_enough(is_stuck=written == 0):
            counts, ranges = {name: replace(each, pending=0) for name, each in counts.items()}, []
        elif pending and written == 0:
            self._after_stuck_round(pending, ranges)
            pause = max(time.monotonic() - began, min(2.0, 0.05 * 2 ** min(self._stuck_rounds, 6)))
        elif pending:
            self._stuck_rounds = 0
            self._fruitful_rounds += 1
            if self._fruitful_rounds > MAX_ROUNDS:
                raise GateError(
                    f"Rows to convert keep appearing: {pending:,} after {MAX_ROUNDS} sweeps.",
                    job.endless_remedy,
                )
            # An audit trigger's copies of one busy row can make every round look fruitful.
            if self._fruitful_rounds >= 3:
                self._write_busy_rows(ranges)
        for count in counts.values():
            count.converted = job.known_done(count)
        runs.next_round(db, job, run, status, ranges, counts)
        return pause

    def _has_done_enough(self, is_stuck: bool) -> bool:
        """Rows that a long transaction holds are waited for all the same."""
        if self._job.enough_sweeps is None:
            return False
        if is_stuck and blockers.lasting_holders(self._db, list(by_table(self._job.targets)), 0.5):
            self._sweeps = 0
        self._sweeps += 1
        return self._sweeps >= self._job.enough_sweeps

    def _after_stuck_round(self, pending: int, ranges: Iterable[PageRange]) -> None:
        self._stuck_rounds += 1
        if self._stuck_rounds >= 2:
            self._write_busy_rows(ranges)
        if self._stuck_rounds >= 3:
            locked = f"{counted(pending, 'row')} that other transactions hold locked"
            if self._stuck.is_due:
                self._stuck.say(f"Waiting for {locked}. {self._likely_holder()}")
            show_in_status(self._db, self._job.migration, locked)

    def _write_busy_rows(self, ranges: Iterable[PageRange]) -> None:
        """A row that is updated without a pause is locked, or has moved, whenever a batch comes."""
        keyring = Keyring(self._assignment.roots)
        must_hold = not all(target.source.is_known_by_digest for target in self._job.targets)
        with WorkerContext(self._assignment, uuid4(), keyring, self._db) as context:
            for chunk in {Chunk.whole(each.table, each.leaf) for each in ranges}:
                reader, writer = (
                    context.readers[chunk.table_name],
                    context.writers[chunk.table_name],
                )
                for batch, key in reader.leftovers(chunk, _BUSY_ROWS_AT_ONCE):
                    for converted in results.convert([batch], context.converters):
                        if converted.writes and must_hold:
                            writer.write_held_row(chunk.leaf, key, partial(_again, context, chunk))
                        elif converted.writes and not converted.may_be_clear:
                            writer.write_busy_row(converted, key)
                        else:
                            writer.write(converted)

    def _likely_holder(self) -> str:
        found = blockers.lasting_holders(self._db, list(by_table(self._job.targets)), 0)
        if others := [each for each in found if each.application != APPLICATION_NAME]:
            return f"The oldest transaction on the table is {others[0]}."
        return (
            "No transaction has the table open at this moment. If this lasts, look for a trigger "
            "or rule that skips or undoes the update of those rows."
        )
