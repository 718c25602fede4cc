"""Follows docs/tutorial.md. The tests of installing cover its steps on the hosts."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text()
BLOCK = re.compile(r"(?ms)^```(\w+)\n(.*?)^```")
ASKS = ("run", "rollback", "drop", "reclaim")


def steps():
    """Each block's language and text, and the role that the prose before it names."""
    prose, *rest = BLOCK.split(PAGE)
    for language, text, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        roles = re.findall(r"(?i)\bas (?:a |`)(superuser|owner|app)\b", prose)
        yield language, text, roles[-1] if roles else None
        prose = after


def run_commands(project, text):
    for line in text.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "psql":
            psql = [project.db.server.bin("psql"), project.env["AEGIS_MIGRATE_DSN"], *arguments]
            subprocess.run(psql, cwd=project.folder, check=True, capture_output=True)
        elif program == "aegis-migrate" and arguments[0] != "extension":
            yes = ["--yes"] if arguments[0] in ASKS else []
            project.run(*arguments, *yes, expect=3 if "exits with 3" in line else 0)


def edit(playbook, diff):
    text, lines = playbook.read_text(), [line[1:] for line in diff.splitlines()]
    for old, new in zip(lines[::2], lines[1::2], strict=True):
        assert f"\n{old}" in text
        text = text.replace(f"\n{old}", f"\n{new}")
    playbook.write_text(text)


@pytest.mark.slow
def test_the_tutorial_ends_with_every_value_sealed(project, db):
    roles = {name: db.create_role(name) for name in ("owner", "app")}
    db.conn.execute(f"ALTER DATABASE {db.name} OWNER TO {roles['owner']}")
    sessions = {name: db.connect(role) for name, role in roles.items()} | {"superuser": db.conn}
    project.env = {
        "AEGIS_MIGRATE_DSN": db.server.dsn(db.name, roles["owner"]),
        "PII_PASSPHRASE": "tutorial",
    }
    project.playbook.unlink()
    db.conn.execute("DROP EXTENSION pg_stat_statements")  # the page creates it
    for language, text, role in steps():
        if language == "sh":
            run_commands(project, text)
        elif language == "diff":
            edit(project.playbook, text.replace('["app", "owner"]', str(list(roles.values()))))
        else:
            sessions[role].execute(re.sub(r"TO (owner|app);", lambda m: f"TO {roles[m[1]]};", text))

    app = sessions["app"]
    found = "SELECT id, p.phone_plain FROM player p WHERE email_is(p, %s)"
    assert app.execute(found, ["ADA@example.com"]).fetchall() == [(501, "555-0100")]
    assert app.execute(found, ["player77@example.com"]).fetchall() == [(77, "555-77")]
    assert app.execute("SELECT count(DISTINCT email) FROM mailing_list").fetchone() == (501,)
    audited = app.execute("SELECT a.old_email_plain FROM player_audit a ORDER BY player_id")
    assert [email for (email,) in audited] == [
        *(f"player{n}@example.com" for n in range(1, 11)),
        "Ada@example.com",
    ]
    columns = app.execute("SELECT * FROM player LIMIT 0").description
    assert [column.name for column in columns] == ["id", "email_aegis", "phone_aegis"]
