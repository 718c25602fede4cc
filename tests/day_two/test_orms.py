"""The ORMs' fresh databases are recorded, with born-sealed columns and tenants too."""

import os
import subprocess
import sys
from decimal import Decimal

import pytest
import sqlalchemy as sa

from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.integrations.sqlalchemy import AegisType, prepare_schema, use_playbook
from day_two.helpers import born, create_tenant, tenants

MODES = pytest.mark.parametrize("mode", ["trigger", "application"])
CUSTOMER = sa.Table(
    "customer",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("email_aegis", AegisType("email"), key="email"),
    sa.Column("fee_aegis", AegisType("fee", sa.Numeric(6, 2)), key="fee"),
)
DJANGO = """
import os, sys, django
from django.conf import settings
from django.db import connection, migrations, models
from django.db.migrations.state import ProjectState
from psycopg.conninfo import conninfo_to_dict
from aegis_migrate.integrations.django import AegisTextField, SwitchField

login = conninfo_to_dict(os.environ["AEGIS_MIGRATE_DSN"])
database = {name.upper(): login[name] for name in ("host", "port", "user", "password")}
database |= {"ENGINE": "django.db.backends.postgresql", "NAME": login["dbname"]}
database["OPTIONS"] = {"options": f"-c search_path={sys.argv[1]},public"}
settings.configure(DATABASES={"default": database}, AEGIS_PLAYBOOKS=["aegis-migrate.toml"])
django.setup()

migration = migrations.Migration("initial", "shop")
columns = [("id", models.AutoField(primary_key=True)), ("email", models.BinaryField(null=True))]
migration.operations = [
    migrations.CreateModel("Customer", columns, {"db_table": "customer"}),
    SwitchField("customer", "email", AegisTextField(key="email", null=True)),
    migrations.AddField("customer", "fee", AegisTextField(key="fee", null=True)),
    SwitchField("customer", "fee", AegisTextField(key="fee", null=True)),
]
with connection.schema_editor() as editor:
    customers = migration.apply(ProjectState(), editor).apps.get_model("shop", "Customer").objects
customers.create(email=f"a@{sys.argv[1]}", fee="free")
print(*customers.values_list("email", "fee").get(email=f"a@{sys.argv[1]}"))
"""


def write(project, mode, kind):
    columns = tenants(key="email", lookup="exact"), tenants(**born("fee", kind, roles=["postgres"]))
    project.write(*columns, dual_write=mode, root={"file": str(project.folder / "root.key")})


def require_recorded(project):
    status = project.status()
    assert (status["phase"], status["changes"]) == (5, [])
    assert project.run("apply", "--dry-run").out == "-- Nothing to do.\n"
    project.run("doctor")
    assert project.run("verify", "--json").json["rows"] == 2  # one for each tenant
    project.run("keys", "rotate", "fee")
    project.run("keys", "retire", "fee", 1, expect=3)


@MODES
def test_prepare_schema(project, mode):
    db = project.db
    write(project, mode, "numeric(6,2)")
    engine = sa.create_engine("postgresql+psycopg://", creator=lambda: db.connect(autocommit=False))
    use_playbook(engine, project.playbook, dsn=db.dsn)

    def of(tenant):
        return engine.execution_options(schema_translate_map={None: tenant}).begin()

    create_tenant(db, "tenant_old", rows=0)
    create_tenant(db, "other", rows=1)
    for tenant in ("tenant_old", "tenant_new"):
        db.conn.execute(f"CREATE SCHEMA IF NOT EXISTS {tenant}")
        with of(tenant) as connection:
            CUSTOMER.create(connection, checkfirst=True)
            prepare_schema(connection, project.playbook)
        with of(tenant) as connection:
            connection.execute(CUSTOMER.insert(), {"id": 1, "email": tenant, "fee": Decimal("1.5")})
            row = connection.execute(CUSTOMER.select().filter_by(email=tenant)).one()
            assert (row[1], str(row[2])) == (tenant, "1.50")
        with of(tenant) as connection, pytest.raises((sa.exc.StatementError, AegisMigrateError)):
            connection.execute(CUSTOMER.insert(), {"id": 2, "fee": Decimal(10_000)})
    require_recorded(project)

    create_tenant(db, "tenant_used", rows=1)
    with engine.begin() as connection, pytest.raises(AegisMigrateError, match="legacy values"):
        prepare_schema(connection, project.playbook)


@MODES
@pytest.mark.slow
def test_switch_field(project, mode):
    write(project, mode, "varchar(8)")
    for tenant in ("tenant_a", "tenant_b"):
        project.db.conn.execute(f"CREATE SCHEMA {tenant}")
        command, env = [sys.executable, "-c", DJANGO, tenant], os.environ | project.env
        done = subprocess.run(command, cwd=project.folder, env=env, capture_output=True, text=True)
        assert done.stdout == f"a@{tenant} free\n", done.stderr
    require_recorded(project)
