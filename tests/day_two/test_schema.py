"""The SQL that `schema` prints: an old history and that file build what production has."""

import fnmatch
from dataclasses import replace
from functools import partial

import psycopg
import pytest

from aegis_migrate.keys.rows import KeyRow
from day_two import tools
from day_two.helpers import NO_SECRET, apply, born, create_tenant, found, tenants
from guard.helpers import outcome, write
from support.ledger import PASSPHRASE
from support.project import create_player

LONG = "Long " + "é" * 22
HISTORY = f"""
CREATE TABLE player (id bigint PRIMARY KEY, pii bytea, note text);
COMMENT ON COLUMN player.pii IS 'It''s private';
GRANT SELECT (id, pii) ON player TO PUBLIC;
CREATE TABLE retired_player () INHERITS (player);
CREATE TABLE locker (id int);
CREATE SCHEMA "Odd's";
CREATE TABLE "Odd's"."Card Holder" (
    region int, "{LONG}" varchar(20) COLLATE "C" NOT NULL, UNIQUE ("{LONG}", region),
    fee numeric(8,2) DEFAULT 1.5 CONSTRAINT "100% $body$" CHECK (fee > 0),
    code text CHECK (code <> '$' || '{{code}}' AND code <> E'\\x24{{user}}?')
) PARTITION BY LIST (region);
CREATE TABLE "Odd's".north PARTITION OF "Odd's"."Card Holder" FOR VALUES IN (1);
CREATE TABLE "South" PARTITION OF "Odd's"."Card Holder" DEFAULT;
CREATE VIEW codes WITH (security_barrier) AS
    SELECT h.code, h.fee::numeric FROM "Odd's"."Card Holder" h;
"""
TENANT = """
CREATE SCHEMA {0}; CREATE TYPE {0}.mood AS ENUM ('glad', 'sad');
CREATE TABLE {0}.customer (id int PRIMARY KEY, email bytea, mood {0}.mood DEFAULT 'glad');
CREATE VIEW {0}.moods AS SELECT c.mood FROM {0}.customer c;
"""
TENANTS = ["tenant_a", "tenant_b", '"tenant_C-3"']
MOVE_VIEWS = """CREATE OR REPLACE VIEW codes WITH (security_barrier) AS
    SELECT "Odd's".code_plain(h) AS code, "Odd's".fee_plain(h) AS fee
    FROM "Odd's"."Card Holder" h;""" + "".join(
    f"CREATE OR REPLACE VIEW {t}.moods AS SELECT {t}.mood_plain(c) AS mood FROM {t}.customer c;"
    for t in TENANTS
)
PLAIN = NO_SECRET | {"legacy.form": "plain", "key": None}
CARD = PLAIN | {"table": '"Odd\'s"."Card Holder"'}
PIN = {"table": "public.locker"}
COLUMNS = [
    {"lookup": "exact"},
    CARD | {"column": LONG, "lookup": "caseless", "unique": ["region"]},
    CARD | {"column": "fee", "cipher": "aegis-256"},
    CARD | {"column": "code"},
    tenants(lookup="caseless", unique=True),
    PLAIN | tenants(column="mood"),
    born(**PIN),
]
OLD_HISTORY = HISTORY + "".join(map(TENANT.format, TENANTS))
OLD_HISTORY += "ALTER TABLE tenant_b.customer ALTER mood SET DEFAULT 'sad'"  # unlike the others
SET_PIN = "UPDATE player SET pin_aegis = aegis_encrypt(%s, 'pin') WHERE id = %s"


def users_schemas(project):
    return project.dump(
        "--schema-only",
        "--exclude-schema=aegis_migrate",
        "--exclude-table=*.(flyway_schema_history|schema_migrations)",
    )


def printed(project):
    """With neither the root key nor the passphrase."""
    key, passphrase = project.folder / "root.key", project.env.pop("PII_PASSPHRASE", None)
    key.rename(key.with_suffix(".away"))
    sql = project.run("schema").out
    key.with_suffix(".away").rename(key)
    project.env["PII_PASSPHRASE"] = passphrase or ""
    return sql


@pytest.fixture
def make_fresh(project, make_db, make_project):
    """Makes another database under the same playbook. Its commands get no passphrase."""

    def make():
        other = make_project(make_db())
        del other.env["PII_PASSPHRASE"]
        other.playbook.unlink()
        other.playbook.symlink_to(project.playbook)
        return other

    return make


