"""`apply` changes a finished column's lookup, `unique`, cipher and roles."""

from contextlib import suppress

import pytest

from aegis_migrate.applying import values
from aegis_migrate.errors import AegisMigrateError, Stale
from aegis_migrate.integrations import Client
from aegis_migrate.migration import steps
from day_two.helpers import NO_SECRET, apply, born, formats, found, indexes, stopping_at
from guard.helpers import outcome, plain, plan_of, problems, write
from support.project import create_player, legacy_plaintext

EXACT, CASELESS = {"lookup": "exact"}, {"lookup": "caseless"}
UNIQUE = {"unique": True}
TAGS = "pii_lookup (substr(pii_aegis, 6, 16)"


def finish(project, column=None, **options):
    create_player(project.db, 30)
    project.write(column or {}, **options).to(5)


def test_a_lookup_comes_and_goes_with_no_legacy_secret(project):
    db = project.db
    finish(project)
    project.run("keys", "forget-legacy", "--yes")
    del project.env["PII_PASSPHRASE"]
    before = project.schema()

    apply(project, NO_SECRET | CASELESS)
    assert (formats(db), found(db, "SECRET 7")) == ({0x11}, [7])
    assert indexes(db) == [f"CREATE INDEX {TAGS})"]
    db.conn.execute("SET enable_seqscan = off")
    assert "_lookup" in plan_of(db.conn, "SELECT id FROM player p WHERE pii_is(p, 'a')")
    apply(project, NO_SECRET | CASELESS | UNIQUE)
    assert write(db.conn, 31, "Secret 7") == "23505"
    apply(project, NO_SECRET | CASELESS | {"unique": ["note"]})
    assert indexes(db) == [f"CREATE UNIQUE INDEX {TAGS}, note)"]
    apply(project, NO_SECRET | EXACT | {"unique": ["note"]})
    assert (found(db, "SECRET 7"), found(db, "secret 7")) == ([], [7])
    apply(project, NO_SECRET)
    assert (formats(db), project.schema()) == ({0x01}, before)
    project.run("verify")


def test_a_column_that_gained_a_lookup_is_as_one_that_began_with_it(project, make_db, make_project):
    other = make_project(make_db())
    for each in (project, other):
        each.db.conn.execute(
            """CREATE TABLE player (id int, pii numeric(5,2)) PARTITION BY HASH (id);
            CREATE TABLE even PARTITION OF player FOR VALUES WITH (MODULUS 2, REMAINDER 0);
            CREATE TABLE odd PARTITION OF player FOR VALUES WITH (MODULUS 2, REMAINDER 1);
            INSERT INTO player SELECT n, n FROM generate_series(1, 9) n"""
        )
    last = plain(lookup="exact", unique=["id"])
    other.write(last).to(5)
    project.write(plain()).to(5)
    for column in (last, plain(lookup="exact"), last):
        apply(project, column)
    assert project.schema() == other.schema()
    assert found(project.db, "3.0") == [3]


def test_the_drop_can_still_be_rolled_back(project):
    db = project.db
    finish(project)
    untagged = db.one("SELECT pii_aegis FROM player WHERE id = 1")
    project.write(EXACT | UNIQUE)
    assert "apply" in project.run("rollback", "--to", 4, "--yes", expect=3).err
    apply(project, EXACT | UNIQUE)
    project.back_to(4)
    assert found(db, "secret 7") == [7]
    assert outcome(db.conn, "INSERT INTO player (id, pii_aegis) VALUES (31, %s)", (untagged,))
    project.back_to(0)
    assert legacy_plaintext(db, 7) == "secret 7"


@pytest.mark.parametrize("before", [{}, EXACT | UNIQUE])
def test_duplicates_are_listed_and_nothing_is_lost(project, before):
    db = project.db
    finish(project, before)
    assert write(db.conn, 31, "SECRET 7") is None
    said = apply(project, CASELESS | UNIQUE, expect=3).text
    assert "id = '31'" in said or "id = '7'" in said
    assert "SECRET" not in said
    assert db.one("SELECT count(DISTINCT p.pii_plain) FROM player p") == 31
    assert found(db, "secret 8") == [8]
    assert project.status()["next_command"] == "aegis-migrate apply"
    project.run("keys", "rotate", "pii", "--lookup", "--yes", expect=3)
    db.conn.execute("DELETE FROM player WHERE id = 31")
    apply(project, CASELESS | UNIQUE)
    assert write(db.conn, 31, "SECRET 7") == "23505"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, CASELESS | UNIQUE),
        (EXACT | UNIQUE, CASELESS | UNIQUE),
        pytest.param(CASELESS, EXACT, marks=pytest.mark.soak),
        pytest.param(EXACT, EXACT | UNIQUE, marks=pytest.mark.soak),
        pytest.param(EXACT | UNIQUE, {}, marks=pytest.mark.soak),
    ],
)
def test_after_each_step_the_column_works_and_the_edit_can_be_undone(
    project, monkeypatch, first, second
):
    db, execute = project.db, steps.execute
    finish(project, first)
    before = project.schema()

    def stopping_after(count):
        def some(planned):
            for number, step in enumerate(planned):
                if number == count:
                    raise AegisMigrateError("Stopped.")
                yield step

        return lambda session, planned: execute(session, some(planned))

    for count in range(1, 20):
        with monkeypatch.context() as patched:
            patched.setattr(steps, "execute", stopping_after(count))
            if not project.write(second).run("apply", "--yes", expect=None).code:
                break
        assert write(db.conn, 100 + count, f"new {count}") is None
        if db.one("SELECT to_regproc('pii_is')::oid"):
            assert (found(db, "secret 7"), found(db, f"new {count}")) == ([7], [100 + count])
        if "unique" in first and "unique" in second:
            assert write(db.conn, 99, "secret 7") == "23505"
        assert not problems(project)
        apply(project, first)
        assert project.schema() == before
    assert 2 < count < 19
    apply(project, second)
    project.run("verify")


