"""A gate's verdict, and the operator's overrides, which are all that passes a shut one."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from aegis_migrate.errors import GateError
from aegis_migrate.schema.history import History

log = logging.getLogger(__name__)

# `converted` is not among them: passing it would lose data.
OVERRIDABLE = ("soak", "quiet", "readers", "verify", "replicas", "new-writes", "drift")


@dataclass(frozen=True)
class Gate:
    name: str
    is_open: bool
    detail: str
    remedy: str = ""


class Overrides:
    def __init__(self, reasons: Mapping[str, str], history: History) -> None:
        self._reasons = reasons  # by the gate's name
        self._history = history
        self._recorded: set[str] = set()

    def __contains__(self, gate: str) -> bool:
        return gate in self._reasons

    def enforce(self, *gates: Gate) -> None:
        """Raises for the shut gates that are not overridden, and records the others once."""
        shut = [gate for gate in gates if not gate.is_open]
        if refusing := [gate for gate in shut if gate.name not in self]:
            lines = [f"The gate `{g.name}` is shut: {g.detail}. {g.remedy}" for g in refusing]
            raise GateError("\n".join(lines), names=[gate.name for gate in refusing])
        for gate in shut:
            if gate.name not in self._recorded:
                self._recorded.add(gate.name)
                reason = self._reasons[gate.name]
                self._history.record("override", gate=gate.name, found=gate.detail, reason=reason)
                log.warning("Overriding the gate `%s`: %s.", gate.name, gate.detail)

    @contextmanager
    def in_transaction(self) -> Iterator[None]:
        """If the transaction is rolled back, so are its records, which must be written again."""
        recorded = set(self._recorded)
        try:
            yield
        except BaseException:
            self._recorded = recorded
            raise
