"""Test servers and their databases. Every server that the fixtures use is started here."""

import os
import secrets
from contextlib import contextmanager, suppress

import psycopg
import pytest
from psycopg import sql

from aegis_migrate.sandbox.install import DEFAULT_VERSION, SUPERUSER
from aegis_migrate.sandbox.server import Server

if IMAGE := os.environ.get("AEGIS_TEST_IMAGE"):
    from support import containers

    VERSION = containers.major_version(IMAGE)
else:
    VERSION = int(os.environ.get("AEGIS_TEST_PG") or DEFAULT_VERSION)

SETTINGS = {
    "wal_level": "logical",
    "shared_preload_libraries": "pg_stat_statements",
    "pg_stat_statements.max": 10_000,
    "fsync": "off",
    "full_page_writes": "off",
    "jit": "off",
    "wal_retrieve_retry_interval": "100ms",
}

TEMPLATE = "with_pgcrypto"
_EXTENSIONS = "CREATE EXTENSION pgcrypto; CREATE EXTENSION pg_stat_statements"
_UNTRACKED = {"options": "-c pg_stat_statements.track=none"}


@contextmanager
def running_server(version=None, settings=None, extension=True, environment=None):
    """A server with a root key of its own, and a template database for `Database`."""
    version = version or VERSION
    settings = SETTINGS | (settings or {})
    if version >= 16:  # Hashing the password is otherwise half of what a connection costs.
        settings = {"scram_iterations": 1} | settings
    with _server(version, settings, extension=extension, environment=environment) as it:
        it.install_root_keys([secrets.token_bytes(32)])
        if "scram_iterations" in settings:
            _execute(it.dsn(), f"ALTER ROLE {SUPERUSER} PASSWORD '{it.password}'")
        create_template(it)
        yield it


def create_template(server):
    _execute(server.dsn(), f"CREATE DATABASE {TEMPLATE} STRATEGY FILE_COPY")
    _execute(server.dsn(TEMPLATE), _EXTENSIONS)
    _execute(server.dsn(), "CREATE EXTENSION pg_stat_statements")


def _server(version, settings, **options):
    if not IMAGE:
        return Server(version, settings, **options)
    if version != VERSION:
        pytest.skip(f"{IMAGE} is not PostgreSQL {version}")
    return containers.ContainerServer(IMAGE, version, settings, **options)


def need_embedded(reason):
    """Skip a test that a container can't serve, where touching the server would not tell."""
    if IMAGE:
        pytest.skip(f"a container does not let a test {reason}")


def _execute(dsn, statement):
    with psycopg.connect(dsn, autocommit=True, **_UNTRACKED) as conn:
        conn.execute(statement)


class Database:
    """A new database with pgcrypto and pg_stat_statements. All its connections autocommit.

    `conn` is a superuser's. Such connections set a test up and look at the result, and are not
    the application, so pg_stat_statements leaves them out until `track_statements` is called.
    """

    def __init__(self, server, encoding="UTF8"):
        self.server = server
        self.name = f"test_{secrets.token_hex(4)}"
        self._connections = []
        self._superusers_options = _UNTRACKED
        template = TEMPLATE if encoding == "UTF8" else "template0"
        options = f"TEMPLATE {template} ENCODING '{encoding}' STRATEGY FILE_COPY"
        _execute(server.dsn(), f"CREATE DATABASE {self.name} {options}")
        self.dsn = self.dsn_as(SUPERUSER)
        self.conn = self.connect()
        if template != TEMPLATE:
            self.conn.execute(_EXTENSIONS)

    def dsn_as(self, user):
        return self.server.dsn(self.name, user)

    @property
    def options_of_observer(self):
        """Start-up options that hide a session on `dsn` from pg_stat_statements, where it may."""
        return _UNTRACKED["options"] if self.dsn == self.dsn_as(SUPERUSER) else ""

    def connect(self, user=None, **options):
        """Another connection, which is closed when the test ends."""
        options = {"autocommit": True, "prepare_threshold": None} | options
        if user is None:
            options = self._superusers_options | options
        conn = psycopg.connect(self.dsn_as(user or SUPERUSER), **options)
        self._connections.append(conn)
        return conn

    def one(self, query, params=None):
        """The first value of the first row, or None if there is no row."""
        row = self.conn.execute(query, params).fetchone()
        return row[0] if row else None

    def create_role(self, prefix="role"):
        """A role that can log in and has no privileges. Roles are shared, so its name is unique."""
        name = f"{prefix}_{secrets.token_hex(4)}"
        self.conn.execute(
            sql.SQL("CREATE ROLE {} LOGIN PASSWORD {}").format(
                sql.Identifier(name), self.server.password
            )
        )
        return name

    def track_statements(self):
        """From here on, `conn` and each new connection count as the application."""
        self._superusers_options = {}
        self.conn.execute("SET pg_stat_statements.track = top")

    def drop(self):
        for conn in self._connections:
            conn.close()
        # The statistics are the whole server's, and would fill up and evict other tests'.
        forget = f"""SELECT pg_stat_statements_reset(0, oid, 0) FROM pg_database
            WHERE datname = '{self.name}'"""
        with suppress(psycopg.OperationalError):  # also raised if the library is not preloaded
            _execute(self.server.dsn(), forget)
        # The test may have stopped the server, or left a replication slot in the database.
        with suppress(psycopg.OperationalError):
            _execute(self.server.dsn(), f"DROP DATABASE IF EXISTS {self.name} WITH (FORCE)")
