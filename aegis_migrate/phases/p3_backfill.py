"""Phase 3: workers convert the rows that the trigger has not."""

import logging
from dataclasses import replace

from aegis_migrate.backfill.engine import Outcome
from aegis_migrate.backfill.jobs import Job, Kind
from aegis_migrate.database.state import Activity, State
from aegis_migrate.phases.session import Session
from aegis_migrate.phases.steps import Change, Step, Stops, Task
from aegis_migrate.playbook import durations

log = logging.getLogger(__name__)


def forward(session: Session, state: State) -> list[Step]:
    begin = Change(
        "backfill begun", "Starting the back-fill.", replace(state, activity=Activity.BACKFILL)
    )
    return [
        *([] if state.activity else [begin]),
        Task("Converting rows, in short batches that skip locked ones.", lambda: fill(session)),
        Change("backfill", "No row is left to convert.", replace(state, phase=3, activity=None)),
    ]


def backward(session: Session, state: State) -> list[Step]:
    return [
        Change(
            "rollback backfill",
            "Stopping the workers on every host, and forgetting their progress.",
            replace(state, phase=2, activity=None),
            notes={"verified": None},
            stops=Stops.WORKERS_AND_PROGRESS,
            is_rollback=True,
        )
    ]


def fill(session: Session, kind: Kind = Kind.FILL) -> Outcome:
    outcome = session.work(Job(kind, session.state.name, session.targets))
    session.record(f"{kind} finished", rows=outcome.rows_done, rejected=outcome.rows_rejected)
    log.info(
        "%s rows are done, after %s.", f"{outcome.rows_done:,}", durations.show(outcome.seconds)
    )
    if outcome.rows_rejected:
        log.warning(
            "%s rows were rejected. `aegis-migrate rejects` lists them.",
            f"{outcome.rows_rejected:,}",
        )
    return outcome
