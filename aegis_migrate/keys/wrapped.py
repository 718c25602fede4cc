"""Root keys under an HSM's master key, as text: aegis-root-v1:provider:fingerprint:base64."""

import binascii
import importlib
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from aegis_migrate.errors import AegisMigrateError, UsageError
from aegis_migrate.playbook.model import Pkcs11, YubiHsm

Hsm = Pkcs11 | YubiHsm

MARK = b"aegis-root-v"
_LINE = re.compile(rb"(aegis-root-v1:(pkcs11|yubihsm):[0-9a-f]{16}:)([A-Za-z0-9+/=]{80,400})")


class MasterKey(Protocol):
    """A key that never leaves its HSM. It binds what it wraps to an identity."""

    def wrap(self, secret: bytes, identity: bytes) -> bytes: ...

    def unwrap(self, wrapped: bytes, identity: bytes) -> bytes | None:
        """None if another master key wrapped it, or if it or its identity was changed."""


def describe(hsm: Hsm) -> str:
    if isinstance(hsm, Pkcs11):
        return f"the master key {hsm.key!r} of the token {hsm.token!r}"
    return f"the wrap key {hsm.wrap_key} of the YubiHSM"


def wrap(hsm: Hsm, roots: Mapping[str, bytes]) -> bytes:
    """The text for these root keys, by fingerprint. Makes the master key if there is none."""
    lines = [f"# Wrapped by {describe(hsm)}.".encode()]
    with _master_key(hsm, create=True) as master:
        for fingerprint, root in roots.items():
            identity = f"aegis-root-v1:{_provider(hsm)}:{fingerprint}:".encode()
            sealed = master.wrap(root, identity)
            # A token that draws its own nonce, say, would leave us a file that never opens.
            if master.unwrap(sealed, identity) != root:
                raise AegisMigrateError(
                    f"What {describe(hsm)} wrapped does not unwrap again. Nothing was written.",
                    "Use this HSM through a `command` source and its maker's own tool.",
                )
            lines.append(identity + b64encode(sealed))
    return b"".join(line + b"\n" for line in lines)


def unwrap(hsm: Hsm, lines: Iterable[tuple[int, bytes]], origin: str) -> list[bytes]:
    """Parses the numbered lines first, so that a malformed file causes no login to the HSM."""
    entries = [(number, *_parse(hsm, line, f"Line {number} of {origin}")) for number, line in lines]
    roots = []
    with _master_key(hsm, create=False) as master:
        for number, identity, sealed in entries:
            root = master.unwrap(sealed, identity)
            if root is None:
                raise AegisMigrateError(
                    f"Line {number} of {origin} does not open under {describe(hsm)}.",
                    "Name the master key that wrapped it, or restore the file from a backup.",
                )
            roots.append(root)
    return roots


def _parse(hsm: Hsm, line: bytes, where: str) -> tuple[bytes, bytes]:
    if re.fullmatch(rb"[0-9a-fA-F]{64}", line):
        raise UsageError(
            f"{where} is a root key in the clear, and the playbook names an HSM.",
            "To wrap it, run `aegis-migrate keys rewrap --new-master` from a playbook without one.",
        )
    if re.match(MARK + rb"(?!1:)\d+:", line):
        raise UsageError(f"{where} was written by a later release.", "Upgrade aegis-migrate.")
    if found := _LINE.fullmatch(line):
        if found[2].decode() != _provider(hsm):
            raise UsageError(
                f"{where} was wrapped by {found[2].decode()}, not by {_provider(hsm)}.",
                "Correct keys.root in the playbook.",
            )
        try:
            return found[1], b64decode(found[3], validate=True)
        except binascii.Error:
            pass
    raise UsageError(f"{where} is not a whole wrapped root key.", "Restore it from a backup.")


def _provider(hsm: Hsm) -> str:
    return "pkcs11" if isinstance(hsm, Pkcs11) else "yubihsm"


def _master_key(hsm: Hsm, create: bool) -> AbstractContextManager[MasterKey]:
    """Each HSM's library is installed by the extra of the same name."""
    name = _provider(hsm)
    try:
        provider = importlib.import_module(f"aegis_migrate.keys.providers.{name}")
    except Exception as error:  # a broken package can raise anything while it loads
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            raise UsageError(
                f"The playbook's root key needs the `{name}` extra, which is not installed.",
                f'In the aegis-migrate source folder, run: pip install ".[{name}]"',
            ) from None
        raise UsageError(
            f"The playbook's root key needs the `{name}` extra. The package {name} is installed, "
            f"but is too old or broken: {error}.",
            f'In the aegis-migrate source folder, run: pip install --force-reinstall ".[{name}]"',
        ) from None
    opened: AbstractContextManager[MasterKey] = provider.master_key(hsm, create)
    return opened
