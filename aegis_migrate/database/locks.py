"""Our advisory locks, which all end with their transaction, and who is in our way."""

from collections.abc import Sequence
from dataclasses import dataclass

from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, literal
from aegis_migrate.playbook import durations

# The first half of each key spells "AEG" and a number. write_batch.sql takes the fence shared.
SCHEMA = "SELECT pg_catalog.pg_advisory_xact_lock(1095059201, 0)"
KEYS = "SELECT pg_catalog.pg_advisory_xact_lock(1095059202, 0)"


def migration(name: str) -> str:
    """One change of a migration's state at a time."""
    return (
        f"SELECT pg_catalog.pg_advisory_xact_lock(1095059204, pg_catalog.hashtext({literal(name)}))"
    )


def fence(migration: str) -> str:
    """Waits for the workers' writes in flight, and holds off further ones."""
    key = f"pg_catalog.hashtext({literal(migration)})"
    return f"SELECT pg_catalog.pg_advisory_xact_lock(1095059203, {key})"


@dataclass(frozen=True)
class Blocker:
    """Another session. Its query is never shown, since it may hold a passphrase."""

    pid: int | None  # None for a prepared transaction
    role: str | None
    application: str | None
    state: str | None
    seconds: float | None
    never_yields: bool = False

    @property
    def is_autovacuum(self) -> bool:
        return self.pid is not None and self.role is None

    def __str__(self) -> str:
        if self.pid is None:
            return "a prepared transaction (see pg_prepared_xacts)"
        if self.never_yields:
            return f"pid {self.pid} (an anti-wraparound vacuum, which never yields)"
        age = f"open for {durations.show(self.seconds)}" if self.seconds else None
        facts = (self.role or "autovacuum", self.application, self.state, age)
        return f"pid {self.pid} ({', '.join(fact for fact in facts if fact)})"


SESSION_FACTS = """a.usename::text, a.application_name, a.state,
    extract(epoch FROM clock_timestamp() - a.xact_start)::float8"""


def holders(db: Database, tables: Sequence[Relation]) -> list[Blocker]:
    """The sessions that hold a lock on these tables or their partitions, oldest first."""
    found = db.rows(
        f"""SELECT DISTINCT l.pid, {SESSION_FACTS},
               coalesce(a.query LIKE 'autovacuum:%to prevent wraparound%', false)
        FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)
        WHERE l.granted AND l.pid IS DISTINCT FROM pg_backend_pid()
          AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
          AND EXISTS (SELECT FROM unnest($1::text[]) name WHERE l.relation = to_regclass(name)
              OR to_regclass(name) IN (SELECT pg_partition_ancestors(l.relation)))
        ORDER BY 6 DESC, 5 DESC NULLS LAST""",
        [table.sql for table in tables],
    )
    oldest_first = {row[0]: Blocker(*row) for row in found}
    return list(oldest_first.values())
