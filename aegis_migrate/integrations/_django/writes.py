"""In application mode, an INSERT or UPDATE assigns the columns that the `writes` flag asks for.

For the time of compiling, each of our fields gives way to one stand-in for each such column.
In either mode, an upsert on one of our fields names its lookup tag.
"""

# Django ships no type hints.
# mypy: allow-subclassing-any

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from django.db import models
from django.db.models.expressions import RawSQL
from django.db.models.functions import Cast

from aegis_migrate.errors import GateError, UsageError
from aegis_migrate.integrations import _texts
from aegis_migrate.integrations._django import common
from aegis_migrate.integrations._django.reads import Stored
from aegis_migrate.integrations._in_process import InProcess, needs_plaintext
from aegis_migrate.schema.lookup_indexes import tag_sql


class _StandIn(models.Field):
    """An INSERT asks it for each row's value in turn. An UPDATE brings its own."""

    def __init__(self, field: Any, column: str, values: Sequence[Any] = ()) -> None:
        super().__init__(name=field.name)
        self.model, self.attname, self.column = field.model, field.attname, column
        self._values = iter(values)

    def get_db_prep_save(self, value: Any, connection: Any) -> Any:
        return next(self._values, value)


def _seal(
    field: Any, connection: Any, values: Sequence[Any], tenants: Callable[[str], list[Any]]
) -> dict[str, list[Any]]:
    """For each column to write, the SQL of each value. `tenants` takes the `secret_by` column."""
    column = common.in_process(field, connection)
    texts = [_plaintext(field, each, column) for each in values]
    while True:
        column, sealed = common.in_process(field, connection), {}
        target = column.target
        if column.writes_new:
            sealed[target.new_column] = [_bound(column.seal_new(it), "bytea") for it in texts]
        if column.writes_legacy:
            is_chosen = target.legacy.secret_by and any(each is not None for each in texts)
            chosen = tenants(target.legacy.secret_by) if is_chosen else []
            named = ["" if each is None else _texts.to_text(each) for each in chosen]
            stored = column.seal_legacy(texts, named)
            sealed[target.column] = [_bound(each, column.legacy_type) for each in stored]
        # A large batch may take longer to seal than `drop` waits for the application.
        if common.in_process(field, connection).flags.writes == column.flags.writes:
            return sealed


def _plaintext(field: Any, value: Any, column: InProcess) -> bytes | None:
    refuse_expression(field, value)
    if (value := field.get_prep_value(value)) is None:
        return None
    with common.as_data_error():
        return column.type.assigned(field.for_column(value, column))


def _bound(value: Any, kind: str) -> Any:
    return RawSQL(f"CAST(%s AS {kind.replace('%', '%%')})", [value], models.Field())


def _without_tenant(field: Any, column: str) -> UsageError:
    return UsageError(
        f"{common.label(field)} can't be written without {column}, which chooses its secret.",
        "Give that field a value in the same statement: list it in `update_fields`, `update()` or "
        "`bulk_update()`.",
    )


def _tenant(field: Any, value: Any, connection: Any) -> Any:
    if hasattr(value, "prepare_database_save"):
        value = value.prepare_database_save(field)
    return field.get_db_prep_save(value, connection)


def wrap_insert(original: Callable[..., Any], compiler: Any) -> Any:
    query = compiler.query
    given = query.fields, query.update_fields, query.unique_fields
    if not any(map(common.is_ours, query.fields or ())):
        return original(compiler)
    stand_ins = {it: _for_insert(compiler, it) for it in query.fields if common.is_in_process(it)}
    try:
        query.fields = [each for it in query.fields for each in stand_ins.get(it, [it])]
        query.update_fields = [each for it in given[1] for each in stand_ins.get(it, [it])]
        query.unique_fields = [
            _arbiter(compiler, it) if common.is_ours(it) else it for it in given[2]
        ]
        # Django quotes what it takes for a column, and the tag is an expression.
        return [(sql.replace('"\0', "(").replace('\0"', ")"), it) for sql, it in original(compiler)]
    finally:
        query.fields, query.update_fields, query.unique_fields = given


def _for_insert(compiler: Any, field: Any) -> list[_StandIn]:
    query, connection = compiler.query, compiler.connection

    def tenants(column: str) -> list[Any]:
        # The row that an upsert updates may be another tenant's.
        is_updated = field in query.update_fields
        fields = (*query.update_fields, *query.unique_fields) if is_updated else query.fields
        if not (chooser := next((each for each in fields if each.column == column), None)):
            raise _without_tenant(field, column)
        values = [compiler.pre_save_val(chooser, each) for each in query.objs]
        if any(hasattr(each, "resolve_expression") for each in values):
            raise _without_tenant(field, column)
        return [_tenant(chooser, each, connection) for each in values]

    values = [compiler.pre_save_val(field, each) for each in query.objs]
    sealed = _seal(field, connection, values, tenants)
    return [_StandIn(field, column, each) for column, each in sealed.items()]


