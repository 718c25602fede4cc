"""Brings `aegis.keys` in line with the playbook: data keys, their roles, and legacy secrets."""

import logging
from collections.abc import Mapping

from aegis_migrate.checks import access
from aegis_migrate.ciphers import lookup
from aegis_migrate.ciphers.envelope import CIPHERS
from aegis_migrate.ciphers.legacy import LegacySecrets
from aegis_migrate.database.quoting import shown
from aegis_migrate.keys import editing
from aegis_migrate.migration.session import Session
from aegis_migrate.playbook.model import Column
from aegis_migrate.schema import equality, legacy_record, locating, state_store
from aegis_migrate.schema.facts import LISTED_ROLES, VERIFIED
from aegis_migrate.schema.target import Target

log = logging.getLogger(__name__)


def listed_roles(columns: Mapping[Target, Column]) -> dict[str, list[str]]:
    roles: dict[str, set[str]] = {}
    for target, column in columns.items():
        if column.roles is not None:
            roles.setdefault(target.key, set()).update(column.roles)
    return {key: sorted(names) for key, names in roles.items()}


def apply(session: Session, secrets: Mapping[Target, LegacySecrets]) -> None:
    """Only an edit of `roles` is applied, so `keys grant` and `keys revoke` are not undone.

    A role that is taken out keeps the key while another migration lists it.
    """
    db, keyring, is_first = session.db, session.keyring, not session.state.has_begun
    wanted, applied = listed_roles(session.columns), session.state.fact(LISTED_ROLES)
    new_secrets = {
        target: given
        for target, given in secrets.items()
        if is_first or legacy_record.load(db, keyring, target) != given
    }
    if not new_secrets and wanted == applied:
        return
    with editing.editing(db, keyring):
        migrations = [each for each in state_store.load_all(db) if each.name != session.state.name]
        for target in session.targets:
            roles = wanted.get(target.key)
            if is_first and not keyring.versions(target.key):
                owners = [db.value("SELECT current_user")] if roles is None else roles
                cipher = CIPHERS[target.cipher]
                lookup_key = lookup.new_key(equality.wanted_by(db, target))
                editing.add_version(db, keyring, target.key, cipher, owners, lookup_key)
            before = set(applied.get(target.key, ()))
            now = set(roles or ())
            others = access.listed_by(migrations, target.key)
            for role in sorted((before - now) & set(others)):
                log.info(
                    "%s keeps the key %s, since %s lists it too.",
                    *(shown(role), target.key, ", ".join(others[role])),
                )
            granted = now if is_first else now - before
            editing.change_roles(db, keyring, target.key, granted, before - now - set(others))
        for target, given in new_secrets.items():
            legacy_record.store(db, keyring, target, given)
            db.execute(legacy_record.put_to_use(target))
        if not is_first:
            state_store.remember(db, session.state, LISTED_ROLES.to(wanted))
            if new_secrets:  # a value that was kept unreadable may open now
                state_store.remember(db, session.state, VERIFIED.to(None))
            changed = [str(target) for target in new_secrets]
            session.history.record("playbook applied", roles=wanted, secrets_changed=changed)
            log.info("Applied the playbook's changed %s.", "secrets" if changed else "roles")


def follow_renames(session: Session) -> None:
    """Call it before a rebuild: the trigger uses a legacy record only on the table it names."""
    db, keyring = session.db, session.keyring
    moved = [target for target in session.targets if target.former_tables and not target.lost]
    if not moved:
        return
    stored = state_store.load(db, session.state.name).targets
    if any(target.lost for target in stored):  # only the playbook says where it is
        locating.record(db, session.state, session.targets, session.history)
        session.reload_state()
    with editing.editing(db, keyring):
        for target in moved:
            if secrets := legacy_record.load(db, keyring, target):
                legacy_record.store(db, keyring, target, secrets)
