"""The SQL of trigger mode, in which the server seals and opens.

In a query the column stands for its plaintext, which the reader gives. A value is sealed only as
it is assigned to the column.
"""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.types import TypeEngine

from aegis_migrate.errors import UsageError
from aegis_migrate.integrations._matchers import Reader
from aegis_migrate.integrations.sqlalchemy import _catalog
from aegis_migrate.integrations.sqlalchemy._catalog import Stored
from aegis_migrate.integrations.sqlalchemy._following import asking
from aegis_migrate.integrations.sqlalchemy._reading import ReadingCompiler, stored_column
from aegis_migrate.integrations.sqlalchemy._type import (
    AegisType,
    Plaintext,
    is_binary,
    is_citext,
    is_sealed,
    underlying,
)

ENCRYPT = "aegis_encrypt"
_TEXT = Reader("text", "S")


def reader_of(column: Any, compiler: SQLCompiler) -> Reader:
    return Stored(column, compiler).reader or _TEXT


def holds_text(reader: Reader) -> bool:
    """If so, the model's type says what the text means. Otherwise the column has its own."""
    return reader.category == "S" or reader.type == "bytea"


def type_sql(plain: TypeEngine[Any], compiler: SQLCompiler) -> tuple[str, str]:
    """A type's name and its collation."""
    cast = compiler.process(sa.cast(sa.null(), plain))
    name, _, collation = cast.removeprefix("CAST(NULL AS ").partition(" COLLATE ")
    if name.count(")") > name.count("("):
        return name.removesuffix(")"), collation
    return name, collation.removesuffix(")")


def is_read_as_text(plain: TypeEngine[Any], compiler: SQLCompiler) -> bool:
    """Text needs no cast, and a cast would take its collation away."""
    stored = underlying(plain, compiler.dialect)
    if isinstance(stored, sa.Enum) and stored.native_enum:
        return not _catalog.has_type(compiler, plain.compile(compiler.dialect))
    return isinstance(stored, sa.String) and not is_citext(stored)


def on_row(name: str, column: Any, compiler: SQLCompiler) -> str:
    """The name of a function beside the table. With a schema for each tenant, it is that one's."""
    schema = compiler.preparer.schema_for_object(column.table)
    prefix = f"{compiler.preparer.quote_schema(schema)}." if schema else ""
    return prefix + compiler.preparer.quote(name)


def row_sql(column: Any, compiler: SQLCompiler, **options: Any) -> str:
    """The row that a column is in, with the dot after it."""
    return compiler.visit_column(column, **options).removesuffix(
        compiler.preparer.quote(column.name)
    )


def reader_sql(column: Any, row: str, compiler: SQLCompiler) -> str:
    _catalog.function(compiler, ENCRYPT)  # it raises if there is no extension
    name = on_row(Stored(column, compiler).reader_name, column, compiler)
    # row.reader is found only on the search_path.
    return f"{name}({row}*)" if compiler.preparer.schema_for_object(column.table) else row + name


def _read_sql(column: Any, row: str, compiler: SQLCompiler) -> str:
    plain, reader = column.type.plain, reader_of(column, compiler)
    sql = reader_sql(column, row, compiler)
    if reader.type == "bytea" and not is_binary(plain, compiler.dialect):
        sql = f"pg_catalog.convert_from({sql}, 'UTF8')"
    if holds_text(reader):
        kind, collation = type_sql(plain, compiler)
        sql = sql if is_read_as_text(plain, compiler) else f"CAST({sql} AS {kind})"
        if collation and not Stored(column, compiler).has_collation:
            sql = f"({sql} COLLATE {collation})"
    is_subscripted = isinstance(underlying(plain, compiler.dialect), sa.types.Indexable)
    return f"({sql})" if is_subscripted or not holds_text(reader) else sql


