"""The one loop in which a command waits for someone else."""

import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import literal
from aegis_migrate.errors import GateError
from aegis_migrate.playbook import durations

log = logging.getLogger(__name__)

_LOG_AFTER_SECONDS = 1.0


@dataclass(frozen=True)
class Obstacle:
    """Why an attempt did not succeed."""

    waiting_for: str  # completes "Waiting for ..."
    remedy: str  # what the operator can do once we give up
    identity: object = None  # an obstacle is logged again only when this changes
    ends_by_itself: bool = False  # so we never give up on it


@dataclass(frozen=True)
class Pace:
    """The pause between attempts, in seconds. It grows by half each time."""

    first: float = 0.02
    longest: float = 0.5
    log_after: float = _LOG_AFTER_SECONDS


POLLING = Pace()


def until_clear(
    attempt: Callable[[], Obstacle | None],
    limit: float,
    report: Callable[[str], None] | None = None,
    pace: Pace = POLLING,
) -> None:
    """Repeats `attempt` until it meets no obstacle. Raises GateError after `limit` seconds."""
    began, pause = time.monotonic(), pace.first
    logged: set[object] = set()
    while obstacle := attempt():
        waited = time.monotonic() - began
        if waited > limit and not obstacle.ends_by_itself:
            raise GateError(
                f"Gave up after {durations.show(limit)} waiting for {obstacle.waiting_for}.",
                obstacle.remedy,
            )
        if waited >= pace.log_after:
            if obstacle.identity not in logged:
                logged.add(obstacle.identity)
                log.info("Waiting for %s.", obstacle.waiting_for)
            if report:
                report(obstacle.waiting_for)
        time.sleep(pause * random.uniform(1, 1.5))
        pause = min(pause * 1.5, pace.longest)


def show_in_status(db: Database, migration: str, waiting_for: str) -> None:
    """Lets `status` show, on any machine, what a command is waiting for."""
    if db.has_relation("aegis_migrate", "controls"):
        db.execute(
            "INSERT INTO aegis_migrate.controls (migration, waiting_for, waiting_at)"
            f" VALUES ({literal(migration)}, {literal(waiting_for)}, now()) ON CONFLICT (migration)"
            " DO UPDATE SET waiting_for = excluded.waiting_for, waiting_at = now()"
        )
