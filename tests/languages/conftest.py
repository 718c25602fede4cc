import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import need

DRIVERS = Path(__file__).with_name("drivers")
NODE_EXAMPLE = Path(__file__).parents[2] / "examples" / "node"  # where it looks for packages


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
