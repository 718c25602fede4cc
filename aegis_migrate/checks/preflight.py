"""The list of checks: for the whole migration, for each table, and for each column.

A new check is one line in one of the three lists. No check changes anything.
"""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache

from aegis_migrate.checks import (
    cipher_calls,
    dependents,
    drift,
    equality,
    evidence,
    inheritance,
    legacy_access,
    limits,
    locks,
    lookups,
    modes,
    publications,
    server,
    sources,
    tables,
    user_triggers,
    values,
    worker_access,
    workers,
    write_back,
)
from aegis_migrate.checks.finding import Finding, judged
from aegis_migrate.checks.modes import Columns
from aegis_migrate.ciphers.legacy import LegacySecrets, Row
from aegis_migrate.database import roles
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ROW, Relation
from aegis_migrate.errors import SecretUnavailable
from aegis_migrate.keys import legacy_secrets
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.keys.root import fingerprint
from aegis_migrate.playbook.model import Column, Playbook
from aegis_migrate.schema import legacy_record, secrets_to_store, state_store
from aegis_migrate.schema.facts import WriteBack
from aegis_migrate.schema.modes import Mode, mode_of
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target, by_table

log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 5
_UNREADABLE = {"not-a-table", "foreign-partition", "column-type", "row-security", "secret-by"}
_FORM_IS_FIXED = (
    "Of the legacy fields, only the secrets can change without `rollback --to 0` first."
)


@dataclass
class Inspection:
    findings: list[Finding] = field(default_factory=list)
    secrets: dict[Target, LegacySecrets] = field(default_factory=dict)  # as they should be stored
    samples: dict[Target, list[Row]] = field(default_factory=dict, repr=False)
    write_back: dict[Target, WriteBack] = field(default_factory=dict)
    is_extension_current: bool = True  # in every session, so that a record may gain a field
    tables: set[Relation] = field(default_factory=set)  # those that exist and may be altered
    round_trips: values.RoundTrips = field(default_factory=dict, repr=False)


def inspect(
    db: Database, playbook: Playbook, state: State, columns: Columns, keyring: Keyring
) -> Inspection:
    if state.unfinished:  # a partly done step would show as drift
        return Inspection(list(locks.unfinished_step(state)))
    result = Inspection()
    result.findings = judged(_of_migration(db, playbook, state, columns, keyring, result), playbook)
    return result


def _of_migration(
    db: Database,
    playbook: Playbook,
    state: State,
    columns: Columns,
    keyring: Keyring,
    result: Inspection,
) -> Iterator[Finding]:
    mode, root_keys = modes.of_playbook(playbook), {fingerprint(keyring.wrapping_root)}
    yield from (basics := [*server.basics(db, playbook), *server.privileges(db, columns)])
    yield from server.untested_version(db)
    yield from (versions := list(mode.extension(db, playbook, state, root_keys)))
    result.is_extension_current = not versions
    yield from limits.findings(db, playbook)
    yield from mode.unlisted_standbys(db, playbook)
    yield from mode.replicas(playbook, root_keys)
    if not state.was_dropped:
        yield from workers.findings(db, playbook)
    can_sample = not state.new_is_master and not any(each.blocks for each in basics)
    yield from _of_columns(db, playbook, state, columns, keyring, result, can_sample)
    yield from locks.findings(db, playbook, state, [t for t in columns if t.table in result.tables])
    yield from mode.exposure(db, state, columns, result.secrets)
    yield from mode.search_path(db, columns)
    if not state.new_is_master:
        yield from mode.user_sql(db, columns, playbook.cutover)
    yield from mode.missing_grants(db, state, columns)


def _of_table(
    db: Database, playbook: Playbook, state: State, targets: list[Target]
) -> Iterator[Finding]:
    table = targets[0].table
    if state.has_legacy_column:
        yield from tables.shape(db, table)
        yield from worker_access.row_security(db, playbook, table)
        yield from publications.for_updates(db, targets)
        yield from publications.against_drop(db, targets)
        if (
            not state.is_filled
        ):  # after the back-fill, the user may put the triggers back as they were
            yield from worker_access.fired_by_workers(db, playbook, targets)
        yield from user_triggers.fired_after_ours(db, table)


def _of_column(
    db: Database, state: State, mode: Mode, target: Target, depended_on: set[str]
) -> Iterator[Finding]:
    if state.has_begun:
        yield from drift.repairable(db, state, target)
    else:
        yield from tables.names_are_free(db, target)
    if state.has_legacy_column:
        yield from inheritance.findings(db, target)
        yield from tables.legacy_column(db, target, mode)
        if target.legacy_column in depended_on:
            yield from dependents.findings(db, target, mode)


