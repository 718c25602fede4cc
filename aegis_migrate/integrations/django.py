"""Model fields in place of django-pgcrypto-fields' symmetric ones, and their migration operation.

In trigger mode, a field in a query stands for its plaintext, which the reader gives, and a value
is sealed only as it is assigned to the column. In application mode, the process seals and opens
values itself, through the modules of `_django`.
"""

# Django ships no type hints.
# mypy: allow-subclassing-any

import datetime as dt
from contextlib import suppress
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import cached_property
from typing import Any

from django.conf import settings
from django.core import checks
from django.db import DataError, migrations, models
from django.db.models.expressions import Col
from django.db.models.lookups import Exact, IExact, In

from aegis_migrate.ciphers.envelope import MARKER_LEN
from aegis_migrate.errors import AegisMigrateError, GateError, UsageError
from aegis_migrate.integrations import _following, _matchers, _schema, _texts
from aegis_migrate.integrations._django import (
    common,
    extension,
    migrating,
    patches,
    reads,
    writes,
)
from aegis_migrate.integrations._django.common import Sql, quoted, runner
from aegis_migrate.integrations._in_process import needs_plaintext
from aegis_migrate.schema import names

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
_USUAL_PLAYBOOK = "aegis-migrate.toml"


class _Plaintext(Col):
    def as_sql(self, compiler: Any, connection: Any) -> Sql:
        field, quote = self.target, connection.ops.quote_name
        if self.alias is None:  # in a constraint, where the row has no name
            decrypt = extension.function(connection, "aegis_decrypt")
            return f"{decrypt}({quote(field.column)}, %s::text)::{field.plain_type}", [field.key]
        extension.require(connection, field)
        row = common.row_sql(self, compiler, connection)
        table, reader = quote(field.model._meta.db_table), field.reader_name
        schema, _ = names.split_table(table)
        # row.reader is found only on the search_path.
        sql = f"{quoted(schema, reader)}({row}.*)" if schema else f"{row}.{quoted(reader)}"
        if extension.reader_gives_bytes(connection, table, reader):
            sql = f"pg_catalog.convert_from({sql}, 'UTF8')"
        return f"{sql}::{field.plain_type}", []


def _matcher(connection: Any, field: "_AegisField") -> _matchers.Matcher | None:
    """Each connection looks it up once for each database."""
    known = vars(connection).setdefault("_pg_aegis_matchers", {})
    table = connection.ops.quote_name(field.model._meta.db_table)
    place = (connection.settings_dict["NAME"], table, field.legacy_column)
    if place not in known:
        known[place] = _matchers.find(runner(connection), table, field.legacy_column, field.key)
    found: _matchers.Matcher | None = known[place]
    return found


class _ByMatcher(models.Lookup):
    """Adds the matcher to a comparison with values, where the column has a fitting lookup."""

    def as_sql(self, compiler: Any, connection: Any) -> Sql:
        sql, params = super().as_sql(compiler, connection)
        column, ignores_case = self.lhs, self.lookup_name == "iexact"
        is_simple = isinstance(column, _Plaintext) and column.alias and self.rhs_is_direct_value()
        matcher = _matcher(connection, column.target) if is_simple else None
        values = self.rhs if is_simple and self.lookup_name == "in" else [self.rhs]
        if not matcher or (ignores_case and not matcher.is_caseless):
            return sql, params
        if any(hasattr(each, "resolve_expression") for each in values):
            return sql, params
        texts = [str(each) for each in values if each is not None]
        row = common.row_sql(column, compiler, connection)
        call = f"{quoted(*matcher.path)}({row}.*, %s::text::{matcher.argument_type})"
        calls = " OR ".join([call] * len(texts))
        # A caseless lookup finds more than `exact` asks for, so the comparison stays.
        return (calls, texts) if ignores_case else (f"({sql} AND ({calls}))", [*params, *texts])


class _Exact(_ByMatcher, Exact):
    pass


class _IExact(_ByMatcher, IExact):
    pass


class _In(_ByMatcher, In):
    pass


