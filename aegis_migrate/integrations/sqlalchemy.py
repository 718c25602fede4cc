"""A column type in place of the `PGPString` recipe, and what Alembic needs to go along.

In a query the column stands for its plaintext, which the reader gives. A Python value is sealed
only as it is assigned to the column.
"""

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from operator import eq, ne
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import BYTEA
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql import operators
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import TypeEngine

from aegis_migrate.database.quoting import Relation, ident
from aegis_migrate.errors import UsageError
from aegis_migrate.integrations import _matchers, _schema
from aegis_migrate.playbook import parse
from aegis_migrate.playbook.model import Column
from aegis_migrate.schema import lookup_indexes, names
from aegis_migrate.schema.target import Target

__all__ = ["AegisType", "prepare_schema", "skip_migrated"]
_executing = ContextVar[weakref.ref[sa.Connection] | None]("executing", default=None)
_extension_schemas = weakref.WeakKeyDictionary[sa.Dialect, str]()  # an engine has its own dialect


class AegisType(sa.TypeDecorator[Any]):
    """For the new column. `plain` is the plaintext's type; `key` and `reader` the playbook's."""

    impl = BYTEA
    cache_ok = True

    def __init__(
        self,
        key: str,
        plain: TypeEngine[Any] | type[TypeEngine[Any]] = sa.Text,
        reader: str | None = None,
    ) -> None:
        super().__init__()
        self.key = key
        self.plain = plain() if isinstance(plain, type) else plain
        self.reader = reader

    def __repr__(self) -> str:
        return f"AegisType({self.key!r}, sa.{self.plain!r}, reader={self.reader!r})"

    @property
    def python_type(self) -> type[Any]:
        return self.plain.python_type

    class Comparator(sa.TypeDecorator.Comparator[Any]):
        """Operators work on the plain type, so that what is compared is not sealed."""

        def operate(self, op: Any, *other: Any, **options: Any) -> Any:
            # SQLAlchemy finds a column in its own sets by ==, which must see the column itself.
            if op in (eq, ne) and not isinstance(other[0], sa.BindParameter):
                return super().operate(op, *other, **options)
            compared = op(self._plain(), *other, **options)
            if op is operators.in_op and _are_values(other[0]):
                matches = (_Matches(self.expr, sa.literal(each)) for each in other[0])
                return sa.and_(compared, sa.or_(*matches))
            return compared

        def reverse_operate(self, op: Any, other: Any, **options: Any) -> Any:
            return op(other, self._plain(), **options)

        def _plain(self) -> sa.ColumnElement[Any]:
            kind: Any = self.type
            return sa.type_coerce(self.expr, kind.plain)

    comparator_factory = Comparator

    def coerce_compared_value(self, op: Any, value: Any) -> Any:
        return self.plain.coerce_compared_value(op, value)

    def bind_expression(self, bindvalue: Any) -> sa.ColumnElement[Any]:
        text = sa.cast(_cast(sa.type_coerce(bindvalue, self.plain), self.plain), sa.Text)
        # In the SQL's text, since a bound parameter would be repeated for each row of a batch.
        key = sa.literal_column(_string(self.key), sa.Text)
        return _Encrypt(text, sa.cast(key, sa.Text))

    def column_expression(self, column: Any) -> sa.ColumnElement[Any]:
        return sa.type_coerce(column, self.plain)


class _Encrypt(FunctionElement[Any]):
    name = "aegis_encrypt"
    inherit_cache = True


class _Matches(FunctionElement[bool]):
    """A call of the column's matcher. It is just `true` for a column with no lookup."""

    name = "aegis_matches"
    inherit_cache = True


def _are_values(given: object) -> bool:
    if not isinstance(given, list | tuple | set | frozenset):
        return False
    return bool(given) and all(type(each) in (str, int) for each in given)


@sa.event.listens_for(sa.Engine, "before_execute")
def _remember_connection(connection: sa.Connection, *_: Any) -> None:
    """The compiler is not told which connection it compiles for."""
    _executing.set(weakref.ref(connection))


@compiles(_Encrypt)
def _name_extension_schema(call: _Encrypt, compiler: SQLCompiler, **options: Any) -> str:
    """pg_aegis may be off the search_path, so each engine looks its schema up once."""
    schema = _extension_schemas.get(compiler.dialect)
    if not schema and (run := _asking(compiler)):
        schema = _extension_schemas[compiler.dialect] = _schema.extension_schema(run) or ""
    prefix = f"{compiler.preparer.quote_schema(schema)}." if schema else ""
    return f"{prefix}{call.name}{compiler.process(call.clause_expr, **options)}"


def _asking(compiler: SQLCompiler) -> _schema.Run | None:
    """None for a statement that is compiled with no connection."""
    executing = _executing.get()
    connection = executing() if executing else None
    if connection and connection.dialect is compiler.dialect and not connection.closed:
        return _runner(connection)
    return None


@compiles(_Matches)
def _call_matcher(call: _Matches, compiler: SQLCompiler, **options: Any) -> str:
    column, value = call.clauses
    return _matcher_sql(column, value, compiler, options) or "true"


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
    table, run = _table_of(column), _asking(compiler)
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
    return f"{compiler.preparer.quote_schema(matcher.schema)}.{quote(matcher.name)}({row}*, {text})"


