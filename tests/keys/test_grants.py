"""Who can read what, as the commands set it."""

import json

from keys.helpers import READ, age, key_events, key_rows, printed, reader_role, rotate, sqlstate
from support.project import create_player


def test_a_grant_and_a_revocation_reach_an_open_session(migrated):
    db = migrated.db
    role = reader_role(db)
    session = db.connect(role)
    assert sqlstate(session, READ) == "42501"
    rotate(migrated)  # the values are under the older version
    migrated.run("keys", "grant", "pii", role.upper())
    assert "Already done" in migrated.run("keys", "grant", "pii", role).out
    session.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    assert session.execute(READ).fetchone() == ("secret 1",)
    migrated.run("keys", "revoke", "pii", role)
    assert sqlstate(session, READ) == "42501"
    assert "Already done" in migrated.run("keys", "revoke", "pii", role).out
    assert key_events(db) == ["keys rotate", "keys grant", "keys revoke"]


def test_a_role_with_no_grant_gets_nothing(migrated):
    migrated.to(3)
    db = migrated.db
    granted, other, pool = reader_role(db), reader_role(db, "ALL"), db.create_role()
    db.conn.execute(f"ALTER ROLE {pool} NOINHERIT; GRANT {granted}, {other} TO {pool}")
    migrated.run("keys", "grant", "pii", granted)
    migrated.run("keys", "create", "theirs", "--role", other)
    pooled = db.connect(pool)
    pooled.execute(f"SET ROLE {granted}")
    assert pooled.execute(READ).fetchone() == ("secret 1",)
    pooled.execute(f"SET ROLE {other}")
    for query, expected in {
        READ: "42501",
        "SELECT p.pii_plain FROM player p": "42501",
        "SELECT aegis_legacy_decrypt(pii, 'legacy:public.player.pii') FROM player": "42501",
        "UPDATE player SET pii_aegis = (SELECT pii_aegis FROM player WHERE id = 2)": "42501",
        "SELECT aegis_decrypt(pii_aegis, 'theirs') FROM player": "39000",
    }.items():
        assert sqlstate(pooled, query) == expected, query


def test_no_command_signs_a_row_that_was_edited(migrated):
    db = migrated.db
    role = reader_role(db)
    db.conn.execute("UPDATE aegis.keys SET roles = roles || %s::text WHERE name = 'pii'", (role,))
    before = key_rows(db)
    for command in (
        ["rotate", "pii"],
        ["grant", "pii", role],
        ["revoke", "pii", "postgres"],
        ["create", "pii"],
        ["rewrap", "--new-root", "new.key"],
    ):
        assert "changed without the root key" in migrated.run("keys", *command, expect=3).text
    assert key_rows(db) == before
    assert sqlstate(db.connect(role), READ) == "XX001"


def test_a_revocation_that_leaves_a_way_in_says_so(project):
    db = project.db
    group, member = db.create_role(), db.create_role()
    db.conn.execute(f"GRANT {group} TO {member}")
    project.run("keys", "create", "pii", "--role", group, "--role", member)
    for role, why in (
        (member, f"a member of {group}"),
        (db.one("SELECT current_user"), "superuser"),
    ):
        assert why in project.run("keys", "revoke", "pii", role, expect=3).err
    assert db.one("SELECT roles FROM aegis.keys") == [group]
    db.conn.execute(f"DROP ROLE {group}")
    assert f"{group}, which is not a role" in project.run("keys", "list").err
    assert "granted to no role" in project.run("keys", "revoke", "pii", group).out


def test_keys_need_no_migration_and_no_table(project):
    assert project.run("keys", "list", "--json").json["keys"] == []
    project.run("keys", "create", "café's", "--cipher", "aegis-256")
    assert "Already done" in project.run("keys", "create", "café's").out
    project.db.conn.execute("CREATE EXTENSION pg_aegis")
    assert project.db.one("SELECT get_byte(aegis_encrypt('x', 'café''s'), 0)") == 3
    rotate(project, name="café's")
    assert project.db.one("SELECT get_byte(aegis_encrypt('x', 'café''s'), 0)") == 3
    assert "No known column" in project.run("keys", "reencrypt", "café's").out
    project.run("keys", "retire", "café's", 1)


