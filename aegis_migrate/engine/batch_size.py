"""How many rows a worker reads and sends at once. It follows the server's time, not the wire's."""

from math import inf

# The application may wait this long for a row. The server ends each transaction by then.
WRITE_SECONDS = 0.04
FIRST_ROWS = 512
# Far from the server, a batch is worth this many round trips, so that they weigh little.
_ROUND_TRIPS = 10
_LONGEST_SECONDS = 0.5  # so that `pause` and a stop take effect soon
_FEWEST_ROWS = 64


class BatchSize:
    def __init__(self, most: int) -> None:
        self._most = most
        self.rows = min(FIRST_ROWS, most)
        self.round_trip = inf

    def saw_round_trip(self, seconds: float) -> None:
        self.round_trip = min(self.round_trip, seconds)

    def after_write(self, rows: int, server_seconds: float, passes: int) -> None:
        wanted_seconds = max(0.8 * WRITE_SECONDS * passes, _ROUND_TRIPS * self.round_trip)
        wanted_seconds = min(wanted_seconds, _LONGEST_SECONDS)
        if rows * 4 >= self.rows or server_seconds > wanted_seconds:
            fitting = rows * wanted_seconds / max(server_seconds, 1e-4)
            # One slow write is not a trend.
            wanted = max(_FEWEST_ROWS, self.rows // 2, min(fitting, self.rows * 4))
            self.rows = int(min(wanted, self._most))

    def after_failure(self) -> None:
        self.rows = max(1, self.rows // 4)
