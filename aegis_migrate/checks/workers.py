"""What will slow the workers down: too few connections, a pause or a rate limit."""

from collections.abc import Iterator

from aegis_migrate.checks.finding import Finding
from aegis_migrate.database.connection import Database
from aegis_migrate.engine import slots, throttle
from aegis_migrate.playbook.model import Playbook

_SAME_PLAYBOOK = "with this playbook"


def findings(db: Database, playbook: Playbook) -> Iterator[Finding]:
    limit, wanted = slots.tightest(db), playbook.backfill.workers
    if (fitting := limit.workers(vacuums=True)) < wanted:
        yield Finding.of(
            "connections",
            "",
            slots.shortage(limit, fitting, wanted),
            limit.remedy(wanted, vacuums=True),
        )
    in_playbook = playbook.backfill.max_rows_per_second
    paused, rate = throttle.in_force(db, playbook.name, in_playbook)
    if paused:
        yield Finding.of(
            "paused",
            "",
            "The workers are paused, so a back-fill, a verify or a rebuild will wait.",
            f"Run `aegis-migrate resume` {_SAME_PLAYBOOK}.",
        )
    if rate and rate != in_playbook:
        yield Finding.of(
            "rate-limit",
            "",
            f"An earlier command set a rate limit of {rate:,.10g} rows a second. It applies to "
            "every back-fill, verify, rebuild and re-encryption.",
            f"To lift it, run `aegis-migrate throttle 0` {_SAME_PLAYBOOK}.",
        )