@pytest.fixture
def fresh(make_fresh):
    return make_fresh()


def require_finished(fresh):
    status = fresh.status()
    assert (status["phase"], status["changes"]) == (5, [])
    assert fresh.run("apply", "--dry-run").out == "-- Nothing to do.\n"
    fresh.run("doctor")
    fresh.run("verify")


def refusal(project, sql, conn=None):
    before = project.dump()
    with pytest.raises(psycopg.Error) as error:
        (conn or project.db.conn).execute(sql)
    assert project.dump() == before
    return error.value


@pytest.mark.slow
def test_flyway_and_golang_migrate_build_what_production_has(project, make_fresh, tmp_path, cache):
    project.db.conn.execute(OLD_HISTORY)
    project.write(*COLUMNS).to(4)
    project.db.conn.execute(MOVE_VIEWS)
    first = printed(project)
    project.to(5)
    edited = [*COLUMNS[:-1], born(**PIN, lookup="caseless", unique=True), born("day", "date")]
    edited[0] = {"cipher": "aegis-128l-compact"}
    apply(project, *edited)
    history = [OLD_HISTORY, first, printed(project)]
    assert PASSPHRASE not in "".join(history)

    for tool in (partial(tools.flyway, cache), tools.golang_migrate):
        fresh = make_fresh()
        tool(tmp_path, history, fresh.db)
        assert users_schemas(fresh) == users_schemas(project)
        require_finished(fresh)
        insert = "INSERT INTO locker (id, pin_aegis) VALUES (%s, aegis_encrypt(%s, 'pin'))"
        writes = [(1, "Abc"), (2, "aBC"), (3, "too long!")]
        assert [outcome(fresh.db.conn, insert, each) for each in writes] == [None, "23505", "22001"]
        assert found(fresh.db, "ABC", "pin", "locker") == [1]


@pytest.mark.parametrize("mode", ["trigger", "application"])
def test_it_is_the_same_in_each_phase_and_leaves_production_alone(
    project, fresh, mode, monkeypatch
):
    monkeypatch.setattr("aegis_migrate.migration.proof.APPLICATION_GRACE_SECONDS", 0.0)
    db, nobody = project.db, project.db.connect(project.db.create_role())
    create_player(db, 3)
    sql = printed(project.write({"lookup": "exact", "unique": True}, dual_write=mode))
    assert "holds values" in str(refusal(project, sql))
    for phase in (1, 2, 3, 5):
        project.to(phase)
        assert printed(project) == sql
        if mode == "trigger" and phase < 3:
            assert "is closed" in str(refusal(project, sql))
            continue
        before = project.dump()
        nobody.execute(sql)
        assert project.dump() == before

    create_player(fresh.db, 0)
    fresh.db.conn.execute(sql)
    made = fresh.dump()
    fresh.db.conn.execute(sql)
    assert fresh.dump() == made
    assert users_schemas(fresh) == users_schemas(project)
    assert fresh.db.one("SELECT count(*) FROM aegis.keys") == (2 if mode == "trigger" else 0)
    if mode == "application":
        fresh.run("apply", "--yes")
    require_finished(fresh)


def test_the_commands_work_there_and_roles_have_the_key(project, fresh):
    db, clerk, other = fresh.db, project.db.create_role(), project.db.create_role()
    create_player(project.db, 0)
    create_player(db, 0)
    db.conn.execute(f"GRANT ALL ON player TO {clerk}, {other}")
    with db.conn.transaction():
        db.conn.execute(printed(project.write({"roles": [clerk]}, born(key="pii"))))
        assert db.one("SHOW search_path") == '"$user", public'
        assert db.one("SHOW lock_timeout") == "0"
    require_finished(fresh)
    assert (write(db.connect(clerk), 1, "x"), write(db.connect(other), 2, "y")) == (None, "42501")
    # Only the guard's record lets a role without the key copy a value.
    assert outcome(db.connect(other), "UPDATE player SET pin_aegis = pii_aegis") is None
    fresh.run("keys", "rotate", "pii")
    fresh.run("keys", "retire", "pii", 1, expect=3)
    fresh.run("keys", "reencrypt", "pii")
    fresh.run("keys", "retire", "pii", 1)
    before = fresh.schema()
    fresh.run("rollback", "--to", 4, "--yes", expect=3)
    assert fresh.schema() == before
    assert db.one("SELECT p.pii_plain || p.pin_plain FROM player p") == "xx"


