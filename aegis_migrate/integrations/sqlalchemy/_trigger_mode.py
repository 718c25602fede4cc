"""The SQL of trigger mode, in which the server seals and opens.

In a query the column stands for its plaintext, which the reader gives. A Python value is sealed
only as it is assigned to the column.
"""

import weakref
from operator import eq
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from aegis_migrate.database.quoting import ident
from aegis_migrate.errors import UsageError
from aegis_migrate.integrations import _matchers, _schema
from aegis_migrate.integrations.sqlalchemy._alembic import runner
from aegis_migrate.integrations.sqlalchemy._following import executing
from aegis_migrate.integrations.sqlalchemy._reading import ReadingCompiler
from aegis_migrate.integrations.sqlalchemy._type import (
    AegisType,
    Encrypt,
    Lookup,
    Matches,
    is_binary,
)
from aegis_migrate.schema import names

_extension_schemas = weakref.WeakKeyDictionary[sa.Dialect, str]()  # an engine has its own dialect
_readers = weakref.WeakKeyDictionary[sa.Dialect, dict[tuple[str, str], bool | None]]()


@compiles(Encrypt)
def _seal(call: Encrypt, compiler: SQLCompiler, **options: Any) -> str:
    schema, (value, key) = _require_extension(compiler), call.clauses
    name = f"{compiler.preparer.quote_schema(schema)}.{call.name}" if schema else call.name
    if _seals_bytes(call.kind, compiler):
        name += "_bytea"
    else:
        value = sa.cast(value, sa.Text)
    return f"{name}({compiler.process(value, **options)}, {compiler.process(key, **options)})"


def _seals_bytes(kind: AegisType, compiler: SQLCompiler) -> bool:
    """Where the reader gives text, bytes are sealed as their text, which its cast undoes."""
    if not is_binary(kind.plain, compiler.dialect):
        return False
    if kind.column is None or _asking(compiler) is None:
        return True
    gives_bytes = _reader_gives_bytes(kind.column, kind.column.table, compiler)
    if gives_bytes is None:
        raise UsageError(
            f"The database has no reader for {kind.column}.",
            "Run `aegis-migrate run`, or prepare_schema on a fresh database. If the playbook "
            "names the reader, give AegisType that as `reader=`.",
        )
    return gives_bytes


def _reader_name(column: Any) -> str:
    return column.type.reader or names.reader(column.name.removesuffix(names.NEW_COLUMN_SUFFIX))


def _reader_gives_bytes(column: Any, table: sa.Table, compiler: SQLCompiler) -> bool | None:
    """Each engine looks it up once."""
    execution, known = executing.get(), _readers.setdefault(compiler.dialect, {})
    translated = (execution and execution.options.get("schema_translate_map")) or {}
    name = ident(*filter(None, (translated.get(table.schema, table.schema), table.name)))
    place = (name, _reader_name(column))
    if known.get(place) is None and (run := _asking(compiler)):
        known[place] = _schema.reader_gives_bytes(run, *place)
    return known.get(place)


def _require_extension(compiler: SQLCompiler) -> str | None:
    """Gives its schema, which may be off the search_path. Each engine looks that up once."""
    if compiler.dialect not in _extension_schemas and (run := _asking(compiler)):
        if not (schema := _schema.extension_schema(run)):
            raise UsageError(
                "AegisType is in trigger mode on this engine, and the database has no pg_aegis.",
                "In application mode, call use_playbook on the engine. In trigger mode, run "
                "`aegis-migrate run`, or prepare_schema on a fresh database.",
            )
        _extension_schemas[compiler.dialect] = schema
    return _extension_schemas.get(compiler.dialect)


def _asking(compiler: SQLCompiler) -> _schema.Run | None:
    """None for a statement that is compiled with no connection."""
    execution = executing.get()
    connection = execution.connection() if execution else None
    if connection and connection.dialect is compiler.dialect and not connection.closed:
        return runner(connection)
    return None


@compiles(Matches)
def _call_matcher(call: Matches, compiler: SQLCompiler, **options: Any) -> str:
    column, value = call.clauses
    return _matcher_sql(column, value, compiler, options) or "true"


