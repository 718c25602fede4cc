import json
import os
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from support import need

DRIVERS = Path(__file__).with_name("drivers")
EXAMPLES = Path(__file__).parents[2] / "examples"
KEYS_QUERY = (EXAMPLES / "keys.sql").read_text()
NODE_EXAMPLE = EXAMPLES / "node"  # where it looks for packages


def need_library(name, *probe):
    """As `need`, for a library: `probe` is a command that succeeds where it is installed."""
    if subprocess.run(probe, cwd=NODE_EXAMPLE, capture_output=True).returncode == 0:
        return
    if os.environ.get("CI") == "true":
        pytest.fail(f"{name} is not installed: .ci/run must install it")
    pytest.skip(f"{name} is not installed")


def php():
    program = need("php")
    need_library("PHP's sodium with AEGIS", program, "--rf", "sodium_crypto_aead_aegis256_encrypt")
    return [program, DRIVERS / "driver.php"]


def node():
    program = need("node")
    need_library("libsodium-wrappers", program, "-e", "require.resolve('libsodium-wrappers')")
    return [program, DRIVERS / "driver.cjs"]


def pynacl():
    need_library("PyNaCl", sys.executable, "-c", "import nacl")
    return [sys.executable, DRIVERS / "driver.py"]


@pytest.fixture(scope="session", params=[php, node, pynacl])
def driver(request):
    """The command that runs one language's example."""
    return request.param()


@pytest.fixture
def example(driver, db):
    """Make calls of (method, value, aad). Each result is bytes, or an error's message.

    The tags that `lookups` returns come joined. `folding` is the text of case-folding.json.
    """

    def run(key, calls, roots=None, folding=None):
        [rows] = psycopg.RawCursor(db.conn).execute(KEYS_QUERY, [key]).fetchone()
        job = {
            "rows": rows,
            "roots": [root.hex() for root in roots or [db.server.root_key]],
            "folding": folding,
            "calls": [(method, value.hex(), aad.hex()) for method, value, aad in calls],
        }
        done = subprocess.run(driver, input=json.dumps(job), capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, ""), done.stdout
        return [it.get("error") or bytes.fromhex(it["value"]) for it in json.loads(done.stdout)]

    return run
