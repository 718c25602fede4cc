"""The statement that is running, and what one engine follows in application mode."""

import asyncio
import itertools
import time
import weakref
from collections.abc import Callable, Coroutine, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.util import await_only

from aegis_migrate.database.quoting import ident
from aegis_migrate.errors import UsageError
from aegis_migrate.integrations._following import Follower, Listed, Password, find_all
from aegis_migrate.integrations._in_process import InProcess
from aegis_migrate.integrations._schema import Run, find_table

# SQLAlchemy caches compiled SQL by the names of its parameters too, and ignores one that the
# statement lacks. So each statement gets such a parameter, whose name changes with the flags.
MARK = "aegis-migrate flags "
_UNMARKED = (sa.TextClause, sa.schema.ExecutableDDLElement, sa.RollbackToSavepointClause)
_PATH = "SELECT pg_catalog.current_schemas(true)::text"
_BUSY_SECONDS = 0.01  # how long we seal or open before an event loop's other tasks get a turn


@dataclass(frozen=True)
class Execution:
    """The compiler is told neither of these."""

    connection: weakref.ref[sa.Connection]
    options: Mapping[str, Any]


executing = ContextVar[Execution | None]("executing", default=None)


@sa.event.listens_for(sa.Engine, "before_execute")
def _remember(connection: sa.Connection, _sql: Any, _many: Any, _one: Any, options: Any) -> None:
    executing.set(Execution(weakref.ref(connection), options))


def runner(connection: sa.Connection) -> Run:
    def run(statement: str) -> Any:
        result = connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
        return result.first() if result.returns_rows else None

    return run


def asking(compiler: Any) -> Run | None:
    """None for a statement that is compiled with no connection."""
    execution = executing.get()
    connection = execution.connection() if execution else None
    if connection and connection.dialect is compiler.dialect and not connection.closed:
        return runner(connection)
    return None


def schema_of(table: Any) -> str | None:
    """In the statement that is running. None leaves it to the search_path."""
    execution = executing.get()
    translated = (execution and execution.options.get("schema_translate_map")) or {}
    schema: str | None = translated.get(table.schema, table.schema)
    return schema


def table_name(table: Any) -> str:
    return ident(*filter(None, (schema_of(table), table.name)))


class Following:
    def __init__(self, is_async: bool) -> None:
        self.playbooks: dict[Path, tuple[str, Password]] = {}  # each with the way to its flags
        self._is_async = is_async
        self._followers: dict[Listed, Follower] = {}
        self._flags: dict[Follower, tuple[str, str]] = {}
        self._changes = itertools.count()
        self._mark = MARK
        self._yielded_at = 0.0
        self._schemas: frozenset[str | None] = frozenset()  # those that the models declare
        self._heeds_path = False

    def find(self, column: sa.ColumnClause[Any], run: Run | None) -> Listed:
        """The playbook's entry for a table's column. From now on, its flags are followed."""
        table: Any = column.table
        found = self._listing(schema_of(table), table.name, column.name)
        heeded = (self._schemas | {table.schema}, self._heeds_path or len(found) > 1)
        if heeded != (self._schemas, self._heeds_path):  # this statement's mark says too little
            self._schemas, self._heeds_path = heeded
            self._mark = f"{MARK}{next(self._changes)}"
        if len(found) > 1 and run and (chosen := find_table(run, table_name(table))):
            found = self._listing(chosen.schema, table.name, column.name)
        if not found:
            raise UsageError(
                f"{table_name(table)}.{column.name} has AegisType, and is not a new column of "
                f"{' or '.join(map(str, self.playbooks))}.",
                "Call use_playbook on this engine with the playbook that lists it.",
            )
        listed, way = found[0]
        if listed not in self._followers:
            self._off_loop(listed.follower, *way)  # the root key may come from a service
            self._followers[listed] = listed.follower(*way)
        return listed

    def _listing(
        self, schema: str | None, table: str, new: str
    ) -> list[tuple[Listed, tuple[str, Password]]]:
        ways = self.playbooks.items()
        return [(it, way) for path, way in ways for it in find_all(path, schema, table, new)]

    def column(self, listed: Listed) -> InProcess:
        follower = self._followers[listed]
        self._refresh(follower)
        self._let_others_run()
        return _Yielding(follower, listed, self._let_others_run)

    def note_flags(self, listed: Listed) -> None:
        """For the compiler, which may see newer flags than its statement's mark stands for."""
        self._note_flags(self._followers[listed])

    def mark(
        self, connection: sa.Connection, statement: Any, many: Any, one: Any, options: Any
    ) -> tuple[Any, Any, Any]:
        """The engine's `before_execute` listener."""
        if isinstance(statement, _UNMARKED):
            return statement, many, one
        for follower in list(self._flags):
            self._note_flags(follower)
        # Each tenant's table has flags and secrets of its own.
        mark, translated = self._mark, options.get("schema_translate_map") or {}
        mark += str([translated.get(each, each) for each in self._schemas])
        mark += runner(connection)(_PATH)[0] if self._heeds_path else ""
        if many:
            return statement, [{**many[0], mark: None}, *many[1:]], one
        return statement, many, {**one, mark: None}

    def _note_flags(self, follower: Follower) -> None:
        self._refresh(follower)
        flags = follower.flags()
        if self._flags.get(follower) != (flags.reads, flags.writes):
            self._mark = f"{MARK}{next(self._changes)}"
            self._flags[follower] = (flags.reads, flags.writes)

    def _refresh(self, follower: Follower) -> None:
        if self._is_async and not follower.is_fresh():
            self._off_loop(follower.flags)

    def _off_loop(self, slow: Callable[..., object], *arguments: object) -> None:
        """Has a thread make a call that could wait, so that the caller's own is then quick."""
        if self._is_async:
            _await(asyncio.to_thread(slow, *arguments))

    def _let_others_run(self) -> None:
        if self._is_async and time.monotonic() - self._yielded_at > _BUSY_SECONDS:
            _await(asyncio.sleep(0))
            self._yielded_at = time.monotonic()


class _Yielding(InProcess):
    """A search may open thousands of legacy values in one call."""

    def __init__(self, follower: Follower, listed: Listed, pause: Callable[[], None]) -> None:
        super().__init__(follower, listed.column)
        self._pause = pause

    def open(self, selected: bytes | memoryview) -> bytes:
        self._pause()
        return super().open(selected)


def _await(work: Coroutine[Any, Any, object]) -> None:
    try:
        await_only(work)
    except sa.exc.MissingGreenlet:  # a buffered Core result is read outside any `await`
        work.close()
