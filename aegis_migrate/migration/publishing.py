"""Sees to it that logical subscribers get each value of the column that a job fills.

A publication that has changed may have left the column out for a while, and nothing shows whether
it did. So we remember the publications as they were, and after a change we send the values again.
"""

import logging
from collections.abc import Sequence

from aegis_migrate.checks import finding
from aegis_migrate.checks import publications as checks
from aegis_migrate.engine.job import Side
from aegis_migrate.engine.jobs.resend import ResendLegacy, ResendNew
from aegis_migrate.migration import bypass
from aegis_migrate.migration.session import Session
from aegis_migrate.schema import publications, state_store
from aegis_migrate.schema.facts import PUBLISHED
from aegis_migrate.schema.target import Target

log = logging.getLogger(__name__)


def before_dual_write(session: Session) -> None:
    """The new columns are empty, so no subscriber has missed anything."""
    _remember(session, _unseen(session, Side.NEW))


def catch_up(session: Session, side: Side) -> None:
    """Raises GateError while a publication leaves the column out."""
    db, state = session.db, session.state
    while unseen := _unseen(session, side):
        again = "Then run the command again."
        finding.enforce(checks.gaps(db, session.targets, side.column, again), 5)
        log.info("Sending again any values that were written before a publication last changed.")
        targets = tuple(dict.fromkeys(target for target, _ in unseen))
        since = db.value("SELECT xid(pg_current_xact_id())::text")
        job = (ResendNew if side is Side.NEW else ResendLegacy)(state.name, targets, since)
        outcome = bypass.run_job(db, state, job, session.playbook, session.keys.roots)
        session.history.record("resend finished", rows=outcome.rows_done)
        _remember(session, unseen)


def _unseen(session: Session, side: Side) -> list[tuple[Target, str]]:
    """Each target with the stamp of each entry that is not known to have sent all its values."""
    stamps = [
        (target, f"{target.slug} {side.name} {entry.stamp}")
        for entry, carried in publications.carrying(session.db, session.targets)
        for target in carried
    ]
    return [each for each in stamps if each[1] not in session.state.fact(PUBLISHED)]


def _remember(session: Session, seen: Sequence[tuple[Target, str]]) -> None:
    if seen:
        stamps = [*session.state.fact(PUBLISHED), *(stamp for _, stamp in seen)]
        state_store.remember(session.db, session.state, PUBLISHED.to(stamps))
