import pytest

from releases import scenario
from support.servers import running_server


@pytest.fixture(scope="package")
def server():
    """A server with the root key and the role that the recorded migrations have."""
    with running_server() as server:
        scenario.prepare_server(server)
        yield server