def test_bad_input_changes_nothing(project):
    project.run("keys", "create", "pii")
    before = key_rows(project.db)
    for command, code, words in [
        (["create", "legacy:x"], 2, "can't have this name"),
        (["create", ""], 2, "can't have this name"),
        (["create", "x", "--cipher", "aes"], 2, "aegis-256"),
        (["create", "pii", "--cipher", "aegis-256"], 3, "exists already"),
        (["create", "x", "--role", "nobody"], 2, "no role nobody"),
        (["grant", "pii", "PUBLIC"], 2, "PUBLIC"),
        (["revoke", "pii", "misspelt"], 2, "no role misspelt"),
        (["rotate", "pi"], 2, "This database has: pii"),
        (["retire", "pii", 9], 2, "no version 9"),
        (["retire", "pii", 1], 3, "newest active version"),
        (["rewrap", "--new-root", "a", "--new-master", "b"], 2, "not both"),
        (["forget-legacy", "--yes"], 3, "phase 0"),
    ]:
        assert words in project.run("keys", *command, expect=code).text
    assert key_rows(project.db) == before


def test_list_needs_no_root_key_and_warns_at_90_days(migrated):
    db = migrated.db
    rotate(migrated, "--cipher", "aegis-256")
    (migrated.folder / "root.key").unlink()
    migrated.env["AEGIS_MIGRATE_DSN"] = db.dsn_as(db.create_role())
    age(db, "2159 hours")
    assert migrated.run("keys", "list").err == ""
    age(db, "1 hour")
    assert "pii is 90 days old" in migrated.run("keys", "list").err
    report = migrated.run("keys", "list", "--json").json
    (key,) = report["keys"]
    assert (key["rotation_due"], key["columns"]) == (True, ["public.player.pii_aegis"])
    assert [(v["version"], v["status"], v["cipher"], v["roles"]) for v in key["versions"]] == [
        (1, "active", "aegis-128l", [db.one("SELECT current_user")]),
        (2, "newest", "aegis-256", [db.one("SELECT current_user")]),
    ]
    assert report["legacy_records"] == ["legacy:public.player.pii"]


def test_a_role_keeps_a_shared_key_until_no_migration_lists_it(project, make_project):
    db, staff = project.db, make_project(project.db)
    create_player(db, 3)
    create_player(db, 3, table="staff")
    role = reader_role(db)
    has_key = f"SELECT '{role}' = ANY (roles) FROM aegis.keys WHERE name = 'pii'"
    staff.write({"table": "staff", "roles": [role]}, name="staff").to(5)
    project.write({"roles": [role]}).to(1)
    project.write({"roles": []})
    assert project.run("plan", "--json").json["access"]["keys"][0]["granted"] == [role]
    assert "staff lists it too" in project.to(2).text
    assert db.one(has_key)

    project.write({"roles": [role]}).to(3)
    project.back_to(0)
    project.write({"roles": []}).to(1)
    assert db.one(has_key)
    staff.write({"table": "staff", "roles": []}, name="staff").run("verify")
    assert not db.one(has_key)


def test_a_listed_role_that_lacks_the_grant_is_reported(project):
    db = project.db
    create_player(db, 3)
    role = reader_role(db)
    project.write({"roles": [role]}).to(1)
    assert "still in `roles` of player-pii" in project.run("keys", "revoke", "pii", role).err
    assert "lacks the grant" in json.dumps(project.run("plan", "--json").json)
    report = project.run("doctor", expect=3)
    project.run(*printed(report, "keys grant"))
    assert "lacks the grant" not in project.run("doctor", expect=None).text
    assert db.connect(role).execute("SELECT aegis_encrypt('x', 'pii')").fetchone()
