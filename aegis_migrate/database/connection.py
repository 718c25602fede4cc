"""A connection that leaves no session state behind, so that a pooler may share it."""

import os
import re
import select
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any, Self

import psycopg
from psycopg import errors, pq
from psycopg.adapt import Dumper
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.string import BytesBinaryDumper

from aegis_migrate.database.quoting import literal
from aegis_migrate.database.reminder import Reminder
from aegis_migrate.errors import AegisMigrateError, UsageError

APPLICATION_NAME = "aegis-migrate"
RECONNECT_SECONDS = 300
Row = tuple[Any, ...]
# For a read of a user's table. Row security must fail the read, not filter it.
READ_SETTINGS = {"row_security": "off", "search_path": "pg_catalog, pg_temp", "jit": "off"}

# A peer that vanishes is noticed in seconds, not after the kernel's two hours.
_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
    "fallback_application_name": APPLICATION_NAME,
}
_INHERITS_SETTINGS = """SELECT current_setting('default_transaction_isolation') <> 'read committed'
    OR current_setting('statement_timeout') <> '0' OR current_setting('quote_all_identifiers')::bool
    OR current_setting('DateStyle') !~ '^ISO' OR current_setting('IntervalStyle') <> 'postgres'
    OR coalesce(current_setting('transaction_timeout', true), '0') <> '0'"""
_OUR_SETTINGS = (
    r"-c default_transaction_isolation=read\ committed -c statement_timeout=0"
    " -c DateStyle=ISO -c IntervalStyle=postgres"  # psycopg reads no other styles
    " -c quote_all_identifiers=off"  # we compare the names and definitions that the server prints
)
# The server then ends the statement of a client that was killed. One on Windows can't.
_WATCH_CLIENT = """DO 'BEGIN SET client_connection_check_interval = 100;
    EXCEPTION WHEN invalid_parameter_value THEN END'"""
# An error at connection time has no SQLSTATE. The last of these is PgBouncer's.
_NO_FREE_SLOT = re.compile("too many c(lients|onnections)|connection slots|no more connections")


class Unreachable(AegisMigrateError):
    """No connection could be made."""


