"""Tells the dual-write trigger which playbook version decides what counts as an erasure.

The flag is an empty sequence, which exists under version 2. The trigger finds it with no query,
snapshot or privilege, and setting it locks no table and leaves a clean verify standing.
"""

import logging

from aegis_migrate.database import locks
from aegis_migrate.database.target import Target
from aegis_migrate.database.triggers import version_2_flag
from aegis_migrate.phases.session import Session
from aegis_migrate.phases.steps import for_each
from aegis_migrate.playbook import versions

log = logging.getLogger(__name__)


def follow_playbook(session: Session) -> None:
    db, version = session.db, session.playbook.version
    is_strict = not versions.only_warns(version, "erasure")
    has_flag = {t: db.has_relation("aegis_migrate", version_2_flag(t)) for t in session.targets}
    targets = [target for target in has_flag if has_flag[target] != is_strict]
    if not targets:
        return
    with db.transaction():
        db.execute(locks.migration(session.state.name))
        db.execute(";".join(for_each(targets, _create if is_strict else remove)))
        session.record("playbook applied", playbook_version=version)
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
