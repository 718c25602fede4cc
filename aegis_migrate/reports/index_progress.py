"""How far the server is with the indexes that a command is building."""

from dataclasses import dataclass

from aegis_migrate.database.connection import Database
from aegis_migrate.schema.state import State

# The view hides another role's figures, but its lock shows the table to anyone.
_BUILDS = """SELECT DISTINCT l.relation::regclass::text, p.phase,
        round(100.0 * CASE WHEN p.phase ~ 'loading tuples' THEN p.tuples_done::numeric
            / nullif(p.tuples_total, 0) WHEN p.phase ~ 'scanning' THEN p.blocks_done::numeric
            / nullif(p.blocks_total, 0) END)::int,
        CASE WHEN p.phase ~ 'waiting' THEN nullif(p.current_locker_pid, 0) END
    FROM pg_stat_progress_create_index p JOIN pg_locks l USING (pid)
    JOIN pg_class c ON c.oid = coalesce(pg_partition_root(l.relation), l.relation)
    JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE p.datname = current_database() AND l.mode = 'ShareUpdateExclusiveLock'
      AND (n.nspname, c.relname) IN (SELECT * FROM unnest($1::name[], $2::name[])) ORDER BY 1"""


@dataclass(frozen=True)
class IndexBuild:
    table: str  # or partition
    stage: str | None  # PostgreSQL's, if this role may see it
    percent: int | None  # of that stage
    waiting_for_pid: int | None

    def __str__(self) -> str:
        facts = (
            self.stage,
            "" if self.percent is None else f"{self.percent}%",
            f"pid {self.waiting_for_pid}" if self.waiting_for_pid else "",
        )
        return ", ".join(filter(None, (f"building on {self.table}", *facts)))


def load(db: Database, state: State) -> list[IndexBuild]:
    tables = [target.table for target in state.targets if target.lookup]
    if not tables:
        return []
    found = db.rows(_BUILDS, [each.schema for each in tables], [each.name for each in tables])
    return [IndexBuild(*row) for row in found]
