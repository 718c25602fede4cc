"""Debian's own PostgreSQL, for the tests of what is built or packaged for it."""

import shutil
from contextlib import contextmanager
from pathlib import Path

from aegis_migrate.sandbox import account, install
from aegis_migrate.sandbox.server import Server
from support import need
from support.servers import SETTINGS, VERSION, create_template

DEBIAN = Path("/usr/lib/postgresql/15/bin")


@contextmanager
def running_debian_server():
    """A throwaway cluster, whose settings name no root key."""
    need(str(DEBIAN / "postgres"))
    prefix = account.temporary_folder()
    try:
        (prefix / "bin").symlink_to(DEBIAN)
        server = Server(VERSION, SETTINGS)
        server.extension, server._installation = False, install.Installation(prefix)
        install._make_empty_cluster(server._installation)
        with server:
            server.install_root_keys([bytes(range(32))])
            create_template(server)
            yield server
    finally:
        shutil.rmtree(prefix)
