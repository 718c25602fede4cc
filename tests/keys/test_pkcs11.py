"""A root key under a master key in SoftHSM."""

import shutil
import sys
from base64 import b64decode
from types import SimpleNamespace

import pkcs11
import pytest
from pkcs11 import Attribute, Mechanism
from pkcs11.mechanisms import GCMParams

from aegis_migrate.keys import root
from aegis_migrate.keys.providers import pkcs11 as provider
from keys.helpers import PIN, READ, TOKEN, key_events, key_rows, keys_in
from support.ledger import Ledger


def wrapped_by(hsm, file="wrapped", **changes):
    return {"file": file, "pkcs11": hsm | changes}


@pytest.mark.slow
def test_a_whole_migration_and_no_query_reaches_the_hsm(
    make_server, make_db, make_project, softhsm, tmp_path
):
    server = make_server()
    project = make_project(make_db(server=server))
    pin = {"command": "echo >> logins; echo $HSM_PIN"}
    project.write(root=wrapped_by(softhsm, pin=pin), backfill={"workers": 2, "batch_rows": 50})
    project.run("keys", "init")
    project.run("keys", "export", "--add", server.key_file)
    with Ledger(project.db.dsn, pace=0.03).create(300, cheap=True) as ledger:
        project.to(3)
        ledger.deploy("new")
        project.to(5)
        pkcs11.unload(softhsm["module"])
        shutil.rmtree(tmp_path / "tokens")
        ledger.wait_for_traffic(30)
        ledger.check(may_lack=None)
    # One for each command: none for a worker, and none for a query.
    assert (project.folder / "logins").read_text() == "\n" * 4
    key = keys_in(server.key_file)[-1]
    assert project.db.one("SELECT DISTINCT root_fingerprint FROM aegis.keys") == (
        root.fingerprint(key)
    )
    for text in ((project.folder / "wrapped").read_text(), server.log_path.read_text()):
        assert key.hex() not in text and PIN not in text


def test_the_master_key_stays_inside_and_the_file_is_as_documented(project, softhsm):
    project.write(root=wrapped_by(softhsm)).run("keys", "init")
    assert "Already done" in project.run("keys", "init").out
    project.run("keys", "export", "host.key")
    (key,) = keys_in(project.folder / "host.key")
    line = (project.folder / "wrapped").read_bytes().splitlines()[-1]
    identity = f"aegis-root-v1:pkcs11:{root.fingerprint(key)}:".encode()
    sealed = b64decode(line.removeprefix(identity))
    with pkcs11.lib(softhsm["module"]).get_token(token_label=TOKEN).open(user_pin=PIN) as session:
        master = session.get_key(label="master")
        assert master[Attribute.ALWAYS_SENSITIVE] and master[Attribute.NEVER_EXTRACTABLE]
        gcm = GCMParams(sealed[:12], identity)
        assert master.decrypt(sealed[12:], mechanism=Mechanism.AES_GCM, mechanism_param=gcm) == key


def test_a_wrong_pin_is_tried_once(project, softhsm, monkeypatch):
    tried, find_token = [], provider._token

    def watched(hsm):
        def log_in(**options):
            tried.append(options["user_pin"])
            return find_token(hsm).open(**options)

        return SimpleNamespace(open=log_in)

    monkeypatch.setattr(provider, "_token", watched)
    project.write(root=wrapped_by(softhsm)).env["HSM_PIN"] = "mistyped-pin"
    for _ in range(3):
        text = project.run("keys", "init", expect=1).text
        assert "refused the PIN" in text and "mistyped-pin" not in text
    project.env["HSM_PIN"] = PIN
    project.run("keys", "init")
    assert tried == ["mistyped-pin", PIN]


def test_each_fault_is_named(project, softhsm, monkeypatch):
    project.write(root=wrapped_by(softhsm, "other", key="other")).run("keys", "init")
    project.write(root=wrapped_by(softhsm)).run("keys", "init")
    line = (project.folder / "wrapped").read_text().splitlines()[-1]
    for name, text in {
        "renamed": line.replace(line.split(":")[2], "0" * 16),
        "cut": line[:-9],
        "later": line.replace("-v1:", "-v2:"),
        "yubi": line.replace("pkcs11", "yubihsm"),
    }.items():
        (project.folder / name).write_text(text)
    for source, code, words in [
        (wrapped_by(softhsm, key="other"), 1, "does not open under the master key 'other'"),
        (wrapped_by(softhsm, "renamed"), 1, "does not open"),
        (wrapped_by(softhsm, "cut"), 2, "not a whole wrapped root key"),
        (wrapped_by(softhsm, "later"), 2, "later release"),
        (wrapped_by(softhsm, "yubi"), 2, "wrapped by yubihsm"),
        (wrapped_by(softhsm, "root.key"), 2, "in the clear"),
        (wrapped_by(softhsm, key="absent"), 2, "no AES key labelled 'absent'"),
        (wrapped_by(softhsm, token="absent"), 2, f"The module has: '{TOKEN}'"),
        (wrapped_by(softhsm, module="absent.so"), 2, "Can't load"),
        (wrapped_by(softhsm, pin={"env": "NO_SUCH_PIN"}), 2, "NO_SUCH_PIN is not set"),
        ({"file": "wrapped"}, 2, "an HSM has wrapped"),
    ]:
        assert words in project.write(root=source).run("keys", "export", "out", expect=code).text
    monkeypatch.delitem(sys.modules, provider.__name__)
    monkeypatch.setitem(sys.modules, "pkcs11", None)
    result = project.write(root=wrapped_by(softhsm)).run("keys", "export", "out", expect=2)
    assert ".[pkcs11]" in result.text
    assert not (project.folder / "out").exists()


def test_into_an_hsm_then_to_a_new_master_key_and_a_new_root(migrated, softhsm):
    project, before = migrated, key_rows(migrated.db)
    present = {"file": "root.key"}
    for following in (wrapped_by(softhsm), wrapped_by(softhsm, "wrapped-2", key="master-2")):
        shutil.copy(project.write(root=following).playbook, project.folder / "new.toml")
        project.run("keys", "rewrap", "--new-master", "new.toml", expect=2)  # its own file
        project.write(root=present)
        assert project.run("keys", "rewrap", "--new-master", "new.toml").out.startswith("Done")
        assert "Already done" in project.run("keys", "rewrap", "--new-master", "new.toml").out
        present = following
    project.write(root=present).run("keys", "export", "host.key")
    assert keys_in(project.folder / "host.key") == [project.db.server.root_key]
    assert key_rows(project.db) == before and project.db.one(READ) == "secret 1"
    assert key_events(project.db) == ["keys rewrap --new-master"] * 2

    project.run("keys", "rewrap", "--new-root", "wrapped-3", expect=3)
    project.write(root=present | {"file": "wrapped-3"}).run("keys", "export", "both.key")
    assert keys_in(project.folder / "both.key")[1:] == [project.db.server.root_key]
