"""Carries data keys to another database, so that rows can move there."""

import logging
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from aegis_migrate.checks import extension_version, guards
from aegis_migrate.database import roles
from aegis_migrate.database.connection import Database
from aegis_migrate.errors import GateError
from aegis_migrate.keyadmin import grants, lookup_rotation, waits
from aegis_migrate.keyadmin.lookup_rotation import Column
from aegis_migrate.keys import dump_file, editing, rows
from aegis_migrate.keys.dump_file import Versions
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.keys.rows import KeyRow
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import clocks, state_store
from aegis_migrate.schema.history import History

log = logging.getLogger(__name__)

# A dump also works on a standby, and for a role that can only read.
_MAY_RECORD = """SELECT current_setting('transaction_read_only') = 'off'
    AND has_table_privilege(to_regclass('aegis_migrate.history'), 'INSERT')"""
_WITHOUT_UNIQUE = (
    "Once its migration is finished, take `unique` out and run `aegis-migrate apply`. Load the "
    "keys and copy the rows. Then put `unique` back and run `apply`, which lists any duplicate. "
    "A new database needs none of this if you load the keys before it makes its own."
)


@dataclass(frozen=True)
class Arrival:
    """What a file adds to one key. Both dicts go from a version's old number to its new one."""

    name: str
    roles: tuple[str, ...]
    added: dict[int, int]
    renumbered: dict[int, int]  # this database's own, which stay above the loaded ones
    has_other_tags: bool
    wrapped: list[KeyRow]


def dump(keyring: Keyring, history: History, path: Path) -> int:
    """Returns the number of versions. An announced one has sealed nothing, and is left out."""
    chosen = [row for row in keyring.rows if row.is_data_key and not keyring.is_announced(row)]
    if not chosen:
        raise GateError("This database has no data keys.", "Check the connection.")
    dump_file.write(path, keyring.wrapping_root, {row: keyring.payload(row) for row in chosen})
    if history.db.value(_MAY_RECORD):
        history.record("keys dump", keys=sorted({row.name for row in chosen}))
    return len(chosen)


def load(
    db: Database,
    keyring: Keyring,
    history: History,
    path: Path,
    confirm: Callable[[Sequence[Arrival]], None],
) -> list[Arrival]:
    """In one transaction, which looks again at what was confirmed."""
    given, playbook = dump_file.read(path, keyring.roots), history.playbook
    if arrivals := _arrivals(db, playbook, keyring, given):
        extension_version.require(db)
        confirm(arrivals)
        with editing.editing(db, keyring):
            arrivals = _arrivals(db, playbook, keyring, given)
            for each in arrivals:
                for row in reversed(each.wrapped):  # ours make room first
                    rows.store(db, row)
                numbers = {"added": each.added, "renumbered": each.renumbered}
                history.record("keys load", None, key=each.name, roles=each.roles, **numbers)
    _warn_of_unusable(keyring, given)
    now = datetime.fromtimestamp(clocks.now(db), UTC)
    for each in (each for each in arrivals if each.has_other_tags):
        # A row that keeps its tag is found only by a client that has seen its version.
        if kept := _not_resealed(db, _users(db, playbook, each.name)):
            cut_off_too = any(state.mode.clients_cache_keys for state, _ in kept)
            waits.for_clients(db, replace(each.wrapped[0], created_at=now), cut_off_too)
    return arrivals


def _arrivals(db: Database, playbook: Playbook, keyring: Keyring, given: Versions) -> list[Arrival]:
    here = {row.id: row for row in keyring.rows}
    new: dict[str, dict[KeyRow, bytes]] = {}
    for row, payload in given.items():
        if (ours := here.get(row.id)) is None:
            new.setdefault(row.name, {})[row] = payload
        elif not row.retired_at and not _is_same(keyring, ours, row, payload):
            raise GateError(
                f"Version {row.version} of {row.name} in the file has the id {row.id}, which "
                f"another key has here: {ours.name}. Nothing was loaded.",
                "In the other database, run `keys rotate` and `keys reencrypt`, and retire that "
                "version. Then dump the keys again.",
            )
    return [_arrival(db, playbook, keyring, name, versions) for name, versions in new.items()]


