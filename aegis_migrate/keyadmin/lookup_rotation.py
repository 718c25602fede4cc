"""Replaces a key's lookup key, so that no search misses a row and `unique` holds meanwhile."""

from collections.abc import Callable, Sequence
from typing import NoReturn

from aegis_migrate.checks import drift, extension_version, finding, guards, user_triggers
from aegis_migrate.ciphers import lookup
from aegis_migrate.ciphers.envelope import CIPHERS, FORMATS
from aegis_migrate.database import catalog, indexes
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import shown
from aegis_migrate.errors import GateError
from aegis_migrate.keyadmin import columns, grants, waits
from aegis_migrate.keys import editing, rows
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.keys.rows import KeyRow
from aegis_migrate.locking import advisory, ddl
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import equality, lookup_indexes, state_store, uniqueness
from aegis_migrate.schema.history import History
from aegis_migrate.schema.modes import mode_of
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target, by_table

Column = tuple[State, Target]


def rotate(
    db: Database,
    keyring: Keyring,
    history: History,
    name: str,
    cipher: str | None,
    confirm: Callable[[str], None],
) -> KeyRow:
    playbook, last = history.playbook, keyring.verified_versions(name)[-1]
    if last.lookup is None:
        raise GateError(
            f"The key {name} has no lookup.",
            "Leave --lookup out. To add one, put it in the playbook and run `aegis-migrate apply`.",
        )
    users = columns_of(db, playbook, name)
    if any(state.mode.uses_extension for state, _ in users):  # an older one has other normalisers
        finding.enforce(finding.judged(extension_version.findings(db, playbook), playbook), 5)
    if any(target.pending for _, target in users):
        raise GateError(
            f"The lookup of {name} is being changed.", "Run `aegis-migrate apply` first."
        )
    require_unique_holds(db, users)
    confirm(
        f"Until `keys reencrypt` ends, equal values of {name} can have different tags. Searches "
        "still find them all, and `unique` holds, but a join on tags misses rows, and a unique "
        "index in a table that we don't guard lets duplicates in. ON CONFLICT DO NOTHING also "
        "locks the row that it meets, so it can deadlock. Draw a new lookup key?"
    )
    return switch_to(db, keyring, history, name, cipher, _normaliser(db, last, users))


def switch_to(
    db: Database,
    keyring: Keyring,
    history: History,
    name: str,
    cipher: str | None,
    normaliser: str | None,
    revision: int | None = None,  # which the playbook's migration must still have
) -> KeyRow:
    """The version is stored as retired first. Clients then search by it before anyone seals."""
    playbook, lookup_key = history.playbook, lookup.new_key(normaliser)
    unique = require_unique_holds(db, users := columns_of(db, playbook, name))
    with editing.editing(db, keyring):
        last = keyring.verified_versions(name)[-1]
        chosen = CIPHERS[cipher] if cipher else FORMATS[keyring.newest_row(name).format]
        row = editing.add_version(db, keyring, name, chosen, last.roles, lookup_key)
        rows.set_retired(db, row, True)
    cut_off_too = any(state.mode.clients_cache_keys for state, _ in users)
    waits.for_clients(db, keyring.versions(name)[-1], cut_off_too)

    def switch() -> None:
        db.execute(advisory.KEYS)
        is_same = require_unique_holds(db, columns_of(db, playbook, name)) == unique
        if keyring.refresh(db).versions(name)[-1].id != row.id or not is_same:
            raise GateError(
                f"Another command changed {name} or its columns meanwhile, so this lookup key was "
                "not put to use.",
                "Run this command again.",
            )
        grants.record_version(history, uniqueness.ROTATED, row, holds_unique=True)

    # No transaction that wrote a former tag outlives this lock, and every later one knows the new.
    state_store.create(db)
    tables, put_to_use = list(by_table(unique)), rows.put_to_use_sql(row)
    ddl.run(
        db, playbook, ddl.Transaction(tables, [put_to_use], revision, switch, lets_reads_pass=True)
    )
    return keyring.refresh(db).versions(name)[-1]


def columns_of(db: Database, playbook: Playbook, key: str) -> list[Column]:
    """A column that a framework made stands as a finished migration's does."""
    finished = State(playbook.name, phase=5, reads="aegis", writes="aegis", mode=mode_of(playbook))
    return [
        *(
            (use.state.of(target), target)
            for use in columns.uses(db, key)
            for target in use.targets
        ),
        *((finished, t) for t in columns.never_migrated(db, playbook) if t.key == key),
    ]


def _normaliser(db: Database, last: KeyRow, users: Sequence[Column]) -> str | None:
    """The newest that suits the key's columns."""
    if last.lookup == "caseless":
        return equality.NEWEST_FOLDING
    wanted = {equality.wanted_by(db, target) for _, target in users}
    return "number" if wanted == {"number"} else last.normaliser


def require_unique_holds(
    db: Database, users: Sequence[Column], otherwise: str = "Leave --lookup out."
) -> list[Target]:
    """Returns the unique columns. Each needs a trigger of pg_aegis that sees a row's final key."""
    unique = [(state, target) for state, target in users if target.unique is not None]
    for state, target in unique:
        if not state.mode.uses_extension:
            _refuse(target, "the server has no key in application mode", otherwise)
        if state.unfinished or (state.activity and state.is_filled):
            _refuse(target, f"its migration is in {state}", f"Run `{state.next_command}` first.")
        if not state.is_filled:  # the trigger of a closed column does not look for a former tag
            _refuse(target, "its back-fill has not ended", "Run `aegis-migrate backfill` first.")
        if not indexes.stands(db, target.table, lookup_indexes.of_tags(target)):
            command = "doctor --repair" if state.is_flipped else "backfill"
            _refuse(target, "its index is not built", f"Run `aegis-migrate {command}` first.")
        for other in target.unique or ():
            if (facts := catalog.column(db, target.table, other)) and facts.generated:
                why = f"no trigger sees the value of the generated column {shown(other)}"
                _refuse(target, why, otherwise)
        found = (
            guards.missing(db, target) if state.was_dropped else drift.repairable(db, state, target)
        )
        finding.enforce([*found, *user_triggers.fired_after_ours(db, target.table)], 5)
    return [target for _, target in unique]


def _refuse(target: Target, why: str, remedy: str) -> NoReturn:
    raise GateError(f"`unique` on {target} would not hold under a new lookup key: {why}.", remedy)
