"""Django's system checks, for settings and models that would otherwise go wrong in silence."""

from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from django.core.checks import Error
from django.db import connections
from django.db.migrations.loader import MigrationLoader
from django.db.models import F, OrderBy, UniqueConstraint
from django.db.models.functions import Lower, Upper

from aegis_migrate.database.quoting import unquoted
from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.integrations._django import common
from aegis_migrate.playbook import parse
from aegis_migrate.playbook.model import Column
from aegis_migrate.schema import names


def of_driver(**_: Any) -> list[Any]:
    """aegis-migrate brings psycopg 3, and Django takes that wherever it finds it."""
    if not find_spec("psycopg2") or all(it.vendor != "postgresql" for it in connections.all()):
        return []
    cause = "psycopg2 is installed, but Django uses psycopg 3, which aegis-migrate needs."
    hint = (
        "Port your own SQL to psycopg 3, which has no `IN %s` with a tuple and no copy_expert. "
        'Then uninstall psycopg2, or add "aegis_migrate.E004" to SILENCED_SYSTEM_CHECKS.'
    )
    return [Error(cause, hint, id="aegis_migrate.E004")]


def of_field(field: Any) -> Iterator[Any]:
    usual = common.USUAL_PLAYBOOK
    with suppress(AegisMigrateError):  # in trigger mode, the application needs no playbook
        if not field.listed and common.find_among([usual], field):
            cause = f"{usual} has this field in application mode, and the settings don't."
            hint = f'Add AEGIS_PLAYBOOKS = ["{usual}"] to the settings.'
            yield Error(cause, hint, field, "aegis_migrate.E001")
    joined = (getattr(it.field, "to_fields", ()) for it in _relations_to(field.model))
    if field in getattr(field.model._meta, "pk_fields", [field.model._meta.pk]) or any(
        field.name in each for each in joined
    ):
        cause = "An encrypted field can't be a primary key, or what a foreign key refers to."
        yield Error(cause, "Use another field for that.", field, "aegis_migrate.E002")
    elif constraints := list(_unique_constraints(field)):
        yield from _of_uniqueness(field, constraints)


def _relations_to(model: Any) -> list[Any]:
    fields = model._meta.get_fields(include_hidden=True)
    return [each for each in fields if each.auto_created and not each.concrete]


def _of_uniqueness(field: Any, constraints: list[Any]) -> Iterator[Any]:
    """Equal values are stored differently, so only the playbook's `unique` finds duplicates."""
    if not (columns := _in_playbooks(field)):
        cause = "Only a playbook can keep this field unique, and none was found that lists it."
        hint = "Add the playbook's path to the setting AEGIS_PLAYBOOKS."
        yield Error(cause, hint, field, "aegis_migrate.E003")
    for constraint in constraints if columns else ():
        needed = _needed(field, constraint)
        if needed is None:
            hint = "The playbook's `unique` can't replace it either. Remove it from the model."
        elif all(_enforces(each, *needed) for each in columns):
            continue
        else:
            unique = str(sorted(needed[1])).replace("'", '"') if needed[1] else "true"
            hint = (
                f'Give the column lookup = "{needed[0]}" and unique = {unique} in the playbook, '
                "before `add-columns`. Or remove the constraint from the model."
            )
        cause = f"The constraint {constraint.name} can't find duplicates of an encrypted field."
        yield Error(cause, hint, field, "aegis_migrate.E002")


def _unique_constraints(field: Any) -> Iterator[Any]:
    meta = field.model._meta
    if field.unique:
        yield UniqueConstraint(fields=[field.name], name="unique=True")
    for together in meta.unique_together:
        if field.name in together:
            yield UniqueConstraint(fields=together, name="unique_together")
    for each in meta.constraints:
        if isinstance(each, UniqueConstraint):
            parts = (
                part for it in each.expressions for part in getattr(it, "flatten", [it].copy)()
            )
            if field.name in each.fields or F(field.name) in parts:
                yield each


def _needed(field: Any, constraint: Any) -> tuple[str, set[str]] | None:
    """The lookup and the other columns that do the constraint's work. None if none do."""
    parts = [*map(F, constraint.fields), *constraint.expressions]
    parts = [each.expression if isinstance(each, OrderBy) else each for each in parts]
    ours, meta = F(field.name), field.model._meta
    folded = [it for it in parts if type(it) in (Lower, Upper) and ours in it.source_expressions]
    rest = [each for each in parts if each not in (ours, *folded)]
    if not all(isinstance(each, F) and "__" not in each.name for each in rest):
        return None
    others = [meta.pk if each.name == "pk" else meta.get_field(each.name) for each in rest]
    counts_nulls = getattr(constraint, "nulls_distinct", None) is False
    if any(map(common.is_ours, others)) or (
        counts_nulls and any(it.null for it in (field, *others))
    ):
        return None
    return "caseless" if folded else "exact", {each.column for each in others}


def _enforces(column: Column, lookup: str, others: set[str]) -> bool:
    """A key of fewer columns, or one that ignores case, is stricter."""
    has_lookup = column.lookup in (lookup, "caseless")
    return has_lookup and column.unique is not None and set(map(unquoted, column.unique)) <= others


def _in_playbooks(field: Any) -> list[Column]:
    """There may be one for each tenant's schema."""
    schema, table = names.split_table(common.table_sql(field))
    for path in _playbooks():
        with suppress(AegisMigrateError):
            listed = [(it, *names.split_table(it.table)) for it in parse.load(Path(path)).columns]
            if found := [
                column
                for column, its_schema, its_table in listed
                if its_table == table
                and (None in (schema, its_schema) or schema == its_schema)
                and field.legacy_column in names.spellings(column.column)
            ]:
                return found
    return []


def _playbooks() -> Iterator[Any]:
    yield from (*common.playbook_paths(), common.USUAL_PLAYBOOK)
    loader = MigrationLoader(None, load=False, ignore_no_migrations=True)
    loader.load_disk()
    for migration in loader.disk_migrations.values():
        yield from (each.playbook for each in migration.operations if hasattr(each, "playbook"))