def _table_of(column: sa.Column[Any]) -> sa.Table | None:
    """None in a subquery, which has read the column already, and in ON CONFLICT's `excluded`."""
    source: Any = column.table
    while isinstance(source, sa.Alias | sa.TableSample) and source.name != "excluded":
        source = source.element
    return source if isinstance(source, sa.Table) else None


def _string(text: str) -> str:
    """A literal with no character that a driver could take for a placeholder."""
    if text.replace("_", "").replace(".", "").replace("-", "").isalnum():
        return f"'{text}'"
    return "E'" + "".join(f"\\U{ord(character):08x}" for character in text) + "'"


def _is_text(plain: TypeEngine[Any]) -> bool:
    return isinstance(plain, sa.String)


def _cast(value: sa.ColumnElement[Any], plain: TypeEngine[Any]) -> sa.ColumnElement[Any]:
    # A cast to varchar(n) would cut the text short without a word.
    return value if _is_text(plain) else sa.cast(value, plain)


@sa.event.listens_for(sa.Column, "after_parent_attach")
def _refuse_legacy_column(column: sa.Column[Any], table: sa.Table) -> None:
    """Nothing in the database would stop AEGIS values from going into the legacy column."""
    kind = column.type
    is_named_new = str(column.name).endswith(names.NEW_COLUMN_SUFFIX)
    if isinstance(kind, AegisType) and not kind.reader and not is_named_new:
        raise UsageError(
            f"AegisType is for the new column, and {table.name}.{column.name} is not named so.",
            f'Name it, as in mapped_column("{names.new_column(column.name)}", AegisType(...)). '
            "If the playbook has another new_column, give `reader=` too.",
        )


@compiles(sa.Column, "postgresql")
def _read_through_reader(column: sa.Column[Any], compiler: SQLCompiler, **options: Any) -> str:
    """A type's own hook sees only the outermost SELECT, where the table may be out of reach."""
    sql, kind = compiler.visit_column(column, **options), column.type
    if not isinstance(kind, AegisType) or not options.get("include_table", True):
        return sql
    if (source := _table_of(column)) is None:
        return sql
    quote = compiler.preparer.quote
    reader = kind.reader or names.reader(column.name.removesuffix(names.NEW_COLUMN_SUFFIX))
    row = sql.removesuffix(quote(column.name))
    sql = row + quote(reader)
    if schema := compiler.preparer.schema_for_object(source):
        # row.reader is found only on the search_path.
        sql = f"{compiler.preparer.quote_schema(schema)}.{quote(reader)}({row}*)"
    if not _is_text(kind.plain):
        sql = f"CAST({sql} AS {kind.plain.compile(compiler.dialect)})"
    # In a CTE, RETURNING gives a column no label, and the query around it asks by name.
    is_bare = options.get("within_columns_clause") and not options.get("within_label_clause")
    if is_bare and compiler.stack and compiler.stack[-1]["selectable"].is_dml:
        sql += f" AS {quote(column.name)}"
    return sql


def _runner(connection: sa.Connection) -> _schema.Run:
    def run(statement: str) -> Any:
        result = connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
        return result.first() if result.returns_rows else None

    return run


def prepare_schema(connection: sa.Connection, playbook: _schema.PlaybookPath) -> None:
    """For an Alembic revision, or after `create_all`: gives a fresh database the final schema."""
    loaded = parse.load(Path(playbook))
    for column in loaded.columns:
        _schema.prepare(_runner(connection), loaded, column)


def skip_migrated(playbook: _schema.PlaybookPath) -> Callable[..., bool]:
    """Alembic's `include_object`, which hides from autogenerate what aegis-migrate manages."""
    columns = parse.load(Path(playbook)).columns

    def include_object(item: Any, name: str | None, kind: str, *_: Any) -> bool:
        if kind == "table":
            return item.schema not in ("aegis", "aegis_migrate")
        if kind in ("index", "unique_constraint"):
            return not any(_is_managed_index(column, item) for column in columns)
        if kind not in ("column", "check_constraint"):
            return True
        return not any(name in _managed(column, item.table) for column in columns)

    return include_object


def _is_managed_index(column: Column, index: Any) -> bool:
    """Ours, or the user's own that a lookup replaces: neither is for Alembic to add or drop."""
    managed = _managed(column, index.table) if column.lookup else ()
    is_ours = bool(lookup_indexes.NAME.match(str(index.name)))
    return bool(managed) and (is_ours or any(each.name in managed for each in index.columns))


def _managed(column: Column, table: sa.Table) -> tuple[str, ...]:
    schema, name = names.split_table(column.table)
    if name != table.name or (schema and table.schema and schema != table.schema):
        return ()
    legacy = names.legacy_column(column.column, [each.name for each in table.columns])
    target = Target.of(column, Relation(schema or "", name), legacy)
    columns = (target.column, target.new_column, target.rehearsal_column)
    return (*columns, target.proof_check, target.format_check)
