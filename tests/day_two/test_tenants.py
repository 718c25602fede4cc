"""One entry of the playbook stands for a table in each tenant's schema."""

import pytest

from day_two.helpers import apply, born, create_tenant, found, stopping_at, tenants
from guard.helpers import outcome, plain, problems
from support.ledger import PASSPHRASE

KEY = "tenant_*.customer.email"
UNIQUE = tenants(lookup="exact", unique=True)


@pytest.fixture(autouse=True)
def two_tenants(project):
    project.always_accepted = []
    create_tenant(project.db, "tenant_a")
    create_tenant(project.db, "tenant_empty", rows=0)


def emails(db, schema):
    query = f"SELECT {schema}.email_plain(c) FROM {schema}.customer c ORDER BY id"
    return [row[0] for row in db.conn.execute(query)]


def legacy_emails(db, schema):
    query = f"SELECT pgp_sym_decrypt(email, %s) FROM {schema}.customer ORDER BY id"
    return [row[0] for row in db.conn.execute(query, (PASSPHRASE,))]


def first(schema):
    return [f"{n}@{schema}" for n in (1, 2, 3)]


def insert(db, schema, id, email):
    query = f"INSERT INTO {schema}.customer (id, email_aegis) VALUES (%s, aegis_encrypt(%s, %s))"
    return outcome(db.conn, query, (id, email, KEY))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["trigger", pytest.param("application", marks=pytest.mark.soak)])
def test_a_tenant_comes_and_another_goes_in_each_phase(project, mode):
    db = project.db
    project.write(UNIQUE, dual_write=mode)
    for phase in (1, 2, 3, 4):
        project.to(phase)
        create_tenant(db, f"tenant_{phase}")
        create_tenant(db, f"tenant_brief_{phase}")
        assert project.status()["next_command"] == "aegis-migrate apply"
        project.run(*(("apply", "--yes") if phase % 2 else ("run", "--to", phase, "--yes")))
        assert (project.status()["phase"], project.status()["changes"]) == (phase, [])
        if mode == "trigger":
            assert found(db, f"2@tenant_{phase}", "email", f"tenant_{phase}.customer") == [2]
        db.conn.execute(f"DROP SCHEMA tenant_brief_{phase} CASCADE")
        assert not problems(project)
    project.to(5)
    assert db.one("SELECT count(*) FROM aegis.keys WHERE format < 128") == 1
    assert db.one("SELECT count(*) FROM aegis.keys WHERE name ~ 'brief'") == 0
    assert db.one("SELECT count(*) FROM aegis_migrate.migrations") == 1
    assert project.run("verify", "--json").json["rows"] == 15
    project.back_to(0)
    for schema in ("tenant_a", "tenant_1", "tenant_4"):
        assert legacy_emails(db, schema) == first(schema)


@pytest.mark.parametrize(
    "columns",
    [
        "LIKE tenant_a.customer INCLUDING ALL",
        "id int PRIMARY KEY, email bytea",
        "id int PRIMARY KEY, email_aegis bytea",
    ],
)
def test_after_the_drop_a_new_tenant_is_as_the_others(project, columns):
    db = project.db
    project.write(UNIQUE).to(5)
    db.conn.execute(f"CREATE SCHEMA tenant_b; CREATE TABLE tenant_b.customer ({columns})")
    db.conn.execute("DROP SCHEMA tenant_empty CASCADE")
    apply(project, UNIQUE)
    assert [insert(db, "tenant_b", id, "1@tenant_a") for id in (1, 2)] == [None, "23505"]
    assert emails(db, "tenant_b") == ["1@tenant_a"]
    assert db.one("SELECT count(*) FROM pg_indexes WHERE schemaname = 'tenant_b'") == 2
    project.back_to(0)
    assert legacy_emails(db, "tenant_b") == ["1@tenant_a"]


