"""Phase 3: workers convert the rows that the trigger has not. Lookup indexes come last."""

from dataclasses import replace

from aegis_migrate.locking import locks
from aegis_migrate.migration import filling, indexing
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Change, Step, Stops, Task
from aegis_migrate.schema.facts import VERIFIED
from aegis_migrate.schema.state import Activity, State


def forward(session: Session, state: State) -> list[Step]:
    begun, done = replace(state, activity=Activity.BACKFILL), replace(state, phase=3, activity=None)
    return [
        *([] if state.activity else [Change("backfill begun", "Starting the back-fill.", begun)]),
        Task(
            "Converting rows, in short batches that skip locked ones.",
            lambda: filling.run(session),
            locks.OF_WRITING_JOB,
        ),
        *indexing.after_backfill(session, state),
        Change("backfill", "No row is left to convert.", done),
    ]


def backward(session: Session, state: State) -> list[Step]:
    return [
        Change(
            "rollback backfill",
            "Stopping the workers on every host, and forgetting their progress.",
            replace(state, phase=2, activity=None),
            indexing.removal(session, state),
            facts=[VERIFIED.to(None)],
            stops=Stops.WORKERS_AND_PROGRESS,
            is_rollback=True,
        )
    ]