class Database:
    """Connects on first use, and again after `close`. Placeholders are $1, $2.

    Threads may share one: each statement or transaction holds `in_use`.
    """

    def __init__(self, dsn: str) -> None:
        self.dsn = dsn
        self.in_use = threading.RLock()
        self._connection: psycopg.Connection[Row] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def connection(self) -> psycopg.Connection[Row]:
        if self._connection is None:
            self._connection = _connect(self.dsn)
        return self._connection

    @property
    def encoding(self) -> str:
        return self.connection.info.parameter_status("server_encoding") or "UTF8"

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def cancel(self) -> None:
        """Stops the running statement; for another thread to call."""
        if (connection := self._connection) is not None:
            with suppress(psycopg.Error):
                connection.cancel_safe(timeout=5)

    def reconnect(self) -> None:
        """Waits out a restart, a failover or a full server, and says what is in the way."""
        deadline, reminder = time.monotonic() + RECONNECT_SECONDS, Reminder()
        while True:
            self.close()
            time.sleep(0.3)
            try:
                if not self.value("SELECT current_setting('transaction_read_only')::bool"):
                    return
                problem = read_only_error()
            except Unreachable as error:
                problem = error
            except psycopg.OperationalError as error:
                problem = explain(error)
            if (left := deadline - time.monotonic()) < 0:
                raise problem
            reminder.say(f"{problem} Trying again for another {left:.0f} seconds.")

    def execute(self, query: str, *params: object) -> int:
        with self.in_use:
            return self.connection.execute(query, params or None).rowcount

    def rows(self, query: str, *params: object, binary: bool = False) -> list[Row]:
        with self.in_use:
            return self.connection.execute(query, params or None, binary=binary).fetchall()

    def column(self, query: str, *params: object) -> list[Any]:
        return [row[0] for row in self.rows(query, *params)]

    def value(self, query: str, *params: object) -> Any:
        return next(iter(self.column(query, *params)), None)

    def has_relation(self, schema: str, name: str) -> bool:
        query = """SELECT FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n
            ON n.oid = c.relnamespace WHERE n.nspname = $1 AND c.relname = $2"""
        return bool(self.value(f"SELECT EXISTS ({query})", schema, name))

    @contextmanager
    def transaction(
        self, *, undo: bool = False, isolation: str = "READ COMMITTED", **settings: str
    ) -> Iterator[None]:
        """A transaction, or a savepoint inside one, that a frozen client can't hold open.

        A savepoint's settings last until the outer transaction ends, unless it is undone.
        """
        with self.in_use:
            connection, statements = self.connection, set_local(self._unlimited | settings)
            if connection.info.transaction_status != pq.TransactionStatus.IDLE:
                with connection.transaction(force_rollback=undo):
                    self.execute(statements)
                    yield
                return
            try:
                # In one message, since the server may be far away.
                self.execute(f"BEGIN ISOLATION LEVEL {isolation}; {statements}")
                yield
            except BaseException:
                with suppress(psycopg.Error):
                    connection.rollback()
                raise
            if undo:
                connection.rollback()
            else:
                connection.commit()

    def table_read(self, **settings: str) -> AbstractContextManager[None]:
        """A transaction with the settings for reading a user's table."""
        return self.transaction(undo=False, **READ_SETTINGS, **settings)

    def read_at_once(self, query: str, before: str = "", **settings: str) -> list[Row]:
        """A read of a user's table in one round trip. The statements can have no parameters."""
        # Only a cursor gives binary rows to a message of several statements.
        message = f"""SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
            {set_local(self._unlimited | READ_SETTINGS | settings)}; {before};
            DECLARE batch BINARY NO SCROLL CURSOR FOR {query}; FETCH ALL FROM batch"""
        with self.in_use:
            cursor = self.connection.execute(message)
            while cursor.nextset():
                pass
            return cursor.fetchall()

    def execute_alone(self, statement: str, **settings: str) -> None:
        """For VACUUM and CONCURRENTLY, which are no transactions, so that SET LOCAL can't serve.

        The settings are the session's, and the session ends with the statement. We send no Sync,
        so a pooler never sees its server idle, and closes it instead of handing it on.
        """
        with self.in_use, closing(self):
            pgconn, chosen = (
                self.connection.pgconn,
                self._unlimited | {"lock_timeout": "0"} | settings,
            )
            setting = [f"SET {name} = {literal(value)}" for name, value in chosen.items()]
            # Without a Sync, only a COMMIT ends the statement's last transaction.
            statements = ["BEGIN", *setting, _WATCH_CLIENT, "COMMIT", statement, "BEGIN", "COMMIT"]
            pgconn.enter_pipeline_mode()
            for each in statements:
                pgconn.send_query_params(each.encode(), None)
            pgconn.send_flush_request()
            while pgconn.flush():
                select.select([], [pgconn.socket], [])
            for _ in statements:
                while pgconn.is_busy():
                    select.select([pgconn.socket], [], [])
                    pgconn.consume_input()
                result = pgconn.get_result()
                if result and result.status != pq.ExecStatus.COMMAND_OK:
                    raise errors.error_from_result(result)
                pgconn.get_result()  # the None that ends each statement's results

    @property
    def _unlimited(self) -> dict[str, str]:
        """Lifts a role's or a database's time limits, which stand behind a pooler."""
        has_both = self.connection.info.server_version >= 170000
        return {"statement_timeout": "0"} | ({"transaction_timeout": "0"} if has_both else {})


def set_local(settings: dict[str, str]) -> str:
    local = {
        "idle_in_transaction_session_timeout": "30s",
        "tcp_user_timeout": "30s",
        "statement_timeout": "0",
        **settings,
    }
    return "; ".join(f"SET LOCAL {name} = {literal(value)}" for name, value in local.items())