def test_after_the_drop_legacy_values_need_a_migration_of_their_own(project):
    db = project.db
    project.write(tenants()).to(5)
    create_tenant(db, "tenant_b")
    assert apply(project, tenants(), expect=3).refused_by == {"legacy-values"}
    alone = {"table": "tenant_b.customer", "column": "email", "key": KEY}
    project.write(alone, name="import").to(5)
    apply(project, UNIQUE)
    assert found(db, "2@tenant_b", "email", "tenant_b.customer") == [2]
    assert db.one("SELECT count(*) FROM aegis_migrate.migrations") == 1
    project.back_to(0)
    assert legacy_emails(db, "tenant_b") == first("tenant_b")


def test_a_new_tenant_has_its_columns_in_the_others_order(project):
    last, first = tenants(**born("last")), tenants(**born("first"))
    apply(project, last)
    apply(project, first, last)
    create_tenant(project.db, "tenant_b")
    apply(project, first, last)
    names = project.db.conn.execute("TABLE tenant_b.customer").description
    assert [each.name for each in names[2:]] == ["last_aegis", "first_aegis"]


def test_a_new_tenant_gets_the_rules_of_a_plain_column_and_the_born_ones(project):
    db = project.db
    for schema in ("tenant_a", "tenant_empty"):
        db.conn.execute(f"ALTER TABLE {schema}.customer ADD age int DEFAULT 18 CHECK (age > 0)")
    columns = (tenants(**plain("age", key="age")), tenants(**born()))
    project.write(*columns).to(5)
    apply(project, *columns)
    db.conn.execute("""CREATE SCHEMA "tenant_ 'b"; SET search_path = "tenant_ 'b", public""")
    db.conn.execute("CREATE TABLE customer (id int, age int DEFAULT 18 CHECK (age > 0))")
    apply(project, *columns)
    db.conn.execute("INSERT INTO customer (id, pin_aegis) VALUES (1, aegis_encrypt('12', 'pin'))")
    assert outcome(db.conn, "SELECT c.age_plain, c.pin_plain FROM customer c") == [(18, "12")]
    assert outcome(db.conn, "UPDATE customer SET age_aegis = aegis_encrypt('0', 'age')") == "23514"


@pytest.mark.parametrize("then", [("run", "--to", 4), ("rollback", "--to", 0)])
def test_a_catch_up_that_was_cut_short_is_finished_or_undone(project, monkeypatch, then):
    db = project.db
    project.write(tenants()).to(3)
    create_tenant(db, "tenant_b")
    with stopping_at(monkeypatch, "migration.tenants._merger"):
        project.run("apply", "--yes", expect=1)
    assert len(project.status()["changes"]) == 1
    project.run(*then, "--yes")
    assert db.one("SELECT count(*) FROM aegis_migrate.migrations") == 1
    assert bool(db.one("SELECT to_regproc('tenant_b.email_plain')::oid")) == (then[0] == "run")
    assert legacy_emails(db, "tenant_b") == first("tenant_b")
    assert not problems(project)


def test_a_tenant_joins_a_rehearsal(project):
    db = project.db
    project.write(tenants()).to(4)
    project.run("drop", "--rehearse", "--yes")
    create_tenant(db, "tenant_b")
    apply(project, tenants())
    assert outcome(db.conn, "SELECT email FROM tenant_b.customer") == "42703"
    project.to(5)
    assert emails(db, "tenant_b") == first("tenant_b")


def test_a_renamed_schema_is_not_forgotten(project):
    db = project.db
    assert "reader-path" not in project.write(tenants()).findings()
    project.to(3)
    db.conn.execute("ALTER SCHEMA tenant_a RENAME TO former_a")
    assert "drift" in project.refusal("flip")
    db.conn.execute("ALTER SCHEMA former_a RENAME TO tenant_a")
    project.to(5)
    db.conn.execute("ALTER SCHEMA tenant_a RENAME TO former_a")
    apply(project, tenants(lookup="exact"))
    assert found(db, "2@tenant_a", "email", "former_a.customer") == [2]


