"""Phase 1: an empty new column, the wrapped keys, and the reader."""

from dataclasses import replace
from functools import partial

from aegis_migrate.database import reader, triggers
from aegis_migrate.database import state as state_store
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.quoting import ident
from aegis_migrate.database.state import State
from aegis_migrate.database.target import Target, by_table
from aegis_migrate.phases import columns, detached, erasure, key_setup
from aegis_migrate.phases.parts import parts, together
from aegis_migrate.phases.session import Session
from aegis_migrate.phases.steps import Change, Step, Stops, Task, for_each
from aegis_migrate.preflight import server

_SIDES = ("legacy", "new")


def forward(session: Session, state: State) -> list[Step]:
    targets = state.targets if state.unfinished else session.targets
    after = replace(state, phase=1, targets=targets, dual_write=session.playbook.cutover.dual_write)
    setup = [] if after.by_application else [server.create_extension_sql(session.db)]

    def set_up() -> None:
        with session.db.transaction():
            state_store.create(session.db)  # its lock also puts two operators in a row
            for statement in setup:
                session.db.execute(statement)
        key_setup.apply(session, session.secrets)

    guard = partial(triggers.install_main, state=after, extension_schema=session.extension_schema)
    return [
        Task("Storing the wrapped keys (schemas aegis and aegis_migrate).", set_up, setup),
        Change(
            "add-columns",
            "Adding the new columns.",
            after,
            parts(
                targets,
                partial(triggers.install_helper, side="legacy"),
                together(partial(columns.add_new, session), guard),
                together(partial(triggers.install_helper, side="new"), columns.set_storage),
            ),
            [
                *for_each(targets, _create_clocks),
                *columns.readers_of(session, after),
                *for_each(targets, reader.publish),
                *_share_with_readers(session, targets),
                *for_each(targets, partial(_share_clocks_with_owner, session)),
            ],
            notes={"roles": key_setup.listed_roles(session)},
            midway=replace(after, phase=0),
        ),
    ]


def backward(session: Session, state: State) -> list[Step]:
    targets = columns.begun(session, state, "add-columns")
    return [
        Change(
            "rollback add-columns",
            "Removing the new columns and the readers.",
            replace(state, phase=0),
            parts(
                targets,
                triggers.remove_helpers,
                together(triggers.remove_main, reader.remove, columns.drop_new),
            ),
            for_each(state.targets, _drop_clocks, erasure.remove),
            stops=Stops.WORKERS_AND_PROGRESS,
            is_rollback=True,
            last_look=lambda some: columns.refuse_to_orphan(session, some, readers_too=True),
        ),
        detached.warn_after_rollback(session, targets),
    ]


def _create_clocks(target: Target) -> list[str]:
    names = [f"aegis_migrate.{target.clock(side)}" for side in _SIDES]
    return [
        *(f"CREATE SEQUENCE IF NOT EXISTS {name}" for name in names),
        f"GRANT SELECT ON SEQUENCE {', '.join(names)} TO PUBLIC",
    ]


def _share_clocks_with_owner(session: Session, target: Target) -> list[str]:
    """By this grant the clocks know their table, even if it is renamed."""
    owner = session.db.value(
        "SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = $1::regclass", target.table.sql
    )
    names = ", ".join(f"aegis_migrate.{target.clock(side)}" for side in _SIDES)
    return [f"GRANT UPDATE ON SEQUENCE {names} TO {ident(owner)}"]


def _drop_clocks(target: Target) -> list[str]:
    return [f"DROP SEQUENCE IF EXISTS aegis_migrate.{target.clock(side)}" for side in _SIDES]


def _share_with_readers(session: Session, targets: tuple[Target, ...]) -> list[str]:
    """Whoever can dump the user's tables today must be able to dump ours."""
    roles = {
        role
        for table in by_table(targets)
        for role in session.db.column(
            f"""SELECT (SELECT rolname FROM pg_roles WHERE oid = acl.grantee)
            FROM pg_class c, aclexplode(coalesce(c.relacl, acldefault('r', c.relowner))) acl
            WHERE c.oid IN {TREE} AND acl.privilege_type = 'SELECT'""",
            table.sql,
        )
    }
    listed = ", ".join(sorted(ident(role) if role else "PUBLIC" for role in roles))
    return (
        [f"GRANT SELECT ON aegis_migrate.rejects, aegis_migrate.kept TO {listed}"] if roles else []
    )
