"""Phase 1: an empty new column, the wrapped keys, and the reader."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from aegis_migrate.ciphers.legacy import LegacySecrets
from aegis_migrate.locking import advisory
from aegis_migrate.locking.locks import Lock
from aegis_migrate.migration import detached, key_setup, modes, orphans
from aegis_migrate.migration.parts import parts, together
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Change, Step, Stops, Task, for_each
from aegis_migrate.schema import clocks, columns, guard, reader, state_store, triggers
from aegis_migrate.schema.facts import LISTED_ROLES, OBJECTS_VERSION
from aegis_migrate.schema.modes import mode_of
from aegis_migrate.schema.position import Event
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target


def forward(
    session: Session, state: State, secrets: Mapping[Target, LegacySecrets] | None = None
) -> list[Step]:
    """`secrets` come from the preflight. A dry run has none."""
    db, schema = session.db, session.extension_schema
    targets = state.targets if state.unfinished else session.targets
    after = replace(state, phase=1, targets=targets, mode=mode_of(session.playbook))
    add_new = partial(columns.add_new, db, session.state, mode=after.mode)
    setup = modes.of(after).setup_sql(db)
    sides = modes.of(after).clock_sides

    def store_keys() -> None:
        with db.transaction():
            db.execute(advisory.SCHEMA)  # puts two operators in a row
            state_store.create(db)
            for statement in setup:
                db.execute(statement)
        key_setup.apply(session, secrets or {})

    return [
        Task(
            "Storing the wrapped keys (schemas aegis and aegis_migrate).",
            store_keys,
            [Lock.SETUP],
            setup,
        ),
        Change(
            Event.ADD_COLUMNS,
            "Adding the new columns.",
            after,
            parts(
                targets,
                triggers.helper("legacy"),
                together(add_new, triggers.main(after, schema)),
                columns.set_storage,
            ),
            [
                *for_each(targets, partial(clocks.create, db, sides=sides)),
                *for_each(targets, reader.installer(after, schema), reader.publish),
                *columns.share_digests(db, targets),
            ],
            facts=[
                LISTED_ROLES.to(key_setup.listed_roles(session.columns)),
                OBJECTS_VERSION.to(state_store.VERSION),
            ],
            midway=replace(after, phase=0),
        ),
    ]


def backward(session: Session, state: State) -> list[Step]:
    targets = columns.reached_by(session.db, state, Event.ADD_COLUMNS)
    return [
        Change(
            Event.ROLLBACK_ADD_COLUMNS,
            "Removing the new columns and the readers.",
            replace(state, phase=0),
            parts(
                targets,
                together(triggers.remove_from_new_column, reader.remove, columns.drop_new),
                triggers.remove_helpers,
            ),
            for_each(state.targets, clocks.remove, guard.remove_the_rest),
            stops=Stops.WORKERS_AND_PROGRESS,
            is_rollback=True,
            recheck=partial(orphans.refuse, session.db, state, readers_too=True),
        ),
        detached.warn_after_rollback(session, targets),
    ]
