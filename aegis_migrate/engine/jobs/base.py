"""What a job tells the command that runs it: when it is done. The workers need only a `Job`."""

from abc import abstractmethod
from collections.abc import Callable

from aegis_migrate.database.connection import Database
from aegis_migrate.engine.context import Assignment
from aegis_migrate.engine.job import Job
from aegis_migrate.engine.runs import RunStatus

# Called whenever the queue is empty, to queue another round or finish the run. It returns the
# seconds to wait before it is called again.
EndRound = Callable[[RunStatus], float]


class RunnableJob(Job):
    @abstractmethod
    def round_ender(self, db: Database, assignment: Assignment) -> EndRound:
        """How this job's run ends."""