def _arbiter(compiler: Any, field: Any) -> _StandIn:
    """What the unique index holds. Before the flip, that of a plain column is the user's own."""
    column = field.listed and common.in_process(field, compiler.connection)
    if column and not column.has_unique_tag:
        if column.flags.reads == "legacy" and column.target.source.is_in_the_clear:
            return _StandIn(field, column.target.column)
        raise GateError(
            f"{common.label(field)} can't be among the `unique_fields` of an upsert now.",
            "That needs `unique` in the playbook, and the flip. Use `update_or_create` until then.",
        )
    return _StandIn(field, f'"\0{tag_sql(common.quoted(field.column))}\0"')


def wrap_update(original: Callable[..., Any], compiler: Any) -> Any:
    query, given = compiler.query, compiler.query.values
    if not any(common.is_in_process(field) for field, _, _ in given):
        return original(compiler)
    assigned = []
    for field, model, value in given:
        pairs = _for_update(compiler, field, value) if common.is_in_process(field) else None
        assigned += [(it, model, each) for it, each in pairs or [(field, value)]]
    try:
        query.values = assigned
        return original(compiler)
    finally:
        query.values = given


def _for_update(compiler: Any, field: Any, value: Any) -> list[tuple[_StandIn, Any]]:
    connection = compiler.connection
    leaves = [(path, it) for path, it in _leaves(value) if not _is_itself(it, field)]

    def tenants(column: str) -> list[Any]:
        for chooser, _, given in compiler.query.values:
            if chooser.column == column:
                found = [_at(given, path) for path, _ in leaves]
                if not any(hasattr(each, "resolve_expression") for each in found):
                    return [_tenant(chooser, each, connection) for each in found]
        raise _without_tenant(field, column)

    sealed = _seal(field, connection, [_given(field, each) for _, each in leaves], tenants)
    return [
        (_StandIn(field, column), _rebuilt(value, field, column, iter(each)))
        for column, each in sealed.items()
    ]


def _bare(value: Any) -> Any:
    """`bulk_update` casts its CASE, and puts each value in a Value."""
    if isinstance(value, Cast) and isinstance(value.source_expressions[0], models.Case):
        return value.source_expressions[0]
    return value.value if isinstance(value, models.Value) else value


def _given(field: Any, value: Any) -> Any:
    """A Value of another type stays an expression, since the server's cast may round it."""
    if not isinstance(value, models.Value):
        return value
    kind = next((it for it in type(value.value).__mro__ if it in _texts.TYPES), None)
    is_exact = value.value is None or kind in (field.python_type, int)
    return value.value if is_exact or vars(value).get("output_field") == field else value


def _is_itself(value: Any, field: Any) -> bool:
    return isinstance(value, Stored) and value.target == field


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """What a CASE may give, each with its way there: a branch's number and its conditions."""
    if not isinstance(case := _bare(value), models.Case):
        yield path, value
        return
    for number, branch in enumerate([*(each.result for each in case.cases), case.default]):
        yield from _leaves(branch, (*path, (number, case.cases)))


def _at(value: Any, path: tuple[Any, ...]) -> Any:
    """What another column gets on that way, if its CASE has the same branches."""
    if not isinstance(value := _bare(value), models.Case) or not path:
        return value
    (number, cases), *rest = path
    if len(cases) != len(value.cases):
        return value
    if number == len(cases):
        return _at(value.default, tuple(rest))
    is_same = cases[number].condition == value.cases[number].condition
    return _at(value.cases[number].result, tuple(rest)) if is_same else value


def _rebuilt(value: Any, field: Any, column: str, sealed: Iterator[Any]) -> Any:
    if not isinstance(value := _bare(value), models.Case):
        is_kept = _is_itself(value, field)
        return RawSQL(common.quoted(column), [], models.Field()) if is_kept else next(sealed)
    cases = [each.copy() for each in value.cases]
    for each in cases:
        each.result = _rebuilt(each.result, field, column, sealed)
    default = _rebuilt(value.default, field, column, sealed)
    return models.Case(*cases, default=default, output_field=models.Field())


def refuse_expression(field: Any, value: Any) -> None:
    if hasattr(value, "resolve_expression"):
        raise needs_plaintext(common.label(field), "to store what the server computes")