HIDDEN = """INSERT INTO player VALUES (1, '', 'x');
    ALTER TABLE player ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY"""
LARGE = """ALTER TABLE player ALTER note SET STORAGE PLAIN;
    INSERT INTO player SELECT n, repeat('x', 5000) FROM generate_series(1, 4200) n"""


@pytest.mark.parametrize(
    ("mode", "change", "sqlstate", "hint"),
    [
        ("application", HIDDEN, "23514", "aegis-migrate run"),
        ("application", LARGE, "54000", "aegis-migrate run"),
        ("application", "ALTER TABLE player RENAME pii TO other", "42703", "after the migration"),
        ("application", "ALTER TABLE player ADD pin text", "42701", "Drop or rename"),
        ("application", "CREATE VIEW v AS SELECT pii FROM player", "2BP01", ""),
        ("trigger", "SELECT", "42501", "superuser"),
    ],
    ids=["row security", "size", "no column", "name taken", "view", "no superuser"],
)
def test_a_refusal_changes_nothing(project, fresh, mode, change, sqlstate, hint):
    db, owner = fresh.db, fresh.db.create_role()
    create_player(project.db, 0)
    create_player(db, 0)
    db.conn.execute(
        f"""CREATE EXTENSION pg_aegis; GRANT CREATE ON DATABASE {db.name} TO {owner};
        GRANT CREATE ON SCHEMA public TO {owner}; ALTER TABLE player OWNER TO {owner}; {change}"""
    )
    error = refusal(fresh, printed(project.write({}, born(), dual_write=mode)), db.connect(owner))
    assert error.sqlstate == sqlstate
    assert hint in error.diag.message_hint


def test_an_older_file_undoes_nothing_and_values_keep_their_key(project, make_fresh):
    """Production gets its born-sealed column from the first file, and that stays empty."""
    create_player(project.db, 0)
    first = printed(project.write(born()))
    project.db.conn.execute(first)
    apply(project, born(lookup="exact", unique=True))
    second, empty, used = printed(project), make_fresh(), make_fresh()
    for fresh in (empty, used):
        create_player(fresh.db, 1)
        fresh.db.conn.execute(first)
    used.db.conn.execute(SET_PIN, ("1234", 1))
    empty.db.conn.execute(second)
    assert users_schemas(empty) == users_schemas(project)

    for each in (project, empty, used):
        before = each.dump()
        for sql in (second, first):
            each.db.conn.execute(sql)
            assert each.dump() == before
    used.run("apply", "--yes")
    assert found(used.db, "1234", "pin") == [1]


def test_a_history_that_renames_the_table_between_two_files(project, fresh):
    code, rename = PLAIN | {"column": "code", "key": "code"}, "ALTER TABLE player RENAME TO member"
    for db in (project.db, fresh.db):
        create_player(db, 0)
        db.conn.execute("ALTER TABLE player ADD code text CHECK (code <> '')")
    project.write({}, code).to(4)
    project.run("drop", "--rehearse", "--yes")
    first = printed(project)
    project.to(5)
    project.db.conn.execute(rename)
    apply(project, {"table": "member", "lookup": "exact"}, code | {"table": "member"})
    for sql in (first, rename, printed(project), first):
        fresh.db.conn.execute(sql)
    assert users_schemas(fresh) == users_schemas(project)
    require_finished(fresh)


def test_a_later_file_changes_the_roles(project, fresh):
    db, (kept, removed, added) = fresh.db, (project.db.create_role() for _ in range(3))
    create_player(project.db, 0)
    create_player(db, 0)
    db.conn.execute("GRANT ALL ON player TO PUBLIC")
    for roles in ([kept, removed], [kept, added]):
        db.conn.execute(printed(project.write({"roles": roles})))
    writes = [write(db.connect(role), id, "x") for id, role in enumerate((kept, removed, added))]
    assert writes == [None, "42501", None]
    fresh.run("apply", "--yes")  # only the root key changes who has the older version
    require_finished(fresh)


@pytest.mark.parametrize("pattern", ["t.?", "t[!a]*", "t[]^-]1", "t[1"])
def test_it_takes_the_schemas_that_the_playbook_matches(project, fresh, pattern):
    schemas = ["t.1", "t.12", "ta1", "t]1", "t^1", "t[1", "xt.1"]
    for db in (project.db, fresh.db):
        for name in schemas:
            db.conn.execute(f'CREATE SCHEMA "{name}"; CREATE TABLE "{name}".customer (id int)')
    fresh.db.conn.execute(printed(project.write(tenants(**born(), schemas=pattern))))
    query = "SELECT table_schema FROM information_schema.columns WHERE column_name = 'pin_aegis'"
    assert {row[0] for row in fresh.db.conn.execute(query)} == {*fnmatch.filter(schemas, pattern)}


