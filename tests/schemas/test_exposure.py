"""Where the legacy secret on the server gives away more than the grants, `plan` says so."""

from support.ledger import PASSPHRASE
from support.project import create_player


def warnings(project):
    return {each["name"] for each in project.run("plan", "--json").json["findings"]}


def test_columns_that_share_a_passphrase_but_not_their_roles(project):
    db = project.db
    create_player(db)
    create_player(db, table="staff")
    app, support = db.create_role(), db.create_role()
    staff = {"table": "staff", "key": "staff", "roles": [app]}
    assert "shared-secret" not in warnings(project.write({"roles": [app]}, staff))
    assert "shared-secret" in warnings(project.write({"roles": [app, support]}, staff))


def test_a_raw_column(project):
    create_player(project.db)
    assert "padding-oracle" not in warnings(project)
    project.db.conn.execute("UPDATE player SET pii = encrypt('a', %s::bytea, 'aes')", (PASSPHRASE,))
    assert "padding-oracle" in warnings(project.write({"legacy.form": "raw"}))
