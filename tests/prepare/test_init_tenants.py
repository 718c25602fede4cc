"""`init` writes one entry for a column that many schemas have, and the commands take it."""

import subprocess

import pytest

from aegis_migrate.playbook import parse
from day_two.helpers import apply, born, create_tenant, tenants
from support.ledger import PASSPHRASE

SEAL = f"pgp_sym_encrypt('ann', '{PASSPHRASE}', 's2k-count=1024')"


def init(project, *options):
    project.playbook.unlink()
    project.run("init", *options)
    return [
        (each.schemas, each.table, each.column) for each in parse.load(project.playbook).columns
    ]


@pytest.mark.slow
def test_forty_schemas_from_init_through_run(project):
    db, key = project.db, "sixteen byte key"
    project.env["RAW_KEY"] = key
    for number in range(40):  # most have one row or none, which can't show a raw form
        schema = f"tenant_{number:02}"
        create_tenant(db, schema, rows=(0, 1, 20)[number % 3])
        db.conn.execute(
            f"""ALTER TABLE {schema}.customer ADD card bytea, ADD photo bytea;
            UPDATE {schema}.customer SET card = encrypt(int4send(id), '{key}', 'aes')"""
        )
    db.conn.execute("UPDATE tenant_05.customer SET email = '' WHERE id = 1")
    db.conn.execute("CREATE TABLE customer AS SELECT 'in the clear'::bytea AS email")
    entries = init(project, "--secret-env", "PII_PASSPHRASE", "--secret-env", "RAW_KEY")
    assert entries == [("tenant_*", "customer", "email"), ("tenant_*", "customer", "card")]
    text = project.playbook.read_text()
    assert "[defaults]" in text and len(text.splitlines()) < 60
    risks = sorted(project.refusal("run", "--yes"))
    assert len(risks) == 2  # the blank value, and that the cards are not text
    project.playbook.write_text(f"accept = {risks}\n{text}")
    project.run("run", "--yes", "--workers", 1)
    assert db.one("SELECT count(*) FROM aegis.keys WHERE format < 128") == 2
    assert db.one("SELECT count(*) FROM pg_proc WHERE proname ~ '^(email|card)_plain$'") == 80
    assert db.one("SELECT tenant_37.email_plain(c) FROM tenant_37.customer c") == "1@tenant_37"


@pytest.mark.parametrize(
    ("like", "others", "pattern"),
    [
        ("tenant_01 tenant_02", "", "tenant_*"),
        ("tenant_acme tenant_apex", "archive", "tenant_*"),
        ("org1 org2", "org_admin", "org[0-9]*"),
        ("acme apex globex", "", "*"),
        ("acme_prod apex_prod globex_prod", "acme_test", "*_prod"),
        ("tenant_a tenant_b", "tenant_c", None),
    ],
)
def test_a_pattern_matches_the_like_schemas_and_no_others(project, like, others, pattern):
    for number, schema in enumerate(like.split()):
        create_tenant(project.db, schema, rows=0 if number else 3)
    for schema in others.split():
        create_tenant(project.db, schema)
        project.db.conn.execute(f"UPDATE {schema}.customer SET email = 'in the clear'")
    by_name = [(None, f"{schema}.customer", "email") for schema in like.split()]
    assert init(project) == ([(pattern, "customer", "email")] if pattern else by_name)


def test_what_all_columns_share_goes_into_defaults(project):
    db, role = project.db, project.db.create_role()
    for schema in ("tenant_a", "tenant_b"):
        create_tenant(db, schema)
        db.conn.execute(
            f"""ALTER TABLE {schema}.customer ADD phone text, ADD iban text;
            UPDATE {schema}.customer SET iban = armor({SEAL})"""
        )
    db.conn.execute(f"GRANT SELECT ON tenant_b.customer TO {role}")
    db.conn.execute(f"GRANT USAGE ON SCHEMA tenant_b TO {role}")
    entries = init(project, *(f"--plain=tenant_{each}.customer.phone" for each in "ab"))
    assert entries == [("tenant_*", "customer", each) for each in ("email", "iban", "phone")]
    email, iban, phone = parse.load(project.playbook).columns
    assert project.playbook.read_text().count("PII_PASSPHRASE") == 1
    assert email.secrets == iban.secrets != phone.secrets
    assert (email.legacy.storage, iban.legacy.storage, phone.roles) == ("", "armor", (role,))


