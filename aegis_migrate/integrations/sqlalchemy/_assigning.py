"""Sees each value that an INSERT, an UPDATE or an upsert assigns, and has its mode seal it."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.dml import OnConflictDoNothing, OnConflictDoUpdate
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql import visitors
from sqlalchemy.sql.functions import FunctionElement

from aegis_migrate.errors import UsageError
from aegis_migrate.integrations.sqlalchemy import _internals, _unique
from aegis_migrate.integrations.sqlalchemy._reading import stored_column
from aegis_migrate.integrations.sqlalchemy._trigger_mode import ENCRYPT, is_excluded, sealed_sql
from aegis_migrate.integrations.sqlalchemy._type import is_binary, is_sealed
from aegis_migrate.integrations.sqlalchemy._writing import Assignment, WritingCompiler


@_internals.wrap_assignments
def _assignments(original: Any, compiler: Any, stmt: Any, *arguments: Any, **options: Any) -> Any:
    """If a later SQLAlchemy went round this, our compiler or the column's CHECK would refuse."""
    if in_process := isinstance(compiler, WritingCompiler):
        options["is_assigned"] = True
    found = original(compiler, stmt, *arguments, **options)
    sealed = [stored_column(each[0]) for each in found.single_params if is_sealed(each[0])]
    for column in sealed:
        _unique.require_enforced(column, compiler)
    if in_process:
        return compiler.with_both_columns(stmt, found)
    for column, *_ in found.single_params:
        if isinstance(column, sa.BinaryExpression) and any(
            map(is_sealed, visitors.iterate(column))
        ):
            raise UsageError(
                "A part of an AegisType value can't be assigned by a subscript.",
                "Assign the whole value, as with func.jsonb_set.",
            )
    if not sealed:
        return found
    if getattr(stmt, "select", None) is not None:
        _require_sealed_select(stmt, found.single_params, compiler)
        return found
    rows = [[_sealed(each, compiler) for each in row] for row in found.all_multi_params]
    first = rows[0] if rows else [_sealed(each, compiler) for each in found.single_params]
    return found._replace(single_params=first, all_multi_params=rows)


def _sealed(assignment: Assignment, compiler: Any) -> Assignment:
    column, name, value, parameters = assignment
    if is_sealed(column):
        value = sealed_sql(value, column.type, stored_column(column), compiler)
    return column, name, value, parameters


def _require_sealed_select(insert: Any, assignments: list[Assignment], compiler: Any) -> None:
    given = list(insert.select.selected_columns)
    for place, (column, *_) in enumerate(assignments):
        # A Python default comes after the selected columns.
        value = given[place] if place < len(given) else sa.literal("")
        may_be_sealed = isinstance(value.type, sa.types.NullType) or is_binary(
            value.type, compiler.dialect
        )
        if is_sealed(column) and (is_sealed(value) or not (may_be_sealed or _seals(value))):
            raise UsageError(
                f"INSERT ... SELECT does not seal what it gives {column}.",
                "Select func.aegis_encrypt(value, key) in that place.",
            )


def _seals(value: Any) -> bool:
    """True for an expression that seals its result itself."""
    parts = visitors.iterate(value)
    return any(ENCRYPT in str(getattr(it, "name", "") or getattr(it, "text", "")) for it in parts)


class _Assigned(FunctionElement[Any]):
    """A column and its value in an upsert. It is made in compiling, so it is in no cache key."""

    name = "aegis_assigned"
    inherit_cache = True


@compiles(_Assigned)
def _seal_in_upsert(assigned: _Assigned, compiler: Any, **options: Any) -> str:
    column, value = assigned.clauses
    is_given = isinstance(value, sa.ColumnClause) and is_excluded(value)
    if (is_given and value.name == column.name) or _seals(value):
        return str(compiler.process(value, **options, keeps_excluded=True))
    kind: Any = column.type
    return sealed_sql(compiler.process(value, **options), kind, column, compiler)


@compiles(OnConflictDoUpdate, "postgresql")
def _do_update(clause: Any, compiler: Any, **options: Any) -> str:
    clause, table = (
        _unique.with_tag_as_target(clause, compiler),
        compiler.stack[-1]["selectable"].table,
    )
    if any(map(is_sealed, table.c)):
        clause, given = _internals.copy_of(clause), dict(clause.update_values_to_set)
        clause.update_values_to_set = dict(
            _assigned(table, key, value, compiler) for key, value in given.items()
        )
    return str(compiler.visit_on_conflict_do_update(clause, **options))


def _assigned(table: Any, key: Any, value: Any, compiler: Any) -> tuple[Any, Any]:
    name = key if isinstance(key, str) else key.key
    column = table.c.get(name, next((each for each in table.c if each.name == name), None))
    if not is_sealed(column):
        return key, value
    if not isinstance(value, sa.ClauseElement):
        value = sa.bindparam(None, value, column.type)
    if isinstance(compiler, WritingCompiler):
        return column.key, value
    if isinstance(value, sa.BindParameter) and isinstance(value.type, sa.types.NullType):
        value = _internals.with_type(value, column.type)
    return column.key, _Assigned(column, value)


@compiles(OnConflictDoNothing, "postgresql")
def _do_nothing(clause: Any, compiler: Any, **options: Any) -> str:
    clause = _unique.with_tag_as_target(clause, compiler)
    return str(compiler.visit_on_conflict_do_nothing(clause, **options))
