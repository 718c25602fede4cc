"""Yubico's own library, against a stand-in for the device."""

import pytest
from yubihsm.defs import ALGORITHM, CAPABILITY

from keys.helpers import keys_in
from keys.yubihsm_connector import DOMAINS, PASSWORD, Device, connector


@pytest.fixture
def device():
    return Device()


@pytest.fixture
def configure(project, device):
    project.env |= {"HSM_PASSWORD": PASSWORD, "no_proxy": "127.0.0.1"}
    with connector(device) as url:

        def write(**changes):
            hsm = {"connector": url, "wrap_key": 100, "password": {"env": "HSM_PASSWORD"}}
            project.write(root={"file": "wrapped", "yubihsm": hsm | changes})

        write()
        yield write


def test_a_root_key_is_made_wrapped_and_used(project, device, configure):
    project.run("keys", "init")
    assert device.wrap_keys[100][1:] == (
        DOMAINS,
        CAPABILITY.WRAP_DATA | CAPABILITY.UNWRAP_DATA,
        ALGORITHM.AES256_CCM_WRAP,
    )
    project.run("keys", "create", "pii")
    project.run("keys", "export", "host.key")
    assert keys_in(project.folder / "host.key")[0].hex() not in (
        (project.folder / "wrapped").read_text()
    )
    project.write(root={"file": "host.key"}).run("keys", "rotate", "pii")
    assert device.open_sessions == 0


def test_the_identity_inside_must_match(project, device, configure):
    project.run("keys", "init")
    path = project.folder / "wrapped"
    mark, provider, _, sealed = path.read_text().splitlines()[-1].split(":")
    path.write_text(":".join([mark, provider, "0" * 16, sealed]))
    assert "does not open" in project.run("keys", "export", "host.key", expect=1).text
    assert device.open_sessions == 0


def test_each_fault_is_named(project, device, configure):
    device.may_generate = False
    assert "generate-wrap-key" in project.run("keys", "init", expect=1).text
    assert not (project.folder / "wrapped").exists()
    device.may_generate = True
    configure(wrap_key=101)
    project.run("keys", "init")
    (project.folder / "wrapped").unlink()
    configure()
    project.run("keys", "init")
    with connector(None) as without_device:
        for changes, code, words in [
            ({"wrap_key": 101}, 1, "does not open under the wrap key 101"),
            ({"wrap_key": 102}, 2, "no wrap key 102"),
            ({"auth_key": 9}, 1, "no authentication key 9"),
            ({"password": {"env": "PII_PASSPHRASE"}}, 1, "refused the password"),
            ({"connector": without_device}, 1, "Can't reach"),
            ({"connector": "no-scheme"}, 2, "Can't use the connector"),
        ]:
            configure(**changes)
            assert words in project.run("keys", "export", "host.key", expect=code).text
    assert not (project.folder / "host.key").exists()
