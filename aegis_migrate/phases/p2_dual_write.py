"""Phase 2: triggers keep both columns in step."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from aegis_migrate.database import triggers
from aegis_migrate.database.state import State
from aegis_migrate.database.target import Target
from aegis_migrate.phases import columns, gates
from aegis_migrate.phases.parts import parts, together
from aegis_migrate.phases.session import Session
from aegis_migrate.phases.steps import Change, Step, Stops


def forward(session: Session, state: State) -> list[Step]:
    after = replace(state, phase=2, writes="both")
    installers = triggers.installers(after, session.extension_schema)
    return [
        Change("dual-write", "Turning dual-write on.", after, parts(state.targets, *installers))
    ]


def backward(session: Session, state: State) -> list[Step]:
    """A new, empty column costs nothing, where emptying the old one would rewrite every row."""
    after = replace(state, phase=1, writes="legacy")
    guard = partial(triggers.install_main, state=after, extension_schema=session.extension_schema)

    def last_look(targets: Sequence[Target]) -> None:
        # Again, because phase 5 has no trigger: only a rebuild shows the application's writes.
        gates.enforce(session, [gates.new_writes(session)])
        columns.refuse_to_orphan(session, targets, readers_too=False)

    return [
        Change(
            "rollback dual-write",
            "Turning dual-write off, and replacing the new columns with empty ones.",
            after,
            parts(
                columns.begun(session, state, "dual-write"),
                partial(triggers.install_helper, side="legacy"),
                together(
                    partial(triggers.remove_helper, side="new"),
                    triggers.remove_main,
                    columns.drop_new,
                    partial(columns.add_new, session),
                    guard,
                ),
                together(partial(triggers.install_helper, side="new"), columns.set_storage),
            ),
            notes={"verified": None},
            stops=Stops.WORKERS_AND_PROGRESS,
            is_rollback=True,
            last_look=last_look,
            midway=replace(state, writes="legacy"),
        )
    ]
