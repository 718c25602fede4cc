"""The ORM types, with the table's schema and pg_aegis's off the search_path."""

import os
import subprocess
import sys

import psycopg
import pytest
import sqlalchemy as sa

from aegis_migrate.integrations.sqlalchemy import AegisType
from support.project import create_player

DJANGO_SETUP = """
import os, django
from django.conf import settings
from django.db import connection, migrations, models
from django.db.migrations.state import ProjectState
from psycopg.conninfo import conninfo_to_dict
from aegis_migrate.integrations.django import AegisIntegerField, AegisTextField

given = conninfo_to_dict(os.environ["AEGIS_MIGRATE_DSN"])
engine = {"ENGINE": "django.db.backends.postgresql", "NAME": given.pop("dbname")}
settings.configure(DATABASES={"default": engine | {"OPTIONS": given}})
django.setup()
"""
DJANGO = """
class Player(models.Model):
    id = models.BigIntegerField(primary_key=True)
    pii = AegisTextField(key="pii", null=True)
    class Meta:
        app_label, db_table = "clinic", '"Clinic"."player"'

rows = Player.objects
assert rows.get(pii="secret 1").id == 1
rows.filter(id=1).update(pii=None)
rows.bulk_update([Player(id=2, pii=None), Player(id=3, pii="three")], ["pii"])
rows.filter(id__in=rows.filter(pii="secret 4").values("id")).update(pii=models.F("pii"))
rows.create(id=5, pii="five")
assert rows.raw('SELECT id, pii_aegis FROM "Clinic".player WHERE id = 5')[0].pii == "five"

migration = migrations.Migration("first", "clinic")
migration.operations = [
    migrations.CreateModel("Other", [("id", models.AutoField(primary_key=True))]),
    migrations.AddField("Other", "pii", AegisTextField(key="pii", null=True)),
]
with connection.schema_editor() as editor:
    migration.apply(ProjectState(), editor)
"""


def with_django(project, code=DJANGO):
    command = [sys.executable, "-c", DJANGO_SETUP + code]
    done = subprocess.run(command, env=os.environ | project.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def with_sqlalchemy(project):
    table = sa.Table(
        "player",
        sa.MetaData(schema="tenant"),
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("pii_aegis", AegisType("pii"), key="pii"),
    )
    engine = sa.create_engine(
        "postgresql+psycopg://",
        creator=lambda: psycopg.connect(project.db.dsn),
        execution_options={"schema_translate_map": {"tenant": "Clinic"}},
    )
    with engine.begin() as connection:
        for source in (table, table.alias()):
            assert connection.scalar(sa.select(source.c.id).where(source.c.pii == "secret 1")) == 1
        connection.execute(table.update().where(table.c.id < 3).values(pii=None))
        connection.execute(table.update().where(table.c.id == 3).values(pii="three"))
        insert = table.insert().values(id=5, pii="five").returning(table.c.pii)
        assert connection.scalar(insert) == "five"
    engine.dispose()


@pytest.mark.parametrize("write", [with_django, with_sqlalchemy])
def test_rows_are_read_written_and_erased(project, write):
    conn = project.db.conn
    conn.execute('CREATE SCHEMA "Clinic"; CREATE SCHEMA "Ext"')
    conn.execute('CREATE EXTENSION pg_aegis SCHEMA "Ext"')
    create_player(project.db, 4, table='"Clinic".player')
    project.write({"table": '"Clinic".player'}).to(3)
    write(project)
    read = conn.execute('SELECT "Clinic".pii_plain(p) FROM "Clinic".player p ORDER BY id')
    assert [row[0] for row in read] == [None, None, "three", "secret 4", "five"]


@pytest.mark.slow
def test_a_role_setting_from_a_database_of_another_encoding_is_read(project, make_db):
    db = project.db
    create_player(db, 3)
    db.track_statements()
    role = db.create_role()
    db.conn.execute(f"GRANT ALL ON player TO {role}")
    make_db(encoding="LATIN1").conn.execute(f"ALTER ROLE {role} SET search_path = 'café'")
    try:
        project.write({"roles": [role]}).to(4)
        assert f"not on the search_path of {role}" in project.run("doctor", expect=None).out
        project.run("drop", "--yes")
    finally:
        db.conn.execute(f"ALTER ROLE {role} RESET ALL")
