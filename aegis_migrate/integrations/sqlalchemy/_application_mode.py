"""Switches an engine to application mode, by giving its dialect a compiler of ours."""

import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psycopg
import sqlalchemy as sa
from psycopg.conninfo import make_conninfo

from aegis_migrate.errors import AegisMigrateError, UsageError
from aegis_migrate.integrations._following import Password, find_all
from aegis_migrate.integrations._schema import PlaybookPath
from aegis_migrate.integrations.sqlalchemy._following import Following
from aegis_migrate.integrations.sqlalchemy._type import is_sealed
from aegis_migrate.integrations.sqlalchemy._values import Converter
from aegis_migrate.integrations.sqlalchemy._writing import WritingCompiler
from aegis_migrate.playbook import parse
from aegis_migrate.schema.modes import mode_of

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

# A type that we can't convert is refused as soon as both its model and its playbook are known.
_columns = weakref.WeakSet[sa.Column[Any]]()
_playbooks = weakref.WeakKeyDictionary[sa.Dialect, set[Path]]()


def use_playbook(
    engine: "sa.Engine | AsyncEngine",
    playbook: PlaybookPath,
    *,
    dsn: str | None = None,
    password: Password | None = None,
) -> None:
    """Makes AegisType follow the playbook's mode on this engine. Trigger mode needs nothing.

    The keys and flags are read through `dsn`, or else through the engine's URL. `password`
    gives a short-lived token for that connection, and is called in another thread.
    """
    path = Path(playbook).absolute()
    if mode_of(parse.load(path)).uses_extension:
        return
    engine = engine if isinstance(engine, sa.Engine) else engine.sync_engine
    dsn, dialect = dsn or _dsn_of(engine.url), engine.dialect
    for column in list(_columns):
        _require_convertible(column, dialect, path)
    _playbooks.setdefault(dialect, set()).add(path)
    if not issubclass(dialect.statement_compiler, WritingCompiler):
        following = Following(dialect.is_async)
        bases = (WritingCompiler, dialect.statement_compiler)
        dialect.statement_compiler = type("AegisCompiler", bases, {"following": following})
        sa.event.listen(engine, "before_execute", following.mark, retval=True)
        sa.event.listen(engine, "handle_error", _unwrapped, retval=True)
    compiler: Any = dialect.statement_compiler
    compiler.following.playbooks[path] = (dsn, password or (lambda: None))


@sa.event.listens_for(sa.Column, "after_parent_attach")
def _note_column(column: sa.Column[Any], table: object) -> None:
    if is_sealed(column) and isinstance(table, sa.Table):
        for dialect, paths in list(_playbooks.items()):
            for path in paths:
                _require_convertible(column, dialect, path)
        _columns.add(column)


def _require_convertible(column: Any, dialect: sa.Dialect, path: Path) -> None:
    if find_all(path, column.table.schema, column.table.name, column.name):
        Converter(column.type.plain, dialect, column)


def _dsn_of(url: sa.URL) -> str:
    given = url.translate_connect_args(username="user", database="dbname")
    given |= {name: it if isinstance(it, str) else ",".join(it) for name, it in url.query.items()}
    try:
        if "dbname" in given or "service" in given:
            return make_conninfo(**given)
    except psycopg.ProgrammingError:
        pass  # raised below, since this error could hold the password
    raise UsageError(
        "The engine's URL does not say how libpq can reach the database.",
        "Give use_playbook a connection string as `dsn=`.",
    )


def _unwrapped(context: sa.engine.ExceptionContext) -> BaseException | None:
    """SQLAlchemy would wrap what is raised while we seal, and quote the plaintext parameters."""
    error = context.original_exception
    return error if isinstance(error, AegisMigrateError | sa.exc.StatementError) else None
