"""Who keeps a connection of ours waiting. Any role may ask."""

from aegis_migrate.database.connection import APPLICATION_NAME, Database
from aegis_migrate.locking.blockers import SESSION_FACTS, Blocker


def lock_wait(db: Database) -> str | None:
    found = db.rows(
        f"""WITH waiting AS MATERIALIZED (
            SELECT l.pid, l.relation FROM pg_locks l JOIN pg_stat_activity ours USING (pid)
            WHERE NOT l.granted AND ours.application_name = $1
              AND ours.datname = current_database())
        SELECT coalesce(w.relation::regclass::text, 'a row'), a.pid, {SESSION_FACTS}
        FROM waiting w JOIN pg_stat_activity a ON a.pid = ANY (pg_blocking_pids(w.pid))
        WHERE a.application_name <> $1 ORDER BY a.xact_start LIMIT 1""",
        APPLICATION_NAME,
    )
    return f"a lock on {found[0][0]}, held by {Blocker(*found[0][1:])}" if found else None