def test_the_cipher_and_the_roles(project):
    db, first, second = project.db, project.db.create_role(), project.db.create_role()
    finish(project, {"roles": [first]})
    db.conn.execute(f"GRANT SELECT ON player TO {first}, {second}")
    apply(project, {"roles": [second], "cipher": "aegis-256"})
    assert formats(db) == {0x03}
    read = "SELECT p.pii_plain FROM player p WHERE id = 1"
    assert [outcome(db.connect(role), read) for role in (first, second)] == [
        "42501",
        [("secret 1",)],
    ]
    project.run("keys", "rotate", "pii", "--cipher", "aegis-128l")
    assert "Already done" in project.run("apply").out


def test_in_application_mode(project):
    db, mode = project.db, {"dual_write": "application"}
    finish(project, **mode)
    apply(project, EXACT | UNIQUE, **mode)
    with Client.from_playbook(project.playbook, db.dsn) as client:
        query = "SELECT id FROM player WHERE substr(pii_aegis, 6, 16) = ANY (%s)"
        assert db.one(query, (client.lookups("secret 7", "pii"),)) == 7
    assert apply(project, CASELESS | UNIQUE, expect=3, **mode).refused_by == {"lookup-key"}
    apply(project, {}, **mode)
    apply(project, CASELESS | UNIQUE, **mode)


def test_columns_that_share_a_key_change_together(project):
    db = project.db
    finish(project)
    apply(project, {}, born(key="pii"))
    db.conn.execute("UPDATE player SET pin_aegis = aegis_encrypt(id::text, 'pii')")
    apply(project, EXACT, born(key="pii"), expect=2)
    apply(project, born("code", key="pii", **EXACT), name="another", expect=3)
    apply(project, EXACT, born(key="pii", **EXACT))
    assert (found(db, "secret 7"), found(db, "7", "pin")) == ([7], [7])


def test_what_a_lookup_would_reveal_or_break_blocks(project):
    db = project.db
    finish(project)
    db.conn.execute("UPDATE player SET pii_aegis = aegis_encrypt((id % 2)::text, 'pii')")
    assert apply(project, EXACT, expect=3).refused_by == {"few-values"}
    assert "few-values" in project.findings()
    apply(project, EXACT, accept=["few-values"])
    assert apply(project, CASELESS | UNIQUE, expect=3).refused_by >= {"lookup-key"}
    db.conn.execute("CREATE VIEW odd AS SELECT id FROM player p WHERE pii_is(p, '1')")
    assert apply(project, {}, expect=3).refused_by == {"dependent"}


def test_a_sealed_column_is_not_migrated_again(project):
    finish(project)
    before = project.dump()
    project.write(plain("pii_aegis", key="again"), name="again").run("run", "--yes", expect=3)
    assert project.dump() == before


def test_a_column_that_its_owner_dropped_leaves_nothing_behind(project):
    db = project.db
    create_player(db)
    project.write({}, plain("note")).to(5)
    db.conn.execute("ALTER TABLE player DROP COLUMN note_aegis CASCADE")
    apply(project, {})
    assert not db.one("SELECT count(*) FROM aegis.keys WHERE name ~ 'note'")
    assert not db.one("SELECT count(*) FROM pg_class WHERE relname ~ '^rules_'")
    assert not db.one("SELECT to_regproc('note_plain')::oid")
    project.back_to(0)


def test_two_finished_migrations_with_one_key_are_merged_to_gain_a_lookup(project):
    finish(project)
    project.db.conn.execute("UPDATE player SET note = id")
    project.write(plain("note"), name="notes").to(5)
    assert apply(project, EXACT, expect=3).refused_by == {"lookup-key"}
    apply(project, EXACT, plain("note", **EXACT))
    assert (found(project.db, "secret 7"), found(project.db, "7", "note")) == ([7], [7])
    assert project.status()["next_command"] == "aegis-migrate reclaim"
    project.back_to(0)
    assert project.db.one("SELECT note FROM player WHERE id = 7") == "7"


def test_a_cipher_or_a_role_of_a_stopped_run_is_undone_with_its_edit(project, monkeypatch):
    first, second = project.db.create_role(), project.db.create_role()
    finish(project)
    with stopping_at(monkeypatch, "applying.steps._end"):
        apply(project, {"cipher": "aegis-256"}, born(roles=[first]), expect=1)
    assert formats(project.db) == {0x03}
    apply(project, {}, born(roles=[second]))
    assert formats(project.db) == {0x01}
    assert project.db.one("SELECT roles FROM aegis.keys WHERE name = 'pin'") == [second]


def test_an_operator_whose_edit_another_has_undone_leaves_the_key_alone(project, monkeypatch):
    finish(project, EXACT)
    add_version = values._add_version

    def after_the_other(session, of_key):
        monkeypatch.setattr(values, "_add_version", add_version)
        project.write(EXACT).start("apply", "--yes").finish()
        with suppress(Stale):
            add_version(session, of_key)
        raise SystemExit(1)  # as if it were killed

    monkeypatch.setattr(values, "_add_version", after_the_other)
    apply(project, {}, expect=1)
    assert (write(project.db.conn, 31, "new"), found(project.db, "new")) == (None, [31])
