"""Phase 4: reads move to the new column, and the soak begins. No table is locked."""

from dataclasses import replace

from aegis_migrate.database.state import State
from aegis_migrate.phases import columns, gates, verification
from aegis_migrate.phases.session import Session
from aegis_migrate.phases.steps import Change, Step, Task


def forward(session: Session, state: State) -> list[Step]:
    after = replace(state, phase=4, reads="aegis")

    def check() -> None:
        gates.enforce(session, [gates.converted(session)])
        verification.require_clean(session)
        gates.observe_readers(session, afresh=True)

    return [
        Task("Checking that every row is converted and verified.", check),
        Change(
            "flip",
            "Switching reads to AEGIS.",
            after,
            statements=columns.readers_of(session, after),
        ),
    ]


def backward(session: Session, state: State) -> list[Step]:
    after = replace(state, phase=3, reads="legacy")
    readers = columns.readers_of(
        session, replace(after, targets=tuple(columns.existing(session, state)))
    )
    return [
        Change(
            "rollback flip",
            "Switching reads back to pgcrypto.",
            after,
            statements=readers,
            is_rollback=True,
        )
    ]
