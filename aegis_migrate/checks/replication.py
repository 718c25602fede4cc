"""The replication slots that keep our WAL, and the standbys that will serve the table's reads."""

from collections.abc import Collection, Iterator

import psycopg

from aegis_migrate.checks.finding import Finding, run
from aegis_migrate.checks.server import missing_root_key
from aegis_migrate.database import catalog, monitoring
from aegis_migrate.database.connection import Database, Unreachable
from aegis_migrate.database.quoting import shown
from aegis_migrate.locking import replication_slots
from aegis_migrate.locking.standbys import replica_name
from aegis_migrate.playbook import sizes
from aegis_migrate.playbook.model import Playbook


def slots(db: Database, wal_bytes: int) -> Iterator[Finding]:
    """What the WAL that is still to be written does to each replication slot."""
    writes = f"The back-fill writes about {sizes.show(wal_bytes)} of WAL"
    for slot in replication_slots.limited(db):
        if not slot.has_room(wal_bytes):
            is_read = slot.is_active and slot.has_room()
            waits = "whenever it is that far behind" if is_read else "until that is mended"
            yield Finding.of(
                "slot-waits" if is_read else "replication-slot",
                slot.name,
                f"{writes}, and the replication slot {slot}. The workers stop at half of that "
                f"limit, and wait {waits}.",
                slot.remedy(db, wal_bytes),
                phase=3,
            )
    for name in replication_slots.idle_and_unlimited(db):
        yield Finding.of(
            "idle-slot",
            name,
            f"{writes}. The server keeps it for the slot {shown(name)}, which nothing reads.",
            run(
                "Start its consumer. If it has none any more, run:",
                f"{replication_slots.drop_sql(name)};",
            ),
        )


def unlisted_standbys(db: Database, playbook: Playbook, also: str) -> Iterator[Finding]:
    if unlisted := monitoring.unlisted_standbys(db, len(playbook.cutover.replicas)):
        yield Finding.of(
            "standbys",
            "",
            f"{unlisted} We can't wait for the readers of one that is not listed, so a long query "
            f"there turns our brief lock into a stall of the table.{also}",
            "List each in cutover.replicas, so that every step and `doctor` check it.",
        )


def can_serve_reads(playbook: Playbook, wanted: Collection[str]) -> Iterator[Finding]:
    for dsn in playbook.cutover.replicas:
        if problem := standby_problem(dsn, wanted):
            yield Finding.of(
                "replicas",
                replica_name(dsn),
                f"The replica {replica_name(dsn)} could not serve reads: {problem}",
                "Install pg_aegis and the root key there, or take it out of cutover.replicas.",
                phase=4,
            )


def standby_problem(dsn: str, wanted: Collection[str]) -> str | None:
    try:
        with Database(dsn) as replica:
            if not catalog.is_extension_available(replica):
                return "pg_aegis is not installed on its host."
            status = catalog.extension_status(replica)
    except Unreachable as error:
        return error.cause
    except psycopg.Error as error:
        return f"{error.diag.message_primary or 'the connection failed'}."
    # Its key can be asked for only once CREATE EXTENSION has reached it.
    return missing_root_key(status, wanted) if status else None
