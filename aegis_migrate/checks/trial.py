"""Whether a trial was run. It only reads production, so its trace is a file by the playbook."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from aegis_migrate.checks.finding import Finding
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema.target import Target


@dataclass(frozen=True)
class Trial:
    at: datetime
    failures: int


def path(playbook: Playbook) -> Path:
    return playbook.path.with_suffix(".trial.json")


def record(playbook: Playbook, targets: Iterable[Target], failures: int) -> None:
    at = datetime.now(UTC).isoformat(timespec="seconds")
    stored = {"at": at, "failures": failures, "columns": _digest(playbook, targets)}
    path(playbook).write_text(json.dumps(stored, indent=2) + "\n")


def last(playbook: Playbook, targets: Iterable[Target]) -> Trial | None:
    """The latest trial of this playbook, unless its columns or keys have changed since."""
    try:
        stored = json.loads(path(playbook).read_bytes())
        if stored["columns"] != _digest(playbook, targets):
            return None
        return Trial(datetime.fromisoformat(stored["at"]), int(stored["failures"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def findings(playbook: Playbook, targets: Iterable[Target]) -> Iterator[Finding]:
    """Before the first step."""
    remedy = "`aegis-migrate trial` shows on a private copy what would break."
    if (trial := last(playbook, targets)) is None:
        yield Finding.of("no-trial", "", "No trial was run for this playbook's columns.", remedy)
    elif trial.failures:
        yield Finding.of(
            "no-trial", "", f"The last trial, of {trial.at:%Y-%m-%d}, was not clean.", remedy
        )


def _digest(playbook: Playbook, targets: Iterable[Target]) -> str:
    described = [playbook.cutover.dual_write, *(target.to_json() for target in targets)]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()
