"""Model fields in place of django-pgcrypto-fields' symmetric ones, and their migration operation.

Each class here says what is special to its type. The modules of `_django` do the rest.
"""

# Django ships no type hints.
# mypy: allow-subclassing-any

import datetime as dt
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any
from uuid import UUID

from django.conf import settings
from django.core.checks import register
from django.db import DataError, migrations, models
from django.utils import timezone

from aegis_migrate.errors import GateError, UsageError
from aegis_migrate.integrations import _schema
from aegis_migrate.integrations._django import checks, common, migrating
from aegis_migrate.integrations._django.field import AegisField
from aegis_migrate.integrations._in_process import InProcess
from aegis_migrate.integrations._matchers import Reader

__all__ = [
    "AegisBigIntegerField",
    "AegisCharField",
    "AegisDateField",
    "AegisDateTimeField",
    "AegisDecimalField",
    "AegisEmailField",
    "AegisFloatField",
    "AegisIntegerField",
    "AegisTextField",
    "AegisTimeField",
    "SwitchField",
]
register(checks.of_driver)


class _Text(AegisField):
    python_type, plain_type = str, "text"

    def takes(self, reader: Reader) -> bool:
        """A string, an enum or a network address, which compares in its own way."""
        return reader.category in "SEI" or reader.type in ("uuid", "macaddr", "macaddr8", "jsonb")

    def from_db_value(self, value: Any, expression: Any, connection: Any) -> Any:
        value = super().from_db_value(value, expression, connection)
        return str(value) if isinstance(value, UUID) else value


class AegisTextField(_Text, models.TextField):
    pass


class AegisCharField(_Text, models.CharField):
    pass


class AegisEmailField(_Text, models.EmailField):
    pass


class _WholeNumber(AegisField):
    python_type, column_types = int, ("integer", "bigint", "smallint")
    bits: int

    def fitted(self, value: int) -> int:
        if not -(2 ** (self.bits - 1)) <= value < 2 ** (self.bits - 1):
            raise DataError(f"{self.plain_type} out of range")
        return value


class AegisIntegerField(_WholeNumber, models.IntegerField):
    plain_type, bits = "integer", 32


class AegisBigIntegerField(_WholeNumber, models.BigIntegerField):
    plain_type, bits = "bigint", 64


class AegisDecimalField(AegisField, models.DecimalField):
    python_type, column_types = Decimal, ("numeric",)

    def fitted(self, value: Decimal) -> Decimal:
        context = Context(prec=self.max_digits, rounding=ROUND_HALF_UP, traps=[])
        rounded = value.quantize(Decimal(1).scaleb(-self.decimal_places), context=context)
        if rounded.is_nan() and not value.is_nan():
            raise DataError("numeric field overflow")
        return rounded if rounded else rounded.copy_abs()

    @property
    def plain_type(self) -> str:
        return f"numeric({self.max_digits:d}, {self.decimal_places:d})"


class AegisFloatField(AegisField, models.FloatField):
    python_type, column_types = float, ("double precision", "real")

    def cast_db_type(self, connection: Any) -> str:
        return "text"  # so that bulk_update keeps the spelling 2.0


class AegisDateField(AegisField, models.DateField):
    python_type, column_types = dt.date, ("date",)


class AegisDateTimeField(AegisField, models.DateTimeField):
    python_type = dt.datetime

    def fitted(self, value: dt.datetime) -> dt.datetime:
        if settings.USE_TZ:
            return value.astimezone(dt.UTC) if value.tzinfo else value.replace(tzinfo=dt.UTC)
        return (
            timezone.make_naive(value, timezone.get_default_timezone()) if value.tzinfo else value
        )

    def for_column(self, value: dt.datetime, column: InProcess) -> dt.datetime:
        value = self.fitted(value)
        if column.type.kind == "timestamp without time zone":
            return value.replace(tzinfo=None)
        if column.type.kind == "timestamp with time zone" and not value.tzinfo:
            # Where the clocks change, PostgreSQL takes the later of the two instants.
            zone = timezone.get_default_timezone()
            return max(value.replace(tzinfo=zone, fold=it).astimezone(dt.UTC) for it in (0, 1))
        return value

    @property
    def plain_type(self) -> str:
        return f"timestamp {'with' if settings.USE_TZ else 'without'} time zone"

    def takes(self, reader: Reader) -> bool:
        return reader.type in (self.plain_type, "timestamp with time zone")


class AegisTimeField(AegisField, models.TimeField):
    python_type, column_types = dt.time, ("time without time zone",)

    def get_internal_type(self) -> str:
        # Django casts a CASE of a "TimeField" to the column's own type, which is bytea here.
        return "AegisTimeField"


class SwitchField(migrations.AlterField):
    """In place of the AlterField that makemigrations writes for a field that became ours."""

    def __init__(
        self,
        model_name: str,
        name: str,
        field: Any,
        preserve_default: bool = True,
        playbook: _schema.PlaybookPath = common.USUAL_PLAYBOOK,
    ) -> None:
        super().__init__(model_name, name, field, preserve_default)
        self.playbook = playbook

    reduces_to_sql = False  # it looks at the database first, so sqlmigrate must not run it

    def deconstruct(self) -> Any:
        name, args, options = super().deconstruct()
        return name, args, options | {"playbook": str(self.playbook)}

    def describe(self) -> str:
        return f"Switch field {self.name} on {self.model_name} to AEGIS"

    def reduce(self, operation: Any, app_label: str) -> bool:
        """A squash must keep this step, which makes the reader and the key."""
        return False

    def references_field(self, model_name: str, name: str, app_label: str) -> bool:
        return bool(self.references_model(model_name, app_label))

    def database_forwards(
        self, app_label: str, editor: Any, from_state: Any, to_state: Any
    ) -> None:
        model = to_state.apps.get_model(app_label, self.model_name)
        before = from_state.models[app_label, self.model_name_lower].fields[self.name]
        if before.null != self.field.null:
            raise UsageError(
                f"SwitchField can't change `null` of {self.model_name}.{self.name}.",
                f"Leave null={before.null} for now, and change it after `aegis-migrate drop`.",
            )
        if self.allow_migrate_model(editor.connection.alias, model):
            migrating.switch(editor, model, self.name, self.playbook)

    def database_backwards(self, app_label: str, editor: Any, from_state: Any, _: Any) -> None:
        model = from_state.apps.get_model(app_label, self.model_name)
        if not self.allow_migrate_model(editor.connection.alias, model):
            return
        field = model._meta.get_field(self.name)
        if migrating.has_legacy_column(editor, model, field) is False:
            raise GateError(
                f"{model._meta.db_table} has no column {field.legacy_column}, which the old "
                "field needs.",
                "`aegis-migrate rollback --to 4` brings it back. Make a test database anew.",
            )
