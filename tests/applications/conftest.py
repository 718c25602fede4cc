import pytest

from applications.helpers import Version, as_owner
from support.servers import running_server

collect_ignore = ["projects"]


@pytest.fixture(scope="package")
def stock_server():
    with running_server(extension=False) as server:
        yield server


@pytest.fixture
def hosted(stock_server, make_db, make_project):
    """A project in application mode, run by a plain owner on a server without the extension."""
    project = make_project(as_owner(make_db(server=stock_server)))
    return project.write(dual_write="application")


@pytest.fixture
def start_version(project):
    """Run a folder's `service.py` in a process of its own, on this test's database or another."""
    started = []

    def start(folder, env=None):
        started.append(Version(folder, project.env | (env or {})))
        return started[-1]

    yield start
    for version in started:
        version.stop()
