"""What this host says of its CPU and its processes. All but the first needs Linux's /proc."""

import os
import platform
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from aegis_migrate import __version__
from aegis_migrate.ciphers import _native
from aegis_migrate.playbook.model import Backfill

T = TypeVar("T")
_PROC = Path("/proc")


def describe() -> dict[str, Any]:
    return {
        "aegis_migrate": __version__,
        "cpu": _cpu_name(),
        "cores": Backfill().workers,
        "paths": {"aes": _native.current_path("aes"), "s2k": _native.current_path("s2k")},
    }


def _cpu_name() -> str:
    with suppress(OSError, KeyError):
        found = dict(re.findall(r"(?m)^(.+?)\s*: (.+)$", (_PROC / "cpuinfo").read_text()))
        return f"{found['model name']} (family {found['cpu family']}, model {found['model']})"
    return platform.processor() or platform.machine()


def can_list_children() -> bool:
    return (_PROC / f"{os.getpid()}/task/{os.getpid()}/children").exists()


def children_of(pid: int) -> list[int]:
    return [int(child) for child in (_PROC / f"{pid}/task/{pid}/children").read_text().split()]


def tree_cpu_seconds(pid: int) -> float:
    """User and system time of a process and its descendants, living or reaped."""
    return _tree_ticks(pid) / os.sysconf("SC_CLK_TCK")


def _tree_ticks(pid: int) -> int:
    while True:
        children = children_of(pid)
        # A child that is reaped meanwhile moves its time to its parent: count again.
        with suppress(FileNotFoundError, ProcessLookupError):
            fields = (_PROC / f"{pid}/stat").read_text().rpartition(")")[2].split()
            ticks = sum(map(int, fields[11:15])) + sum(map(_tree_ticks, children))
            if children == children_of(pid):
                return ticks


@contextmanager
def sampling(measure: Callable[[], T], every_seconds: float) -> Iterator[list[T]]:
    """Measures at the start, now and then from a thread, and at the end."""
    seen, stop = [measure()], threading.Event()
    failures: list[Exception] = []

    def keep_measuring() -> None:
        try:
            while not stop.wait(every_seconds):
                seen.append(measure())
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=keep_measuring, daemon=True)
    thread.start()
    try:
        yield seen
    finally:
        stop.set()
        thread.join()
    if failures:
        raise failures[0]
    seen.append(measure())
