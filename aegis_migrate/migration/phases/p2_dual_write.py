"""Phase 2: triggers keep both columns in step."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from aegis_migrate.migration import gates, modes, orphans
from aegis_migrate.migration.parts import parts, together
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Change, Step, Stops
from aegis_migrate.schema import columns, triggers
from aegis_migrate.schema.facts import IS_CLOSED, VERIFIED
from aegis_migrate.schema.position import Event
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target


def forward(session: Session, state: State) -> list[Step]:
    closed = IS_CLOSED.to(True)
    after = replace(state, phase=2, writes="both").with_fact(closed)
    installers = triggers.installers(after, session.extension_schema)
    installing = parts(state.targets, *modes.of(state).start_dual_write(session.db, installers))
    return [Change(Event.DUAL_WRITE, "Turning dual-write on.", after, installing, facts=[closed])]


def backward(session: Session, state: State) -> list[Step]:
    """A new, empty column costs nothing, where emptying the old one would rewrite every row."""
    db, after = session.db, replace(state, phase=1, writes="legacy")

    def recheck(targets: Sequence[Target]) -> None:
        # Again, because phase 5 has no trigger: only a rebuild shows the application's writes.
        session.overrides.enforce(gates.new_writes(db, state, session.playbook.cutover))
        orphans.refuse(db, state, targets, readers_too=False)

    replace_column = together(
        triggers.remove_from_new_column,
        columns.drop_new,
        partial(columns.add_new, db, session.state, mode=state.mode),
        triggers.main(after, session.extension_schema),
    )
    return [
        Change(
            Event.ROLLBACK_DUAL_WRITE,
            "Turning dual-write off, and replacing the new columns with empty ones.",
            after,
            parts(
                columns.reached_by(db, state, Event.DUAL_WRITE),
                triggers.helper("legacy"),
                replace_column,
                columns.set_storage,
            ),
            facts=[VERIFIED.to(None)],
            stops=Stops.WORKERS_AND_PROGRESS,
            is_rollback=True,
            recheck=recheck,
            midway=replace(state, writes="legacy"),
        )
    ]
