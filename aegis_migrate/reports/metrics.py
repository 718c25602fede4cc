"""A snapshot as Prometheus metrics. They count the work of every host, not only this one's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from aegis_migrate.engine.throttle import Reason
from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.reports.snapshot import Snapshot

PREFIX = "aegis_migrate_"
# All are gauges, since a rollback lowers even rows_done. Prometheus reserves the label `job`.
GAUGES = {
    "database_up": ((), "1 if the database answered. At 0, no other metric is given."),
    "phase": ((), "The last phase completed, 0 to 5."),
    "rows_done": (("task", "table"), "Rows done."),
    "rows_total": (("task", "table"), "Rows in all; an estimate until the first sweep."),
    "rows_rejected": (("task", "table"), "Rows that could not be converted, or failed a verify."),
    "rows_per_second": (("task",), "The rate over up to 30 seconds."),
    "eta_seconds": (("task",), "Time left, at the 2-minute rate. Absent while nothing moves."),
    "under_way": (("task",), "1 if the task has begun and is not finished."),
    "last_progress_timestamp_seconds": (("task",), "When a row was last done, in Unix time."),
    "wal_bytes": (
        ("task",),
        "The server's WAL during the task, with the application's own.",
    ),
    "workers": ((), "Live workers on all hosts."),
    "throttled": (
        ("reason",),
        "1 while `paused`, `replica_lag`, `archiver`, `replication_slot`, `publication`, "
        "`rate_limit` or `wal_limit` applies.",
    ),
    "rate_limit_rows_per_second": ((), "The rate limit. Absent if there is none."),
    "wal_limit_bytes_per_second": ((), "`max_wal_per_second`. Absent if there is none."),
    "blocked": ((), "1 while another session keeps a command or a worker waiting."),
    "replica_lag_seconds": (("replica",), "How far a replica's replay is behind."),
    "unmeasured": (("limit",), "1 if the server does not show what this limit is about."),
    "soak_seconds_left": ((), "In phase 4, what is left of the soak."),
    "gate_open": (("gate",), "1 if the gate is open."),
}
Reading = tuple[str, tuple[str, ...], float | None]


def _readings(seen: Snapshot | None) -> Iterator[Reading]:
    yield "database_up", (), seen is not None
    if seen is None:
        return
    yield "phase", (), seen.state.phase
    for each in (seen.progress, seen.verify):
        if each is None or each.job is None:
            continue
        for table in each.tables:
            yield "rows_done", (each.job, table.table), table.rows_done
            yield "rows_total", (each.job, table.table), table.rows_total
            yield "rows_rejected", (each.job, table.table), table.rows_rejected
        yield "rows_per_second", (each.job,), each.rows_per_second
        yield "eta_seconds", (each.job,), each.eta_seconds
        yield "wal_bytes", (each.job,), each.wal_bytes
        yield "under_way", (each.job,), each.is_under_way
        if each.last_progress_at:
            yield "last_progress_timestamp_seconds", (each.job,), each.last_progress_at.timestamp()
    now = seen.current
    yield "workers", (), len(now.workers)
    yield "throttled", ("paused",), now.paused
    yield "throttled", ("replica_lag",), Reason.REPLICA.explains(now.hold)
    yield "throttled", ("archiver",), Reason.ARCHIVER.explains(now.hold)
    yield "throttled", ("replication_slot",), Reason.SLOT.explains(now.hold)
    yield "throttled", ("publication",), Reason.PUBLICATION.explains(now.hold)
    yield "throttled", ("wal_limit",), now.wal_limit is not None
    yield "wal_limit_bytes_per_second", (), now.wal_limit
    yield "throttled", ("rate_limit",), now.rate_limit is not None
    yield "rate_limit_rows_per_second", (), now.rate_limit
    yield "blocked", (), seen.blocked is not None
    for replica, seconds in seen.replica_lags.items():
        yield "replica_lag_seconds", (replica,), seconds
    for unmeasured in seen.unmeasured:
        yield "unmeasured", (unmeasured.limit,), 1
    yield "soak_seconds_left", (), seen.soak_seconds_left
    for gate in seen.gates or ():
        yield "gate_open", (gate.name,), gate.is_open


class _Collector(Collector):
    def __init__(self, migration: str, look: Callable[[], Snapshot | None]) -> None:
        self._migration = migration
        self._look = look

    def collect(self) -> list[GaugeMetricFamily]:
        families = {
            name: GaugeMetricFamily(PREFIX + name, meaning, labels=["migration", *labels])
            for name, (labels, meaning) in GAUGES.items()
        }
        for name, labels, value in _readings(self._look()):
            if value is not None:
                families[name].add_metric([self._migration, *labels], float(value))
        return [family for family in families.values() if family.samples]


@contextmanager
def serving(
    host: str, port: int, migration: str, look: Callable[[], Snapshot | None]
) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(_Collector(migration, look))
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        why = error.strerror if isinstance(error, OSError) else "that is no host name"
        raise AegisMigrateError(
            f"Can't serve metrics on {host}, port {port}: {why}.",
            "Nothing was started. Choose another --metrics-port or --metrics-host.",
        ) from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
