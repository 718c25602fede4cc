"""A column with a secret for each tenant: rows that move, and tenants that appear."""

import json

import psycopg
import pytest

from aegis_migrate.engine.jobs.rebuild import FirstRebuild
from aegis_migrate.engine.reading import TableReader
from aegis_migrate.migration import proof
from schemas.helpers import BLOCKED, assert_says, column, encrypted, rejected, rows

BY_TENANT = {"legacy.secret_by": "tenant", "legacy.secret": {"file": "tenants.json"}}
OLD_READ = "SELECT pgp_sym_decrypt(pii, 'pw-' || coalesce(tenant, '')) FROM player ORDER BY id"


def list_tenants(project, *names):
    secrets = {name: f"pw-{name}" for name in names}
    (project.folder / "tenants.json").write_text(json.dumps(secrets))


def old_insert(db, id, tenant):
    value = encrypted(f"'secret {id}'", f"pw-{tenant or ''}")
    db.conn.execute(f"INSERT INTO player VALUES ({id}, %s, {value})", (tenant,))


def new_insert(db, id, tenant):
    db.conn.execute(
        "INSERT INTO player (id, tenant, pii_aegis) VALUES (%s, %s, aegis_encrypt(%s, 'pii'))",
        (id, tenant, f"secret {id}"),
    )


def secrets(count):
    return [f"secret {id}" for id in range(1, count + 1)]


@pytest.fixture
def tenants(project):
    project.db.conn.execute("""
        CREATE TABLE player (id int, tenant text, pii bytea) PARTITION BY LIST (tenant);
        CREATE TABLE of_b PARTITION OF player FOR VALUES IN ('b');
        CREATE TABLE others PARTITION OF player DEFAULT""")
    for id, tenant in enumerate(["a", "a", "a", "a", "é", None], start=1):
        old_insert(project.db, id, tenant)
    list_tenants(project, "a", "b", "é", "")
    return project.write(BY_TENANT)


def test_a_row_that_changes_tenant_stays_readable_for_both_applications(tenants):
    db = tenants.db
    rewritten = encrypted("pgp_sym_decrypt(pii, 'pw-a')", "pw-b")
    assert "shared-tenant-key" in tenants.findings()
    tenants.to(3)
    db.conn.execute(f"""
        UPDATE player SET tenant = 'b' WHERE id = 1;
        UPDATE player SET tenant = 'b', pii = {rewritten} WHERE id = 2;
        UPDATE player SET pii = {rewritten} WHERE id = 3;
        UPDATE player SET tenant = 'b' WHERE id = 3;
        UPDATE player SET tenant = NULL, pii_aegis = aegis_encrypt('secret 4', 'pii') WHERE id = 4;
        UPDATE player SET tenant = 'a' WHERE id = 5""")
    assert column(db, OLD_READ) == secrets(6)
    assert column(db, "SELECT p.pii_plain FROM player p ORDER BY id") == secrets(6)
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="tenant has no secret"):
        db.conn.execute("UPDATE player SET tenant = 'unknown' WHERE id = 1")

    tenants.to(5)
    db.conn.execute("UPDATE player SET tenant = 'é' WHERE id = 1")
    # This CHECK stops the rebuild half-way.
    db.conn.execute("ALTER TABLE others ADD CONSTRAINT stop CHECK (id <> 6) NOT VALID")
    tenants.run("rollback", "--yes", expect=BLOCKED)
    db.conn.execute("""
        ALTER TABLE others DROP CONSTRAINT stop;
        UPDATE player SET tenant = 'a' WHERE id IN (1, 2, 6);
        UPDATE player SET tenant = 'b' WHERE id = 5""")
    assert column(db, OLD_READ.replace("pii", "pii_dropping")) == secrets(6)
    tenants.back_to(0)
    assert column(db, OLD_READ) == secrets(6)


def test_a_role_without_the_key_cannot_move_a_value_under_a_secret_that_it_knows(tenants):
    db, role = tenants.db, f"clerk_{tenants.db.name}"
    tenants.to(3)
    db.conn.execute(f"CREATE ROLE {role}; GRANT ALL ON player TO {role}; SET ROLE {role}")
    before = rows(db, "SELECT pii, pii_aegis FROM player WHERE id = 1")
    notices = []
    db.conn.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    db.conn.execute("UPDATE player SET tenant = 'é' WHERE id = 1")
    assert rows(db, "SELECT pii, pii_aegis FROM player WHERE id = 1") == before
    assert "stays under the former tenant's secret" in notices[0]
    rewritten = encrypted("pgp_sym_decrypt(pii, 'pw-a')", "pw-é")
    db.conn.execute(f"UPDATE player SET pii = {rewritten} WHERE id = 1")
    assert column(db, OLD_READ) == secrets(6)
    db.conn.execute(f"RESET ROLE; DROP OWNED BY {role}; DROP ROLE {role}")
    tenants.run("verify")