@compiles(Lookup)
def _look_up(call: Lookup, compiler: SQLCompiler, **options: Any) -> str:
    column, value = call.clauses
    if isinstance(compiler, ReadingCompiler):
        return compiler.search_sql(column, value, as_listed=True, **options)
    if _asking(compiler) is None:  # the statement is only being printed
        return f"{call.name}{compiler.process(call.clause_expr, **options)}"
    if sql := _matcher_sql(column, value, compiler, options):
        return sql
    raise UsageError(
        f"lookup() finds no matcher for {column}.",
        "It needs a `lookup` in the playbook, and a table's own column of text or integers, "
        "with no schema_translate_map. Otherwise, compare with ==.",
    )


@compiles(sa.BinaryExpression, "postgresql")
def _add_matcher(binary: sa.BinaryExpression[Any], compiler: SQLCompiler, **options: Any) -> str:
    """A caseless lookup finds more than == asks for, so the comparison stays."""
    sql = compiler.visit_binary(binary, **options)  # type: ignore[no-untyped-call]
    column = binary.left
    if binary.operator is not eq or not isinstance(binary.right, sa.BindParameter):
        return str(sql)
    if isinstance(column, sa.TypeCoerce):
        column = column.clause
    call = _matcher_sql(column, binary.right, compiler, options)
    return f"({sql} AND {call})" if call else str(sql)


def _matcher_sql(column: Any, value: Any, compiler: SQLCompiler, options: Any) -> str | None:
    kind = column.type
    if not isinstance(column, sa.Column) or not isinstance(kind, AegisType):
        return None
    # Only these have one text for each value, and so one tag.
    if not isinstance(kind.plain, sa.String | sa.Integer) or not options.get("include_table", True):
        return None
    table, run = _table_of(column, compiler), _asking(compiler)
    if table is None or run is None:
        return None
    quote, schema = compiler.preparer.quote, compiler.preparer.schema_for_object(table)
    # With a schema_translate_map, one compiled statement serves tables that we can't name here.
    if schema != table.schema:
        return None
    legacy = column.name.removesuffix(names.NEW_COLUMN_SUFFIX)
    if legacy == column.name:
        legacy = (kind.reader or "").removesuffix(names.reader(""))
    name = ident(*filter(None, (schema, table.name)))
    if not (matcher := _matchers.find(run, name, legacy, kind.key)):
        return None
    row = compiler.visit_column(column, **options).removesuffix(quote(column.name))
    text = f"CAST(CAST({compiler.process(value, **options)} AS text) AS {matcher.argument_type})"
    return f"{'.'.join(map(quote, matcher.path))}({row}*, {text})"


def _table_of(column: sa.Column[Any], compiler: SQLCompiler) -> sa.Table | None:
    """The table whose reader gives this column.

    None in application mode, in a subquery, which has read it already, and in `excluded`.
    """
    source: Any = None if isinstance(compiler, ReadingCompiler) else column.table
    while isinstance(source, sa.Alias | sa.TableSample) and source.name != "excluded":
        source = source.element
    return source if isinstance(source, sa.Table) else None


@compiles(sa.Column, "postgresql")
def _read_through_reader(column: sa.Column[Any], compiler: SQLCompiler, **options: Any) -> str:
    """A type's own hook sees only the outermost SELECT, where the table may be out of reach."""
    sql, kind = compiler.visit_column(column, **options), column.type
    if not isinstance(kind, AegisType) or not options.get("include_table", True):
        return sql
    if (source := _table_of(column, compiler)) is None:
        return sql
    _require_extension(compiler)
    quote, reader = compiler.preparer.quote, _reader_name(column)
    row = sql.removesuffix(quote(column.name))
    sql = row + quote(reader)
    if schema := compiler.preparer.schema_for_object(source):
        # row.reader is found only on the search_path.
        sql = f"{compiler.preparer.quote_schema(schema)}.{quote(reader)}({row}*)"
    if not is_binary(kind.plain, compiler.dialect) and _reader_gives_bytes(
        column, source, compiler
    ):
        sql = f"pg_catalog.convert_from({sql}, 'UTF8')"
    if not isinstance(kind.plain, sa.String):
        sql = f"CAST({sql} AS {kind.plain.compile(compiler.dialect)})"
    # In a CTE, RETURNING gives a column no label, and the query around it asks by name.
    is_bare = options.get("within_columns_clause") and not options.get("within_label_clause")
    if is_bare and compiler.stack and compiler.stack[-1]["selectable"].is_dml:
        sql += f" AS {quote(column.name)}"
    return sql
