"""What the tests of schemas and of stored values share."""

import re

from aegis_migrate.cli.options import open_session
from support.ledger import PASSPHRASE

BLOCKED = 3


def encrypted(text, passphrase=PASSPHRASE, options=""):
    """SQL for a value that is cheap to open."""
    options = ", ".join(filter(None, ["s2k-count=1024", options]))
    return f"pgp_sym_encrypt({text}, '{passphrase}', '{options}')"


def decrypted(stored):
    return f"pgp_sym_decrypt({stored}, '{PASSPHRASE}')"


def rows(db, query):
    return db.conn.execute(query).fetchall()


def column(db, query):
    return [row[0] for row in rows(db, query)]


def session_of(project, monkeypatch):
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    return open_session(project.playbook, project.env["AEGIS_MIGRATE_DSN"])


def printed_sql(text):
    """The statements that a refusal or a warning tells its reader to run."""
    lead = r"\b[Rr]un(?:, in this database| this for the time of the back-fill)?"
    runs = re.findall(rf"{lead}: (.*?;(?: [A-Z]{{3,}} .*?;)*)", text)
    return list(
        dict.fromkeys(each for run in runs for each in re.split(r"(?<=;) (?=[A-Z]{3,} )", run))
    )


def follow_remedies(db, text):
    statements = printed_sql(text)
    assert statements, text
    for statement in statements:
        db.conn.execute(statement)


def assert_says(result, *parts):
    assert [part for part in parts if part not in result.text] == [], result.text


def rejected(project):
    """Each reject's cause, by its column and row."""
    listed = project.run("rejects", "--json", "--limit", 0).json["rejects"]
    return {(each["column"], each["row"]): each["cause"] for each in listed}
