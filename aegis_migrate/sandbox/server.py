"""A throwaway PostgreSQL server: on loopback, with a random password, removed when we exit."""

import secrets
import shlex
import shutil
import socket
import subprocess
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self
from urllib.parse import quote

from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.sandbox import account
from aegis_migrate.sandbox.install import DEFAULT_VERSION, SUPERUSER, install_postgres

Settings = Mapping[str, str | int | None]
StopMode = Literal["smart", "fast", "immediate"]

HOST = "127.0.0.1"

_ACCESS_RULES = f"""\
host all         all {HOST}/32 scram-sha-256
host replication all {HOST}/32 scram-sha-256
"""

# A separate process cleans up when its stdin closes, so even `kill -9` leaves no server behind.
_CLEAN_UP = 'read order; [ "$order" = keep ] || exec /bin/sh "$0"'


class Server:
    """Runs inside a `with` block. With `keep`, it stays: `stop_command` then removes it.

    A setting of None leaves PostgreSQL's default. `environment` is the server's own.
    """

    def __init__(
        self,
        version: int = DEFAULT_VERSION,
        settings: Settings | None = None,
        *,
        extension: bool = True,
        keep: bool = False,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.version = version
        self.settings = dict(settings or {})
        self.extension = extension
        self.keep = keep
        self.environment = dict(environment or {})
        self.host = HOST
        self.port = free_port()
        self.password = secrets.token_hex(16)
        self.root_keys: list[bytes] = []
        self._installation = install_postgres(version, extension=extension)
        self._primary: Server | None = None

    def __enter__(self) -> Self:
        self.folder = account.temporary_folder()
        self._write_stop_script()
        self._cleaner = subprocess.Popen(
            ["/bin/sh", "-c", _CLEAN_UP, self.folder / "stop.sh"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            self._create()
            self.start()
        except BaseException:
            self._cleaner.communicate(b"remove\n")
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._cleaner.communicate(b"keep\n" if self.keep else b"remove\n")

    @property
    def data_directory(self) -> Path:
        return self.folder / "data"

    @property
    def log_path(self) -> Path:
        return self.folder / "server.log"

    @property
    def key_file(self) -> Path:
        return self.folder / "root.keys"

    @property
    def root_key(self) -> bytes:
        """The first of the installed root keys."""
        return self.root_keys[0]

    @property
    def stop_command(self) -> str:
        """The shell command that stops and removes a kept server."""
        return shlex.join(["sh", str(self.folder / "stop.sh")])

    def dsn(self, dbname: str = "postgres", user: str = SUPERUSER) -> str:
        """A connection URL. It suits any role that was given this server's `password`."""
        login = f"{quote(user, safe='')}:{self.password}"
        return f"postgresql://{login}@{self.host}:{self.port}/{quote(dbname, safe='')}"

    def bin(self, name: str) -> Path:
        return self._installation.bin(name)

    def start(self) -> None:
        self._write_settings()
        try:
            self._pg_ctl("start", f"--log={self.log_path}")
        except AegisMigrateError as error:
            last_lines = "\n".join(self.log_path.read_text(errors="replace").splitlines()[-10:])
            raise AegisMigrateError(f"PostgreSQL did not start:\n{last_lines}") from error

    def stop(self, mode: StopMode = "fast") -> None:
        self._pg_ctl("stop", f"--mode={mode}")

    def restart(self, mode: StopMode = "fast") -> None:
        """Stop and start on the same port, taking up changes to `settings` and `environment`."""
        self.stop(mode)
        self.start()

    def promote(self) -> None:
        self._pg_ctl("promote")

    def standby(self, *, extension: bool | None = None) -> "Server":
        """A streaming replica with the same settings and root keys, for a `with` of its own."""
        standby = Server(
            self.version,
            self.settings,
            extension=self.extension if extension is None else extension,
            environment=self.environment,
        )
        standby.password = self.password
        standby.root_keys = list(self.root_keys)
        standby._primary = self
        return standby

    def install_root_keys(self, keys: Iterable[bytes]) -> None:
        """Rewrite the file that `pg_aegis.key_file` names."""
        self.root_keys = list(keys)
        account.write_private(self.key_file, "".join(f"{key.hex()}\n" for key in self.root_keys))

    def _write_stop_script(self) -> None:
        stop = account.shell_command(
            [self.bin("pg_ctl"), "stop", "--mode=immediate", "-D", self.data_directory]
        )
        remove = shlex.join(["rm", "-rf", str(self.folder)])
        (self.folder / "stop.sh").write_text(f"cd /\n{stop}\n{remove}\n")

    def _create(self) -> None:
        account.write_private(self.log_path, "")
        self.install_root_keys(self.root_keys)
        if self._primary:
            self._copy_primary(self._primary)
        else:
            self._copy_empty_cluster()

    def _copy_empty_cluster(self) -> None:
        data = self.data_directory
        shutil.copytree(self._installation.empty_cluster, data)
        (data / "pg_hba.conf").write_text(_ACCESS_RULES)
        with (data / "postgresql.conf").open("a") as file:
            # Outside the data directory, so that a standby does not inherit our port and paths.
            file.write("include_if_exists = '../settings.conf'\n")
        account.hand_over(data)
        single_user = [str(self.bin("postgres")), "--single", "-F", "-c", "exit_on_error=on"]
        account.run(
            [*single_user, "-D", data, "postgres"],
            stdin=f"ALTER ROLE {SUPERUSER} PASSWORD '{self.password}'\n",
        )

    def _copy_primary(self, primary: "Server") -> None:
        self.data_directory.mkdir(mode=0o700)
        account.hand_over(self.data_directory)
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"]
        account.run(
            [self.bin("pg_basebackup"), *options, "-D", self.data_directory],
            environment={
                "PGHOST": primary.host,
                "PGPORT": str(primary.port),
                "PGUSER": SUPERUSER,
                "PGPASSWORD": primary.password,
            },
        )

    def _write_settings(self) -> None:
        settings: Settings = {
            "pg_aegis.key_file": str(self.key_file) if self.extension else None,
            **self.settings,
            "listen_addresses": self.host,
            "port": self.port,
            "unix_socket_directories": "",
        }
        lines = (f"{k} = {_quoted(v)}\n" for k, v in settings.items() if v is not None)
        account.write_private(self.folder / "settings.conf", "".join(lines))

    def _pg_ctl(self, *arguments: str) -> None:
        account.run(
            [self.bin("pg_ctl"), *arguments, "--wait", "-D", self.data_directory],
            environment=self.environment,
        )


def free_port() -> int:
    """A port below the range of outgoing connections, so that none takes it during a restart."""
    for _ in range(100):
        port = 10_000 + secrets.randbelow(22_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, port))
            return port
    raise AegisMigrateError(f"Cannot listen on {HOST}.", "Check that loopback is up.")


def _quoted(value: str | int) -> str:
    return "'" + str(value).replace("\\", "\\\\").replace("'", "''") + "'"