class _IntegerExact(_ByMatcher, models.IntegerField.get_lookups()["exact"]):  # type: ignore[misc]
    pass


class _Sealed:
    """A value or a resolved expression, on its way into the column."""

    def __init__(self, field: "_AegisField", value: Any) -> None:
        self.field = field
        self.value = value

    def as_sql(self, compiler: Any, connection: Any) -> Sql:
        is_expression = hasattr(self.value, "as_sql")
        sql, params = compiler.compile(self.value) if is_expression else ("%s", [self.value])
        # Django prepares each Value inside an expression for saving too, as in bulk_update.
        params = [each.value if isinstance(each, _Sealed) else each for each in params]
        extension.require(connection, self.field)
        encrypt = extension.function(connection, "aegis_encrypt")
        return f"{encrypt}({self.field.as_text(sql)}, %s::text)", [*params, self.field.key]


class _AegisField(models.Field):
    """`key`, `new_column` and `reader` are the playbook's. `db_column` stays the legacy name."""

    python_type: type = str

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

    @cached_property
    def listed(self) -> _following.Listed | None:
        """The playbook's column, in application mode."""
        return common.find_listed(self)

    def check(self, **options: Any) -> Any:
        found = super().check(**options)
        with suppress(AegisMigrateError):  # in trigger mode, the application needs no playbook
            if not self.listed and common.find_among([_USUAL_PLAYBOOK], self):
                cause = (
                    f"{_USUAL_PLAYBOOK} has this field in application mode, and the settings don't."
                )
                hint = f'Add AEGIS_PLAYBOOKS = ["{_USUAL_PLAYBOOK}"] to the settings.'
                found.append(checks.Error(cause, hint, self, "aegis_migrate.E001"))
        return found

    def fitted(self, value: Any) -> Any:
        """What a cast to `plain_type` would make of the value."""
        return value

    def text_to_seal(self, value: Any) -> str | None:
        writes.refuse_expression(self, value)
        value = self.get_prep_value(value)
        return None if value is None else _texts.to_text(self.fitted(value))

    def from_text(self, text: str) -> Any:
        return self.fitted(_texts.from_text(text, self.python_type))

    @property
    def plain_type(self) -> str:
        return "text"

    def as_text(self, sql: str) -> str:
        # By way of its own type, so that nothing is stored that could not be read again.
        return f"({sql})::{self.plain_type}::text"

    @property
    def legacy_column(self) -> str:
        return str(self.db_column or self.name)

    @property
    def reader_name(self) -> str:
        return self.reader or names.reader(self.legacy_column)

    def get_attname_column(self) -> tuple[str, str]:
        return self.get_attname(), self.new_column or names.new_column(self.legacy_column)

    def deconstruct(self) -> Any:
        name, path, args, options = super().deconstruct()
        ours = {"key": self.key, "new_column": self.new_column, "reader": self.reader}
        return name, path, args, options | {k: v for k, v in ours.items() if v is not None}

    def db_type(self, connection: Any) -> str:
        return "bytea"

    def cast_db_type(self, connection: Any) -> str:
        return self.plain_type

    def get_col(self, alias: str | None, output_field: Any = None) -> Any:
        return (reads.Stored if self.listed else _Plaintext)(alias, self, output_field)

    def get_lookup(self, name: str) -> Any:
        ours = reads.NULL_TESTS | (reads.SEARCHES if self.python_type in (str, int) else {})
        return ours[name] if self.listed and name in ours else super().get_lookup(name)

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
            return self.from_text(column.open_text(value)) if is_stored else value

        return [convert]

    def get_db_prep_value(self, value: Any, connection: Any, prepared: bool = False) -> Any:
        """Whatever passes here goes to the server, as when `full_clean` tries a constraint."""
        if self.listed and value is not None:
            raise needs_plaintext(common.label(self), "in a constraint or an expression")
        return super().get_db_prep_value(value, connection, prepared)

    def get_db_prep_save(self, value: Any, connection: Any) -> _Sealed | None:
        if self.listed and value is not None:
            raise needs_plaintext(common.label(self), "in a constraint or an expression")
        if not hasattr(value, "as_sql"):
            value = super().get_db_prep_save(value, connection)
        return None if value is None else _Sealed(self, value)

    def from_db_value(self, value: Any, expression: Any, connection: Any) -> Any:
        """RETURNING and raw() name the column itself, and so bring the sealed value."""
        if not isinstance(value, bytes | memoryview):
            return value
        if len(value) == MARKER_LEN and isinstance(expression, _Plaintext):
            return models.DEFERRED  # Django then loads it through the reader
        decrypt = extension.function(connection, "aegis_decrypt")
        with connection.cursor() as cursor:
            query = f"SELECT {decrypt}(%s::bytea, %s::text)::{self.plain_type}"
            cursor.execute(query, [value, self.key])
            return cursor.fetchone()[0]


