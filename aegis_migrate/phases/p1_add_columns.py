"""Phase 1: an empty new column, the wrapped keys, and the reader."""

from dataclasses import replace

from aegis_migrate.database import reader, triggers
from aegis_migrate.database import state as state_store
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.quoting import ident
from aegis_migrate.database.state import State
from aegis_migrate.database.target import Target
from aegis_migrate.phases import columns, key_setup
from aegis_migrate.phases.session import Session
from aegis_migrate.phases.steps import Change, Step, Stops, Task, for_each, tables_of
from aegis_migrate.preflight import server

_SIDES = ("legacy", "new")


def forward(session: Session, state: State) -> list[Step]:
    targets = session.targets
    after = replace(state, phase=1, targets=targets, dual_write=session.playbook.cutover.dual_write)
    setup = [] if after.by_application else [server.create_extension_sql(session.db)]

    def set_up() -> None:
        with session.db.transaction():
            state_store.create(session.db)  # its lock also puts two operators in a row
            for statement in setup:
                session.db.execute(statement)
        key_setup.apply(session, session.secrets)

    statements = [
        *for_each(targets, lambda target: columns.add_new(session, target), _create_clocks),
        *columns.triggers_of(session, after, targets),
        *columns.readers_of(session, after),
        *for_each(targets, reader.publish),
        *_share_digests(session, targets),
    ]
    return [
        Task("Storing the wrapped keys (schemas aegis and aegis_migrate).", set_up, setup),
        Change(
            "add-columns",
            "Adding the new columns.",
            after,
            statements,
            tables_of(targets),
            notes={"roles": key_setup.listed_roles(session)},
        ),
    ]


def backward(session: Session, state: State) -> list[Step]:
    targets = columns.existing(session, state)
    statements = [
        *for_each(targets, triggers.remove, reader.remove, columns.drop_new),
        *for_each(state.targets, _drop_clocks),
    ]
    return [
        Change(
            "rollback add-columns",
            "Removing the new columns and the readers.",
            replace(state, phase=0),
            statements,
            tables_of(targets),
            stops=Stops.WORKERS_AND_PROGRESS,
            is_rollback=True,
            last_look=lambda: columns.refuse_to_orphan(session, targets, readers_too=True),
        )
    ]


def _create_clocks(target: Target) -> list[str]:
    names = [f"aegis_migrate.{target.clock(side)}" for side in _SIDES]
    return [
        *(f"CREATE SEQUENCE IF NOT EXISTS {name}" for name in names),
        f"GRANT SELECT ON SEQUENCE {', '.join(names)} TO PUBLIC",
    ]


def _drop_clocks(target: Target) -> list[str]:
    return [f"DROP SEQUENCE IF EXISTS aegis_migrate.{target.clock(side)}" for side in _SIDES]


def _share_digests(session: Session, targets: tuple[Target, ...]) -> list[str]:
    """Whoever can dump the user's tables today must be able to dump ours."""
    roles = {
        role
        for table in tables_of(targets)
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