def _is_same(keyring: Keyring, ours: KeyRow, row: KeyRow, payload: bytes) -> bool:
    return (ours.name, ours.format, keyring.payload(ours)) == (row.name, row.format, payload)


def _arrival(
    db: Database, playbook: Playbook, keyring: Keyring, name: str, new: Versions
) -> Arrival:
    """The highest active number seals, so ours that does moves up, with any announced after it."""
    ours = keyring.versions(name) and keyring.verified_versions(name)
    if ours:
        newest = keyring.newest_row(name)
        granted, root = newest.roles, keyring.roots[newest.root_fingerprint]
        on_top = {row: keyring.payload(row) for row in ours if row.version >= newest.version}
    else:
        known = roles.existing(db, max(new, key=lambda row: row.version).roles)
        granted, root = tuple(sorted(known or [db.value("SELECT current_user")])), None
        on_top = {}
        grants.refuse_leaks(db, keyring, playbook, name, granted)
    highest, wrapped = max((row.version for row in ours), default=0), {}
    for row, payload in (*new.items(), *on_top.items()):
        highest = max(highest + 1, row.version)
        placed = replace(row, version=highest, roles=granted)
        wrapped[row] = placed.wrap(root or keyring.wrapping_root, payload)
    active = {wrapped[row]: payload for row, payload in new.items() if not row.retired_at}
    return Arrival(
        name,
        granted,
        {row.version: wrapped[row].version for row in new},
        {row.version: wrapped[row].version for row in on_top},
        bool(ours) and _check_tags(db, playbook, keyring, name, active),
        list(wrapped.values()),
    )


def _check_tags(
    db: Database, playbook: Playbook, keyring: Keyring, name: str, active: Versions
) -> bool:
    """Whether these give other tags than the key does here. It refuses those that would do harm."""
    newest, ours = keyring.newest_row(name), keyring.newest(name).lookup_key
    others = [row for row, payload in active.items() if row.key(payload).lookup_key != ours]
    if not others:
        return False
    users = _users(db, playbook, name)
    odd = [row for row in others if row.normaliser != newest.normaliser]
    if odd and (kept := _not_resealed(db, users)):
        raise GateError(
            f"The lookup of {name} is {odd[0].normaliser or 'none'} in the file, and "
            f"{newest.normaliser or 'none'} here. {kept[0][1]} has no guard to seal moved rows "
            "again, so searches would be wrong. Nothing was loaded.",
            "Give both databases the same `lookup` with `apply`, or the same kind of it with "
            "`keys rotate --lookup`. In the other one, run `keys reencrypt` and retire the old "
            "versions. Then dump the keys again.",
        )
    lookup_rotation.require_unique_holds(db, users, _WITHOUT_UNIQUE)
    return True


def _users(db: Database, playbook: Playbook, key: str) -> list[Column]:
    """With the columns that hold no value yet, since the loaded versions stay."""
    early = [state for state in state_store.load_parts(db) if not state.seals_writes]
    coming = [(state, target) for state in early for target in state.targets if target.key == key]
    return [*lookup_rotation.columns_of(db, playbook, key), *coming]


def _not_resealed(db: Database, users: Sequence[Column]) -> list[Column]:
    return [
        (state, target)
        for state, target in users
        if not (state.mode.uses_extension and state.was_dropped) or any(guards.missing(db, target))
    ]


def _warn_of_unusable(keyring: Keyring, given: Versions) -> None:
    here = {row.id: row for row in keyring.rows}
    for row, payload in given.items():
        ours = here[row.id]
        if not _is_same(keyring, ours, row, payload):
            log.warning(
                "The retired version %d of %s was left out: another key has its id here.",
                *(row.version, row.name),
            )
        elif ours.retired_at and not row.retired_at:
            log.warning(
                "Version %d of %s is retired here, and stays so. If the rows to move are under "
                "it, run `aegis-migrate keys retire %s %d --undo`.",
                *(ours.version, ours.name, shlex.quote(ours.name), ours.version),
            )
