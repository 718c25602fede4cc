"""The Django project in application mode, as a plain owner on a server with no extension."""

import json
import shutil

import pytest

from applications import hosting
from applications.helpers import apply_diff, as_owner
from applications.test_django import (  # noqa: F401
    AFTER_THE_DROP,
    AUDITED,
    PLAYER,
    RECORD,
    VALUES,
    add_audit_table,
    manage,
    sources,
    stored_texts,
    try_migrations_before_the_drop,
)
from support.ledger import PASSPHRASE
from support.pgbouncer import pgbouncer

# The new version is given no passphrase that works.
NO_SECRET = {"PII_PASSPHRASE": "not the passphrase"}
EMAIL = PLAYER | {"key": "pii", "lookup": "caseless"}


@pytest.fixture
def project(hosted):
    return hosted


@pytest.fixture
def folders(sources, project):  # noqa: F811
    """The old version's folder, and the project's own, which holds the new version."""
    before, after = sources
    ignore = shutil.ignore_patterns("aegis-migrate.toml", "root.key", "__pycache__")
    shutil.copytree(after, project.folder, dirs_exist_ok=True, ignore=ignore)
    apply_diff(project.folder, "settings.py")
    manage(before, project.env, "migrate")
    return before, project.folder


def write(project, email=EMAIL, *others, **options):
    """A lookup belongs to its key, so the other kinds get a key of their own."""
    for name in ("kinds/models.py", "kinds/migrations/0002_aegis.py"):
        path = project.folder / name
        path.write_text(path.read_text().replace('"pii"', '"kinds"').replace("'pii'", "'kinds'"))
    kinds = [each | {"key": "kinds"} for each in RECORD]
    project.write(email, *kinds, *others, dual_write="application", **options)


@pytest.mark.slow
def test_the_project_keeps_serving_through_every_phase(project, folders, start_version):
    before, after = folders
    write(project, backfill={"bypass": "owner"})
    hosting.guard(project.db, "shop_player")
    with pgbouncer(project.db) as dsn:
        project.env["AEGIS_MIGRATE_DSN"] = dsn

        def deploy():
            manage(after, project.env | NO_SECRET, "migrate")
            return start_version(after, NO_SECRET)

        hosting.cross_hosted(project, "shop_player", lambda: start_version(before), deploy).stop()
        project.run("keys", "forget-legacy", "--yes")
        start_version(after, NO_SECRET).everyday("with no legacy secret")


def test_queries_give_the_right_answer_or_an_error(project, folders, start_version):
    before, after = folders
    write(project)
    old, new = start_version(before), start_version(after, NO_SECRET)
    old.put("unfilled", "old@é")
    old.put("empty", None)
    first = old.add_record(VALUES | {"amount": None})
    project.db.conn.execute(
        "UPDATE kinds_record SET amount = pgp_sym_encrypt('12.50', %s)", (PASSPHRASE,)
    )
    with pytest.raises(AssertionError, match="Run `aegis-migrate add-columns`"):
        new.emails("")
    project.to(2)
    new.put("filled", "new@é")
    assert old.emails("") == {"unfilled": "old@é", "empty": None, "filled": "new@é"}
    assert project.db.one("SELECT array_agg(name) FROM shop_player WHERE email_aegis > ''") == [
        "filled"
    ]
    for select in ("*", "id, name, email_aegis", "id, name, email"):
        assert new.raw_emails(select) == old.emails("")
    assert new.raw_joins("unfilled", "filled") == {"old@é"}
    assert new.raw_joins("filled", "unfilled") == {"new@é"}
    try_migrations_before_the_drop(new)
    new.probe("wrong_key")
    new.probe("refusals")
    new.probe("queries", "filled", "new@é")
    new.probe("read_in_a_fork", "unfilled", "old@é")
    assert "visible" not in new.probe("statements_of_a_write", "visible")
    new.put("unfilled", None)
    assert old.emails("unfilled") == {"unfilled": None}
    old.put("unfilled", "old@é")
    new.probe("queries", "unfilled", "old@é")
    new.everyday("all")
    new.advanced("all")

    for pk in (first, new.add_record(VALUES), new.add_record(VALUES, in_bulk=True)):
        assert stored_texts(project.db, pk) == stored_texts(project.db, first)
        found = new.record(pk, list(VALUES))
        assert found == VALUES
        assert list(map(type, found.values())) == list(map(type, VALUES.values()))
    new.probe("subqueries_and_unions_of_kinds", first, VALUES)
    with pytest.raises(AssertionError, match="needs a lookup"):
        new.count_records(char="")


