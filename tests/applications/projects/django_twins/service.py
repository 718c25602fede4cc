"""The same models with our fields and with Django's, and a way to run one call on either."""

import datetime as dt
import os
from decimal import Decimal

import django
from django.conf import settings
from django.contrib.postgres import aggregates, expressions
from django.core import exceptions, serializers
from django.db import Error, connection, models, transaction
from django.db.models import functions
from django.test.utils import CaptureQueriesContext
from psycopg.conninfo import conninfo_to_dict

from aegis_migrate.integrations import AegisMigrateError
from aegis_migrate.integrations import django as aegis

APPS = ["plain", "pgp", "twin"]  # our fields on columns of these legacy forms, and Django's own
given = conninfo_to_dict(os.environ["AEGIS_MIGRATE_DSN"])
given["options"] = "-c pg_stat_statements.track=none"  # the gates would parse every call
database = {"ENGINE": "django.db.backends.postgresql", "NAME": given.pop("dbname")}
settings.configure(
    DATABASES={"default": database | {"OPTIONS": given}},
    INSTALLED_APPS=APPS,
    AEGIS_PLAYBOOKS=["aegis-migrate.toml"],
    DEFAULT_AUTO_FIELD="django.db.models.AutoField",
    USE_TZ=True,
    TIME_ZONE="Europe/Lisbon",
)
django.setup()

FIELDS = {
    "email": ("EmailField", {"unique": True}),
    "nick": ("CharField", {"max_length": 8}),
    "note": ("TextField", {}),
    "age": ("IntegerField", {}),
    "big": ("BigIntegerField", {}),
    "amount": ("DecimalField", {"max_digits": 8, "decimal_places": 2}),
    "ratio": ("FloatField", {}),
    "day": ("DateField", {}),
    "moment": ("DateTimeField", {}),
    "hour": ("TimeField", {}),
    "small": ("IntegerField", {}),
    "single": ("FloatField", {}),
    **dict.fromkeys(("code", "handle", "word", "loose", "padded"), ("TextField", {})),
    **dict.fromkeys(("ip", "token", "doc", "mood"), ("TextField", {})),
}
TYPES = {"ip": "inet", "token": "uuid", "doc": "jsonb", "mood": "mood"}


class AsText(models.TextField):
    """Django's text field on a column of another type."""

    def db_type(self, connection):
        return TYPES[self.name]

    def from_db_value(self, value, *_):
        return value and str(value)


def names_for(app):
    """What a call may name."""

    def field(name, kind, options):
        if app != "twin":
            return getattr(aegis, f"Aegis{kind}")(
                key=f"{app}_{name}", null=True, blank=True, **options
            )
        made = AsText if name in TYPES else getattr(models, kind)
        return made(null=True, blank=True, **options)

    def model(name, /, **fields):
        meta = type("Meta", (), {"app_label": app, "ordering": ["id"]})
        return type(name, (models.Model,), {"__module__": app, "Meta": meta, **fields})

    team = model("Team", name=models.TextField())
    person = model(
        "Person",
        name=models.TextField(blank=True),
        team=models.ForeignKey(team, models.CASCADE, null=True, blank=True),
        boss=models.ForeignKey("self", models.SET_NULL, null=True, blank=True),
        **{name: field(name, *each) for name, each in FIELDS.items()},
    )
    card = model(
        "Card",
        name=models.TextField(),
        number=field("number", "TextField", {"unique": True}),
        serial=field("serial", "IntegerField", {}),
    )

    def matches(name, *texts):
        """Stores the texts, and searches for each without case."""
        person.objects.bulk_create(person(**{name: each}) for each in texts)
        sought = (*texts, *map(str.upper, texts))
        return [ids(person.objects.filter(**{f"{name}__iexact": each})) for each in sought]

    return {
        **{
            name: value
            for module in (models, functions, aggregates, expressions, dt)
            for name, value in vars(module).items()
        },
        **{each.__name__: each for each in (team, person, card, matches, Decimal)},
        **{each.__name__: each for each in (ids, saved, upsert, tenant, plan, error_of)},
        "teams": team.objects,
        "rows": person.objects,
        "cards": card.objects,
        "same": person.objects.filter(pk=models.OuterRef("pk")),
        "serialize": lambda rows: [it["fields"] for it in serializers.serialize("python", rows)],
    }


def ids(rows):
    return sorted(rows.values_list("id", flat=True))


def saved(row, update_fields=None, **values):
    vars(row).update(values)
    row.save(update_fields=update_fields)
    row.refresh_from_db()
    return row


def upsert(unique, updated, *rows):
    options = {"update_conflicts": True, "unique_fields": unique, "update_fields": updated}
    return [each.pk for each in type(rows[0]).objects.bulk_create(rows, **options)]


def tenant(schema):
    connection.cursor().execute(f"SET LOCAL search_path = {schema}, public")


def error_of(call):
    try:
        call()
    except exceptions.ValidationError as error:
        return sorted(getattr(error, "error_dict", ["invalid"]))
    return None


def plan(rows, may_scan):
    """The rows' ids, the statements that fetch them, and what those read."""
    connection.cursor().execute(f"SET LOCAL enable_seqscan = {may_scan}")
    with CaptureQueriesContext(connection) as seen:
        found = ids(rows)
    return found, len(seen), rows.order_by().explain(analyze=True)


def shown(value):
    """With types and scales, which `==` would overlook. Django itself stores -0.0 as 0.0."""
    if isinstance(value, models.Model):
        loaded = {it.attname: getattr(value, it.attname) for it in value._meta.concrete_fields}
        return shown(loaded)
    if isinstance(value, dict):
        return {key: shown(each) for key, each in value.items()}
    if isinstance(value, list | tuple | models.QuerySet | models.query.RawQuerySet):
        return [shown(each) for each in value]
    return repr(value + 0 if isinstance(value, float) else value)


def outcome(app, call):
    """What the call gives and leaves in the tables, or its error. It is then rolled back."""
    names = NAMES[app]
    with transaction.atomic():
        try:
            tenant("north")
            connection.cursor().execute("SELECT setval('ids', 100000)")
            with CaptureQueriesContext(connection) as seen:
                result = shown(eval(call, dict(names)))
            if all(each["sql"].startswith(("SELECT", "(", "SET", "EXPLAIN")) for each in seen):
                return {"result": result}
            newest = names["cards"].order_by("-id")[:5]
            return {"result": result, "left": shown([names["rows"].all(), newest])}
        except AegisMigrateError as error:
            return {"refusal": str(error)}
        except (Error, exceptions.ObjectDoesNotExist, exceptions.FieldError) as error:
            return {"error": type(error).__name__, "message": str(error)}
        finally:
            transaction.set_rollback(True)


NAMES = {app: names_for(app) for app in APPS}
