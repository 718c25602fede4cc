"""Moves one migration's values to their key's newest version, with the back-fill's engine."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from aegis_migrate.checks import finding, preflight
from aegis_migrate.checks.locks import unfinished_step
from aegis_migrate.database.connection import Database
from aegis_migrate.engine import engine, rejects
from aegis_migrate.engine.jobs import Job, Kind
from aegis_migrate.errors import GateError
from aegis_migrate.keyadmin import key_columns, key_waits
from aegis_migrate.keyadmin.key_columns import Copy, Use
from aegis_migrate.keyadmin.key_session import KeySession, versions_of
from aegis_migrate.schema.target import Target

log = logging.getLogger(__name__)

LISTED_REJECTS = 20


@dataclass
class Report:
    rows_done: int = 0
    rejected: rejects.Listing = field(default_factory=rejects.Listing)


def copies_to_do(session: KeySession, key: str, leave: Sequence[str]) -> list[Copy]:
    """The copies that hold values under an old version that still reads."""
    old = tuple(row.id for row in session.keyring.versions(key) if not row.retired_at)[:-1]
    found = key_columns.copies(session.db, key, leave) if old else []
    return [copy for copy in found if key_columns.count_in_copy(session.db, copy, old)]


def migrations(session: KeySession, key: str, copies: Sequence[Copy]) -> list[str]:
    """The names of those that have columns to do. Whatever would refuse one refuses now."""
    uses = list(key_columns.uses(session.db, key))
    finding.enforce([each for use in uses for each in unfinished_step(use.state)], 1)
    work = {use.state.name: _targets(use, copies) for use in uses}
    for targets in work.values():
        finding.enforce(preflight.for_workers(session.db, session.playbook, targets), 5)
    return [name for name, targets in work.items() if targets]


def _targets(use: Use, copies: Sequence[Copy]) -> tuple[Target, ...]:
    return (*use.targets, *(copy.target for copy in copies if copy.migration == use.state.name))


def refuse_leftovers(db: Database, key: str, copies: Sequence[Copy]) -> None:
    """`copies` are those that hold old values and were not re-encrypted."""
    key_columns.refuse_missing(db, key)
    if copies:
        raise GateError(
            f"{key_columns.names_of([copy.target for copy in copies])} is in no migration, and "
            f"still holds values under an old version of {key}.",
            " ".join(map(key_columns.remedy_for, copies)),
        )


def run(session: KeySession, key: str, copies: Sequence[Copy], is_ours: bool) -> Report:
    """For the session's migration. It starts over if the key is rotated again meanwhile."""
    db, report = session.db, Report()

    def attempt() -> bool:
        name, keyring = session.playbook.name, session.keyring
        use = next((each for each in key_columns.uses(db, key) if each.state.name == name), None)
        if use is None or not (targets := _targets(use, copies)):  # rolled back meanwhile
            return True
        session.reload_state()
        versions, newest = versions_of(keyring, key), keyring.newest_row(key)
        key_waits.for_clients(db, newest)
        old = tuple(row.id for row in versions if row.id != newest.id)
        job = Job(Kind.REENCRYPT, name, targets, old_key_ids=old)
        log.info("Moving %s to version %d.", key_columns.names_of(targets), newest.version)
        outcome = engine.run(
            db, use.state, job, session.playbook, session.keys.roots, sets_rate_limit=is_ours
        )
        report.rows_done += outcome.rows_done
        report.rejected = rejects.Listing()
        if outcome.rows_rejected:
            report.rejected = rejects.unconverted(db, job, LISTED_REJECTS, untried_too=False)
        session.history.record(
            "keys reencrypt",
            key=key,
            version=newest.version,
            rows=outcome.rows_done,
            rejected=outcome.rows_rejected,
        )
        return session.keyring.newest_row(key).id == newest.id

    while not session.retry(attempt):
        pass
    return report
