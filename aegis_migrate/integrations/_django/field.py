"""What all our model fields do. In each mode, the modules beside this one write the SQL."""

# Django ships no type hints.
# mypy: allow-subclassing-any

from functools import cached_property
from typing import Any

from django.conf import settings
from django.db import models

from aegis_migrate.ciphers.envelope import MARKER_LEN
from aegis_migrate.integrations import _following, _texts
from aegis_migrate.integrations._django import (
    checks,
    common,
    patches,
    reads,
    searches,
    trigger_mode,
    writes,
)
from aegis_migrate.integrations._in_process import InProcess, needs_plaintext
from aegis_migrate.integrations._matchers import Reader
from aegis_migrate.schema import names


class AegisField(models.Field):
    """`key`, `new_column` and `reader` are the playbook's. `db_column` stays the legacy name."""

    python_type: type
    column_types: tuple[str, ...] = ()  # of which the driver makes a `python_type`

    def __init__(
        self,
        *args: Any,
        key: str,
        new_column: str | None = None,
        reader: str | None = None,
        **options: Any,
    ) -> None:
        if "db_default" in options:
            raise TypeError("An encrypted field can't have a db_default: use default.")
        self.key, self.new_column, self.reader = key, new_column, reader
        super().__init__(*args, **options)

    def contribute_to_class(self, *args: Any, **options: Any) -> None:
        super().contribute_to_class(*args, **options)
        patches.for_either_mode()
        if getattr(settings, "AEGIS_PLAYBOOKS", None):
            patches.for_application_mode()

    def deconstruct(self) -> Any:
        name, path, args, options = super().deconstruct()
        ours = {"key": self.key, "new_column": self.new_column, "reader": self.reader}
        return name, path, args, options | {k: v for k, v in ours.items() if v is not None}

    def check(self, **options: Any) -> Any:
        return [*super().check(**options), *checks.of_field(self)]

    @cached_property
    def listed(self) -> _following.Listed | None:
        """The playbook's column, in application mode."""
        paths = common.playbook_paths()
        return common.find_among(paths, self) if hasattr(self, "model") else None

    @cached_property
    def ordinary(self) -> Any:
        """Django's field with the same options. A subclass may convert values, so it is kept."""
        if not type(self).__module__.startswith("aegis_migrate."):
            return self
        _, _, args, options = super().deconstruct()
        return type(self).__bases__[-1](*args, **options)

    @property
    def legacy_column(self) -> str:
        return str(self.db_column or self.name)

    @property
    def reader_name(self) -> str:
        return self.reader or names.reader(self.legacy_column)

    @property
    def plain_type(self) -> str:
        """The type that a column of any other is cast to."""
        return self.column_types[0]

    def takes(self, reader: Reader) -> bool:
        """True if a query uses the reader's value as it is."""
        return reader.type in self.column_types

    def fitted(self, value: Any) -> Any:
        """What a cast to `plain_type` would make of the value."""
        return value

    def for_column(self, value: Any, column: InProcess) -> Any:
        """In application mode. A column of the field's own type fits the value itself."""
        return value if column.type.kind in self.column_types else self.fitted(value)

    def from_text(self, text: str, column: InProcess) -> Any:
        value = _texts.from_text(text, self.python_type)
        return value if column.type.kind in self.column_types else self.fitted(value)

    def get_attname_column(self) -> tuple[str, str]:
        return self.get_attname(), self.new_column or names.new_column(self.legacy_column)

    def db_type(self, connection: Any) -> str:
        return "bytea"

    def cast_db_type(self, connection: Any) -> str:
        return self.plain_type

    def get_col(self, alias: str | None, output_field: Any = None) -> Any:
        kind = self.ordinary if output_field in (None, self) else output_field
        return (reads.Stored if self.listed else trigger_mode.Plaintext)(alias, self, kind)

    def get_lookup(self, name: str) -> Any:
        found = super().get_lookup(name)
        return searches.OURS.get(found, found)

    def pre_save(self, instance: Any, add: bool) -> Any:
        value = super().pre_save(instance, add)
        if self.listed:
            writes.refuse_expression(self, value)
        return value

    def get_db_converters(self, connection: Any) -> Any:
        if not self.listed:
            return super().get_db_converters(connection)
        column = common.in_process(self, connection)

        def convert(value: Any, *_: Any) -> Any:
            is_stored = isinstance(value, bytes | memoryview)
            return self.from_text(column.open_text(value), column) if is_stored else value

        return [convert]

    def get_db_prep_value(self, value: Any, connection: Any, prepared: bool = False) -> Any:
        """Whatever passes here goes to the server, as when `full_clean` tries a constraint."""
        if self.listed and value is not None:
            raise needs_plaintext(common.label(self), "in a constraint or an expression")
        return super().get_db_prep_value(value, connection, prepared)

    def get_db_prep_save(self, value: Any, connection: Any) -> trigger_mode.Sealed | None:
        if self.listed and value is not None:
            raise needs_plaintext(common.label(self), "in a constraint or an expression")
        if not hasattr(value, "as_sql"):
            value = super().get_db_prep_save(value, connection)
        return None if value is None else trigger_mode.Sealed(self, value)

    def from_db_value(self, value: Any, expression: Any, connection: Any) -> Any:
        """RETURNING and raw() name the column itself, and so bring the sealed value."""
        if not isinstance(value, bytes | memoryview):
            return value
        if len(value) == MARKER_LEN and isinstance(expression, trigger_mode.Plaintext):
            return models.DEFERRED  # Django then loads it through the reader
        return trigger_mode.opened(self, value, connection)
