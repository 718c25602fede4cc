"""Phase 2: triggers keep both columns in step."""

from dataclasses import replace

from aegis_migrate.database import triggers
from aegis_migrate.database.state import State
from aegis_migrate.phases import columns, gates
from aegis_migrate.phases.session import Session
from aegis_migrate.phases.steps import Change, Step, Stops, for_each, tables_of


def forward(session: Session, state: State) -> list[Step]:
    after = replace(state, phase=2, writes="both")
    statements = columns.triggers_of(session, after, state.targets)
    return [
        Change("dual-write", "Turning dual-write on.", after, statements, tables_of(state.targets))
    ]


def backward(session: Session, state: State) -> list[Step]:
    """A new, empty column costs nothing, where emptying the old one would rewrite every row."""
    targets = columns.existing(session, state)
    after = replace(state, phase=1, writes="legacy")
    statements = for_each(
        targets,
        triggers.remove,
        columns.drop_new,
        lambda target: columns.add_new(session, target),
        lambda target: triggers.install(target, after, session.extension_schema),
    )

    def last_look() -> None:
        # Again, because phase 5 has no trigger: only a rebuild shows the application's writes.
        gates.enforce(session, [gates.new_writes(session)])
        columns.refuse_to_orphan(session, targets, readers_too=False)

    return [
        Change(
            "rollback dual-write",
            "Turning dual-write off, and replacing the new columns with empty ones.",
            after,
            statements,
            tables_of(targets),
            notes={"verified": None},
            stops=Stops.WORKERS_AND_PROGRESS,
            is_rollback=True,
            last_look=last_look,
        )
    ]