def _of_columns(
    db: Database,
    playbook: Playbook,
    state: State,
    columns: Columns,
    keyring: Keyring,
    result: Inspection,
    can_sample: bool,
) -> Iterator[Finding]:
    """Runs the two lists above on each column that is there, and then samples its values."""
    known_roles = roles.existing(db, {r for each in columns.values() for r in each.roles or ()})
    can_alter = cache(lambda table: list(server.can_alter(db, table)))
    of_table = cache(lambda table: list(_of_table(db, playbook, state, tables_of[table])))
    calls = cache(lambda: cipher_calls.CipherCalls(db, by_table(columns)))
    mode = mode_of(playbook)
    depended_on = cache(lambda table: dependents.depended_on(db, table))
    every, tables_of, empty = list(columns), by_table(columns), []
    for target, column in _with_progress(columns):
        yield from server.roles(target, column, known_roles)
        yield from () if state.has_begun else server.cipher(keyring, target, column)
        yield from lookups.key(keyring, target)
        missing = list(drift.missing_parts(db, state, target)) if state.has_begun else []
        if out_of_reach := missing or can_alter(target.table):
            yield from out_of_reach
            continue
        result.tables.add(target.table)
        found = [
            *of_table(target.table),
            *_of_column(db, state, mode, target, depended_on(target.table)),
        ]
        if state.has_legacy_column:
            found += sources.tenant_column(db, target, columns)
            found += tables.legacy_default(db, target, mode)
            found += tables.new_default(db, target) if state.has_begun else ()
        yield from found
        yield from equality.findings(db, state, target, every)
        yield from lookups.of_column(db, state, target, every)
        if not can_sample or any(map(_prevents_sample, found)):
            continue
        if target.schemas and not values.sample_rows(db, target):
            empty.append(target)
            continue
        yield from _values(db, playbook, state, target, column, keyring, result, calls)
        yield from lookups.of_sample(db, state, target, result.secrets.get(target))
    proved = {target.entry: secrets for target, secrets in result.secrets.items()}
    peers = {t.entry: t for each in state_store.load_parts(db) for t in each.targets if t.entry}
    for target in empty:  # a tenant with no values takes the secrets that opened another's
        peer = peers.get(target.entry) if target.entry and not state.has_begun else None
        if secrets := proved.get(target.entry) or (peer and legacy_record.load(db, keyring, peer)):
            result.samples[target], result.secrets[target] = [], secrets
        else:
            yield from _values(db, playbook, state, target, columns[target], keyring, result, calls)


def _prevents_sample(found: Finding) -> bool:
    return (found.blocks and found.name in _UNREADABLE) or found.name == worker_access.NOT_SAMPLED


def for_workers(db: Database, playbook: Playbook, targets: tuple[Target, ...]) -> list[Finding]:
    """What a rebuild or a re-encryption must check before it updates every row."""
    found: list[Finding] = []
    for table, of_table in by_table(targets).items():
        found += worker_access.row_security(db, playbook, table)
        found += worker_access.fired_by_workers(db, playbook, of_table)
        found += publications.for_updates(db, of_table)
    return judged(found, playbook)


def _with_progress(columns: Columns) -> Iterator[tuple[Target, Column]]:
    said_at = time.monotonic()
    for done, pair in enumerate(columns.items()):
        if done and time.monotonic() - said_at >= _PROGRESS_SECONDS:
            log.info("Checked %d of %d columns.", done, len(columns))
            said_at = time.monotonic()
        yield pair


def _values(
    db: Database,
    playbook: Playbook,
    state: State,
    target: Target,
    column: Column,
    keyring: Keyring,
    result: Inspection,
    calls: Callable[[], cipher_calls.CipherCalls],
) -> Iterator[Finding]:
    """Tries the secrets on a sample, and puts the sample and the secrets in `result`."""
    stored = legacy_record.load(db, keyring, target) if state.has_begun else None
    not_kept = "true"
    if state.has_begun:  # what `rejects keep` sealed is known not to open
        not_kept = f"substr({ROW}.{target.new_sql}, 1, 1) IS DISTINCT FROM decode('00', 'hex')"
    sample = [row[0] for row in values.sample_rows(db, target, where=not_kept)]
    if not target.source.has_secrets:
        result.samples[target], result.secrets[target] = sample, LegacySecrets(())
        return
    try:
        given = legacy_secrets.read(db, column, target.legacy, sample, stored)
    except SecretUnavailable as error:
        if not state.has_begun:
            raise
        if stored is None:
            yield Finding.of(
                "legacy-secret",
                target,
                f"The secrets of {target} are not stored. {error.cause}",
                error.remedy,
            )
            return
        yield Finding.of(
            "stored-secret", target, f"{error.cause} The secrets stored for {target} are used."
        )
        given = stored
    result.samples[target] = sample
    form = target.legacy
    secrets = secrets_to_store.of(
        *(db, form, sample, given, stored),
        plaintext=column.plaintext,
        may_gain_fields=result.is_extension_current,
        lets_anyone_convert=legacy_access.lets_anyone_convert(playbook, target),
    )
    is_new = not stored or (secrets.keys, secrets.by_tenant) != (stored.keys, stored.by_tenant)
    given = replace(secrets, keys=given.keys, by_tenant=given.by_tenant) if is_new else secrets
    result.secrets[target] = secrets
    caveat = _FORM_IS_FIXED if state.has_begun else ""
    if sample:
        result.write_back[target] = write_back.compare(db, target.legacy, secrets, sample)
        yield from write_back.findings(target, result.write_back[target], caveat)
    if form.is_raw and state.seals_writes:
        yield from evidence.other_keys(target, secrets, evidence.rejected_for(db, target))
    if secrets == stored and state.is_filled:
        return
    yield from values.can_write(db, target, given, result.round_trips, caveat)
    if any(row.value.strip() for row in sample):
        yield from values.findings(
            db, target, given, sample, caveat, calls().of(target.table, target.column)
        )
    elif is_new:
        yield values.empty_sample(target)
    yield from sources.of_sample(db, target, secrets, sample, caveat)
