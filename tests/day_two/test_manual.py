"""Runs the commands and the SQL that the manual prints for life after the drop."""

import re
import shlex
from pathlib import Path

from day_two.helpers import create_tenant, found
from guard.helpers import write
from support.project import create_player

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, heading):
    section = re.split(r"(?m)^#+ ", (DOCS / page).read_text().split(f"# {heading}\n")[1])[0]
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", section)


def follow(project, heading, page="after-the-drop.md"):
    """Returns the rows of each SELECT."""
    results, playbook = [], project.playbook
    for language, text in blocks(page, heading):
        lines = text.splitlines()
        if language == "diff":
            new = "\n".join(line[1:] for line in lines[1:])
            playbook.write_text(playbook.read_text().replace(lines[0][1:], new))
        elif language == "toml":
            playbook.write_text(playbook.read_text() + text)
        elif language == "console":
            command, file = lines[0].split(" > ")
            (project.folder / file).write_text(project.run(*command.split()[2:]).out)
        elif language == "sh":
            for line in lines:
                project.run(*shlex.split(line, comments=True)[1:], stdin="y\n")
        else:
            cursors = map(project.db.conn.execute, text.split(";")[:-1])
            results += [cursor.fetchall() for cursor in cursors if cursor.description]
    return results


def test_changing_and_adding_a_column(project):
    db = project.db
    create_player(db)
    project.to(5)
    follow(project, "Changing a column")
    assert (found(db, "SECRET 7"), write(db.conn, 99, "Secret 7")) == ([7], "23505")
    assert follow(project, "Adding a column") == [[("4711",)]]
    newest = {(f"secret {n}",) for n in range(41, 51)}
    assert list(map(set, follow(project, "Subqueries and CTEs", "applications.md"))) == [newest] * 2
    assert len(follow(project, "A plain column's rules", "guard.md")[0]) == 1
    follow(project, "A column without its guard", "guard.md")
    follow(project, "Committing the schema")
    before = project.dump()
    db.conn.execute((project.folder / "V42__seal_columns.sql").read_text())
    assert project.dump() == before


def test_a_schema_for_each_tenant(project):
    create_player(project.db)
    create_tenant(project.db, "tenant_1")
    follow(project, "A schema for each tenant")
    project.to(5)
    query = "SELECT aegis_decrypt(email_aegis, 'tenant_*.customer.email') FROM tenant_1.customer"
    assert project.db.one(f"{query} WHERE id = 1") == "1@tenant_1"
