"""A Django project crosses from django-pgcrypto-fields, by the manual's recipe."""

import os
import re
import shutil
import subprocess
import sys
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest

from applications.helpers import apply_diff, copy_project, cross
from support.ledger import PASSPHRASE

PLAYER = {"table": "shop_player", "column": "email"}
VALUES = {
    "text": "é\n\\x00 %s",
    "char": "longer than five",
    "integer": -70,
    "big": 2**40,
    "amount": Decimal("12.50"),
    "ratio": 2.0,
    "day": date(1999, 12, 31),
    "moment": datetime(2024, 7, 1, 12, 30, 0, 5000, UTC),
    "hour": time(23, 59, 1),
}
COLUMNS = ["Free Text", *list(VALUES)[1:]]
RECORD = [{"table": "kinds_record", "column": column} for column in COLUMNS]


def manage(folder, env, *args, expect=0):
    done = subprocess.run(
        [sys.executable, "manage.py", *args],
        cwd=folder,
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == expect, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def sources(server, tmp_path_factory):
    """The project's folder before the deploy, and after it."""
    env = {"AEGIS_MIGRATE_DSN": server.dsn(), "PII_PASSPHRASE": PASSPHRASE}
    old, new = (copy_project("django", tmp_path_factory.mktemp(name)) for name in ("old", "new"))
    apply_diff(new, "shop/models.py")
    kinds = new / "kinds/models.py"
    text = kinds.read_text().replace(
        "from pgcrypto import fields", "from aegis_migrate.integrations import django as fields"
    )
    kinds.write_text(re.sub(r"(\w+)PGPSymmetricKeyField\(", r'Aegis\1Field(key="pii", ', text))
    manage(new, env, "makemigrations", "-n", "aegis")
    apply_diff(new, "shop/migrations/0002_aegis.py")
    written = new / "kinds/migrations/0002_aegis.py"
    switch = "aegis_migrate.integrations.django.SwitchField"
    written.write_text(written.read_text().replace("migrations.AlterField", switch))
    return old, new


@pytest.fixture
def folders(sources, project):
    project.write(PLAYER, *RECORD)
    for name in ("aegis-migrate.toml", "root.key"):
        shutil.copy(project.folder / name, sources[1])
    return sources


def stored_texts(db, pk):
    opened = ", ".join(f'pgp_sym_decrypt("{column}", %(key)s)' for column in COLUMNS)
    query = f"SELECT {opened} FROM kinds_record WHERE id = %(pk)s"
    return db.conn.execute(query, {"key": PASSPHRASE, "pk": pk}).fetchone()


def tables(project):
    """The columns, constraints and readers, in an order that does not depend on their history."""
    query = """SELECT attrelid::regclass::text, concat_ws(' ', attname, atttypid::regtype,
            attnotnull, attstorage)
        FROM pg_attribute WHERE attrelid::regclass::text IN ('shop_player', 'kinds_record')
            AND attnum > 0 AND NOT attisdropped
        UNION SELECT conname, pg_get_constraintdef(oid) FROM pg_constraint
        WHERE contype = 'c' AND connamespace = 'public'::regnamespace
        UNION SELECT proname, pg_get_functiondef(oid) FROM pg_proc WHERE proname ~ '_plain$'"""
    return set(project.db.conn.execute(query))


def alter(options):
    return f"AlterField('player', 'email', AegisEmailField(key='pii', {options}))"


AFTER_THE_DROP = (
    alter("null=False"),
    "RemoveField('player', 'email')",
    "RenameField('player', 'email', 'mail')",
)


def try_migrations_before_the_drop(new):
    new.migrate(alter("null=True, max_length=300, default='a@x'"))
    for message, operations in {
        "after `aegis-migrate drop`": AFTER_THE_DROP,
        "with a default": ["AddField('player', 'pin', AegisTextField(key='pii', default='0'))"],
        "can't change `null`": ["SwitchField('player', 'email', AegisEmailField(key='pii'))"],
        "copy the values": ["AlterField('player', 'email', models.TextField(null=True))"],
    }.items():
        for operation in operations:
            with pytest.raises(AssertionError, match=message):
                new.migrate(operation)


AUDITED = PLAYER | {"table": "audit"}


def add_audit_table(db):
    db.conn.execute(
        """CREATE TABLE audit (LIKE shop_player);
        CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO audit SELECT OLD.*; RETURN NULL; END';
        CREATE TRIGGER keep AFTER UPDATE ON shop_player FOR EACH ROW EXECUTE FUNCTION keep()"""
    )


def test_a_fresh_database_converts_the_table_that_a_trigger_fills(project, folders):
    project.write(PLAYER, *RECORD, AUDITED | {"reader": False}, PLAYER | {"table": "unrelated"})
    shutil.copy(project.playbook, folders[1])
    manage(folders[1], project.env, "migrate", "shop", "0001")
    add_audit_table(project.db)
    project.db.conn.execute("CREATE TABLE unrelated (email bytea)")
    manage(folders[1], project.env, "migrate")
    assert not project.db.one(
        "SELECT count(a.email_aegis) + count(u.email) FROM audit a, unrelated u"
    )


def test_the_project_crosses_and_a_fresh_database_ends_the_same(
    project, folders, start_version, make_db, make_project
):
    before, after = folders
    manage(before, project.env, "migrate")
    old = start_version(before)

    def deploy():
        manage(after, project.env, "migrate")
        return start_version(after)

    new = cross(project, old, deploy)
    assert new.record(new.add_record(VALUES), list(VALUES)) == VALUES
    assert "No changes" in manage(after, project.env, "makemigrations", "--check")

    fresh = make_project(make_db())
    manage(after, fresh.env, "migrate")
    assert tables(fresh) == tables(project)
    tested = start_version(after, fresh.env)
    tested.migrate("AlterField('player', 'email', models.BinaryField(null=True))")
    tested.everyday("fresh")
    tested.advanced("fresh")
    refusal = manage(after, fresh.env, "migrate", "shop", "0001", expect=1)
    assert "rollback --to 4" in refusal


def test_each_kind_keeps_its_type_and_its_stored_text(project, folders, start_version):
    before, after = folders
    project.write(PLAYER, *RECORD)
    manage(before, project.env, "migrate")
    old, new = start_version(before), start_version(after)
    # The old library fails to write a Decimal on this Django, so that is stored as it once was.
    first = old.add_record(VALUES | {"amount": None})
    project.db.conn.execute(
        "UPDATE kinds_record SET amount = pgp_sym_encrypt('12.50', %s)", (PASSPHRASE,)
    )
    # The shop has no rows yet, and still must not be taken for a fresh database.
    assert "`aegis-migrate run`" in manage(after, project.env, "migrate", "shop", expect=1)
    old.put("older", "old@x")
    old.put("empty", None)
    project.to(2)
    assert "closed" in manage(after, project.env, "migrate", "shop", expect=1)
    project.to(3)
    new.put("filled", "new@x")
    for select in ("*", "id, name, email_aegis", "id, name, email"):
        assert new.raw_emails(select) == {"older": "old@x", "empty": None, "filled": "new@x"}
    assert new.raw_joins("older", "filled") == {"old@x"}
    assert new.raw_joins("filled", "older") == {"new@x"}
    try_migrations_before_the_drop(new)
    erase = "apps.get_model('shop.Player').objects.update(email=None)"
    new.migrate(f"RunPython(lambda apps, _: {erase})")

    for pk in (first, new.add_record(VALUES), new.add_record(VALUES, in_bulk=True)):
        assert stored_texts(project.db, pk) == stored_texts(project.db, first)
        found = new.record(pk, list(VALUES))
        assert found == VALUES
        assert list(map(type, found.values())) == list(map(type, VALUES.values()))
    assert new.count_records(**VALUES) == 3
    assert new.divide_integers(3.0) == -23 * 3
    assert old.record(first, ["integer"]) == {"integer": -23}
    with pytest.raises(AssertionError, match="integer out of range"):
        new.add_record({"char": "", "integer": 2**40})

    empty = dict.fromkeys(VALUES) | {"char": ""}
    assert new.record(new.add_record(empty, in_bulk=True), list(empty)) == empty


def test_a_field_that_differs_from_the_playbook_is_refused(project, folders):
    playbook = folders[1] / "aegis-migrate.toml"
    playbook.write_text(playbook.read_text().replace('key = "pii"', 'key = "other"'))
    assert "must be the playbook's" in manage(folders[1], project.env, "migrate", expect=1)