def test_defaults_serve_each_column_that_they_suit(project):
    clerk = project.db.create_role()
    project.playbook.write_text(
        f"""version = 2
        name = "tenants"
        keys.root = {{ file = "root.key" }}
        [defaults]
        schemas = "tenant_*"
        table = "customer"
        roles = ["{clerk}"]
        lookup = "exact"
        legacy.secret = {{ env = "PII_PASSPHRASE" }}
        [[columns]]
        column = "email"
        legacy.options = "s2k-count=1024"
        [[columns]]
        column = "pin"
        type = "int"
        lookup = false
        """
    )
    project.to(3)
    project.run("apply", "--yes")
    keys = project.run("keys", "list", "--json").json["keys"]
    assert [(k["name"], k["lookup"], k["versions"][0]["roles"]) for k in keys] == [
        (KEY, "exact", [clerk]),
        ("tenant_*.customer.pin", None, [clerk]),
    ]


@pytest.mark.parametrize("fields", [{"schemas": "tennant_*"}, {"table": "tenant_a.customer"}])
def test_a_pattern_that_cannot_match_is_refused(project, fields):
    project.write(tenants(**fields)).run("plan", expect=2)


def test_a_further_legacy_column_is_not_taken_for_a_new_tenants(project):
    project.write(tenants()).to(5)
    project.db.conn.execute("ALTER TABLE tenant_a.customer ADD phone bytea")
    refused = apply(project, tenants(), tenants(column="phone"), expect=3)
    assert refused.refused_by == {"legacy-values"}


def test_a_tenant_joins_after_the_flip_only_without_duplicates(project):
    db = project.db
    project.write(UNIQUE).to(4)
    create_tenant(db, "tenant_b")
    db.conn.execute("INSERT INTO tenant_b.customer SELECT 9, email FROM tenant_b.customer LIMIT 1")
    for _ in range(2):
        assert "id = '9'" in apply(project, UNIQUE, expect=3).text
    db.conn.execute("DELETE FROM tenant_b.customer WHERE id = 9")
    apply(project, UNIQUE)
    assert insert(db, "tenant_b", 9, "1@tenant_b") == "23505"


@pytest.mark.parametrize(("mode", "phase"), [("trigger", 1), ("trigger", 4), ("application", 1)])
def test_a_renamed_table_is_not_forgotten_even_if_its_name_is_taken(project, mode, phase):
    project.write(tenants(), dual_write=mode).to(phase)
    for statement in (
        "ALTER TABLE tenant_a.customer RENAME TO client",
        "CREATE TABLE tenant_a.customer (id int, email bytea)",
    ):
        project.db.conn.execute(statement)
        project.run("apply", "--yes", expect=None)
        assert (
            project.db.one("SELECT jsonb_array_length(targets) FROM aegis_migrate.migrations") == 2
        )
        assert "drift" in problems(project)


def test_apply_leaves_a_step_that_is_partly_done_as_it_is(project, monkeypatch):
    create_tenant(project.db, "tenant_b")
    project.write(tenants()).to(5)
    monkeypatch.setattr("aegis_migrate.locking.footprint.RELATIONS_PER_TRANSACTION", 1)
    with stopping_at(monkeypatch, "migration.parts.PartQueue.remove"):
        project.run("rollback", "--to", 4, "--yes", expect=1)
    project.db.conn.execute("DROP SCHEMA tenant_empty CASCADE")
    assert project.refusal("apply", "--yes") == {"unfinished-step"}
    project.back_to(0)
    assert legacy_emails(project.db, "tenant_b") == first("tenant_b")


def test_the_committed_file_does_not_pass_over_a_tenant_that_took_a_name(project):
    db = project.db
    project.write(tenants()).to(5)
    script = project.run("schema").out
    db.conn.execute("ALTER SCHEMA tenant_a RENAME TO former_a")
    create_tenant(db, "tenant_a", rows=0)
    assert outcome(db.conn, script) == "42710"
    apply(project, tenants())
    db.conn.execute(script)
    assert (insert(db, "tenant_a", 1, "new"), emails(db, "former_a")) == (None, first("tenant_a"))
