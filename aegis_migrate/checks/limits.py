"""The playbook's limits that can't be kept, since the server does not show what they limit."""

from collections.abc import Iterator
from contextlib import closing

from aegis_migrate.checks.finding import Finding, run
from aegis_migrate.database.connection import Database
from aegis_migrate.engine import wal
from aegis_migrate.engine.lag import Lags, Replicas
from aegis_migrate.engine.throttle import Unmeasured
from aegis_migrate.playbook.model import Backfill, Playbook

_NAMES = {
    "max_replica_lag": "replica-lag",
    "max_wal_per_second": "wal-limit",
    "max_archive_lag": "archive-lag",
}


def unmeasured(db: Database, limits: Backfill, lags: Lags) -> list[Unmeasured]:
    found = [
        lags.unmeasured if limits.max_replica_lag else None,
        wal.unmeasured_rate(db) if limits.max_wal_per_second else None,
        wal.ArchiveWatch(limits.max_archive_lag).look(db)[1],
    ]
    return [each for each in found if each]


def findings(db: Database, playbook: Playbook) -> Iterator[Finding]:
    with closing(Replicas(playbook.cutover.replicas)) as replicas:
        lags = replicas.lags(db)
    for each in unmeasured(db, playbook.backfill, lags):
        yield Finding.of(_NAMES[each.limit], each.limit, each.message, run(each.remedy, *each.sql))