@compiles(sa.ColumnClause, "postgresql")
@compiles(sa.Column, "postgresql")
def _read_through_reader(column: Any, compiler: SQLCompiler, **options: Any) -> str:
    """A type's own hook sees only the outermost SELECT, where the table may be out of reach."""
    if not is_sealed(column) or isinstance(compiler, ReadingCompiler):
        return compiler.visit_column(column, **options)
    stored = stored_column(column)  # None in a subquery, which has read it already
    is_as_stored = options.get("keeps_excluded") and stored is not None and is_excluded(column)
    if stored is None or is_as_stored or not options.get("include_table", True):
        return compiler.visit_column(column, **options)
    sql = _read_sql(stored, row_sql(column, compiler, **options), compiler)
    vars(compiler).setdefault("aegis_reads", set()).add(sql)
    # In a CTE, RETURNING gives a column no label, and the query around it asks by name.
    is_bare = options.get("within_columns_clause") and not options.get("within_label_clause")
    if is_bare and compiler.stack and compiler.stack[-1]["selectable"].is_dml:
        sql += f" AS {compiler.preparer.quote(column.name)}"
    return sql


def is_excluded(column: Any) -> bool:
    return isinstance(column.table, sa.Alias) and column.table.name == "excluded"


@compiles(Plaintext)
def _send_parameter(parameter: Plaintext, compiler: SQLCompiler, **options: Any) -> str:
    sql = compiler.process(next(iter(parameter.clauses)), **options)
    vars(compiler).setdefault("aegis_parameters", set()).add(sql)
    # Only an assignment can want a parameter of our type in a whole statement of text().
    is_in_text = not compiler.stack and isinstance(compiler.statement, sa.TextClause)
    return sealed_sql(sql, parameter.kind, parameter.kind.column, compiler) if is_in_text else sql


def sealed_sql(value: str, kind: AegisType, column: Any, compiler: SQLCompiler) -> str:
    """Seals the SQL of what is assigned to a column, unless that seals itself."""
    if value in ("NULL", "DEFAULT") or ENCRYPT in value:
        return value
    encrypt, key = _catalog.function(compiler, ENCRYPT), f"CAST({_string(kind.key)} AS TEXT)"
    reader = _TEXT if column is None else reader_of(column, compiler)
    if is_binary(kind.plain, compiler.dialect):
        _require_plain_bytes(value, column, compiler)
        # Where the reader gives text, bytes are sealed as their text, which its cast undoes.
        if reader.type == "bytea" or column is None or not asking(compiler):
            return f"{encrypt}_bytea({value}, {key})"
    # A type that is named with its schema may be one tenant's own.
    if holds_text(reader) or "." in reader.type:
        if is_read_as_text(kind.plain, compiler):
            return f"{encrypt}('' || ({value}), {key})"  # it fails on bytes, as a cast would not
        value = f"CAST({value} AS {type_sql(kind.plain, compiler)[0]})"
    else:
        value = f"CAST({value} AS {escaped(reader.type, compiler)})"
    if holds_text(reader):
        return f"{encrypt}(CAST({value} AS TEXT), {key})"
    return f"{encrypt}({_catalog.function(compiler, 'aegis_text')}({value}), {key})"


def _require_plain_bytes(value: str, column: Any, compiler: SQLCompiler) -> None:
    if column is not None and asking(compiler) and not Stored(column, compiler).reader:
        raise UsageError(
            f"The database has no reader for {column}.",
            "Run `aegis-migrate run`, or prepare_schema on a fresh database. If the playbook "
            "names the reader, give AegisType that as `reader=`.",
        )
    is_parameter = value in vars(compiler).get("aegis_parameters", ())
    if not (is_parameter or any(it in value for it in vars(compiler).get("aegis_reads", ()))):
        is_hex = column is not None and reader_of(column, compiler).type != "bytea"
        call = "aegis_encrypt(cast(it, Text), key)" if is_hex else "aegis_encrypt_bytea(it, key)"
        raise UsageError(
            f"{column} holds bytes, so nothing tells whether an SQL expression is sealed already.",
            f"Seal it with func.{call}.",
        )


def escaped(sql: str, compiler: SQLCompiler) -> str:
    return str(compiler.escape_literal_column(sql))  # type: ignore[no-untyped-call]


def _string(text: str) -> str:
    """A literal with no character that a driver could take for a placeholder.

    A bound parameter would be repeated for each row of a batch.
    """
    if text.replace("_", "").replace(".", "").replace("-", "").isalnum():
        return f"'{text}'"
    return "E'" + "".join(f"\\U{ord(character):08x}" for character in text) + "'"
