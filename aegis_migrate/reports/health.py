"""`doctor`'s checks of the host that it runs on. A server gets some of them too."""

import platform
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path

import psycopg

from aegis_migrate import __version__
from aegis_migrate.checks.finding import Finding, Remedy
from aegis_migrate.ciphers import _native
from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.finding_kinds import Severity
from aegis_migrate.keys import root
from aegis_migrate.playbook.model import Playbook

KERNEL_FIPS_FLAG = Path("/proc/sys/crypto/fips_enabled")


def _result(severity: Severity, name: str, message: str, remedy: str | Remedy = "") -> Finding:
    return Finding(severity, name, message, Remedy(remedy) if isinstance(remedy, str) else remedy)


warning = partial(_result, Severity.WARNING)
ok = partial(_result, Severity.OK)
skipped = partial(_result, Severity.SKIPPED)
problem = partial(_result, Severity.BLOCKER)


def at(where: str, findings: Iterable[Finding]) -> Iterator[Finding]:
    return (replace(each, where=where) for each in findings)


def host() -> Iterator[Finding]:
    libpq = psycopg.pq.version()
    yield ok(
        "versions",
        f"aegis-migrate {__version__}, Python {platform.python_version()}, "
        f"psycopg {psycopg.__version__} (libpq {libpq // 10000}.{libpq % 10000}), "
        f"pyaegis {metadata.version('pyaegis')}, {platform.system()} {platform.machine()}",
    )
    yield aes(_native.current_path("aes"), _native.paths("aes"))
    yield sha(_native.current_path("s2k"), _native.paths("s2k"))
    yield fips(_host_is_in_fips_mode())


def aes(in_use: str, available: list[str]) -> Finding:
    if in_use == "bitsliced":
        return warning(
            "aes",
            "no AES instructions; using bitsliced, which is constant-time but slow",
            "In a virtual machine, pass the host's CPU features through.",
        )
    return ok("aes", f"AES instructions; using {_among(in_use, available)}")


def sha(in_use: str, available: list[str]) -> Finding:
    if not available:  # a server names only the path that it chose
        return ok("sha", f"using {in_use}")
    has_instructions = bool({"sha-ni", "armv8"} & {in_use, *available})
    detail = (
        f"{'' if has_instructions else 'no '}SHA instructions; using {_among(in_use, available)}"
    )
    if in_use == "portable":
        remedy = "Key derivation is most of a back-fill's time: prefer another host for workers."
        return warning("sha", detail, remedy)
    return ok("sha", detail)


def _among(in_use: str, available: list[str]) -> str:
    others = [path for path in available if path != in_use]
    return in_use + (f" (also has {', '.join(others)})" if others else "")


def fips(is_on: bool) -> Finding:
    if not is_on:
        return ok("fips", "FIPS mode is off")
    return warning(
        "fips",
        "FIPS mode is on, and AEGIS is not FIPS-validated",
        "It will run all the same. If this data must stay under FIPS 140, do not migrate it.",
    )


def _host_is_in_fips_mode() -> bool:
    with suppress(OSError):
        return KERNEL_FIPS_FLAG.read_text().strip() == "1"
    return False


def root_key(playbook: Playbook) -> tuple[list[str], list[Finding]]:
    """The fingerprints of the playbook's root keys, and the checks of them."""
    source = playbook.root.source
    try:
        fingerprints = [root.fingerprint(each) for each in root.load(playbook.root)]
    except AegisMigrateError as error:
        return [], [problem("root-key", error.cause, error.remedy)]
    found = [ok("root-key", f"{', '.join(fingerprints)}, from {source}")]
    if source.kind == "file" and not playbook.root.hsm and source.path.stat().st_mode & 0o004:
        detail = f"every user here can read {source}"
        remedy = f"Run: chmod 600 {shlex.quote(str(source.path))}"
        found.append(warning("root-key-file", detail, remedy))
    return fingerprints, found
