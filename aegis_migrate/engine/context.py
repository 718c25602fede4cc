"""What a process needs to work on a job: keys, and a reader, converters and a writer by table."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from uuid import UUID

from aegis_migrate.database.connection import Database
from aegis_migrate.engine.convert import ColumnCrypto
from aegis_migrate.engine.job import Job
from aegis_migrate.engine.reading import TableReader
from aegis_migrate.engine.results import Converter
from aegis_migrate.engine.shape import Shape
from aegis_migrate.engine.writing import TableWriter
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.schema.target import by_table


@dataclass(frozen=True)
class Assignment:
    """Reaches a worker through a pipe, never through its arguments or environment."""

    dsn: str = field(repr=False)
    roots: tuple[bytes, ...] = field(repr=False)
    job: Job
    run: UUID
    batch_rows: int
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # of tables whose rows will grow
    bypasses: bool = False  # the playbook has bypass = "owner"


class WorkerContext:
    """A worker has two connections, so that converting overlaps with reading and writing.

    pgcrypto shares the reading one, which is idle while a batch is converted. A command passes
    its own connection as `shared`, and everything then takes turns on that.
    """

    def __init__(
        self,
        assignment: Assignment,
        worker: UUID,
        keyring: Keyring,
        shared: Database | None = None,
        stop: threading.Event | None = None,
    ) -> None:
        self._stop = stop or threading.Event()
        self.reading = shared or Database(assignment.dsn)
        self.writing = shared or Database(assignment.dsn)
        self._own = () if shared else (self.reading, self.writing)
        self.readers: dict[str, TableReader] = {}
        self.converters: dict[str, list[Converter]] = {}
        self.writers: dict[str, TableWriter] = {}
        self._assignment = assignment
        self._worker = worker
        self._keyring = keyring

    def __enter__(self) -> "WorkerContext":
        job, run, keyring = self._assignment.job, self._assignment.run, self._keyring
        bypasses = self._assignment.bypasses
        try:
            keyring.refresh(self.reading)
            for table, targets in by_table(job.targets).items():
                name = str(table)
                self.readers[name] = TableReader(self.reading, job, table, targets)
                shape = self._assignment.shapes.get(name)
                self.writers[name] = TableWriter(
                    self.writing, job, run, self._worker, targets, self._stop, shape, bypasses
                )
                self.converters[name] = [
                    Converter(job, ColumnCrypto(self.reading, target, keyring))
                    for target in targets
                ]
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for db in self._own:
            db.close()
