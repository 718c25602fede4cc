"""What the tests share: servers and databases, the ledger, and these small helpers."""

import os
import shutil
import time

import pytest


def need(program):
    """The path of a system program. Without it a test is skipped, except in CI, where it fails."""
    search = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin"])
    if path := shutil.which(program, path=search):
        return path
    if os.environ.get("CI") == "true":
        pytest.fail(f"{program} is not installed: .ci/run must install it")
    pytest.skip(f"{program} is not installed")


def wait_until(condition, what="the condition", timeout=60):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.01)
    return value
