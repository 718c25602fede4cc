"""What a playbook says, once it is checked. Durations are in seconds."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from aegis_migrate.ciphers.legacy import LegacyForm

DEFAULT_PLAYBOOK = Path("aegis-migrate.toml")
LOOKUPS = ("exact", "caseless")


@dataclass(frozen=True)
class SecretSource:
    """Where a secret comes from. A command is a shell line, or a tuple of arguments."""

    kind: str  # file, env or command
    value: str | tuple[str, ...]
    folder: Path
    encoding: str = ""  # hex or base64, for a key that is not text

    @property
    def path(self) -> Path:
        return self.folder / os.path.expanduser(str(self.value))  # noqa: PTH111 (never raises)

    def __str__(self) -> str:
        if self.kind == "file":
            return f"the file {self.path}"
        if self.kind == "env":
            return f"the variable {self.value}"
        program = self.value.split()[0] if isinstance(self.value, str) else self.value[0]
        return f"the command `{program} ...`"


@dataclass(frozen=True)
class Pkcs11:
    module: Path
    token: str
    key: str
    pin: SecretSource


@dataclass(frozen=True)
class YubiHsm:
    connector: str
    auth_key: int
    wrap_key: int
    password: SecretSource


@dataclass(frozen=True)
class RootKeySource:
    """With an HSM, `source` gives the root key wrapped by the HSM's master key."""

    source: SecretSource
    hsm: Pkcs11 | YubiHsm | None = None


@dataclass(frozen=True)
class Column:
    table: str
    column: str
    secrets: tuple[SecretSource, ...]
    legacy: LegacyForm  # an empty storage means: by the column's type
    password: SecretSource | None = None
    key: str | None = None
    roles: tuple[str, ...] | None = None
    cipher: str | None = None
    new_column: str | None = None
    reader: str | bool = True
    lookup: str | None = None  # one of LOOKUPS
    unique: tuple[str, ...] | None = None  # the other columns of the key, which may be none
    plaintext: str = ""  # of a raw form: one of PLAINTEXTS, or empty to go by the sample
    type: str | None = None  # of a column that is born sealed, and so has no legacy column
    schemas: str | None = None  # a pattern: the entry stands for `table` in each such schema
    schema: str | None = None  # the one of those that this copy of the entry stands for


@dataclass(frozen=True)
class Backfill:
    workers: int = field(default_factory=lambda: _cores())
    batch_rows: int = 10_000
    max_rows_per_second: float | None = None
    max_replica_lag: float = 10.0
    max_wal_per_second: int | None = None  # in bytes
    max_archive_lag: int | None = None  # in bytes; None is max_wal_size, and 0 is no limit
    bypass: str | None = None  # "owner": the table's owner lets workers past triggers and policies


@dataclass(frozen=True)
class Cutover:
    soak: float = 24 * 3600.0
    quiet: float = 3600.0
    lock_timeout: float = 0.2
    lock_wait: float = 120.0
    replicas: tuple[str, ...] = ()
    dual_write: str = "trigger"


@dataclass(frozen=True)
class Playbook:
    path: Path
    sha256: str
    name: str
    root: RootKeySource
    columns: tuple[Column, ...]
    backfill: Backfill
    cutover: Cutover
    accept: frozenset[str]


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
