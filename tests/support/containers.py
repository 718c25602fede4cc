"""PostgreSQL in a container, which AEGIS_TEST_IMAGE puts in the embedded server's place.

The image is the stock one, or one that takes the same variables and sets PG_MAJOR.
"""

import secrets
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import psycopg
import pytest
from docker.errors import DockerException, ImageNotFound
from testcontainers.core.container import DockerContainer
from testcontainers.core.docker_client import DockerClient

from aegis_migrate.sandbox.install import SUPERUSER, install_postgres
from aegis_migrate.sandbox.server import HOST, Server, free_port
from support import wait_until

KEY_FILE = "/run/pg_aegis.keys"


def major_version(image):
    try:
        images = DockerClient().client.images
        try:
            found = images.get(image)
        except ImageNotFound:
            found = images.pull(image)
    except DockerException as error:
        raise pytest.UsageError(
            f"Cannot get the image {image}: {error}. Check AEGIS_TEST_IMAGE and DOCKER_HOST."
        ) from None
    variables = dict(line.split("=", 1) for line in found.attrs["Config"].get("Env") or [])
    if "PG_MAJOR" not in variables:
        raise pytest.UsageError(f"The image {image} does not set PG_MAJOR, as the stock one does.")
    return int(variables["PG_MAJOR"])


def _unavailable(what):
    """An attribute of `Server` that skips the test that touches it."""
    return property(lambda _: pytest.skip(f"a container does not let a test {what}"))


class ContainerServer:
    """What tests use of `Server`. With `extension`, our build of pg_aegis is copied in."""

    folder = data_directory = key_file = log_path = _unavailable("reach the server's files")
    start = stop = restart = stop_command = _unavailable("stop the server")
    standby = promote = _unavailable("start a standby")

    dsn = Server.dsn
    root_key = Server.root_key

    def __init__(self, image, version, settings, *, extension, environment):
        self.image = image
        self.version = version
        self.settings = dict(settings)
        self.extension = extension
        self.environment = dict(environment or {})
        self.host = HOST
        self.port = free_port()
        self.password = secrets.token_hex(16)
        self.root_keys = []

    def __enter__(self):
        with ExitStack() as stack:
            self._container = stack.enter_context(self._described())
            wait_until(self._answers, f"{self.image} to start")
            self._shell('rm -f "$(pg_config --sharedir)/extension/pg_aegis.control"')
            if self.extension:
                self._copy_extension()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def bin(self, name):
        """A client program, from the embedded installation of the same version."""
        return install_postgres(self.version, extension=False).bin(name)

    def install_root_keys(self, keys):
        self.root_keys = list(keys)
        lines = "".join(f"{key.hex()}\n" for key in self.root_keys)
        self._container.copy_into_container(lines.encode(), f"{KEY_FILE}.new", mode=0o600)
        self._shell(f"chown postgres {KEY_FILE}.new && mv {KEY_FILE}.new {KEY_FILE}")

    def _described(self):
        settings = {"pg_aegis.key_file": KEY_FILE if self.extension else None} | self.settings
        options = [f"--{name}={value}" for name, value in settings.items() if value is not None]
        variables = {
            "POSTGRES_USER": SUPERUSER,
            "POSTGRES_PASSWORD": self.password,
            "POSTGRES_INITDB_ARGS": "--encoding=UTF8 --locale=C --no-sync",
            "PGPORT": str(self.port),  # The same inside and out, so the server can reach itself.
        }
        container = DockerContainer(
            self.image,
            command=["postgres", *options],
            env=variables | self.environment,
            shm_size="256m",
        )
        # `with_bind_ports` would publish it on every interface.
        container.ports[f"{self.port}/tcp"] = (self.host, self.port)
        return container

    def _answers(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.dsn(), connect_timeout=5):
            return True
        self._container.reload()
        if self._container.status == "exited":
            log = b"".join(self._container.get_logs()).decode(errors="replace")
            pytest.fail(f"{self.image} did not start:\n{log}")
        return False

    def _copy_extension(self):
        pg_config = install_postgres(self.version).bin("pg_config")
        for option, pattern in (("--pkglibdir", "pg_aegis.*"), ("--sharedir", "*/pg_aegis*")):
            here = Path(subprocess.check_output([pg_config, option], text=True).strip())
            there = self._shell(f"pg_config {option}")
            for path in here.glob(pattern):
                destination = f"{there}/{path.relative_to(here)}"
                self._container.copy_into_container(path.read_bytes(), destination)
        with psycopg.connect(self.dsn()) as conn:
            try:
                conn.execute("LOAD 'pg_aegis'")
            except psycopg.Error as error:  # Another C library, CPU or system than ours.
                pytest.skip(f"this host's build of pg_aegis does not load in {self.image}: {error}")

    def _shell(self, command):
        code, output = self._container.exec(["sh", "-c", command])
        assert code == 0, f"`{command}` failed in {self.image}: {output!r}"
        return output.decode().strip()
