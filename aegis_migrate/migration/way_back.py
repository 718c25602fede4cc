"""Keeps what a rebuild needs in order to write what the application wrote."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace

from aegis_migrate.checks import extension_version, finding, sources, write_back
from aegis_migrate.checks.finding import Finding
from aegis_migrate.ciphers.legacy import LegacySecrets
from aegis_migrate.errors import GateError, SecretUnavailable
from aegis_migrate.finding_kinds import Severity
from aegis_migrate.keys import editing, legacy_secrets
from aegis_migrate.migration.session import Session
from aegis_migrate.schema import legacy_record, state_store
from aegis_migrate.schema.facts import VERIFIED, WRITE_BACK, WriteBack
from aegis_migrate.schema.target import Target

log = logging.getLogger(__name__)


def remember(session: Session, compared: Mapping[Target, WriteBack]) -> None:
    """After the drop there is no legacy value to compare, so the last comparison is kept."""
    known = session.state.fact(WRITE_BACK)
    latest = {**known, **{target.slug: each for target, each in compared.items()}}
    if latest != known:
        state_store.remember(session.db, session.state, WRITE_BACK.to(latest))


def check(session: Session) -> None:
    """Before a rebuild. It stores the secrets of tenants that the playbook has gained."""
    try:
        store_tenants(session)
    except SecretUnavailable as error:
        log.info("%s The stored secrets are used.", error.cause)
    _store_plaintext_kinds(session)
    judged = finding.judged(_findings(session), session.playbook)
    finding.enforce(judged, 5)
    for each in judged:
        if each.severity is Severity.WARNING:
            log.warning("%s", each)


def _store_plaintext_kinds(session: Session) -> None:
    """A raw column that held text may have been given binary values since the drop."""
    for target, column in session.columns.items():
        if column.plaintext not in ("", (stored := _stored(session, target)).plaintext):
            with editing.editing(session.db, session.keyring):
                changed = replace(stored, plaintext=column.plaintext)
                legacy_record.store(session.db, session.keyring, target, changed)


def _findings(session: Session) -> Iterator[Finding]:
    db, targets = session.db, session.state.targets
    if session.state.mode.uses_extension:
        yield from extension_version.findings(db, session.playbook)
    for target in targets:
        secrets = _stored(session, target)
        compared = session.state.fact(WRITE_BACK).get(target.slug)
        compared = compared or write_back.unsampled(target.legacy, secrets)
        for each in write_back.findings(target, compared):
            # The legacy form can't be edited any more, so accepting is all that is left.
            yield Finding.of(each.name, target, each.message, "The new column is not affected.")
        yield from (unusable := list(sources.tenant_column(db, target, targets)))
        if target.legacy.secret_by and not any(each.blocks for each in unusable):
            yield from sources.tenants_for_rebuild(db, target, secrets)


def store_tenants(session: Session) -> dict[Target, int]:
    """Stores the playbook's secrets of each column with tenants, and counts the changed ones."""
    db, given = session.db, {}
    for target, column in session.columns.items():
        if target.legacy.secret_by:
            given[target] = legacy_secrets.read(db, column, target.legacy, [])
    changed: dict[Target, int] = {}
    if not given:
        return changed
    with editing.editing(db, session.keyring):
        for target, secrets in given.items():
            stored = _stored(session, target)
            merged = legacy_secrets.merged(target.legacy, secrets, stored)
            changed[target] = len(merged.by_tenant.items() - stored.by_tenant.items())
            if changed[target]:
                legacy_record.store(db, session.keyring, target, merged)
        if any(changed.values()):  # a value that was kept unreadable may open now
            state_store.remember(db, session.state, VERIFIED.to(None))
            names = [str(target) for target, count in changed.items() if count]
            session.history.record("keys store-tenants", secrets_changed=names)
    return changed


def _stored(session: Session, target: Target) -> LegacySecrets:
    secrets = legacy_record.load(session.db, session.keyring, target)
    if secrets is None or not session.state.has_begun:
        raise GateError(
            f"The database holds no legacy secrets of {target}.",
            "`aegis-migrate add-columns` stores them, and they stay until `keys forget-legacy`.",
        )
    return secrets
