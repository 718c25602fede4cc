import subprocess
from pathlib import Path

import pytest

from keys.helpers import PIN, TOKEN
from support import need
from support.project import create_player


@pytest.fixture
def migrated(project):
    """Phase 2, with 50 rows under version 1 of `pii`. The trigger seals them, to save a worker."""
    create_player(project.db, table="source")
    create_player(project.db, 0)
    project.to(2)
    project.db.conn.execute("INSERT INTO player TABLE source")
    return project


@pytest.fixture
def softhsm(tmp_path, monkeypatch):
    """An empty SoftHSM token of this test's own, as the playbook's `pkcs11` table."""
    util = need("softhsm2-util")
    import pkcs11

    module = str(Path(util).resolve().parents[1] / "lib/softhsm/libsofthsm2.so")
    (tmp_path / "tokens").mkdir()
    (tmp_path / "softhsm.conf").write_text(f"directories.tokendir = {tmp_path / 'tokens'}\n")
    monkeypatch.setenv("SOFTHSM2_CONF", str(tmp_path / "softhsm.conf"))
    monkeypatch.setenv("HSM_PIN", PIN)
    command = [util, "--init-token", "--free", "--label", TOKEN, "--pin", PIN, "--so-pin", "0000"]
    subprocess.run(command, check=True, capture_output=True)
    pkcs11.unload(module)  # it reads its settings once
    yield {"module": module, "token": TOKEN, "key": "master", "pin": {"env": "HSM_PIN"}}
    pkcs11.unload(module)
