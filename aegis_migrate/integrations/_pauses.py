"""Notices that this process stood still: after SIGSTOP, or while its machine was suspended."""

import threading
import time

_BEAT_SECONDS = 0.25
_PAUSE_SECONDS = 1.0


class Heartbeat:
    """A thread looks at the clocks four times a second, so a longer gap means a pause.

    The monotonic clock stands still during a suspend, so the wall clock is read too. A step of the
    wall clock counts as a pause, and so does any time in which the thread was not running.
    """

    def __init__(self) -> None:
        self._pauses = 0
        self._last = (time.monotonic(), time.time())
        self._until = 0.0
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()

    def pauses(self) -> int:
        """A count that rises with each pause, also when the caller resumes before the thread."""
        last, now = self._last, (time.monotonic(), time.time())
        if now[0] - last[0] > _PAUSE_SECONDS or abs(now[1] - last[1]) > _PAUSE_SECONDS:
            self._pauses += 1
        self._last = now
        return self._pauses

    def run_for(self, seconds: float) -> None:
        with self._lock:
            self._until = time.monotonic() + seconds
            if self._thread is None:
                self._stop = threading.Event()
                thread = threading.Thread(
                    target=self._beat, args=(self._stop,), name="aegis-migrate", daemon=True
                )
                thread.start()
                self._thread = thread

    def stop(self) -> None:
        with self._lock:
            thread, self._thread = self._thread, None
            self._stop.set()
        if thread:
            thread.join()

    def _beat(self, stop: threading.Event) -> None:
        while not stop.wait(_BEAT_SECONDS):
            self.pauses()
            with self._lock:
                if not stop.is_set() and time.monotonic() > self._until:
                    self._thread = None
                    return
