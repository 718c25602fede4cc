"""What Django's migrations do to an encrypted field.

Django knows only the new column, and takes what that holds for the field's value. So the changes
that it would report as done, though they can't work, are refused.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from django.db.models import Field

from aegis_migrate.errors import GateError, UsageError
from aegis_migrate.integrations import _schema
from aegis_migrate.integrations._django import catalog, common
from aegis_migrate.playbook import parse
from aegis_migrate.schema import names
from aegis_migrate.schema.modes import mode_of


def switch(editor: Any, model: Any, name: str, path: _schema.PlaybookPath) -> None:
    """What SwitchField does to the database."""
    run, field = common.runner(editor.connection), model._meta.get_field(name)
    table = _schema.find_table(run, editor.quote_name(model._meta.db_table))
    playbook = parse.load(Path(path))
    if not mode_of(playbook).uses_extension and not field.listed:
        raise UsageError(
            f"{path} is in application mode, and no playbook in the setting "
            f"AEGIS_PLAYBOOKS lists the field {common.label(field)}.",
            f'Add AEGIS_PLAYBOOKS = ["{path}"] to the settings. The field\'s '
            "db_column (or name) and new_column must be the playbook's.",
        )
    catalog.forget(editor.connection)
    for column in _schema.in_each_schema(run, playbook):
        if (target := _schema.find_target(run, column)) and target.table == table:
            reader = target.reader or names.reader(target.column)  # `prepare` refuses None
            listed = (target.column, target.new_column, reader, target.key)
            if listed == (field.legacy_column, field.column, field.reader_name, field.key):
                _schema.prepare(run, playbook, column)
                managed = (it._meta for it in model._meta.apps.get_models() if it._meta.managed)
                tables = (editor.quote_name(each.db_table) for each in managed)
                return _schema.prepare_copies(run, playbook, target, tables)
    raise UsageError(
        f"No column of {path} fits the field {common.label(field)}.",
        "The field's db_column (or name), key, new_column and reader must be the playbook's.",
    )


def has_legacy_column(editor: Any, model: Any, field: Any) -> bool | None:
    """None if there is no such table."""
    run = common.runner(editor.connection)
    table = _schema.find_table(run, editor.quote_name(model._meta.db_table))
    return field.legacy_column in _schema.columns_of(run, table) if table else None


def _require_drop(editor: Any, model: Any, field: Any, change: str) -> None:
    if has_legacy_column(editor, model, field):
        raise GateError(
            f"{common.label(field)} can't {change} while its legacy column exists, since Django "
            "would change only the new one.",
            "Apply this migration after `aegis-migrate drop`.",
        )


def _has_rows(editor: Any, field: Any) -> bool:
    """On an empty table, a project's old migrations must still run."""
    run = common.runner(editor.connection)
    table = _schema.find_table(run, editor.quote_name(field.model._meta.db_table))
    return bool(table and run(f"SELECT 1 FROM {table.sql} LIMIT 1"))


def wrap_alter_field(
    original: Callable[..., Any], editor: Any, model: Any, old: Any, new: Any, strict: bool = False
) -> Any:
    is_leaving = common.is_ours(old) and not common.is_ours(new)
    if is_leaving and not old.listed and not _has_rows(editor, old):
        return original(editor, model, old, new, strict)
    if common.is_ours(old) != common.is_ours(new):
        raise UsageError(
            f"AlterField can't change how {common.label(new)} is encrypted: it would leave the "
            "stored values as they are.",
            "To go to an Aegis field, put SwitchField in its place. To leave one, add another "
            "field, and copy the values with RunPython.",
        )
    if common.is_ours(old) and (old.null, old.column) != (new.null, new.column):
        _require_drop(editor, model, old, "change its `null` or its column")
    if common.is_ours(old):
        _require_same_type(editor, old, new)
    return original(editor, model, old, new, strict)


def _require_same_type(editor: Any, old: Any, new: Any) -> None:
    """A column that was plain keeps its type, length and scale. Any other holds text."""
    connection = editor.connection
    is_same = Field.db_type(old, connection) == Field.db_type(new, connection)
    if is_same or not _has_rows(editor, old):
        return
    if old.listed:
        kind = common.in_process(old, connection).type.name
    else:
        kind = catalog.reader(connection, old).type
    if kind not in ("text", "bytea"):
        raise UsageError(
            f"AlterField can't change the type, length or scale of {common.label(new)}: the "
            "encrypted column keeps those of the column that it replaced.",
            "Add another field, and copy the values with RunPython.",
        )


def wrap_remove_field(original: Callable[..., Any], editor: Any, model: Any, field: Any) -> Any:
    if common.is_ours(field):
        _require_drop(editor, model, field, "be removed")
    return original(editor, model, field)


def wrap_effective_default(original: Callable[..., Any], editor: Any, field: Any) -> Any:
    if common.is_ours(field) and editor._effective_default(field) is not None:
        raise UsageError(
            f"A migration can't fill {common.label(field)} with a default, since it is encrypted.",
            "Give the field null=True and no default first, and fill it with RunPython. Then set "
            "null=False in an AlterField that has no `default` and no `blank`, and those last.",
        )
    return original(editor, field)
