"""Takes keys out of use: a data key's old version, or a finished migration's legacy secrets."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import replace

from aegis_migrate.checks import finding
from aegis_migrate.checks.locks import unfinished_step
from aegis_migrate.database.connection import Unreachable
from aegis_migrate.engine.jobs import Kind
from aegis_migrate.errors import AegisMigrateError, GateError, UsageError
from aegis_migrate.keyadmin import key_columns, key_waits
from aegis_migrate.keyadmin.key_session import KeySession, versions_of
from aegis_migrate.keys import editing, rows
from aegis_migrate.keys.rows import KeyRow
from aegis_migrate.locking import advisory
from aegis_migrate.migration.session import Session
from aegis_migrate.schema import state_store
from aegis_migrate.schema.state import State

log = logging.getLogger(__name__)


def find(session: KeySession, name: str, version: int) -> KeyRow:
    versions = versions_of(session.keyring, name)
    for row in versions:
        if row.version == version:
            return row
    raise UsageError(
        f"The key {name} has no version {version}.",
        f"It has: {', '.join(str(row.version) for row in versions)}.",
    )


def refuse_newest(session: KeySession, row: KeyRow) -> None:
    """The newest version is also the last active one, and takes writes up to the last moment."""
    if session.keyring.newest_row(row.name).id == row.id:
        raise GateError(
            f"Version {row.version} is the newest active version of {row.name}: writes use it.",
            "Run `keys rotate` and `keys reencrypt` first.",
        )


def retire(session: KeySession, row: KeyRow, leave: Sequence[str] = ()) -> bool:
    """False if it was retired already. It is checked even so, as a killed command may not have."""
    db, limit = session.db, session.playbook.cutover.lock_wait
    changed = False
    left = {"left": list(leave)} if leave else {}

    def before() -> None:
        nonlocal changed
        key_columns.refuse_missing(db, row.name)  # before the waits, which can be long
        newest = session.keyring.newest_row(row.name)
        by_application = any(
            (not use.state.mode.uses_extension) for use in key_columns.uses(db, row.name)
        )
        key_waits.for_clients(db, newest, cut_off_too=by_application)
        key_waits.for_transactions(db, limit)  # so that the scan sees what they sealed
        if held := _holders(session, row, leave):
            raise GateError(
                f"Version {row.version} of {row.name} is still in use: {', '.join(held)}.",
                " ".join(dict.fromkeys(held.values())),
            )
        key_waits.for_transactions(db, limit)  # their snapshots may hold values that are gone now
        key_waits.for_replicas(session)
        _restart_older_workers(session, newest)
        changed = _set_retired(session, row, True, **left) or changed

    def after() -> None:
        try:
            key_waits.for_transactions(db, limit)
            if not (held := _holders(session, row, leave)):
                return
            problem = f"Version {row.version} of {row.name} is retired, and has {', '.join(held)}."
        except Unreachable:
            raise
        except AegisMigrateError as error:
            problem = error.cause
        if row.retired_at is not None:
            raise GateError(problem, "If its values must be read, run this command with --undo.")
        _set_retired(session, row, False, reason=problem)
        raise GateError(
            f"The retirement was undone. {problem}",
            "Restart any client that seals with that version, run `keys reencrypt`, and try again.",
        )

    if row.retired_at is None:
        session.retry(before)
    session.retry(after)
    return changed


def reinstate(session: KeySession, row: KeyRow) -> bool:
    return _set_retired(session, row, False)


def _holders(session: KeySession, row: KeyRow, leave: Sequence[str]) -> dict[str, str]:
    """What still holds values under this version, each with its remedy."""
    log.info("Looking for values under version %d.", row.version)
    db, ids = session.db, (row.id,)
    migrated = [target for use in key_columns.uses(db, row.name) for target in use.targets]
    reencrypt = f"Run `aegis-migrate keys reencrypt {shlex.quote(row.name)}` first."
    counts = [
        (target, key_columns.count(db, target, ids), reencrypt)
        for target in (*migrated, *key_columns.never_migrated(db, session.playbook))
    ]
    counts += [
        (copy.target, key_columns.count_in_copy(db, copy, ids), key_columns.remedy_for(copy))
        for copy in key_columns.copies(db, row.name, leave)
    ]
    key_columns.refuse_missing(db, row.name)
    return {
        f"{count:,} values in {key_columns.name_of(target)}": remedy
        for target, count, remedy in counts
        if count
    }


def _restart_older_workers(session: KeySession, newest: KeyRow) -> None:
    """A frozen worker can hold a sealed batch for any time. Without its run, it can't write it.

    A command that is still at work opens a new run, and goes on.
    """
    db = session.db
    for use in list(key_columns.uses(db, newest.name)):
        with db.transaction():
            db.execute(advisory.fence(use.state.name))
            db.execute(
                "DELETE FROM aegis_migrate.runs"
                " WHERE migration = $1 AND job <> $2 AND finished_at IS NULL AND started_at < $3",
                *(use.state.name, Kind.REBUILD.value, key_waits.known_to_all_at(newest)),
            )


def _set_retired(session: KeySession, row: KeyRow, retired: bool, **details: object) -> bool:
    with editing.editing(session.db, session.keyring):
        changed = rows.set_retired(session.db, row, retired)
        if changed:
            event = "keys retire" if retired else "keys retire --undo"
            session.history.record(event, None, key=row.name, version=row.version, **details)
    return changed


def legacy_records(session: Session, state: State) -> list[KeyRow]:
    """What `forget_legacy` would delete."""
    finding.enforce(unfinished_step(state), 1)
    if state.phase != 5 or state.activity:
        raise GateError(
            f"{state.name} is in {state}, and still needs its legacy secrets.",
            "They can be forgotten after `aegis-migrate drop`.",
        )
    names = {target.record for target in state.targets}
    return [row for row in rows.fetch(session.db) if row.name in names and not row.is_data_key]


def forget_legacy(session: KeySession) -> None:
    db, name = session.db, session.playbook.name
    with db.transaction():
        db.execute(advisory.migration(name))
        db.execute(advisory.KEYS)
        state = state_store.load(db, name)
        if records := legacy_records(session, state):
            for row in records:
                rows.delete(db, row)
            # A rollback that has already found the secrets must look again before it begins.
            db.execute(state_store.save_sql(state, replace(state, revision=state.revision + 1), {}))
            session.history.record("keys forget-legacy", records=[row.name for row in records])
