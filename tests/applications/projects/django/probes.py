"""What a test asks of the new version in application mode. `service.probe` calls these."""

import asyncio
import os
from unittest.mock import patch

import pytest
from django.core import checks
from django.db import connection, models
from django.db.models import F, Max, OuterRef, Prefetch, Subquery, Value
from django.db.models.functions import Upper
from django.test.utils import CaptureQueriesContext
from kinds.models import Record
from shop.models import Player, Team

from aegis_migrate.integrations import AegisMigrateError

players = Player.objects.all()
NOTHING = Value(None, models.BinaryField())


def refusals():
    """Each of these would work on ciphertext. The table of calls has the usual ones."""
    own = Subquery(players.filter(pk=OuterRef("pk")).values("email"))
    only = players.values_list("email")
    keyed, mentors = players.values_list("id", "email"), players.values_list("id", "mentor__email")
    for use in (
        lambda: list(players.annotate(it=Subquery(only, template="(%(subquery)s LIMIT 1)::text"))),
        lambda: list(players.order_by(Subquery(only.union(only, all=True)[:1]))),
        lambda: list(keyed.intersection(mentors)),
        lambda: list(keyed.difference(keyed.union(mentors, all=True))),
        lambda: list(players.values_list("name").union(only, all=True)),
        lambda: list(players.values_list(NOTHING).union(only, all=True)),
        lambda: list(players.annotate(it=Upper(own))),
        lambda: list(only.union(only)),
        lambda: players.annotate(it=F("email"))[:2].aggregate(Max("it")),
        lambda: Player(name="computed", email=Upper(Value("a"))).save(),
    ):
        with pytest.raises(AegisMigrateError, match=r"shop\.Player\.email is encrypted"):
            use()


def queries(name, email):
    """Each finds this row, and the count of statements does not depend on the rows."""
    row = players.filter(name=name)
    with CaptureQueriesContext(connection) as seen:
        assert email in [each.email for each in players.select_related("mentor").distinct()]
        assert {"email": email} in players.values("email")
        assert email in [each.email for each in players.raw("SELECT * FROM shop_player")]
    assert len(seen) == 3
    assert players.distinct().count() == players.count()
    assert row.union(row).get().email == row.only("email").get().email == email
    assert email in [each.email for each in players.iterator(chunk_size=2)]
    row.update(team=Team.objects.create())
    sliced = Prefetch("player_set", players.order_by("name")[:1], to_attr="first")
    assert Team.objects.prefetch_related(sliced).get(player__name=name).first[0].email == email

    keyed = row.values_list("email", "id")
    assert [each[0] for each in keyed.intersection(players.values_list("email", "id"))] == [email]
    ids = row.values("id").union(row.values("id"))
    assert len(keyed.filter(pk__in=ids).union(keyed.filter(pk__in=ids))) == 1
    padded = keyed.union(row.values_list("mentor__email", "id"), all=True)
    assert [each[0] for each in padded] == [email, None]
    padded = row.values_list("id", "email").union(row.values_list("id", NOTHING), all=True)
    assert [each[1] for each in padded] == [email, None]

    shouted = email.encode().upper().decode()  # the locale C has no upper case for é
    assert players.get(email=email).name == players.get(email__iexact=shouted).name == name
    assert players.exclude(email=email).count() == players.count() - 1
    assert players.exclude(email__iexact=email).count() == players.count() - 1

    async def in_a_loop():
        found = await players.aget(email=email)
        await found.asave()
        return [each.email async for each in row]

    assert asyncio.run(in_a_loop()) == [email]


def subqueries_and_unions_of_kinds(pk, values):
    row = Record.objects.filter(pk=pk)
    for name, kind in (("integer", models.IntegerField), ("moment", models.DateTimeField)):
        typed = row.annotate(it=Subquery(row.values(name), output_field=kind()))
        assert typed.get().it == row.annotate(outer=typed.values("it")).get().outer == values[name]
    with pytest.raises(AegisMigrateError, match="with another field"):
        list(row.values_list("text").union(row.values_list("char"), all=True))


def wrong_key():
    with patch.object(Player._meta.get_field("email"), "key", "other"):
        for use in (players.first, lambda: players.update(email="a")):
            with pytest.raises(AegisMigrateError, match="the playbook gives it 'pii'"):
                use()


def without_the_setting():
    assert "aegis_migrate.E001" in {each.id for each in checks.run_checks()}
    assert "email_plain" in str(players.query)
    assert connection.connection is None
    with CaptureQueriesContext(connection) as seen:
        for use in (Player(email="a").save, players.filter(email__contains="a").count):
            with pytest.raises(AegisMigrateError, match="AEGIS_PLAYBOOKS"):
                use()
    assert not seen.captured_queries


def statements_of_a_write(email):
    with CaptureQueriesContext(connection) as seen:
        player = Player.objects.create(name="logged", email=email)
        player.save()
        Player.objects.bulk_update([player], ["email"])
        players.filter(email=email).delete()
    return "\n".join(each["sql"] for each in seen)


def read_in_a_fork(name, email):
    connection.close()
    if not (child := os.fork()):
        try:
            os._exit(players.get(name=name).email != email)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def write_for_tenants():
    """The column `name` chooses the secret, and `a` and `b` have one each."""
    ann, bob = Player.objects.bulk_create([Player(name=it, email="first") for it in "ab"])
    ann.email, bob.email = "of a", "of b"
    Player.objects.bulk_update([ann, bob], ["email", "name"])
    ann.save()
    assert dict(players.values_list("name", "email")) == {"a": "of a", "b": "of b"}
    with pytest.raises(AegisMigrateError, match="without name, which chooses its secret"):
        ann.save(update_fields=["email"])
    with pytest.raises(AegisMigrateError, match="its tenant has no secret"):
        Player.objects.create(name="c", email="of c")
