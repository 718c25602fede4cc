"""What Django's migrations do to an encrypted field.

Django knows only the new column, and takes what that holds for the field's value. So the changes
that it would report as done, though they can't work, are refused.
"""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from aegis_migrate.database.quoting import unquoted
from aegis_migrate.errors import GateError, UsageError
from aegis_migrate.integrations import _schema
from aegis_migrate.integrations._django import common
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
    vars(editor.connection).pop("_pg_aegis_matchers", None)
    for column in playbook.columns:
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


def _is_replayed(editor: Any, field: Any) -> bool:
    """True for an empty table in trigger mode, where a project's old migrations must still run."""
    run = common.runner(editor.connection)
    table = _schema.find_table(run, editor.quote_name(field.model._meta.db_table))
    return not field.listed and not (table and run(f"SELECT 1 FROM {table.sql} LIMIT 1"))


def wrap_alter_field(
    original: Callable[..., Any], editor: Any, model: Any, old: Any, new: Any, strict: bool = False
) -> Any:
    is_leaving = common.is_ours(old) and not common.is_ours(new)
    if is_leaving and _is_replayed(editor, old):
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
    return original(editor, model, old, new, strict)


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


def _check_unique(fields: Sequence[Any]) -> None:
    """Equal values are stored differently, so only the playbook's `unique` finds duplicates."""
    for field in filter(common.is_ours, fields):
        cause = f"Django's unique constraint can't find duplicates of {common.label(field)}."
        remedy = "Give the column `lookup` and `unique` in the playbook."
        if not field.listed:  # the playbook is not known, and it may have `unique`
            warnings.warn(f"{cause} {remedy}", RuntimeWarning, stacklevel=1)
            continue
        others = field.listed.column.unique
        if others is None or not set(map(unquoted, others)) <= {each.column for each in fields}:
            raise UsageError(cause, remedy)


def wrap_unique_sql(
    original: Callable[..., Any], editor: Any, model: Any, fields: Any, *rest: Any, **options: Any
) -> Any:
    _check_unique(fields or ())
    return original(editor, model, fields, *rest, **options)


def wrap_column_sql(
    original: Callable[..., Any], editor: Any, model: Any, field: Any, *rest: Any, **options: Any
) -> Any:
    _check_unique([field] if field.unique else [])
    return original(editor, model, field, *rest, **options)
