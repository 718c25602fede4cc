from contextlib import ExitStack

import pytest

from aegis_migrate.migration import proof
from applications.helpers import as_owner
from hosted import imitation
from support.project import create_player
from support.servers import running_server


@pytest.fixture(scope="package")
def stock_server():
    with running_server(
        settings={"archive_mode": "on", "archive_command": "true"}, extension=False
    ) as server:
        yield server


@pytest.fixture(scope="package")
def standby(stock_server):
    """The primary takes it for Neon's WAL shipper, so it serves as a replica that is not shown."""
    standby = stock_server.standby()
    standby.settings["cluster_name"] = "walproposer"
    with standby:
        yield standby


@pytest.fixture
def on(stock_server, make_db, make_project, monkeypatch):
    """A plain owner's project on the named service, with a table. `admin` is a superuser's."""
    monkeypatch.setattr(proof, "APPLICATION_GRACE_SECONDS", 0)  # nothing writes meanwhile
    with ExitStack() as stack:

        def make(name, rows=20):
            db = make_db(server=stock_server)
            admin = db.conn
            project = make_project(as_owner(db))
            if rows:
                create_player(db, rows)
            stack.enter_context(imitation.service(admin, name))
            project.admin, project.owner = admin, db.conn.info.user
            project.env["PGPASSWORD"] = stock_server.password
            return project.write(dual_write="application")

        yield make
