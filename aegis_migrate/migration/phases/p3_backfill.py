"""Phase 3: workers convert the rows that the trigger has not, and the new column opens."""

from collections.abc import Sequence
from dataclasses import replace

from aegis_migrate.locking import locks
from aegis_migrate.migration import filling, gates, indexing, modes
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Change, Step, Stops, Task, for_each
from aegis_migrate.schema import columns
from aegis_migrate.schema.facts import IS_CLOSED, VERIFIED
from aegis_migrate.schema.state import Activity, State
from aegis_migrate.schema.target import Target


def forward(session: Session, state: State) -> list[Step]:
    db, mode = session.db, modes.of(state)
    begun, done = replace(state, activity=Activity.BACKFILL), replace(state, phase=3, activity=None)

    def recheck(_: Sequence[Target]) -> None:
        session.overrides.enforce(gates.saves_both(db, state, session.playbook.cutover))

    door = for_each(state.targets, mode.door(db, begun))
    beginning = Change("backfill begun", "Starting the back-fill.", begun, statements=door)
    return [
        *([] if state.activity else [beginning]),
        Task(
            "Converting rows, in short batches that skip locked ones.",
            lambda: filling.back_fill(session),
            locks.OF_WRITING_JOB,
        ),
        *indexing.after_backfill(session, state),
        *([] if state.is_open else mode.before_opening(session)),
        Change(
            "backfill",
            "Opening the new columns to the application.",
            done,
            statements=for_each(state.targets, mode.door(db, done)),
            facts=[IS_CLOSED.to(False)],
            recheck=recheck,
        ),
    ]


def backward(session: Session, state: State) -> list[Step]:
    """A column that an earlier release opened in phase 2 closes only once it has been whole."""
    db, closed = session.db, IS_CLOSED.to(state.is_filled or not state.is_open)
    after = replace(state, phase=2, activity=None).with_fact(closed)

    def recheck(_: Sequence[Target]) -> None:
        # Again, because phase 5 has no trigger: only a rebuild shows the application's writes.
        if state.would_fail_new_version(2):
            session.overrides.enforce(gates.new_writes(db, state, session.playbook.cutover))

    return [
        Change(
            "rollback backfill",
            "Closing the new columns, and stopping the workers on every host.",
            after,
            indexing.removal(session, state),
            for_each(columns.existing(db, state), modes.of(state).door(db, after)),
            facts=[VERIFIED.to(None), closed],
            stops=Stops.WORKERS_AND_PROGRESS,
            is_rollback=True,
            recheck=recheck,
        )
    ]
