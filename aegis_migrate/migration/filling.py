"""Runs a job that fills a column, and tells the operator and the history how it went."""

import logging

from aegis_migrate.engine import engine
from aegis_migrate.engine.jobs.base import RunnableJob
from aegis_migrate.engine.jobs.fill import Fill
from aegis_migrate.engine.jobs.mark import Mark
from aegis_migrate.errors import GateError
from aegis_migrate.migration import bypass, publishing
from aegis_migrate.migration.session import Session
from aegis_migrate.playbook import durations
from aegis_migrate.wording import counted

log = logging.getLogger(__name__)


def back_fill(session: Session) -> int:
    """Converts what it can, and marks the rest where the mode has markers. Returns how many."""
    rejected = run(session).rows_rejected
    if rejected and session.state.mode.uses_extension:
        marking = _run_job(session, Mark)
        if marking.rows_done and any(target.source.is_in_the_clear for target in session.targets):
            _run_job(session, Fill)  # a plain column's reject is known by its row's version
        if marking.rows_rejected:
            raise GateError(
                f"The table refuses any update of {counted(marking.rows_rejected, 'row')}, so the "
                "new column would read as NULL there.",
                "`aegis-migrate rejects` lists them. Mend them, and run the command again.",
            )
    return rejected


def run(session: Session, kind: type[RunnableJob] = Fill) -> engine.Outcome:
    outcome = _run_job(session, kind)
    done, rejected = outcome.rows_done, outcome.rows_rejected
    session.history.record(f"{kind.name} finished", rows=done, rejected=rejected)
    log.info(
        "%s done, after %s.", counted(done, "row is", "rows are"), durations.show(outcome.seconds)
    )
    if rejected:
        log.warning(
            "%s rejected. See `aegis-migrate rejects`.", counted(rejected, "row was", "rows were")
        )
    return outcome


def _run_job(session: Session, kind: type[RunnableJob]) -> engine.Outcome:
    job = kind(session.state.name, session.targets)
    publishing.catch_up(session, job.destination)
    outcome = bypass.run_job(session.db, session.state, job, session.playbook, session.keys.roots)
    publishing.catch_up(session, job.destination)
    return outcome
