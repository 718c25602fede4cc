"""PgBouncer in transaction mode, before one test database."""

import os
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from aegis_migrate.sandbox.server import free_port
from support import need, wait_until


@contextmanager
def pgbouncer(db, pool_size=8):
    """Gives the pooler's DSN. It hands a server connection on as it is, with no reset."""
    program, port, real = need("pgbouncer"), free_port(), conninfo_to_dict(db.dsn)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "users").write_text(f'"{real["user"]}" "{real["password"]}"\n')
        (folder / "pgbouncer.ini").write_text(
            f"""[databases]
            {db.name} = host={real["host"]} port={real["port"]}
            [pgbouncer]
            listen_addr = 127.0.0.1
            listen_port = {port}
            unix_socket_dir =
            auth_type = scram-sha-256
            auth_file = {folder / "users"}
            admin_users = {real["user"]}
            pool_mode = transaction
            default_pool_size = {pool_size}
            server_round_robin = 1
            """
        )
        unprivileged = ["--user", "nobody"] if os.geteuid() == 0 else []
        process = subprocess.Popen([program, "--quiet", *unprivileged, folder / "pgbouncer.ini"])
        try:
            dsn = make_conninfo(db.dsn, host="127.0.0.1", port=port)
            wait_until(lambda: _answers(dsn), "PgBouncer")
            yield dsn
        finally:
            process.kill()
            process.wait()


def _answers(dsn):
    with suppress(psycopg.OperationalError), psycopg.connect(dsn):
        return True
