"""Gives keys the lookup and the cipher that the playbook says, and moves the values there."""

import logging
from collections.abc import Sequence

from aegis_migrate.applying.differences import Difference
from aegis_migrate.ciphers import lookup
from aegis_migrate.ciphers.envelope import CIPHERS, FORMATS
from aegis_migrate.engine import rejects
from aegis_migrate.engine.jobs.reencrypt import Reencrypt
from aegis_migrate.errors import GateError, Stale
from aegis_migrate.keyadmin import columns, grants, lookup_rotation, reencrypt, waits
from aegis_migrate.keys import editing
from aegis_migrate.locking import advisory
from aegis_migrate.migration import bypass
from aegis_migrate.migration.session import Session
from aegis_migrate.schema import equality, state_store

log = logging.getLogger(__name__)


def move(session: Session, of_key: Sequence[Difference]) -> int:
    """Returns the id of the version that all their values are then under."""
    db, state, key = session.db, session.state, of_key[0].wanted.key
    _add_version(session, of_key)
    *others, newest = session.keyring.active_versions(key)
    if not others:
        return newest.id
    waits.for_clients(db, newest, cut_off_too=state.mode.clients_cache_keys)
    waits.for_transactions(db, session.playbook.cutover.lock_wait)  # they may seal with another
    targets = tuple(each.meanwhile for each in of_key)
    job = Reencrypt(state.name, targets, old_key_ids=tuple(row.id for row in others))
    log.info("Moving %s to version %d.", columns.names_of(targets[:10]), newest.version)
    if bypass.run_job(db, state, job, session.playbook, session.keys.roots).rows_rejected:
        listing = rejects.unconverted(db, job, reencrypt.LISTED_REJECTS, untried_too=False)
        try:
            reencrypt.refuse_rejects(reencrypt.Report([], rejected={state.name: listing}))
        except GateError as error:
            rows = "".join(f"\n  {row.column}, {row.row}: {row.cause}" for row in listing.rows)
            raise GateError(error.cause + rows, error.remedy) from None
    return newest.id


def _add_version(session: Session, of_key: Sequence[Difference]) -> None:
    db, keyring, wanted = session.db, session.keyring, of_key[0].wanted
    newest, normaliser = keyring.newest_row(wanted.key), equality.wanted_by(db, wanted)
    cipher = FORMATS[newest.format].cipher
    if any(each.changes_cipher for each in of_key):
        cipher = wanted.cipher
    revision = session.state.revision
    if newest.lookup and wanted.lookup and newest.lookup != wanted.lookup:
        given = (wanted.key, cipher, normaliser, revision)
        lookup_rotation.switch_to(db, keyring, session.history, *given)
        return
    with db.transaction():
        db.execute(advisory.migration(session.state.name))
        if state_store.load(db, session.state.name).revision != revision:
            raise Stale  # another `apply` may have undone the edit
        with editing.editing(db, keyring):
            newest = keyring.newest_row(wanted.key)
            if (newest.lookup, FORMATS[newest.format].cipher) == (wanted.lookup, cipher):
                return
            lookup_key = keyring.key(newest).lookup_key
            if newest.lookup != wanted.lookup:
                lookup_key = lookup.new_key(normaliser)
            roles = keyring.verified_versions(wanted.key)[-1].roles
            row = editing.add_version(db, keyring, wanted.key, CIPHERS[cipher], roles, lookup_key)
            grants.record_version(session.history, "keys rotate", row)
