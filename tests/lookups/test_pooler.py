"""Statements that are no transactions, behind a pooler that takes no start-up option."""

import psycopg
import pytest

from aegis_migrate.database.connection import Database
from support.pgbouncer import pgbouncer
from support.project import create_player
from support.servers import VERSION

LIMITS = ["statement_timeout", "lock_timeout", *["transaction_timeout"] * (VERSION >= 17)]
AS_SET = "SELECT bool_and(source = 'database') FROM pg_settings WHERE name = ANY (%s)"


def limit_time(db, duration):
    for name in LIMITS:
        db.conn.execute(f"ALTER DATABASE {db.name} SET {name} = '{duration}'")


def assert_nothing_is_left(dsn):
    with psycopg.connect(dsn, autocommit=True, prepare_threshold=None) as conn:
        for _ in range(8):  # round robin: each server connection in turn
            assert conn.execute(AS_SET, (LIMITS,)).fetchone()[0]


def test_an_index_is_built_under_none_of_the_databases_time_limits(project):
    db = project.db
    create_player(db)
    db.conn.execute(f"""CREATE TABLE seen (setting text); GRANT INSERT ON seen TO PUBLIC;
        CREATE FUNCTION note() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
            IF current_query() ~ 'CONCURRENTLY' THEN
                INSERT INTO public.seen SELECT current_setting(unnest(ARRAY{LIMITS}));
            END IF; END $$;
        CREATE EVENT TRIGGER note ON ddl_command_end EXECUTE FUNCTION note()""")
    limit_time(db, "5min")
    with pgbouncer(db) as dsn:
        project.write({"lookup": "exact"}).env["AEGIS_MIGRATE_DSN"] = dsn
        project.to(3)
        assert db.one("SELECT array_agg(DISTINCT setting) FROM seen") == ["0"]
        assert_nothing_is_left(dsn)


def test_no_setting_outlives_a_statement_that_failed(db):
    limit_time(db, "5min")
    with pgbouncer(db, pool_size=1) as dsn, Database(dsn) as ours:
        with pytest.raises(psycopg.errors.UndefinedTable):
            ours.execute_alone("VACUUM missing")
        assert_nothing_is_left(dsn)
        with ours.transaction():
            assert ours.value(f"SHOW {LIMITS[-1] if VERSION >= 17 else LIMITS[0]}") == "0"
