"""What the shop does with its players. The deploy leaves this file as it is."""

import os

import django

os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
django.setup()

from django.conf import settings  # noqa: E402
from django.db import connection, migrations, transaction  # noqa: E402
from django.db.migrations.loader import MigrationLoader  # noqa: E402
from django.db.models import Case, Count, F, Max, OuterRef, Subquery, Sum, TextField, Value, When  # noqa: E402
from django.db.models.functions import Concat, Upper  # noqa: E402
from kinds.models import Record  # noqa: E402
from shop.models import Player, Team  # noqa: E402

SERVER_HAS_KEY = not hasattr(settings, "AEGIS_PLAYBOOKS")


def put(name, email):
    Player.objects.update_or_create(name=name, defaults={"email": email})


def resave(name):
    Player.objects.get(name=name).save()


def emails(prefix):
    """Through a join, an alias and a subquery, which must all agree."""
    players = Player.objects.filter(name__startswith=prefix)
    found = {player.name: player.email for player in players.select_related("mentor")}
    inner = Subquery(Player.objects.filter(pk=OuterRef("pk")).values("email"))
    assert dict(players.annotate(inner=inner).values_list("name", "inner")) == found
    typed = Subquery(inner.query, output_field=TextField())
    assert dict(players.annotate(inner=typed).values_list("name", "inner")) == found
    return found


def everyday(tag):
    team = Team.objects.create(name=tag)
    mine = Player.objects.filter(team=team)
    ann = Player.objects.create(name=f"{tag} ann", team=team, email="ann@é.example")
    Player.objects.bulk_create(
        [
            Player(name=f"{tag} bob", team=team, mentor=ann, email="100%s'@b.example"),
            Player(name=f"{tag} cy", team=team, mentor=ann),
        ]
    )
    assert mine.get(email="ann@é.example") == ann
    assert mine.filter(email__in=["ann@é.example", "nobody"]).count() == 1
    assert mine.get(email__isnull=True).name == f"{tag} cy"
    ordered = mine.order_by("-mentor", "name").values_list("email", flat=True)
    assert list(ordered) == ["ann@é.example", "100%s'@b.example", None]
    if SERVER_HAS_KEY:
        assert mine.filter(email__icontains="B.EX").count() == 1
        assert list(ordered.order_by("email")) == ["100%s'@b.example", "ann@é.example", None]
        assert mine.order_by("name")[:2].aggregate(last=Max("email")) == {"last": ann.email}

    mentored = mine.select_related("mentor", "team").order_by("name")
    assert [p.mentor and p.mentor.email for p in mentored] == [None, ann.email, ann.email]
    assert mine.filter(mentor__email=ann.email).count() == 2
    assert Team.objects.get(name=tag, player__email=ann.email) == team
    assert mine.annotate(pupils=Count("player")).get(pupils=2).email == ann.email

    ann.email = "ann@new.example"
    ann.save()
    mine.filter(name=f"{tag} cy").update(email="")
    mine.filter(name=f"{tag} bob").update(email=None)
    assert list(emails(tag).items()).count((f"{tag} ann", "ann@new.example")) == 1
    assert list(ordered.all()) == ["ann@new.example", None, ""]
    ann.email = None
    ann.save(update_fields=["email"])
    ann.refresh_from_db()
    assert ann.email is None
    team.delete()


def advanced(tag):
    """What django-pgcrypto-fields can't do."""
    mine = Player.objects.filter(name__startswith=tag).order_by("name")
    first = Concat(Value("a"), Value("@x")) if SERVER_HAS_KEY else "a@x"
    ann = Player.objects.create(name=f"{tag} ann", email=first)
    bob = Player.objects.create(name=f"{tag} bob", email="b@x")
    assert [player.email for player in mine.defer("email")] == ["a@x", "b@x"]
    ann.email, bob.email = "c@x", None
    Player.objects.bulk_update([ann, bob], ["email"])
    mine.update(
        email=Upper("email")
        if SERVER_HAS_KEY
        else Case(When(pk=ann.pk, then=Value("C@X")), default=F("email"), output_field=TextField())
    )
    assert [player.email for player in mine.all()] == ["C@X", None]
    Player.objects.bulk_create(
        [Player(name=ann.name), Player(name=bob.name, email="d@x")],
        update_conflicts=True,
        update_fields=["email"],
        unique_fields=["name"],
    )
    assert [player.email for player in mine.all()] == [None, "d@x"]
    computed = ("p.email_plain AS email_aegis", "p.email_plain AS email") if SERVER_HAS_KEY else ()
    for select in ("email_aegis", *computed):
        query = f"SELECT id, {select} FROM shop_player p WHERE id = %s"
        assert Player.objects.raw(query, [bob.pk])[0].email == "d@x"
    mine.delete()


def raw_emails(select):
    return {it.name: it.email for it in Player.objects.raw(f"SELECT {select} FROM shop_player")}


def raw_joins(name, other):
    """What raw() loads for a player, and what a save stores, beside other `email` columns."""
    found = set()
    for query in (
        "SELECT * FROM shop_player p JOIN shop_player o ON o.name = %(other)s",
        "SELECT * FROM shop_player p LEFT JOIN shop_player o ON false",
        "SELECT o.email, p.* FROM shop_player p JOIN shop_player o ON o.name = %(other)s",
        "SELECT p.id, email_aegis, o.email FROM shop_player p LEFT JOIN office o ON false",
        "SELECT *, 'computed' AS email FROM shop_player p",
        "SELECT id, email, 'computed' AS email FROM shop_player p",
    ):
        with transaction.atomic():
            connection.cursor().execute("CREATE TEMP TABLE office (email bytea)")
            (player,) = Player.objects.raw(
                f"{query} WHERE p.name = %(name)s", {"name": name, "other": other}
            )
            player.save()
            found |= {player.email, Player.objects.get(name=name).email}
            transaction.set_rollback(True)
    return found


def migrate(*operations):
    """Applies operations, written as in a migration of the shop, and takes them back."""
    from django.db import models

    from aegis_migrate.integrations import django as aegis

    migration = migrations.Migration("later", "shop")
    names = vars(migrations) | vars(aegis) | {"models": models}
    migration.operations = [eval(each, names) for each in operations]
    with transaction.atomic():
        with connection.schema_editor() as editor:
            migration.apply(MigrationLoader(None).project_state(), editor)
        transaction.set_rollback(True)


def bulk_put(changes):
    players = list(Player.objects.filter(name__in=changes))
    for player in players:
        player.email = changes[player.name]
    Player.objects.bulk_update(players, ["email"])


def add_record(values, in_bulk=False):
    if not in_bulk:
        return Record.objects.create(**values).pk
    pk = Record.objects.create(char="").pk
    Record.objects.bulk_update([Record(pk=pk, **values)], list(values))
    return pk


def record(pk, names):
    found = Record.objects.get(pk=pk)
    return {name: getattr(found, name) for name in names}


def count_records(**lookups):
    return Record.objects.filter(**lookups).count()


def divide_integers(by):
    Record.objects.update(integer=F("integer") / by)
    return Record.objects.aggregate(total=Sum("integer"))["total"]


def probe(name, *args):
    import probes

    return getattr(probes, name)(*args)
