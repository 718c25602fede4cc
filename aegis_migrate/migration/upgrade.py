"""Gives a migration that an earlier release began the functions that this one would have made."""

from functools import partial

from aegis_migrate.migration import steps
from aegis_migrate.migration.parts import Builder, together
from aegis_migrate.migration.session import Session
from aegis_migrate.schema import reader, state_store, triggers
from aegis_migrate.schema.facts import OBJECTS_VERSION
from aegis_migrate.schema.state import State


def functions(session: Session, state: State) -> Builder:
    """The reader, the matcher and the trigger's code. Replacing them locks no table."""
    return together(
        reader.installer(state, session.extension_schema), partial(triggers.function, state=state)
    )


def run(session: Session) -> None:
    state = session.state
    if state_store.has_old_functions(state):
        change = steps.Change(
            "upgrade",
            "Replacing the functions that an earlier release made.",
            state,
            statements=steps.for_each(state.targets, functions(session, state)),
            facts=[OBJECTS_VERSION.to(state_store.VERSION)],
        )
        steps.execute(session, [change])