def _connect(dsn: str) -> psycopg.Connection[Row]:
    try:
        given = conninfo_to_dict(dsn)
    except psycopg.Error:
        # libpq's own message may quote the password.
        raise UsageError(
            "The connection string is not valid.",
            "Write it as postgresql://user@host/database or as 'host=... dbname=...'.",
        ) from None
    params: dict[str, Any] = {**_DEFAULTS, **given, "client_encoding": "UTF8"}
    if "PGCONNECT_TIMEOUT" in os.environ and "connect_timeout" not in given:
        del params["connect_timeout"]
    try:
        connection = _open(params)
        if connection.execute(_INHERITS_SETTINGS).fetchall()[0][0]:
            options = f"{given.get('options') or os.environ.get('PGOPTIONS', '')} {_OUR_SETTINGS}"
            if connection.info.server_version >= 170000:
                options += " -c transaction_timeout=0"
            connection.close()  # first, since it may have taken the last free slot
            connection = _reopen(params, options)
    except psycopg.OperationalError as error:
        reason = " ".join(str(error).splitlines()[0].split())
        remedy = "Check --dsn, AEGIS_MIGRATE_DSN or the PG* variables, and that the server is up."
        if _NO_FREE_SLOT.search(reason):
            remedy = "Close idle connections, or raise the connection limit that was reached."
        raise Unreachable(f"Can't connect to PostgreSQL: {reason}.", remedy) from None
    if not (connection.info.parameter_status("DateStyle") or "ISO").startswith("ISO"):
        connection.close()
        raise UsageError(
            "This connection's DateStyle is not ISO, and a start-up option did not change it.",
            "Run the command with PGDATESTYLE=ISO in its environment.",
        )
    return connection


def _reopen(params: dict[str, Any], options: str) -> psycopg.Connection[Row]:
    """Start-up options are not session state. A pooler refuses them, and then we do without."""
    try:
        return _open({**params, "options": options})
    except psycopg.OperationalError as error:
        if not _NO_FREE_SLOT.search(str(error)):
            return _open(params)
    time.sleep(0.2)  # the session that we closed frees its slot a moment later
    return _open({**params, "options": options})


def _open(params: dict[str, Any]) -> psycopg.Connection[Row]:
    connection = psycopg.connect(
        autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **params
    )
    connection.adapters.register_dumper(bytes, _HexDumper)
    connection.adapters.register_dumper(bytes, BytesBinaryDumper)  # last, so still the default
    return connection


class _HexDumper(Dumper):
    """psycopg escapes bytes in an array wrongly if standard_conforming_strings is off."""

    oid = psycopg.postgres.types["bytea"].oid

    def dump(self, obj: bytes) -> bytes:
        return b"\\x" + obj.hex().encode()


def is_named(dsn: str) -> bool:
    """False if only libpq's built-in defaults would say which server is meant."""
    variables = ("PGHOST", "PGHOSTADDR", "PGPORT", "PGDATABASE", "PGUSER", "PGSERVICE")
    return bool(dsn) or any(map(os.environ.get, variables))


def is_lost(error: BaseException) -> bool:
    """True if the connection died, or now leads to a server that is no longer the primary."""
    if isinstance(error, errors.ReadOnlySqlTransaction | errors.IdleInTransactionSessionTimeout):
        return True
    if isinstance(error, psycopg.OperationalError):
        return error.sqlstate is None or error.sqlstate.startswith(("08", "57P"))
    return isinstance(error, Unreachable)


def is_contention(error: BaseException) -> bool:
    """True if the statement lost to another transaction and may simply be tried again."""
    return isinstance(
        error,
        errors.LockNotAvailable
        | errors.DeadlockDetected
        | errors.SerializationFailure
        | errors.QueryCanceled,
    )


def read_only_error() -> AegisMigrateError:
    return AegisMigrateError(
        "This server is read-only: it is a standby, or default_transaction_read_only is on.",
        "Connect to the primary. With several hosts, add target_session_attrs=read-write.",
    )


def explain(error: psycopg.Error) -> AegisMigrateError:
    """PostgreSQL's message without its DETAIL, which can quote a whole row."""
    if isinstance(error, errors.ReadOnlySqlTransaction):
        return read_only_error()
    message = error.diag.message_primary or str(error).splitlines()[0]
    remedy = "Nothing is lost. See `aegis-migrate doctor`, then run the command again."
    if isinstance(error, errors.InsufficientPrivilege):
        remedy = "`aegis-migrate plan` lists the missing privileges, with their GRANTs."
    return AegisMigrateError(f"PostgreSQL says: {message}.", error.diag.message_hint or remedy)
