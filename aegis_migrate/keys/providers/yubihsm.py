"""A master key in a YubiHSM 2: a wrap key, used with AES-256-CCM."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from yubihsm import core
from yubihsm import exceptions as refusals
from yubihsm.defs import ALGORITHM, CAPABILITY, ERROR, OBJECT
from yubihsm.objects import WrapKey

from aegis_migrate.errors import AegisMigrateError, UsageError
from aegis_migrate.keys import providers
from aegis_migrate.playbook.model import YubiHsm

log = logging.getLogger(__name__)


class _MasterKey:
    """The device takes no associated data, so the identity goes inside."""

    def __init__(self, key: Any) -> None:
        self._key = key

    def wrap(self, secret: bytes, identity: bytes) -> bytes:
        return bytes(self._key.wrap_data(identity + secret))

    def unwrap(self, wrapped: bytes, identity: bytes) -> bytes | None:
        try:
            inside = bytes(self._key.unwrap_data(wrapped))
        except refusals.YubiHsmDeviceError as error:
            if error.code in (ERROR.INVALID_DATA, ERROR.WRONG_LENGTH):
                return None
            raise
        return inside.removeprefix(identity) if inside.startswith(identity) else None


@contextmanager
def master_key(hsm: YubiHsm, create: bool) -> Iterator[_MasterKey]:
    password = providers.read_text(hsm.password)
    try:
        with _connect(hsm) as device, _log_in(device, hsm, password) as session:
            yield _MasterKey(_find(session, hsm, create))
    except refusals.YubiHsmConnectionError:
        raise AegisMigrateError(
            f"Can't reach the YubiHSM at {hsm.connector}.",
            "Check keys.root.yubihsm.connector, and that yubihsm-connector is running.",
        ) from None
    except refusals.YubiHsmError as error:
        raise AegisMigrateError(
            f"The YubiHSM refused: {str(error) or type(error).__name__}.",
            "Both keys need the capability unwrap-data, and to wrap a root key, wrap-data. To make "
            "the wrap key, the authentication key needs generate-wrap-key, and both delegated.",
        ) from None


def _connect(hsm: YubiHsm) -> Any:
    try:
        return core.YubiHsm.connect(hsm.connector)
    except ValueError as error:
        if isinstance(error.__context__, ImportError):  # the library loads its transport late
            raise UsageError(
                f"The package yubihsm can't load what {hsm.connector} needs: {error.__context__}.",
                'Run: pip install --upgrade "yubihsm[http,usb]"',
            ) from None
        raise UsageError(
            f"Can't use the connector {hsm.connector}: {str(error).rstrip('.?')}.",
            'Write keys.root.yubihsm.connector as "http://HOST:12345".',
        ) from None


def _log_in(device: Any, hsm: YubiHsm, password: str) -> Any:
    try:
        return device.create_session_derived(hsm.auth_key, password)
    except refusals.YubiHsmAuthenticationError:
        problem = f"refused the password in {hsm.password}"
    except refusals.YubiHsmDeviceError as error:
        if error.code != ERROR.OBJECT_NOT_FOUND:
            raise
        problem = f"has no authentication key {hsm.auth_key}"
    raise AegisMigrateError(
        f"The YubiHSM {problem}.", "Check auth_key and password in keys.root.yubihsm."
    )


def _find(session: Any, hsm: YubiHsm, create: bool) -> Any:
    if found := session.list_objects(object_id=hsm.wrap_key, object_type=OBJECT.WRAP_KEY):
        return found[0]
    if not create:
        raise UsageError(
            f"The YubiHSM has no wrap key {hsm.wrap_key} in the authentication key's domains.",
            "Name the master key that wrapped the root key in keys.root.yubihsm.wrap_key.",
        )
    key = WrapKey.generate(
        session,
        hsm.wrap_key,
        "aegis-migrate master key",
        session.get_object(hsm.auth_key, OBJECT.AUTHENTICATION_KEY).get_info().domains,
        CAPABILITY.WRAP_DATA | CAPABILITY.UNWRAP_DATA,  # not exportable, even under wrap
        ALGORITHM.AES256_CCM_WRAP,
        CAPABILITY.NONE,
    )
    log.info("Made the wrap key %d in the YubiHSM.", hsm.wrap_key)
    return key
