"""What the database says of a column in trigger mode. Each engine asks once."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.sql.compiler import SQLCompiler

from aegis_migrate.database.quoting import ident, literal
from aegis_migrate.errors import UsageError
from aegis_migrate.integrations import _matchers, _schema
from aegis_migrate.integrations.sqlalchemy._following import asking, table_name
from aegis_migrate.schema import names

T = TypeVar("T")
_UNIQUE = """SELECT ARRAY(SELECT attname::text FROM pg_catalog.pg_attribute
        WHERE attrelid = indrelid AND attnum = ANY (indkey))
    FROM pg_catalog.pg_index WHERE indrelid = pg_catalog.to_regclass({table})
    AND indisunique AND indisvalid AND indpred IS NULL
    AND pg_catalog.pg_get_expr(indexprs, indrelid)
        = 'substr(' || pg_catalog.quote_ident({column}) || ', 6, 16)' ORDER BY indnkeyatts"""
_IS_LOOSE = """SELECT NOT collisdeterministic FROM pg_catalog.pg_collation
    WHERE oid = pg_catalog.to_regcollation({})"""
_HAS_COLLATION = """SELECT typcollation NOT IN (0, pg_catalog.to_regcollation('"default"'))
    FROM pg_catalog.pg_proc JOIN pg_catalog.pg_type t ON t.oid = prorettype
    JOIN pg_catalog.pg_class c ON reltype = proargtypes[0]
    WHERE c.oid = pg_catalog.to_regclass({table}) AND proname = {reader} AND pronargs = 1"""
_known = weakref.WeakKeyDictionary[sa.Dialect, dict[object, Any]]()  # an engine has its own dialect


def _once(
    compiler: SQLCompiler, question: object, ask: Callable[[_schema.Run], T | None]
) -> T | None:
    """None without a connection. What is missing is asked for again, since it may come."""
    known = _known.setdefault(compiler.dialect, {})
    if known.get(question) is None and (run := asking(compiler)):
        known[question] = ask(run)
    return known.get(question)


def _value(compiler: SQLCompiler, query: str) -> Any:
    return _once(compiler, query, lambda run: (run(query) or [None])[0])


def function(compiler: SQLCompiler, name: str) -> str:
    """One of pg_aegis's, with its schema, which may be off the search_path."""
    if schema := _once(compiler, "extension", _schema.extension_schema):
        return f"{compiler.preparer.quote_schema(schema)}.{name}"
    if asking(compiler):
        raise UsageError(
            "AegisType is in trigger mode on this engine, and the database has no pg_aegis.",
            "In application mode, call use_playbook on the engine. In trigger mode, run "
            "`aegis-migrate run`, or prepare_schema on a fresh database.",
        )
    return name


def has_type(compiler: SQLCompiler, name: str) -> bool:
    return bool(_value(compiler, f"SELECT pg_catalog.to_regtype({literal(name)})::oid"))


def share_tag(compiler: SQLCompiler, key: str, *texts: str) -> bool:
    home = ident(_once(compiler, "extension", _schema.extension_schema) or "")
    tags = (f"{home}.aegis_lookup({literal(each)}, {literal(key)})" for each in texts)
    return bool(_value(compiler, f"SELECT {' = '.join(tags)}"))


def is_loose(compiler: SQLCompiler, collation: str) -> bool:
    """True if the collation takes different texts for equal."""
    return bool(_value(compiler, _IS_LOOSE.format(literal(collation))))


@dataclass(frozen=True)
class Stored:
    """A table's own column."""

    column: Any
    compiler: SQLCompiler

    @property
    def reader_name(self) -> str:
        return self.column.type.reader or names.reader(self._legacy_name)

    @property
    def reader(self) -> _matchers.Reader | None:
        place = (table_name(self.column.table), self.reader_name)
        return _once(self.compiler, place, lambda run: _matchers.find_reader(run, *place))

    @property
    def has_collation(self) -> bool:
        """True if its reader has another than the database's."""
        table, reader = literal(table_name(self.column.table)), literal(self.reader_name)
        return bool(_value(self.compiler, _HAS_COLLATION.format(table=table, reader=reader)))

    @property
    def matcher(self) -> _matchers.Matcher | None:
        place = (table_name(self.column.table), self._legacy_name, self.column.type.key)

        def ask(run: _schema.Run) -> list[_matchers.Matcher | None]:
            return [_matchers.find(run, *place)]  # so that a column with none is known too

        return (_once(self.compiler, place, ask) or [None])[0] if self.reader else None

    @property
    def unique(self) -> list[str] | None:
        """The other columns of the unique index on its tag."""
        table, name = literal(table_name(self.column.table)), literal(self.column.name)
        found: list[str] | None = _value(self.compiler, _UNIQUE.format(table=table, column=name))
        return found

    @property
    def _legacy_name(self) -> str:
        name: str = self.column.name
        if name.endswith(names.NEW_COLUMN_SUFFIX):
            return name.removesuffix(names.NEW_COLUMN_SUFFIX)
        return (self.column.type.reader or name).removesuffix(names.reader(""))
