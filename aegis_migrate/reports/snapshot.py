"""Everything that an operator is shown, as of one moment."""

from dataclasses import asdict, dataclass, field
from datetime import datetime

from aegis_migrate.checks.finding import Finding
from aegis_migrate.engine.throttle import Unmeasured
from aegis_migrate.migration.overrides import Gate
from aegis_migrate.reports.index_progress import IndexBuild
from aegis_migrate.reports.progress import Progress
from aegis_migrate.schema.bypass import Opening
from aegis_migrate.schema.state import State


@dataclass(frozen=True)
class Snapshot:
    at: datetime
    state: State
    progress: Progress  # of the job that converts rows
    verify: Progress | None  # kept apart, so that a verify does not reset rows_done
    replica_lags: dict[str, float]
    blocked: str | None
    soak_seconds_left: float | None
    gates: list[Gate] | None  # None if they could not be read
    next_command: str | None
    missing_tables: dict[str, Finding] = field(default_factory=dict)  # by their last known names
    changes: list[str] = field(default_factory=list)  # that `apply` would make
    index_builds: list[IndexBuild] = field(default_factory=list)
    unmeasured: list[Unmeasured] = field(default_factory=list)
    bypass: list[Opening] | None = field(default_factory=list)  # None if a lock was in the way

    @property
    def current(self) -> Progress:
        """The verify if one is running, and otherwise the job that converts rows."""
        return self.verify or self.progress

    @property
    def replica_lag(self) -> float | None:
        return max(self.replica_lags.values(), default=None)

    def report(self) -> dict[str, object]:
        """What `status --json` promises. docs/cli.md describes each field."""
        now = self.current
        gates = [{"name": g.name, "open": g.is_open, "detail": g.detail} for g in self.gates or ()]
        opened = [
            {"table": str(o.table), "kind": o.kind, "name": o.name} for o in self.bypass or ()
        ]
        is_rehearsed = self.state.renamed and not self.state.new_is_master
        return {
            "time": self.at.isoformat(timespec="milliseconds"),
            "name": self.state.name,
            "phase": self.state.phase,
            "activity": self.state.activity or ("rehearsal" if is_rehearsed else None),
            "reads": self.state.reads,
            "writes": self.state.writes,
            "new_column": "open" if self.state.is_open else "closed",
            "job": self.progress.job,
            **self.progress.figures(),
            "tables": [{"table": each.table, **each.figures()} for each in self.progress.tables],
            "verify": self.verify.figures() if self.verify else None,
            "index_builds": [asdict(each) for each in self.index_builds],
            "workers": [
                {"host": each.host, "pid": each.pid, "doing": each.doing} for each in now.workers
            ],
            "last_progress_at": now.last_progress_at and now.last_progress_at.isoformat(),
            "paused": now.paused,
            "rate_limit": now.rate_limit,
            "wal_bytes": self.progress.wal_bytes,
            "wal_limit": now.wal_limit,
            "hold": now.hold,
            "blocked": self.blocked,
            "replica_lag_seconds": _tenths(self.replica_lag),
            "unmeasured": [{"limit": each.limit, "detail": str(each)} for each in self.unmeasured],
            "bypass": None if self.bypass is None else opened,
            "soak_seconds_left": _tenths(self.soak_seconds_left),
            "gates": None if self.gates is None else gates,
            "next_command": self.next_command,
            "changes": self.changes,
            "missing_tables": [
                {"table": table, "remedy": why.remedy} for table, why in self.missing_tables.items()
            ],
        }


def _tenths(value: float | None) -> float | None:
    return None if value is None else round(value, 1)
