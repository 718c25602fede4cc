"""Fixtures that run a test once on each path that this CPU has."""

import pytest

from aegis_migrate.ciphers import _native


@pytest.fixture(params=_native.paths("aes"))
def aes_path(request):
    _native.force_path("aes", request.param)
    yield request.param
    _native.force_path("aes", None)


@pytest.fixture(params=[*_native.paths("s2k"), None], ids=lambda name: name or "automatic")
def s2k_path(request):
    _native.force_path("s2k", request.param)
    yield request.param
    _native.force_path("s2k", None)


@pytest.fixture
def open_on_every_path():
    """`pgp_open` as (kind, data) pairs, after checking that all paths give the same."""

    def open_messages(messages, passphrase):
        expected = _native.pgp_open(messages, passphrase)
        for primitive in ("aes", "s2k"):
            try:
                for name in _native.paths(primitive):
                    _native.force_path(primitive, name)
                    assert _native.pgp_open(messages, passphrase) == expected, name
            finally:
                _native.force_path(primitive, None)
        return list(zip(*expected, strict=True))

    return open_messages
