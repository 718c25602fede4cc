"""Fixtures for all tests. AEGIS_TEST_PG picks PostgreSQL's major version."""

from contextlib import ExitStack

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support", "applications.sqlalchemy_uses")

from support import warm_workers  # noqa: E402
from support.project import Project  # noqa: E402
from support.servers import Database, running_server  # noqa: E402

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture(scope="session")
def server():
    """The server that a worker's tests share. To stop or reconfigure one, use `make_server`."""
    with running_server() as server:
        yield server


@pytest.fixture
def make_server():
    """Start a server for this test. It takes the arguments of `running_server`."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(running_server(*args, **options))


@pytest.fixture
def make_db(request, make_server):
    """Create a database for this test. Asking for `make_server` makes its servers outlive it."""
    with ExitStack() as stack:

        def make(encoding="UTF8", server=None):
            database = Database(server or request.getfixturevalue("server"), encoding)
            stack.callback(database.drop)
            return database

        yield make


@pytest.fixture
def db(server, make_db):
    """A new database, as a user has it. pg_aegis is available in it, but not created."""
    return make_db(server=server)


@pytest.fixture
def make_project(request, tmp_path_factory, make_db):
    """Make a user's folder for a database. Asking for `make_db` makes its databases outlive it."""
    with ExitStack() as stack:
        if "cold_workers" not in request.fixturenames:
            stack.enter_context(warm_workers.in_use())

        def make(db):
            project = Project(tmp_path_factory.mktemp("project"), db)
            stack.callback(project.close)
            return project

        yield make


@pytest.fixture
def cold_workers():
    """Makes `Project.run` start its workers as the product does. See support/warm_workers.py."""


@pytest.fixture
def project(db, make_project):
    """A folder with a playbook for `player.pii` in `db`. The test creates the table."""
    return make_project(db)