def test_a_new_tenant(project):
    db = project.db
    create_tenant(db, "tenant_a")
    project.write(tenants(lookup="exact"), tenants(**born(key=None))).to(3)
    sql = printed(project)
    create_tenant(db, "tenant_b", rows=0)
    create_tenant(db, "other", rows=0)
    db.conn.execute(sql)  # it adds the born-sealed columns, and leaves the rest to the migration
    assert db.one("SELECT count(*) FROM pg_proc WHERE proname IN ('email_plain', 'pin_plain')") == 3
    project.to(5)

    db.conn.execute("DROP SCHEMA tenant_b CASCADE; ALTER SCHEMA tenant_a RENAME TO tenant_z")
    for name in ("tenant_b", "tenant_c"):
        create_tenant(db, name, rows=0)
    db.conn.execute(
        "CREATE SCHEMA tenant_d;"
        " CREATE TABLE tenant_d.customer (LIKE tenant_z.customer INCLUDING ALL)"
    )
    db.conn.execute(sql)
    require_finished(project)
    count = "SELECT count(*) FROM {} = 'tenant_d.customer'::regclass"
    assert db.one(count.format("pg_index WHERE indrelid")) == 2
    assert db.one(count.format("pg_statistic_ext WHERE stxrelid")) == 2
    for name in ("tenant_b", "tenant_c", "tenant_d"):
        db.conn.execute(
            f"INSERT INTO {name}.customer (id, email_aegis)"
            " SELECT id, email_aegis FROM tenant_z.customer"
        )
        assert found(db, "2@tenant_a", "email", f"{name}.customer") == [2]

    create_tenant(db, '"tenant_$"', rows=0)
    assert "apply" in refusal(project, sql).diag.message_hint
    project.run("apply", "--yes")
    db.conn.execute(sql)


def test_a_new_tenant_keeps_the_way_back_open(project):
    db = project.db

    def create(name, rows):
        create_tenant(db, name, rows)
        db.conn.execute(f"ALTER TABLE {name}.customer ADD nick text NOT NULL DEFAULT 'n'")
        db.conn.execute(f"ALTER TABLE {name}.customer ADD CONSTRAINT one_nick UNIQUE (nick)")

    create("tenant_a", 1)
    project.write(tenants(key="pii"), PLAIN | tenants(column="nick", lookup="exact", unique=True))
    project.to(5)
    sql = printed(project)
    create("tenant_b", 0)
    db.conn.execute(sql)
    db.conn.execute("INSERT INTO tenant_b.customer VALUES (1, aegis_encrypt('b', 'pii'))")
    project.back_to(0)
    query = "SELECT pgp_sym_decrypt(email, %s) || nick FROM tenant_b.customer"
    assert db.one(query, (PASSPHRASE,)) == "bn"
    assert outcome(db.conn, "INSERT INTO tenant_b.customer (id) VALUES (2)") == "23505"


def test_only_a_superuser_has_the_server_make_a_key(db):
    role = db.create_role()
    db.conn.execute(f"CREATE EXTENSION pg_aegis; GRANT ALL ON FUNCTION aegis_wrap_new TO {role}")
    call = """SELECT aegis_wrap_new(%s, 'k', 1, %s::smallint, %s::text[],
        coalesce(%s, aegis_status()->'root_fingerprints'->>0), %s)"""
    good = (7, 0x11, ["app"], None, b"exact")
    row = KeyRow(7, "k", 1, 0x11, ("app",))
    made = {replace(row, wrapped=db.one(call, good)).unwrap(db.server.root_key) for _ in range(2)}
    assert [(len(each), each[48:]) for each in made] == [(53, b"exact")] * 2
    assert outcome(db.connect(role), call, good) == "42501"
    for at, bad in [(0, 0), (0, 2**32 + 7), (1, 129), (1, 1), (2, [None]), (4, b"other")]:
        assert outcome(db.conn, call, (*good[:at], bad, *good[at + 1 :])) == "22023"
    assert outcome(db.conn, call, (*good[:3], "0" * 16, good[4])) == "F0000"
