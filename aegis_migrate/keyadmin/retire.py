"""Takes keys out of use: a data key's old version, or a finished migration's legacy secrets."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from aegis_migrate.checks import finding
from aegis_migrate.checks.locks import unfinished_step
from aegis_migrate.ciphers.envelope import SealingKey
from aegis_migrate.database.connection import Database, Unreachable
from aegis_migrate.database.quoting import Relation
from aegis_migrate.engine.jobs.rebuild import Rebuild
from aegis_migrate.errors import AegisMigrateError, GateError, UsageError
from aegis_migrate.keyadmin import columns, holders, locate, waits
from aegis_migrate.keys import editing, rows
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.keys.rows import KeyRow
from aegis_migrate.locking import advisory
from aegis_migrate.migration import bypass
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import state_store
from aegis_migrate.schema.history import History
from aegis_migrate.schema.modes import mode_of
from aegis_migrate.schema.state import State

log = logging.getLogger(__name__)


def find(keyring: Keyring, name: str, version: int) -> KeyRow:
    versions = {row.version: row for row in keyring.verified_versions(name)}
    if version not in versions:
        raise UsageError(
            f"The key {name} has no version {version}.", f"It has: {', '.join(map(str, versions))}."
        )
    return versions[version]


def retire(
    db: Database,
    playbook: Playbook,
    keyring: Keyring,
    row: KeyRow,
    leave: Sequence[str],
    confirm_leaving: Callable[[], None],
) -> bool:
    """Scans for the version's values, retires it, and scans again. Returns whether it changed.

    A version that is retired already gets the second scan, which a killed command may have missed.
    """
    if keyring.newest_row(row.name).id == row.id:
        raise GateError(
            f"Version {row.version} is the newest active version of {row.name}: writes use it.",
            "Run `keys rotate` and `keys reencrypt` first.",
        )
    state_store.retry(db, playbook.name, partial(locate.follow_playbook, db, playbook))
    history, limit, changed = History(db, playbook), playbook.cutover.lock_wait, False
    search = partial(_holders, db, playbook, row.name, keyring.key(row), leave)
    left = {"left": list(leave)} if leave else {}

    def scan_and_retire(_: State) -> None:
        nonlocal changed
        columns.refuse_missing(columns.uses(db, row.name))  # before the waits, which can be long
        newest = keyring.refresh(db).newest_row(row.name)
        modes = [mode_of(playbook), *(use.state.mode for use in columns.uses(db, row.name))]
        waits.for_clients(db, newest, cut_off_too=any(mode.clients_cache_keys for mode in modes))
        waits.for_transactions(db, limit)  # so that the scan sees what they sealed
        if held := search():
            verdict = "is still in use" if held.counts else "may still be in use"
            raise GateError(f"Version {row.version} of {row.name} {verdict}:{held}", held.remedy)
        waits.for_transactions(db, limit)  # their snapshots may hold values that are gone now
        waits.for_replicas(db, playbook.cutover)
        _restart_older_workers(db, newest)
        changed = set_retired(db, keyring, history, row, True, **left) or changed

    def scan_again(_: State) -> None:
        try:
            waits.for_transactions(db, limit)
            if not (held := search()):
                return
            problem = f"Version {row.version} of {row.name} is retired, but:{held}"
        except Unreachable:
            raise
        except AegisMigrateError as error:
            problem = error.cause
        if row.retired_at is not None:
            raise GateError(problem, "If its values must be read, run this command with --undo.")
        set_retired(db, keyring, history, row, False, reason=problem)
        raise GateError(
            f"The retirement was undone. {problem}",
            "Restart any client that seals with that version, run `keys reencrypt`, and try again.",
        )

    if row.retired_at is None:
        if leave:
            confirm_leaving()
        state_store.retry(db, playbook.name, scan_and_retire)
    state_store.retry(db, playbook.name, scan_again)
    return changed


def _holders(
    db: Database, playbook: Playbook, key: str, version: SealingKey, leave: Sequence[str]
) -> holders.Found:
    log.info("Searching the database for values under that version.")
    search = holders.Search(db, key, leave, recorded_too=True)
    with bypass.Bypass(db, playbook, search.tables()) as way:
        found = way.past_row_security(partial(search.run, [version]))
    columns.refuse_missing(columns.uses(db, key))
    return found


def _restart_older_workers(db: Database, newest: KeyRow) -> None:
    """Deletes the runs that began before `newest` was known, so that their batches are refused.

    A frozen worker may hold values sealed under the old version. A live command opens a new run.
    """
    for use in list(columns.uses(db, newest.name)):
        with db.transaction():
            db.execute(advisory.fence(use.state.name))
            db.execute(
                "DELETE FROM aegis_migrate.runs"
                " WHERE migration = $1 AND job <> $2 AND finished_at IS NULL AND started_at < $3",
                *(use.state.name, Rebuild.name, waits.known_to_all_at(newest)),
            )


def set_retired(
    db: Database, keyring: Keyring, history: History, row: KeyRow, retired: bool, **details: object
) -> bool:
    with editing.editing(db, keyring):
        if not retired and keyring.is_announced(row):
            raise GateError(
                f"Version {row.version} of {row.name} was never used: its rotation did not end.",
                "Run `aegis-migrate keys rotate --lookup` again, which keeps `unique` in force.",
            )
        changed = rows.set_retired(db, row, retired)
        if changed:
            event = "keys retire" if retired else "keys retire --undo"
            history.record(event, None, key=row.name, version=row.version, **details)
    return changed


def legacy_records(db: Database, state: State) -> list[KeyRow]:
    """What `forget_legacy` would delete."""
    finding.enforce(unfinished_step(state), 1)
    if not state.was_dropped or state.activity:
        raise GateError(
            f"{state.name} is in {state}, and still needs its legacy secrets.",
            "They can be forgotten after `aegis-migrate drop`.",
        )
    names = {target.record for target in state.targets}
    # A table that was dropped mid-way has left its migration, but its record is still here.
    in_use = {target.record for each in state_store.load_all(db) for target in each.targets}
    tables = db.rows("SELECT schemaname, tablename FROM pg_tables")
    standing = tuple(f"legacy:{Relation(*table)}." for table in tables)
    return [
        row
        for row in rows.fetch(db)
        if row.is_legacy_record
        and (row.name in names or not (row.name in in_use or row.name.startswith(standing)))
    ]


def forget_legacy(db: Database, history: History, name: str) -> None:
    with db.transaction():
        db.execute(advisory.migration(name))
        db.execute(advisory.KEYS)
        state = state_store.load(db, name)
        if records := legacy_records(db, state):
            for row in records:
                rows.delete(db, row)
            # Only a rebuild needed these digests, and that of a stray plaintext can be guessed.
            slugs = [target.slug for target in state.targets]
            for table in ("rejects", "kept"):
                db.execute(f"DELETE FROM aegis_migrate.{table} WHERE target = ANY ($1)", slugs)
            # A rollback that has already found the secrets must look again before it begins.
            db.execute(state_store.save_sql(state, replace(state, revision=state.revision + 1), {}))
            history.record("keys forget-legacy", records=[row.name for row in records])
