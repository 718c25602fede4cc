"""How playbook versions differ. docs/playbook.md has the same table."""

VERSIONS = (1, 2)
LATEST = VERSIONS[-1]

# Each finding or gate that stops a command under version 2, and is only a warning under version 1.
REFUSED_BY_VERSION_2 = {
    "erasure": "an UPDATE that may or may not mean to erase a row that is not back-filled",
    "new-column-users": "a rollback below phase 2 while a function or trigger names the new column",
    "extension-version": "a pg_aegis that is older than this release needs",
    "lock-headroom": "a step that would leave the application few lock slots",
    "readers": "a drop, when pg_stat_statements could not see the whole soak",
    "select-star": "adding or dropping a column under a SELECT * that may be prepared",
    "stale-copy": "a BEFORE UPDATE trigger that copies NEW to another migrated table",
    "standby-readers": "a listed standby that can't be asked for its readers before a lock",
    "unchecked-copy": "a copy of whole rows to a table that is known only at run time",
    "write-back-clear": "legacy values in the clear, which we would write back encrypted",
    "write-back-format": "legacy values that we would write back with other headers or framing",
    "write-back-secret": "legacy values that we would write back under another secret",
}

WARNING_UNDER_VERSION_1 = "Playbook version 2 refuses this."


def only_warns(version: int, name: str) -> bool:
    """True if a later version refuses the finding or gate `name`, and this one lets it pass."""
    return version < 2 and name in REFUSED_BY_VERSION_2