@pytest.mark.slow
def test_a_tenant_that_appears_mid_way(tenants):
    db = tenants.db
    tenants.to(2)
    old_insert(db, 7, "c")
    tenants.run("backfill")
    with pytest.raises(psycopg.Error, match="keys store-tenants"):
        new_insert(db, 8, "c")
    assert list(rejected(tenants).values()) == ["its tenant has no secret in legacy.secret"]
    list_tenants(tenants, "c")  # the others are stored, and need not be listed again
    assert_says(tenants.run("keys", "store-tenants"), "for 1 tenant.")
    new_insert(db, 8, "c")
    tenants.run("backfill")

    tenants.to(5)
    new_insert(db, 9, "d")
    new_insert(db, 10, "e\n\x1b")
    refusal = tenants.run("rollback", "--yes", expect=BLOCKED)
    assert refusal.refused_by == {"tenant-secret"}
    assert_says(refusal, r'"d", "e\n\u001b"')
    list_tenants(tenants, "d", "e\n\x1b")
    tenants.back_to(4)
    assert column(db, OLD_READ) == secrets(10)

    tenants.to(5)
    tenants.run("keys", "forget-legacy", "--yes")
    assert db.one("SELECT count(*) FROM aegis.tenant_secrets") == 0


def test_a_statement_reads_only_its_own_tenants_secret(tenants):
    db = tenants.db
    list_tenants(tenants, "a", "b", "é", "", *map(str, range(3000)))
    tenants.to(3)
    assert db.one("SELECT max(length(wrapped)) FROM aegis.keys") < 1000
    with db.conn.transaction():
        new_insert(db, 7, "2999")
        assert rows(
            db,
            "SELECT seq_tup_read, idx_tup_fetch FROM pg_stat_xact_user_tables"
            " WHERE relname = 'tenant_secrets'",
        ) == [(0, 1)]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("hunter2", "line 1, column 1"),
        ('["hunter2"]', "another kind of value"),
        ("{}", "it is empty"),
        ('{"a": "hunter2", "b": 7}', "Entry 2"),
        ('{"a": {"secret": "hunter2"}}', "Entry 1"),
        ('{"a": "hunter2", "a": "hunter3"}', "names a tenant again"),
        (r'{"a": "hunter2\u0000"}', "is not text"),
    ],
)
def test_a_bad_list_of_secrets_is_named_and_not_shown(tenants, content, complaint):
    (tenants.folder / "tenants.json").write_text(content)
    result = tenants.run("plan", expect=2)
    assert_says(result, complaint)
    assert "hunter" not in result.text


def test_a_column_that_cannot_choose_a_secret_is_refused(tenants):
    tenants.db.conn.execute("ALTER TABLE player ADD born date")
    for name, complaint in [("nope", "no such column"), ("born", "not fixed"), ("pii", "encrypts")]:
        tenants.write(BY_TENANT | {"legacy.secret_by": name})
        assert_says(tenants.run("add-columns", expect=BLOCKED), complaint)


@pytest.mark.slow
def test_in_application_mode_a_row_moves_only_together_with_its_value(tenants):
    db = tenants.db
    tenants.write(BY_TENANT, dual_write="application").to(3)
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
        db.conn.execute("UPDATE player SET tenant = 'é' WHERE id = 1")
    rewritten = encrypted("pgp_sym_decrypt(pii, 'pw-a')", "pw-é")
    db.conn.execute(f"UPDATE player SET tenant = 'é', pii = {rewritten} WHERE id = 1")
    tenants.run("backfill")
    tenants.to(5)
    tenants.back_to(4)
    assert column(db, OLD_READ) == secrets(6)


