"""What Alembic needs: a step that prepares a fresh database, and two aids for autogenerate."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from aegis_migrate.database.quoting import Relation
from aegis_migrate.integrations import _schema
from aegis_migrate.integrations.sqlalchemy import _internals
from aegis_migrate.integrations.sqlalchemy._following import runner
from aegis_migrate.integrations.sqlalchemy._type import AegisType
from aegis_migrate.playbook import parse
from aegis_migrate.playbook.model import Column
from aegis_migrate.schema import lookup_indexes, names
from aegis_migrate.schema.target import Target


def prepare_schema(connection: sa.Connection, playbook: _schema.PlaybookPath) -> None:
    """For an Alembic revision, or after `create_all`: gives a fresh database the final schema."""
    _schema.prepare_all(runner(connection), parse.load(Path(playbook)))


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
    if column.schemas and table.schema and not fnmatchcase(table.schema, column.schemas):
        return ()
    table_name, present = Relation(schema or "", name), {each.name for each in table.columns}
    targets = [Target.of(column, table_name, each) for each in names.spellings(column.column)]
    # The CLI takes the first spelling that the table has. After the drop, it may show none.
    shown = (
        each
        for each in targets
        if present & {each.column, each.rehearsal_column, names.new_column(each.column)}
    )
    first = next(shown, None)
    return tuple(name for each in ([first] if first else targets) for name in _names(each))


def _names(target: Target) -> tuple[str, ...]:
    columns = (target.column, target.new_column, target.rehearsal_column)
    return (*columns, target.proof_check, target.format_check)


def _render_our_type(autogen_context: Any, *_: Any) -> None:
    """Alembic would write its `repr` into a revision, and import neither it nor the plain type."""
    users = autogen_context.opts.get("render_item")

    def render_item(kind: str, item: Any, context: Any) -> Any:
        rendered = users(kind, item, context) if users else False
        if rendered is not False or not isinstance(item, AegisType):
            return rendered
        context.imports.add(f"from {AegisType.__module__} import AegisType")
        if not (home := type(item.plain).__module__).startswith("sqlalchemy."):
            context.imports.add(f"import {home}")
        plain = _internals.type_in_revision(item.plain, context)
        reader = f", reader={item.reader!r}" if item.reader else ""
        return f"AegisType({item.key!r}, {plain}{reader})"

    autogen_context.opts["render_item"] = render_item


if find_spec("alembic"):
    from alembic.autogenerate import comparators

    comparators.dispatch_for("schema")(_render_our_type)