def test_tenants_with_their_own_passphrases_keep_their_own_keys(project):
    for schema in ("tenant_a", "tenant_b"):
        create_tenant(project.db, schema)
    project.db.conn.execute("UPDATE tenant_b.customer SET email = pgp_sym_encrypt('x', 'other')")
    assert [schemas for schemas, *_ in init(project)] == [None, None]


def test_a_copy_in_each_schema_gets_the_patterns_key(project):
    for schema in ("tenant_a", "tenant_b"):
        create_tenant(project.db, schema)
        project.db.conn.execute(
            f"""CREATE TABLE {schema}.log AS SELECT email FROM {schema}.customer;
            CREATE FUNCTION {schema}.keep() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO {schema}.log (email) VALUES (NEW.email); RETURN NEW; END';
            CREATE TRIGGER keep AFTER INSERT ON {schema}.customer
            FOR EACH ROW EXECUTE FUNCTION {schema}.keep()"""
        )
    assert len(init(project)) == 2
    assert {each.key for each in parse.load(project.playbook).columns} == {
        "tenant_*.customer.email"
    }


@pytest.mark.slow
@pytest.mark.parametrize("phase", [0, 3])
def test_trial_rewrite_reclaim_and_leftovers_take_patterns_and_born_columns(project, phase):
    db, columns = project.db, (tenants(), tenants() | born(lookup="exact", unique=True))
    for schema, rows in (("tenant_a", 3), ("tenant_b", 0)):
        create_tenant(db, schema, rows)
        db.conn.execute(
            f"""CREATE VIEW {schema}.clear AS
            SELECT id, pgp_sym_decrypt(email, '{PASSPHRASE}') AS email FROM {schema}.customer"""
        )
    apply(project, *columns)
    db.conn.execute("UPDATE tenant_a.customer SET pin_aegis = aegis_encrypt(id::text, 'pin')")
    if phase:
        project.to(phase)
    assert "Rewritten: 2. Left alone: 0." in project.run("rewrite").out
    forward, undo = sorted((project.folder / "rewrite").iterdir())
    files = ("--sql", forward, "--sql", undo)
    report = project.run("trial", "--json", "--scratch-dsn", db.server.dsn(), *files).json
    assert (report["phases"], report["not_loaded"]) == ([0, 1, 2, 3, 4, 5, 4, 3, 2, 1, 0], [])
    project.to(4)
    psql = [db.server.bin("psql"), "-X", "-v", "ON_ERROR_STOP=1", "-f", forward, db.dsn]
    subprocess.run(psql, check=True, capture_output=True)
    assert "tenant_b.customer.email" in project.run("leftovers", expect=3).out
    project.to(5)
    assert "tenant_a.customer" in project.run("reclaim", "--vacuum-full", "--yes").out
    project.run("keys", "forget-legacy", "--yes")
    db.conn.execute("DROP EXTENSION pgcrypto")
    project.run("leftovers")
    assert db.one("SELECT email FROM tenant_a.clear WHERE id = 1") == "1@tenant_a"


def test_a_playbook_with_only_born_columns_leaves_them_nothing_to_do(project):
    project.db.conn.execute("CREATE TABLE player (id int); DROP EXTENSION pgcrypto")
    project.write(born())
    for _ in ("before apply", "after it"):
        assert "no column to migrate" in project.run("trial", expect=3).err
        assert "No file was written" in project.run("rewrite").out
        assert "Nothing to do" in project.run("reclaim").out
        project.run("leftovers")
        apply(project, born())