@pytest.mark.parametrize("cipher", ["aes", "aes/pad:none"])
def test_a_raw_value_moves_only_in_the_statement_that_changes_its_tenant(project, cipher):
    db, key = project.db, "('pw-' || tenant)::bytea"
    db.conn.execute(f"""
        CREATE TABLE player (id int, tenant text, pii bytea);
        INSERT INTO player
        SELECT id, tenant, encrypt(rpad('secret ' || id, 16)::bytea, {key}, '{cipher}')
        FROM generate_series(1, 2) id, (VALUES ('a')) t (tenant)""")
    list_tenants(project, "a", "b")
    project.write(BY_TENANT | {"legacy.form": "raw", "legacy.options": cipher})
    assert "tenant-move" in project.findings()
    project.to(3)
    with pytest.raises(psycopg.errors.TriggeredActionException, match="in one statement"):
        db.conn.execute("UPDATE player SET tenant = 'b' WHERE id = 1")
    rewritten = f"encrypt(decrypt(pii, 'pw-a', '{cipher}'), 'pw-b', '{cipher}')"
    db.conn.execute(f"""
        UPDATE player SET tenant = 'b', pii = {rewritten} WHERE id = 1;
        UPDATE player p SET tenant = 'b', pii_aegis = aegis_encrypt_bytea(p.pii_plain, 'pii')
        WHERE id = 2""")
    read = f"rtrim(convert_from(decrypt(pii, {key}, '{cipher}'), 'UTF8'))"
    assert column(db, f"SELECT {read} FROM player WHERE tenant = 'b' ORDER BY id") == secrets(2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "write", "read"),
    [
        ("pgp_sym", "pgp_sym_encrypt('secret', 'pw-a')", "pgp_sym_decrypt(pii, 'pw-b')"),
        (
            "raw",
            "encrypt('secret', 'pw-a', 'aes')",
            "encode(decrypt(pii, 'pw-b', 'aes'), 'escape')",
        ),
    ],
    ids=["pgp_sym", "raw"],
)
def test_a_busy_row_is_rebuilt_for_the_tenant_that_it_has_moved_to(
    project, monkeypatch, form, write, read
):
    db = project.db
    db.conn.execute(f"""
        CREATE TABLE player (id int PRIMARY KEY, tenant text, pii bytea);
        INSERT INTO player VALUES (1, 'a', {write})""")
    list_tenants(project, "a", "b")
    project.write(BY_TENANT | {"legacy.form": form}, dual_write="application").to(5)
    mover = db.connect(autocommit=False)
    first_round, leftovers = FirstRebuild.first_round, TableReader.leftovers

    def move_first(*args):
        mover.execute("UPDATE player SET tenant = 'b' WHERE tenant = 'a'")
        return first_round(*args)

    def commit_once_read(*args):
        found = list(leftovers(*args))
        mover.commit()
        return found

    monkeypatch.setattr(FirstRebuild, "first_round", move_first)
    monkeypatch.setattr(TableReader, "leftovers", commit_once_read)
    assert "Repaired" not in project.run("rollback", "--yes").text  # right when first written
    assert column(db, f"SELECT {read} FROM player") == ["secret"]


@pytest.mark.parametrize("mode", ["trigger", "application"])
def test_in_a_rebuild_a_raw_row_moves_in_two_statements_and_stays_whole(project, mode, monkeypatch):
    monkeypatch.setattr(proof, "APPLICATION_GRACE_SECONDS", 0.01)
    db, form = project.db, "'aes/pad:none'"  # with no padding, any key seems to open any value
    db.conn.execute(f"""
        CREATE TABLE player (id int PRIMARY KEY, tenant text, pii bytea);
        INSERT INTO player SELECT n, 'a', encrypt('one block of AES', 'pw-a', {form})
        FROM generate_series(1, 3) n""")
    list_tenants(project, "a", "b")
    raw = {"legacy.form": "raw", "legacy.options": form.strip("'")}
    project.write(BY_TENANT | raw, dual_write=mode).to(5)
    db.conn.execute("ALTER TABLE player ADD CONSTRAINT stop CHECK (id <> 3) NOT VALID")
    project.run("rollback", "--yes", expect=BLOCKED)
    db.conn.execute("ALTER TABLE player DROP CONSTRAINT stop")

    move = "UPDATE player SET tenant = 'b' WHERE id = {}"
    write = f"""UPDATE player SET pii_dropping =
        encrypt(decrypt(pii_dropping, 'pw-a', {form}), 'pw-b', {form}) WHERE id = {{}}"""
    db.conn.execute(move.format(1))
    for id in (1, 2):
        with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
            db.conn.execute(write.format(id))
    db.conn.execute(move.format(2))
    assert "Repaired" not in project.back_to(4).text
    read = f"SELECT decrypt(pii, ('pw-' || tenant)::bytea, {form}) FROM player"
    assert column(db, read) == [b"one block of AES"] * 3
