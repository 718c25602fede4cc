"""Logs what a loop is waiting for: at once, and then again every so often."""

import logging
import time

log = logging.getLogger(__name__)

REPEAT_SECONDS = 30


class Reminder:
    """One instance serves one kind of wait."""

    def __init__(self, level: int = logging.WARNING) -> None:
        self._level = level
        self._next = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    def say(self, message: str) -> None:
        if self.is_due:
            self._next = time.monotonic() + REPEAT_SECONDS
            log.log(self._level, "%s", message)

    def reset(self) -> None:
        self._next = 0.0