def add_a_new_field(folder, env):
    """By the manual's recipe, on a table that has rows."""
    (folder / "pin.toml").write_text(
        'version = 2\nname = "pin"\nkeys.root.file = "root.key"\n'
        'cutover.dual_write = "application"\n'
        '[[columns]]\ntable = "shop_player"\ncolumn = "pin"\nkey = "pin"\nlegacy.form = "plain"\n'
    )
    field = 'AegisEmailField(key="pin", null=True)'
    (folder / "shop/migrations/0003_pin.py").write_text(
        f"""from django.db import migrations
from aegis_migrate.integrations.django import AegisEmailField, SwitchField
class Migration(migrations.Migration):
    dependencies = [("shop", "0002_aegis")]
    operations = [
        migrations.AddField("player", "pin", {field}),
        SwitchField("player", "pin", {field}, playbook="pin.toml"),
    ]
"""
    )
    for name, line in (
        ("shop/models.py", f"    pin = {field}"),
        ("settings.py", 'AEGIS_PLAYBOOKS += ["pin.toml"]'),
    ):
        (folder / name).write_text(f"{(folder / name).read_text()}{line}\n")
    use = (
        "from django.core.management import call_command; call_command('migrate');"
        "from shop.models import Player; Player.objects.update(pin='1234');"
        "print({it.pin for it in Player.objects.all()})"
    )
    assert "{'1234'}" in manage(folder, env, "shell", "-c", use)


@pytest.mark.slow
def test_a_fresh_database_needs_no_extension(
    project, folders, start_version, stock_server, make_db
):
    after = folders[1]
    write(project, EMAIL | {"unique": True}, EMAIL | AUDITED)
    db = as_owner(make_db(server=stock_server))
    env = {"AEGIS_MIGRATE_DSN": db.dsn} | NO_SECRET
    manage(after, env, "migrate", "shop", "0001")
    add_audit_table(db)
    manage(after, env, "migrate")
    new = start_version(after, env)
    new.put("ann", "ann@é")
    new.probe("queries", "ann", "ann@é")
    assert db.one("SELECT count(email_aegis) FROM audit") > 0
    for operation in AFTER_THE_DROP:
        new.migrate(operation)
    new.advanced("fresh")

    db.conn.execute("ALTER TABLE audit ADD pin_aegis bytea")
    add_a_new_field(after, env)

    # Django's test runner can drop its database, though the fields hold a connection of their own.
    (after / "shop/tests.py").write_text(
        "from django.test import TestCase\nimport service\n"
        "class Test(TestCase):\n    def test(self): service.everyday('tested')\n"
    )
    env["AEGIS_MIGRATE_DSN"] = stock_server.dsn(db.name)
    assert "Ran 1 test" in manage(after, env, "test", "--noinput", "shop")

    settings = after / "settings.py"
    settings.write_text(settings.read_text().replace("AEGIS_PLAYBOOKS", "FORGOTTEN"))
    assert "Add AEGIS_PLAYBOOKS" in manage(after, project.env, "migrate", "--skip-checks", expect=1)
    start_version(after, env).probe("without_the_setting")


@pytest.mark.slow
def test_each_tenant_keeps_its_own_passphrase(project, folders, start_version):
    project.env["TENANTS"] = json.dumps({"a": "secret of a", "b": "secret of b"})
    write(project, EMAIL | {"legacy.secret_by": "name", "legacy.secret": {"env": "TENANTS"}})
    project.to(2)
    start_version(folders[1], NO_SECRET).probe("write_for_tenants")
    query = "SELECT array_agg(pgp_sym_decrypt(email, 'secret of ' || name) ORDER BY name)"
    assert project.db.one(f"{query} FROM shop_player") == ["of a", "of b"]
