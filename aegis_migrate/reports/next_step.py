"""The command that the operator should run next."""

import shlex
from pathlib import Path

from aegis_migrate.database.connection import Database
from aegis_migrate.engine.jobs.fill import Fill
from aegis_migrate.playbook.model import DEFAULT_PLAYBOOK
from aegis_migrate.reclaim import rewriting
from aegis_migrate.reports import progress
from aegis_migrate.schema import facts, uniqueness
from aegis_migrate.schema.position import Position
from aegis_migrate.schema.state import State


def words(db: Database, state: State, is_paused: bool = False) -> str | None:
    if is_paused:
        return "resume"
    is_mid_step = state.unfinished or state.position is Position.REBUILDING
    if not is_mid_step and (keys := uniqueness.lapsed_keys(db, state)):
        return uniqueness.reencrypt(keys[0])
    awaits_verify = state.position is Position.BACKFILLED and not state.fact(facts.VERIFIED)
    if awaits_verify and progress.load(db, state.name, Fill.name).rows_rejected:
        return "rejects"
    has_old_values = state.fact(facts.DROPPED_COLUMNS) and not rewriting.is_done(state)
    return state.next_command or ("reclaim" if has_old_values else None)


def deploying(state: State) -> str:
    """Whether the application's new version may go out. After phase 3 that goes without saying."""
    if not state.has_begun or state.is_flipped:
        return ""
    if state.is_open:
        return "The new column is open, so the application's new version can be deployed."
    return "The new column is closed. Deploy the application's new version after the back-fill."


def command(playbook: Path, words: str) -> str:
    """The whole command line, ready to paste."""
    option = "" if playbook == DEFAULT_PLAYBOOK else f" -p {shlex.quote(str(playbook))}"
    return f"aegis-migrate {words}{option}"
