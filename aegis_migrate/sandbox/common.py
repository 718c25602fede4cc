"""What the demo, the benchmarks and `trial` share."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager

from aegis_migrate.database.connection import Database

Statement = tuple[str, *tuple[object, ...]]  # SQL, then its parameters


def run_side_by_side(dsn: str, statements: Sequence[Statement]) -> None:
    """Runs each statement on its own connection, since pgcrypto keeps a core busy."""
    with ExitStack() as stack:
        connections = [stack.enter_context(Database(dsn)) for _ in statements]
        threads = stack.enter_context(ThreadPoolExecutor(len(statements)))
        running = [
            threads.submit(db.execute, *statement)
            for db, statement in zip(connections, statements, strict=True)
        ]
        try:
            for each in running:
                each.result()
        finally:
            # A thread that was still connecting misses the first cancel.
            while wait(running, timeout=0.05).not_done:
                for db in connections:
                    db.cancel()


@contextmanager
def without_step_logs(below: int = logging.WARNING) -> Iterator[None]:
    """Hides the migration's lines below that level. Those of what drives it still show."""
    everything = logging.getLogger("aegis_migrate")
    drivers = [everything.getChild(name) for name in ("sandbox", "trial")]
    before = {logger: logger.level for logger in (everything, *drivers)}
    for logger in drivers:
        logger.setLevel(everything.getEffectiveLevel())
    everything.setLevel(below)
    try:
        yield
    finally:
        for logger, level in before.items():
            logger.setLevel(level)
