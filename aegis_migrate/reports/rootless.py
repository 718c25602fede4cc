"""The preflight for someone who lacks the root key, as everyone does before `keys init`."""

import os
from collections.abc import Mapping

from aegis_migrate.checks import preflight
from aegis_migrate.checks.finding import blocker
from aegis_migrate.database.connection import Database
from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.keys import root, rows
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.playbook.model import Column, Playbook
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target


def inspect(
    db: Database,
    playbook: Playbook,
    state: State,
    columns: Mapping[Target, Column],
    failure: AegisMigrateError,
) -> preflight.Inspection:
    """Runs every check with a throwaway root key, and drops the findings that this causes."""
    throwaway = os.urandom(root.ROOT_KEY_LEN)
    result = preflight.inspect(db, playbook, state, columns, Keyring([throwaway]))
    kept = [
        each
        for each in result.findings
        if root.fingerprint(throwaway) not in each.message
        and not (state.phase and each.name == "legacy-secret")
    ]
    result.findings = [blocker("root-key", failure.cause, remedy(db, failure)), *kept]
    return result


def remedy(db: Database, failure: AegisMigrateError) -> str:
    """A new root key is the wrong answer once the database has keys under another."""
    if in_use := sorted({row.root_fingerprint for row in rows.fetch(db)}):
        return f"Point keys.root at this database's root key, whose fingerprint is {in_use[0]}."
    return failure.remedy
