"""Makes one database of a plain server differ as a hosted service is documented to."""

import re
from contextlib import contextmanager

# What no remedy may ask for there.
OUT_OF_REACH = re.compile(
    r"(?<![\w-])superuser|ALTER SYSTEM|extension install|keys export|aegis_..crypt"
)
MARKS = {
    "Amazon RDS": "rds_superuser",
    "Amazon Aurora": "rds_superuser",
    "Cloud SQL": "cloudsqlsuperuser",
    "AlloyDB": "alloydbsuperuser",
    "Azure Database for PostgreSQL": "azure_pg_admin",
    "Supabase": "supabase_admin",
    "Neon": "neon_superuser",
}
_NOT_ON_AURORA = (
    "pg_last_xact_replay_timestamp",
    "pg_last_wal_replay_lsn",
    "pg_last_wal_receive_lsn",
)
_NEED_LOGICAL_WAL = ("pg_current_wal_lsn", "pg_current_wal_flush_lsn", "pg_current_wal_insert_lsn")


@contextmanager
def service(admin, name):
    """`admin` is a superuser's connection. The role belongs to the whole server."""
    admin.execute(f"CREATE ROLE {MARKS[name]}")
    try:
        _DIFFERENCES.get(name, lambda _: None)(admin)
        yield
    finally:
        admin.execute(f"DROP ROLE {MARKS[name]}")


def refuse(admin, function, sqlstate, message):
    """A built-in function is called by its oid, so it must make way for a new one."""
    query = "SELECT pg_get_function_result(%s::regproc)"
    (result,) = admin.execute(query, (function,)).fetchone()
    admin.execute(f"""ALTER FUNCTION {function} RENAME TO real_{function};
        CREATE FUNCTION pg_catalog.{function}() RETURNS {result} LANGUAGE plpgsql
        AS $$ BEGIN RAISE '{message}' USING ERRCODE = '{sqlstate}'; END $$""")


def aurora_readers(admin, **milliseconds):
    """Besides these it lists the writer, and a reader that was deleted while far behind."""
    readers = "".join(f", ('{n}', 'uuid', {lag}, now())" for n, lag in milliseconds.items())
    admin.execute(f"""CREATE OR REPLACE FUNCTION pg_catalog.aurora_replica_status()
        RETURNS TABLE (server_id text, session_id text, replica_lag_in_msec real,
                       last_update_timestamp timestamptz) LANGUAGE sql AS $$
        VALUES ('writer', 'MASTER_SESSION_ID', NULL::real, NULL::timestamptz),
               ('deleted', 'uuid', 900000, now() - interval '1 hour'){readers} $$""")


def _aurora(admin):
    database = admin.info.dbname
    admin.execute(f"ALTER DATABASE {database} SET rds.extensions = 'aurora_stat_utils, pgcrypto'")
    for name in _NOT_ON_AURORA:
        refuse(admin, name, "0A000", f"Function {name}() is currently not supported for Aurora")
    for name in _NEED_LOGICAL_WAL:
        refuse(admin, name, "55000", "wal_level must be set to logical")
    aurora_readers(admin, reader=13)


def _supabase(admin):
    admin.execute(f"""CREATE SCHEMA extensions; GRANT USAGE ON SCHEMA extensions TO PUBLIC;
        ALTER EXTENSION pgcrypto SET SCHEMA extensions;
        CREATE EXTENSION pg_stat_statements SCHEMA extensions; SET pg_stat_statements.track = top;
        ALTER DATABASE {admin.info.dbname} SET search_path = "$user", public, extensions;
        ALTER DATABASE {admin.info.dbname} SET statement_timeout = '2min'""")


_DIFFERENCES = {"Amazon Aurora": _aurora, "Supabase": _supabase}
