"""Holds the model's constraints and upserts to what the database enforces, in either mode.

Equal plaintexts are stored differently, so only the index on the lookup tag finds a duplicate.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql import operators
from sqlalchemy.sql.compiler import SQLCompiler

from aegis_migrate.database.quoting import ident
from aegis_migrate.errors import GateError, UsageError
from aegis_migrate.integrations.sqlalchemy import _internals
from aegis_migrate.integrations.sqlalchemy._catalog import Stored
from aegis_migrate.integrations.sqlalchemy._following import asking
from aegis_migrate.integrations.sqlalchemy._reading import ReadingCompiler, stored_column
from aegis_migrate.integrations.sqlalchemy._type import is_sealed
from aegis_migrate.schema.lookup_indexes import tag_sql


def require_enforced(column: Any, compiler: SQLCompiler) -> None:
    """Raises if the model says that the column is unique, and the database would not see to it."""
    for key in _declared(column.table):
        if column.name not in _names(key.columns):
            continue
        others, is_caseless = _enforced(column, compiler)
        wanted = _names(key.columns) - {column.name}
        is_folded = any(
            not is_sealed(each) and _uses_value(each) for each in getattr(key, "expressions", ())
        )
        if asking(compiler) and (others is None or others - wanted or is_folded > is_caseless):
            lookup = "caseless" if is_folded else "exact"
            raise UsageError(
                f"The model declares {column} unique, and no index on its tag enforces that.",
                f'Give it lookup = "{lookup}" and unique = {_as_listed(wanted)} in the playbook, '
                "or take the constraint out of the model.",
            )


def with_tag_as_target(clause: Any, compiler: SQLCompiler) -> Any:
    """The ON CONFLICT clause, with the tag where it names a sealed column."""
    table: Any = compiler.stack[-1]["selectable"].table  # type: ignore[attr-defined]
    given = clause.inferred_target_elements or ()
    if name := clause.constraint_target:
        given = next((key.columns for key in _declared(table) if key.name == name), ())
    by_name = {each.name: each for each in table.c}
    # Early in 2.0, these may still be the model's attributes.
    elements = [by_name.get(it, it) if isinstance(it, str) else it.expression for it in given]
    sealed = [each for each in elements if not isinstance(each, str) and _uses_value(each)]
    if not sealed:
        return clause
    column, rest = stored_column(sealed[0]), [it for it in elements if it is not sealed[0]]
    if column is None or not _is_arbiter(column, _names(rest), compiler):
        raise GateError(
            f"{sealed[0]} can't be among the `index_elements` of this upsert.",
            "That needs `unique` in the playbook, with the same other columns, and in application "
            "mode the flip. Name the column itself, or else search for the row first.",
        )
    clause = _internals.copy_of(clause)
    clause.constraint_target = None
    clause.inferred_target_elements = [sa.literal_column(f"({tag_sql(ident(column.name))})"), *rest]
    return clause


@sa.event.listens_for(sa.Table, "before_create")
def _refuse_checks(table: sa.Table, *_: Any, **__: Any) -> None:
    tests: list[Any] = [
        it.sqltext for it in table.constraints if isinstance(it, sa.CheckConstraint)
    ]
    tests += [index.dialect_options["postgresql"]["where"] for index in table.indexes]
    if any(map(_uses_value, tests)):
        raise UsageError(
            f"A CheckConstraint or a partial index of {table} would test the stored form of an "
            "AegisType column.",
            "Take it out of the model. It may only test the column for NULL.",
        )


def _is_arbiter(column: Any, others: set[str], compiler: SQLCompiler) -> bool:
    if (
        isinstance(compiler, ReadingCompiler)
        and not compiler.compiled_for(column)[1].has_unique_tag
    ):
        return False
    return not asking(compiler) or _enforced(column, compiler)[0] == others


def _enforced(column: Any, compiler: SQLCompiler) -> tuple[set[str] | None, bool]:
    """The other columns of the playbook's `unique`, and whether it ignores case."""
    others: Sequence[str] | None
    if isinstance(compiler, ReadingCompiler):
        target = compiler.compiled_for(column)[1].target
        others, is_caseless = target.unique, target.lookup == "caseless"
    else:
        stored = Stored(column, compiler)
        others, is_caseless = stored.unique, bool(stored.matcher and stored.matcher.is_caseless)
    return None if others is None else set(others), is_caseless


def _declared(table: Any) -> Iterator[Any]:
    for key in getattr(table, "constraints", ()):
        if isinstance(key, sa.UniqueConstraint | sa.PrimaryKeyConstraint):
            yield key
    yield from (index for index in getattr(table, "indexes", ()) if index.unique)


def _uses_value(element: Any) -> bool:
    if isinstance(element, sa.ColumnClause):
        return is_sealed(element)
    is_test = getattr(element, "operator", None) in (operators.is_, operators.is_not)
    if is_test and isinstance(element.right, sa.Null):
        return False
    return isinstance(element, sa.ClauseElement) and any(map(_uses_value, element.get_children()))


def _names(columns: Any) -> set[str]:
    return {each if isinstance(each, str) else getattr(each, "name", "") for each in columns}


def _as_listed(others: set[str]) -> str:
    return str(sorted(others)).replace("'", '"') if others else "true"
