"""Tells the dual-write trigger which playbook version decides what counts as an erasure.

The flag is an empty sequence, which exists under version 2. The trigger finds it with no query,
snapshot or privilege, and setting it locks no table and leaves a clean verify standing.
"""

import logging

from aegis_migrate.database.connection import Database
from aegis_migrate.locking import advisory
from aegis_migrate.playbook import versions
from aegis_migrate.schema.history import History
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target
from aegis_migrate.schema.triggers import version_2_flag

log = logging.getLogger(__name__)


def follow_playbook(db: Database, state: State, history: History) -> None:
    version = history.playbook.version
    is_strict = not versions.only_warns(version, "erasure")
    statements = [
        statement
        for target in state.targets
        if db.has_relation("aegis_migrate", version_2_flag(target)) != is_strict
        for statement in (_create if is_strict else remove)(target)
    ]
    if not statements:
        return
    with db.transaction():
        db.execute(";".join([advisory.migration(state.name), *statements]))
        history.record("playbook applied", playbook_version=version)
    if not is_strict:
        log.warning(
            "The playbook is back at version 1, where a bare NULL erases a row that is not "
            "back-filled. Playbook version 2 refuses this."
        )


def remove(target: Target) -> list[str]:
    return [f"DROP SEQUENCE IF EXISTS aegis_migrate.{version_2_flag(target)}"]


def _create(target: Target) -> list[str]:
    name = f"aegis_migrate.{version_2_flag(target)}"
    return [f"CREATE SEQUENCE IF NOT EXISTS {name}", f"GRANT SELECT ON SEQUENCE {name} TO PUBLIC"]
