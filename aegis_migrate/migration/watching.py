"""The gates that matter where a migration stands. None of these reads the user's table."""

from aegis_migrate.database.connection import Database
from aegis_migrate.migration import gates, modes, verification
from aegis_migrate.migration.overrides import Gate
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema.state import State


def current_gates(db: Database, state: State, playbook: Playbook) -> list[Gate]:
    if not state.seals_writes or state.new_is_master:
        return []
    mode = modes.of(state)
    found = mode.write_gates(db, state, playbook.cutover)
    if state.is_filled:
        stands = verification.stands(db, state)
        detail = "a clean verify stands" if stands else "the next step verifies every row first"
        found.insert(0, Gate("verify", stands, detail))
    if state.is_soaking:
        found += [gates.soak(db, state, playbook.cutover), mode.readers_gate(db, state, playbook)]
    return found


def soak_gates(db: Database, state: State, playbook: Playbook) -> list[Gate]:
    """Those that `drop` waits for."""
    return [
        gates.soak(db, state, playbook.cutover),
        gates.quiet(db, state, playbook.cutover),
        modes.of(state).readers_gate(db, state, playbook),
    ]
