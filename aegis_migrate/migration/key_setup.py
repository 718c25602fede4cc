"""Brings `aegis.keys` in line with the playbook: data keys, their roles, and legacy secrets."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aegis_migrate.checks import access
from aegis_migrate.ciphers import lookup
from aegis_migrate.ciphers.envelope import CIPHERS
from aegis_migrate.ciphers.legacy import LegacySecrets
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import shown
from aegis_migrate.keys import editing
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.migration.session import Session
from aegis_migrate.playbook.model import Column
from aegis_migrate.schema import equality, legacy_record, locating, state_store
from aegis_migrate.schema.facts import BORN_ROLES, LISTED_ROLES, VERIFIED, Fact
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

log = logging.getLogger(__name__)


def listed_roles(columns: Mapping[Target, Column]) -> dict[str, list[str]]:
    roles: dict[str, set[str]] = {}
    for target, column in columns.items():
        if column.roles is not None:
            roles.setdefault(target.key, set()).update(column.roles)
    return {key: sorted(names) for key, names in roles.items()}


@dataclass(frozen=True)
class Edit:
    """How the roles that a playbook lists for a key differ from those last applied."""

    key: str
    granted: list[str]
    removed: list[str]
    fact: Fact[Mapping[str, list[str]]]
    listed: list[str]


def role_edits(state: State, columns: Mapping[Target, Column]) -> list[Edit]:
    edits = []
    for fact, has_column in ((LISTED_ROLES, True), (BORN_ROLES, False)):
        some = {t: column for t, column in columns.items() if t.source.has_column == has_column}
        wanted = listed_roles(some)
        for key in dict.fromkeys(target.key for target in some):
            now, before = set(wanted.get(key, ())), set(state.fact(fact).get(key, ()))
            if now != before:
                edits.append(
                    Edit(key, sorted(now - before), sorted(before - now), fact, sorted(now))
                )
    return edits


def edit_roles(session: Session, edits: Sequence[Edit]) -> None:
    """Only an edit of `roles` is applied, so `keys grant` and `keys revoke` are not undone.

    A role that is taken out keeps the key while anything else lists it.
    """
    db, keyring, state = session.db, session.keyring, session.state
    if not edits:
        return
    with editing.editing(db, keyring):
        for edit in edits:
            listed = {**state.fact(edit.fact), edit.key: edit.listed}
            state_store.remember(db, state, edit.fact.to({k: v for k, v in listed.items() if v}))
        states = state_store.load_all(db)
        for edit in edits:
            others = access.listed_by(states, edit.key)
            for role in sorted(set(edit.removed) & set(others)):
                log.info(
                    "%s keeps the key %s, since %s lists it too.",
                    *(shown(role), edit.key, ", ".join(others[role])),
                )
            editing.change_roles(db, keyring, edit.key, edit.granted, {*edit.removed} - {*others})
        roles = {edit.key: edit.listed for edit in edits}
        session.history.record("playbook applied", roles=roles, secrets_changed=[])
        log.info("Applied the playbook's changed roles.")


def make_keys(db: Database, keyring: Keyring, columns: Mapping[Target, Column]) -> None:
    """Those that are missing. Call it inside `editing.editing`."""
    wanted = listed_roles(columns)
    for target in columns:
        if not keyring.versions(target.key):
            roles = wanted.get(target.key)
            owners = [db.value("SELECT current_user")] if roles is None else roles
            lookup_key = lookup.new_key(equality.wanted_by(db, target))
            editing.add_version(db, keyring, target.key, CIPHERS[target.cipher], owners, lookup_key)


def apply(session: Session, secrets: Mapping[Target, LegacySecrets]) -> None:
    db, keyring, is_first = session.db, session.keyring, not session.state.has_begun
    if not is_first:
        edit_roles(session, role_edits(session.state, session.columns))
    new_secrets = {
        target: given
        for target, given in secrets.items()
        if is_first or legacy_record.load(db, keyring, target) != given
    }
    if not new_secrets:
        return
    with editing.editing(db, keyring):
        if is_first:
            make_keys(db, keyring, session.columns)
            for key, roles in listed_roles(session.columns).items():
                editing.change_roles(db, keyring, key, roles)
        for target, given in new_secrets.items():
            legacy_record.store(db, keyring, target, given)
            db.execute(legacy_record.put_to_use(target))
        if not is_first:
            state_store.remember(db, session.state, VERIFIED.to(None))  # a kept value may open now
            changed = [str(target) for target in new_secrets]
            listed = listed_roles(session.columns)
            session.history.record("playbook applied", roles=listed, secrets_changed=changed)
            log.info("Applied the playbook's changed secrets.")


def share_with_tenants(session: Session) -> None:
    """Call it before a rebuild. A tenant that the SQL of `schema` made has no legacy record."""
    db, keyring = session.db, session.keyring
    tenants = [target for target in session.state.targets if target.entry]
    peers = {each.entry: each for each in tenants if legacy_record.find(keyring, each)}
    for target in tenants:
        if target.entry in peers and not legacy_record.find(keyring, target):
            with editing.editing(db, keyring):
                if secrets := legacy_record.load(db, keyring, peers[target.entry]):
                    legacy_record.store(db, keyring, target, secrets)
                    db.execute(legacy_record.retire(target))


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
