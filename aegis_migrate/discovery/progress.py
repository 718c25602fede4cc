"""Says where a long search is. A short one says nothing."""

import logging
import time

log = logging.getLogger(__name__)

_SECONDS = 5


class Progress:
    def __init__(self) -> None:
        self._next = time.monotonic() + _SECONDS

    def say(self, message: str) -> None:
        if time.monotonic() >= self._next:
            self._next = time.monotonic() + _SECONDS
            log.info("%s", message)
