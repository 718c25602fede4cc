"""The SQL that writes a column in application mode: one value goes to one column or to two."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import sqlalchemy as sa

from aegis_migrate.errors import UsageError
from aegis_migrate.integrations._following import Listed
from aegis_migrate.integrations._in_process import InProcess
from aegis_migrate.integrations.sqlalchemy import _internals
from aegis_migrate.integrations.sqlalchemy._parameters import Given
from aegis_migrate.integrations.sqlalchemy._reading import ReadingCompiler, refusal, stored_column
from aegis_migrate.integrations.sqlalchemy._type import is_sealed
from aegis_migrate.integrations.sqlalchemy._values import Converter

# Stands in the SQL for a value until we know the column that it is assigned to.
_HELD = "__[aegis {}]"
_KEYWORDS = {"NULL": sa.null(), "DEFAULT": sa.null()}  # the new column has no default
# A column of an INSERT or UPDATE, its SQL, its value's SQL, and the names of its parameters.
Assignment = tuple[Any, str, str, Any]


class _Named(sa.types.UserDefinedType[Any]):
    cache_ok = True

    def __init__(self, name: str) -> None:
        self.name = name

    def get_col_spec(self, **_: Any) -> str:
        return self.name


@dataclass(frozen=True)
class _Side:
    """One of the two columns that a value may go to."""

    column: sa.ColumnClause[Any]  # the one in the model
    listed: Listed
    compiled: InProcess
    is_legacy: bool
    tenant: str | None  # the SQL that this row's `secret_by` is assigned

    @property
    def name(self) -> str:
        return self.compiled.target.column if self.is_legacy else self.compiled.target.new_column

    @property
    def type(self) -> str:
        return self.compiled.legacy_type if self.is_legacy else "bytea"

    @property
    def secret_by(self) -> str:
        return self.compiled.target.legacy.secret_by if self.is_legacy else ""


class WritingCompiler(ReadingCompiler):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._held: dict[str, tuple[Any, dict[str, Any]]] = {}
        self._assigned_parameters: dict[str, sa.BindParameter[Any]] = {}  # by their SQL
        super().__init__(*arguments, **options)

    def process(self, obj: Any, **options: Any) -> Any:
        if options.get("is_assigned") and not isinstance(obj, sa.BindParameter):
            del options["is_assigned"]
            if is_sealed(obj):
                return self._hold(obj, options)
        return super().process(obj, **options)

    def visit_bindparam(self, bindparam: Any, *arguments: Any, **options: Any) -> Any:
        is_assigned = options.pop("is_assigned", False)
        if is_assigned and is_sealed(bindparam):
            return self._hold(bindparam, options)
        sql = super().visit_bindparam(bindparam, *arguments, **options)
        if is_assigned and bindparam in self.bind_names:
            self._assigned_parameters[sql] = bindparam
        return sql

    def with_both_columns(self, statement: Any, assignments: Any) -> Any:
        """Rewrites SQLAlchemy's list of what an INSERT or UPDATE assigns."""
        if (query := getattr(statement, "select", None)) is not None:
            targets = (each[0] for each in assignments.single_params)
            for column in filter(is_sealed, (*targets, *query.selected_columns)):
                raise refusal(column, "in INSERT ... SELECT")
            return assignments
        rows = [self._row(each) for each in assignments.all_multi_params]
        first = rows[0] if rows else self._row(assignments.single_params)
        return assignments._replace(single_params=first, all_multi_params=rows)

    def visit_on_conflict_do_update(self, on_conflict: Any, **options: Any) -> Any:
        table = self.stack[-1]["selectable"].table
        given = dict(on_conflict.update_values_to_set)
        columns = {
            key: table.c.get(key if isinstance(key, str) else key.key, sa.column(str(key)))
            for key in given
        }
        copied = {
            columns[key].name: self.process(value)
            for key, value in given.items()
            if isinstance(value, sa.ColumnClause) and not is_sealed(value)
        }
        for column in filter(is_sealed, table.c):
            if self.compiled_for(column)[1].target.column in (it.name for it in columns.values()):
                raise UsageError(
                    f"`set_` names the legacy column of {column}.", f"Name {column.key!r} instead."
                )
        replacements = {}
        for key, column in columns.items():
            if is_sealed(column):
                value, held = given[key], _HELD.format(column.key)
                given[key] = sa.literal_column(held)
                replacements[f"{self.preparer.quote(column.name)} = {held}"] = ", ".join(
                    f"{self.preparer.quote(side.name)} = "
                    + self._value_sql(value, side, is_upsert_set=True)
                    for side in self._sides(column, copied)
                )
        clause = _internals.copy_of(on_conflict)
        clause.update_values_to_set = given
        sql = super().visit_on_conflict_do_update(clause, **options)
        for held, assignments in replacements.items():
            sql = sql.replace(held, assignments)
        return sql

    def _hold(self, value: Any, options: dict[str, Any]) -> str:
        held = _HELD.format(len(self._held))
        self._held[held] = (value, options)
        return held

    def _row(self, row: list[Assignment]) -> list[Assignment]:
        """Ours come last, since a batch numbers its parameters in the order they were compiled."""
        result = [each for each in row if not is_sealed(each[0])]
        for _, _, sql, _ in result:
            if sql and _HELD.partition("{")[0] in sql:
                value = next(value for held, (value, _) in self._held.items() if held in sql)
                raise refusal(value, "as the value of another column")
        others = {getattr(column, "name", ""): sql for column, _, sql, _ in result}
        for column, _, sql, _ in (each for each in row if is_sealed(each[0])):
            value, options = self._held.get(sql) or (_KEYWORDS.get(sql), {})
            for side in self._sides(stored_column(column), others):
                names: set[str] = set()
                written = self._value_sql(value, side, **options | {"accumulate_bind_names": names})
                target: Any = sa.column(side.name, _Named(side.type))
                result.append((target, self.preparer.quote(side.name), written, names))
        return result

    def _sides(self, column: Any, others: dict[str, str]) -> Iterator[_Side]:
        listed, compiled = self.compiled_for(column)
        side = partial(_Side, column, listed, compiled)
        if compiled.writes_new:
            yield side(False, None)
        if compiled.writes_legacy:
            yield side(True, others.get(compiled.target.legacy.secret_by))

    def _value_sql(self, value: Any, side: _Side, **options: Any) -> str:
        if isinstance(value, sa.Null):
            return f"CAST(NULL AS {side.type})"
        if isinstance(value, sa.BindParameter):
            return self._sealed_sql(value, side, **options)
        if isinstance(value, sa.sql.functions.coalesce):
            return self._first_sql(list(value.clauses), side, **options)
        stored = stored_column(value) if is_sealed(value) else None
        if stored is None or self.compiled_for(stored)[0] is not side.listed:
            raise UsageError(
                f"In application mode the server can't compute a value for {side.column}.",
                "Assign a Python value, a bindparam() with no type, the same column of another "
                "row such as `excluded`, or a coalesce() of those.",
            )
        name = self.row_names(value, **options)
        if side.secret_by and side.tenant != name(side.secret_by):
            raise _needs_tenant(side)
        return name(side.name)

    def _first_sql(self, values: list[Any], side: _Side, **options: Any) -> str:
        """A row that is not back-filled has a value, though its new column is NULL."""
        first, *rest = values
        sql = self._value_sql(first, side, **options)
        if not rest:
            return sql
        otherwise = self._first_sql(rest, side, **options)
        if isinstance(first, sa.BindParameter | sa.Null):
            return f"COALESCE({sql}, {otherwise})"
        return f"CASE WHEN NOT {self.is_null_sql(first, **options)} THEN {sql} ELSE {otherwise} END"

    def _sealed_sql(self, bind: sa.BindParameter[Any], side: _Side, **options: Any) -> str:
        source, converter = self.withhold(bind, **options), self.converter(side.column)
        tenant_of = self._tenant_reader(side)

        def seal(given: Given) -> Any:
            column = self.running(side.listed)
            plaintext = converter.assigned(given.values[source], column)
            if side.is_legacy:
                return column.seal_legacy([plaintext], [tenant_of(given)])[0]
            return column.seal_new(plaintext)

        if side.is_legacy and not side.compiled.target.source.holds_bytes:
            return f"CAST(CAST({self.made(seal, **options)} AS text) AS {side.type})"
        return f"CAST({self.made(seal, **options)} AS bytea)"

    def _tenant_reader(self, side: _Side) -> Callable[[Given], str]:
        if not side.secret_by:
            return lambda _: ""
        if (bind := self._assigned_parameters.get(side.tenant or "")) is None:
            raise _needs_tenant(side)
        name, converter = self.bind_names[bind], Converter(bind.type, self.dialect, side.secret_by)
        return lambda given: converter.text(given.values[name])


def _needs_tenant(side: _Side) -> UsageError:
    return UsageError(
        f"{side.secret_by} chooses the legacy secret of {side.column}, so until the drop a "
        "statement must assign both.",
        f"For a loaded object, call flag_modified(it, {side.secret_by!r}). In an upsert, take "
        "both from `excluded`.",
    )
