"""What `doctor` finds, and its checks of the host that it runs on."""

import platform
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from importlib import metadata
from pathlib import Path

import psycopg

from aegis_migrate import __version__
from aegis_migrate.ciphers import _native
from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.keys import root
from aegis_migrate.playbook.model import Playbook

KERNEL_FIPS_FLAG = Path("/proc/sys/crypto/fips_enabled")
HOST = "host"


class Status(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"
    PROBLEM = "problem"


@dataclass(frozen=True)
class Check:
    where: str
    name: str
    status: Status
    detail: str
    remedy: str = ""


def host() -> Iterator[Check]:
    libpq = psycopg.pq.version()
    yield Check(
        HOST,
        "versions",
        Status.OK,
        f"aegis-migrate {__version__}, Python {platform.python_version()}, "
        f"psycopg {psycopg.__version__} (libpq {libpq // 10000}.{libpq % 10000}), "
        f"pyaegis {metadata.version('pyaegis')}, {platform.system()} {platform.machine()}",
    )
    yield aes(HOST, _native.current_path("aes"), _native.paths("aes"))
    yield sha(HOST, _native.current_path("s2k"), _native.paths("s2k"))
    yield fips(HOST, _host_is_in_fips_mode())


def aes(where: str, in_use: str, available: list[str]) -> Check:
    if in_use == "bitsliced":
        return Check(
            where,
            "aes",
            Status.WARNING,
            "no AES instructions; using bitsliced, which is constant-time but slow",
            "In a virtual machine, pass the host's CPU features through.",
        )
    return Check(where, "aes", Status.OK, f"AES instructions; using {_among(in_use, available)}")


def sha(where: str, in_use: str, available: list[str]) -> Check:
    if not available:  # a server names only the path that it chose
        return Check(where, "sha", Status.OK, f"using {in_use}")
    has_instructions = bool({"sha-ni", "armv8"} & {in_use, *available})
    detail = (
        f"{'' if has_instructions else 'no '}SHA instructions; using {_among(in_use, available)}"
    )
    if in_use == "portable":
        remedy = "Key derivation is most of a back-fill's time: prefer another host for workers."
        return Check(where, "sha", Status.WARNING, detail, remedy)
    return Check(where, "sha", Status.OK, detail)


def _among(in_use: str, available: list[str]) -> str:
    others = [path for path in available if path != in_use]
    return in_use + (f" (also has {', '.join(others)})" if others else "")


def fips(where: str, is_on: bool) -> Check:
    if not is_on:
        return Check(where, "fips", Status.OK, "FIPS mode is off")
    return Check(
        where,
        "fips",
        Status.WARNING,
        "FIPS mode is on, and AEGIS is not FIPS-validated",
        "It will run all the same. If this data must stay under FIPS 140, do not migrate it.",
    )


def _host_is_in_fips_mode() -> bool:
    with suppress(OSError):
        return KERNEL_FIPS_FLAG.read_text().strip() == "1"
    return False


def root_key(playbook: Playbook) -> tuple[list[str], list[Check]]:
    """The fingerprints of the playbook's root keys, and the checks of them."""
    source = playbook.root.source
    try:
        fingerprints = [root.fingerprint(each) for each in root.load(playbook.root)]
    except AegisMigrateError as error:
        return [], [Check(HOST, "root-key", Status.PROBLEM, error.cause, error.remedy)]
    found = [Check(HOST, "root-key", Status.OK, f"{', '.join(fingerprints)}, from {source}")]
    if source.kind == "file" and not playbook.root.hsm and source.path.stat().st_mode & 0o004:
        detail = f"every user here can read {source}"
        remedy = f"Run: chmod 600 {shlex.quote(str(source.path))}"
        found.append(Check(HOST, "root-key-file", Status.WARNING, detail, remedy))
    return fingerprints, found
