"""The two dual-write modes: who keeps the columns in step, and what that needs on the server.

What each mode checks is in checks/modes.py, and its steps and gates are in migration/modes.py.
"""

from dataclasses import dataclass

from aegis_migrate.playbook.model import Playbook


@dataclass(frozen=True)
class Mode:
    name: str  # as the playbook and the state have it
    uses_extension: bool  # so the server holds the keys, grants them, and runs the readers
    clients_cache_keys: bool  # so a client may go on sealing with an old version for a while
    new_version_writes: str  # for messages, as is the next
    why_rows_stay_unfilled: str = ""


TRIGGER = Mode(
    "trigger", uses_extension=True, clients_cache_keys=False, new_version_writes="the new column"
)
APPLICATION = Mode(
    "application",
    uses_extension=False,
    clients_cache_keys=True,
    new_version_writes="both columns",
    why_rows_stay_unfilled="The application may still write the legacy column alone.",
)
MODES = {mode.name: mode for mode in (TRIGGER, APPLICATION)}


def mode_of(playbook: Playbook) -> Mode:
    return MODES[playbook.cutover.dual_write]
