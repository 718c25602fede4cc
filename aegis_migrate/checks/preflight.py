"""Runs every check that applies to where a migration stands. It changes nothing."""

import logging
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from aegis_migrate.checks import (
    dependents,
    drift,
    locks,
    modes,
    replication,
    server,
    tables,
    user_triggers,
    values,
    workers,
)
from aegis_migrate.checks.finding import Finding, blocker, judged, note
from aegis_migrate.ciphers.legacy import LegacySecrets
from aegis_migrate.database import roles
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ROW, Relation
from aegis_migrate.errors import SecretUnavailable
from aegis_migrate.keys import legacy_secrets
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.keys.root import fingerprint
from aegis_migrate.playbook.model import Column, Playbook
from aegis_migrate.schema import legacy_record
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target, by_table

log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 5


@dataclass
class Inspection:
    findings: list[Finding] = field(default_factory=list)
    secrets: dict[Target, LegacySecrets] = field(default_factory=dict)  # as they should be stored
    samples: dict[Target, list[bytes]] = field(default_factory=dict, repr=False)
    round_trips: values.RoundTrips = field(default_factory=dict, repr=False)


def inspect(
    db: Database,
    playbook: Playbook,
    state: State,
    columns: Mapping[Target, Column],
    keyring: Keyring,
) -> Inspection:
    if state.unfinished:  # our objects differ from the state, which says why
        return Inspection(list(locks.unfinished_step(state)))
    result = Inspection()
    found = result.findings
    wanted = {fingerprint(keyring.wrapping_root)}
    found += server.basics(db, playbook)
    found += server.privileges(db, columns)
    can_sample = not any(each.blocks for each in found)
    mode = modes.of_playbook(playbook)
    found += mode.extension(db, playbook, state, wanted)
    found += replication.lag_is_visible(db, playbook)
    found += mode.unlisted_standbys(db, playbook)
    found += mode.replicas(playbook, wanted)
    if state.phase < 5:
        found += workers.findings(db, playbook)
    by_relation: dict[Relation, list[Finding]] = {}
    known_roles = roles.existing(
        db, {role for each in columns.values() for role in each.roles or ()}
    )
    reach = cache(lambda table: list(server.reach(db, table)))
    depended_on: dict[Relation, set[str]] = {}
    for target, column in _with_progress(columns):
        found += server.keys(keyring, target, column, known_roles)
        # Each of these makes the questions after it unanswerable.
        basic = list(drift.missing_parts(db, state, target)) if state.phase else []
        basic = basic or reach(target.table)
        if basic:
            found += basic
            continue
        if target.table not in by_relation:
            by_relation[target.table] = list(_table(db, state, by_table(columns)[target.table]))
            depended_on[target.table] = dependents.depended_on(db, target.table)
        found += (about_table := [*by_relation[target.table], *_column(db, state, target)])
        if state.has_legacy_column and target.legacy_column in depended_on[target.table]:
            found += tables.dependents(db, target)
        is_readable = not {each.name for each in about_table if each.blocks} & _UNREADABLE
        if can_sample and is_readable and not state.new_is_master:
            found += _values(db, state, target, column, keyring, result)
    reached = [target for target in columns if target.table in by_relation]
    found += locks.findings(db, playbook, state, reached)
    found += mode.exposure(db, columns, result.secrets)
    found += mode.search_path(db, columns)
    if not state.new_is_master:
        found += mode.user_sql(db, columns)
    found += mode.missing_grants(db, state, columns)
    result.findings = judged(found, playbook)
    return result


_UNREADABLE = {"not-a-table", "foreign-partition", "column-type", "row-security"}


def for_workers(db: Database, playbook: Playbook, targets: tuple[Target, ...]) -> list[Finding]:
    """What a rebuild or a re-encryption must check before it updates every row."""
    found: list[Finding] = []
    for table, of_table in by_table(targets).items():
        found += [*user_triggers.against_workers(db, of_table), *replication.logical(db, table)]
    return judged(found, playbook)


def _with_progress(columns: Mapping[Target, Column]) -> Iterator[tuple[Target, Column]]:
    said_at = time.monotonic()
    for done, pair in enumerate(columns.items()):
        if done and time.monotonic() - said_at >= _PROGRESS_SECONDS:
            log.info("Checked %d of %d columns.", done, len(columns))
            said_at = time.monotonic()
        yield pair


def _with_rollback(finding: Finding) -> Finding:
    """A migration that has begun refuses a playbook that describes the legacy form otherwise."""
    if not re.search(r"legacy\.(form|storage|options|iv|unencrypted)", finding.remedy):
        return finding
    first = "Of the legacy fields, only the secrets can change without `rollback --to 0` first."
    return replace(finding, fix=finding.fix.followed_by(first))


def _table(db: Database, state: State, targets: list[Target]) -> Iterator[Finding]:
    table = targets[0].table
    if state.has_legacy_column:
        yield from tables.shape(db, table)
        yield from user_triggers.row_security(db, table)
        yield from replication.logical(db, table)
        # Once the back-fill is over, the user's triggers may be put back as they were.
        if state.phase < 3:
            yield from user_triggers.against_workers(db, targets)
        yield from user_triggers.against_ours(db, table)


def _column(db: Database, state: State, target: Target) -> Iterator[Finding]:
    yield from (
        drift.repairable(db, state, target) if state.phase else tables.names_are_free(db, target)
    )
    if state.has_legacy_column:
        yield from tables.legacy_column(db, target)


def _adds_nothing(given: LegacySecrets, stored: LegacySecrets) -> bool:
    writes_alike = (given.keys[0], given.password) == (stored.keys[0], stored.password)
    return writes_alike and set(given.keys) <= set(stored.keys)


def _values(
    db: Database, state: State, target: Target, column: Column, keyring: Keyring, result: Inspection
) -> Iterator[Finding]:
    stored = legacy_record.load(keyring, target) if state.phase else None
    not_kept = "true"
    if state.phase:  # what `rejects keep` sealed is known not to open
        not_kept = f"substr({ROW}.{target.new_sql}, 1, 1) IS DISTINCT FROM decode('00', 'hex')"
    sample = [row[0] for row in values.sample_rows(db, target, where=not_kept)]
    try:
        given = legacy_secrets.read(db, column, target.legacy, sample, stored)
    except SecretUnavailable as error:
        if state.phase == 0:
            raise
        if stored is None:
            yield blocker(
                "legacy-secret",
                f"The secrets of {target} are not stored. {error.cause}",
                error.remedy,
            )
            return
        yield note("stored-secret", f"{error.cause} The secrets stored for {target} are used.")
        given = stored
    result.samples[target] = sample
    if stored and _adds_nothing(given, stored):
        result.secrets[target] = given = stored
        if state.phase >= 3:
            return
    for each in (
        *values.can_write(db, target, given, result.round_trips),
        *values.findings(db, target, given, sample),
    ):
        yield _with_rollback(each) if state.phase else each
    # A secret dropped from the playbook may still be the only one that opens some row.
    earlier = stored.keys if stored and not target.legacy.is_raw else ()
    result.secrets[target] = LegacySecrets(
        tuple(dict.fromkeys(given.keys + earlier)), given.password
    )
