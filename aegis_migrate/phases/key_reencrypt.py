"""Moves one migration's values to their key's newest version, with the back-fill's engine."""

import logging
from dataclasses import dataclass, field

from aegis_migrate.backfill import rejects
from aegis_migrate.backfill.jobs import Job, Kind
from aegis_migrate.phases import key_columns, key_waits
from aegis_migrate.phases.key_session import KeySession, versions_of
from aegis_migrate.preflight import checks, finding

log = logging.getLogger(__name__)

LISTED_REJECTS = 20


@dataclass
class Report:
    rows_done: int = 0
    rejected: rejects.Listing = field(default_factory=rejects.Listing)


def migrations(session: KeySession, key: str) -> list[str]:
    """The names of those that have columns to do. Whatever would refuse one refuses now."""
    uses = list(key_columns.uses(session.db, key))
    for use in uses:
        if use.missing:
            log.warning("Left out, as renamed or dropped: %s.", key_columns.names_of(use.missing))
        finding.enforce(checks.for_workers(session.db, session.playbook, use.targets), 5)
    return [use.state.name for use in uses if use.targets]


def run(session: KeySession, key: str) -> Report:
    """For the session's migration. It starts over if the key is rotated again meanwhile."""
    db, report = session.db, Report()

    def attempt() -> bool:
        name, keyring = session.playbook.name, session.keyring
        use = next((each for each in key_columns.uses(db, key) if each.state.name == name), None)
        if use is None or not use.targets:  # rolled back meanwhile
            return True
        session.state = use.state
        versions, newest = versions_of(keyring, key), keyring.newest_row(key)
        key_waits.for_clients(db, newest)
        old = tuple(row.id for row in versions if row.id != newest.id)
        job = Job(Kind.REENCRYPT, name, use.targets, old_key_ids=old)
        log.info("Moving %s to version %d.", key_columns.names_of(use.targets), newest.version)
        outcome = session.work(job)
        report.rows_done += outcome.rows_done
        report.rejected = rejects.Listing()
        if outcome.rows_rejected:
            report.rejected = rejects.unconverted(db, job, LISTED_REJECTS, untried_too=False)
        session.record(
            "keys reencrypt",
            key=key,
            version=newest.version,
            rows=outcome.rows_done,
            rejected=outcome.rows_rejected,
        )
        return session.keyring.newest_row(key).id == newest.id

    while not session.persist(attempt):
        pass
    return report
