"""A master key in a PKCS#11 token, used with AES-256-GCM."""

import hashlib
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pkcs11
from pkcs11 import Attribute, KeyType, Mechanism, MechanismFlag, ObjectClass
from pkcs11 import exceptions as refusals
from pkcs11.mechanisms import GCMParams

from aegis_migrate.errors import AegisMigrateError, UsageError
from aegis_migrate.keys import providers
from aegis_migrate.playbook.model import Pkcs11

log = logging.getLogger(__name__)

_NONCE_LEN = 12
# A login belongs to the process, so threads take turns.
_one_login = threading.Lock()
# A caller that retries, as a long-lived client does, must not lock the token.
_refused_pins: set[tuple[str, bytes]] = set()


class _MasterKey:
    def __init__(self, key: Any) -> None:
        self._key = key

    def wrap(self, secret: bytes, identity: bytes) -> bytes:
        nonce = os.urandom(_NONCE_LEN)
        return nonce + bytes(self._key.encrypt(secret, **_gcm(nonce, identity)))

    def unwrap(self, wrapped: bytes, identity: bytes) -> bytes | None:
        nonce, sealed = wrapped[:_NONCE_LEN], wrapped[_NONCE_LEN:]
        try:
            return bytes(self._key.decrypt(sealed, **_gcm(nonce, identity)))
        except (
            refusals.EncryptedDataInvalid,
            refusals.EncryptedDataLenRange,
            # Tokens differ in how they report a bad tag.
            refusals.FunctionFailed,
            refusals.GeneralError,
        ):
            return None


def _gcm(nonce: bytes, identity: bytes) -> dict[str, Any]:
    # Always named: the library's default mechanism is not authenticated.
    return {"mechanism": Mechanism.AES_GCM, "mechanism_param": GCMParams(nonce, identity)}


@contextmanager
def master_key(hsm: Pkcs11, create: bool) -> Iterator[_MasterKey]:
    try:
        with _one_login, _log_in(hsm, writable=create) as session:
            yield _MasterKey(_find(session, hsm, create))
    except refusals.PKCS11Error as error:
        raise AegisMigrateError(
            f"The token {hsm.token!r} refused: {str(error) or type(error).__name__}.",
            "It must be present, and must allow AES-GCM with the caller's nonce for this key.",
        ) from None


def _token(hsm: Pkcs11) -> Any:
    try:
        library = pkcs11.lib(str(hsm.module))
    except (refusals.PKCS11Error, OSError, RuntimeError) as error:
        raise UsageError(
            f"Can't load the PKCS#11 module {hsm.module}: {str(error) or type(error).__name__}.",
            "Check keys.root.pkcs11.module, and that this user may read the module's settings.",
        ) from None
    tokens = [token for token in library.get_tokens() if token.label]
    found = [token for token in tokens if token.label == hsm.token]
    if len(found) != 1:
        labels = ", ".join(sorted(repr(token.label) for token in tokens)) or "none"
        raise UsageError(
            f"{len(found) or 'No'} tokens have the label {hsm.token!r}. The module has: {labels}.",
            "Check keys.root.pkcs11.token, and that this user may reach the token.",
        )
    return found[0]


def _log_in(hsm: Pkcs11, writable: bool) -> Any:
    token, pin = _token(hsm), providers.read_text(hsm.pin)
    attempt = (hsm.token, hashlib.sha256(pin.encode()).digest())
    if attempt not in _refused_pins:
        try:
            return token.open(rw=writable, user_pin=pin)
        except (refusals.PinIncorrect, refusals.PinInvalid, refusals.PinLenRange):
            _refused_pins.add(attempt)
        except (refusals.PinLocked, refusals.PinExpired):
            raise AegisMigrateError(
                f"The PIN of the token {hsm.token!r} is locked or has expired.",
                "Have its security officer reset it.",
            ) from None
    raise AegisMigrateError(
        f"The token {hsm.token!r} refused the PIN in {hsm.pin}. It was tried once.",
        "Correct it before you try again: a few more failures can lock the token.",
    )


def _find(session: Any, hsm: Pkcs11, create: bool) -> Any:
    try:
        key = session.get_key(ObjectClass.SECRET_KEY, KeyType.AES, label=hsm.key)
    except refusals.MultipleObjectsReturned:
        raise UsageError(
            f"The token {hsm.token!r} has several AES keys labelled {hsm.key!r}.",
            "Give each a label of its own.",
        ) from None
    except refusals.NoSuchKey:
        if create:
            return _generate(session, hsm)
        raise UsageError(
            f"The token {hsm.token!r} has no AES key labelled {hsm.key!r}.",
            "Name the master key that wrapped the root key in keys.root.pkcs11.key.",
        ) from None
    if create and (key[Attribute.EXTRACTABLE] or not key[Attribute.SENSITIVE]):
        log.warning("The master key %r is extractable or not sensitive.", hsm.key)
    return key


def _generate(session: Any, hsm: Pkcs11) -> Any:
    key = session.generate_key(
        KeyType.AES,
        256,
        label=hsm.key,
        store=True,
        capabilities=MechanismFlag.ENCRYPT | MechanismFlag.DECRYPT,
        template={Attribute.PRIVATE: True, Attribute.SENSITIVE: True, Attribute.EXTRACTABLE: False},
    )
    log.info("Made the master key %r in the token %r.", hsm.key, hsm.token)
    return key