class AegisTextField(_AegisField, models.TextField):
    pass


class AegisCharField(_AegisField, models.CharField):
    pass


class AegisEmailField(_AegisField, models.EmailField):
    pass


class _WholeNumber(_AegisField):
    python_type = int
    bits: int

    def fitted(self, value: int) -> int:
        if not -(2 ** (self.bits - 1)) <= value < 2 ** (self.bits - 1):
            raise DataError(f"{self.plain_type} out of range")
        return value


class AegisIntegerField(_WholeNumber, models.IntegerField):
    plain_type, bits = "integer", 32


class AegisBigIntegerField(_WholeNumber, models.BigIntegerField):
    plain_type, bits = "bigint", 64


class AegisDecimalField(_AegisField, models.DecimalField):
    python_type = Decimal

    def fitted(self, value: Decimal) -> Decimal:
        context = Context(prec=self.max_digits, rounding=ROUND_HALF_UP, traps=[])
        rounded = value.quantize(Decimal(1).scaleb(-self.decimal_places), context=context)
        if rounded.is_nan() and not value.is_nan():
            raise DataError("numeric field overflow")
        return rounded

    @property
    def plain_type(self) -> str:
        return f"numeric({self.max_digits:d}, {self.decimal_places:d})"


class AegisFloatField(_AegisField, models.FloatField):
    plain_type, python_type = "float8", float

    # No cast to float8 on the way in: django-pgcrypto-fields stores 2.0, which that would make 2.
    def as_text(self, sql: str) -> str:
        return f"({sql})::text"

    def cast_db_type(self, connection: Any) -> str:
        return "text"


class AegisDateField(_AegisField, models.DateField):
    plain_type, python_type = "date", dt.date


class AegisDateTimeField(_AegisField, models.DateTimeField):
    python_type = dt.datetime

    def fitted(self, value: dt.datetime) -> dt.datetime:
        if not settings.USE_TZ:
            return value.replace(tzinfo=None)
        return value.astimezone(dt.UTC) if value.tzinfo else value.replace(tzinfo=dt.UTC)

    @property
    def plain_type(self) -> str:
        return "timestamptz" if settings.USE_TZ else "timestamp"


class AegisTimeField(_AegisField, models.TimeField):
    plain_type, python_type = "time", dt.time

    def get_internal_type(self) -> str:
        # Django casts a CASE of a "TimeField" to the column's own type, which is bytea here.
        return "AegisTimeField"


# Only these have one text for each value, and so one tag.
for _field in (AegisTextField, AegisCharField, AegisEmailField):
    for _lookup in (_Exact, _IExact, _In):
        _field.register_lookup(_lookup)
for _number in (AegisIntegerField, AegisBigIntegerField):
    _number.register_lookup(_IntegerExact)
    _number.register_lookup(_In)


class SwitchField(migrations.AlterField):
    """In place of the AlterField that makemigrations writes for a field that became ours."""

    def __init__(
        self,
        model_name: str,
        name: str,
        field: Any,
        preserve_default: bool = True,
        playbook: _schema.PlaybookPath = _USUAL_PLAYBOOK,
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
