"""A relay on loopback that makes the embedded server seem far away."""

import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from aegis_migrate.sandbox.server import HOST


@contextmanager
def delayed(port: int, round_trip_seconds: float) -> Iterator[int]:
    """Gives the port to connect to. Each direction gets half the delay, at any rate of data."""
    with socket.create_server((HOST, 0)) as listener:
        _start(_accept, listener, port, round_trip_seconds / 2)
        try:
            yield listener.getsockname()[1]
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # wakes the thread that accepts


def _start(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _accept(listener: socket.socket, port: int, delay: float) -> None:
    with suppress(OSError):
        while True:
            _start(_serve, listener.accept()[0], port, delay)


def _serve(client: socket.socket, port: int, delay: float) -> None:
    time.sleep(2 * delay)  # the handshake of TCP
    with client, suppress(OSError), socket.create_connection((HOST, port)) as server:
        replies = _start(_carry, server, client, delay)
        _carry(client, server, delay)
        replies.join()


def _carry(source: socket.socket, to: socket.socket, delay: float) -> None:
    on_the_wire: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def deliver() -> None:
        with suppress(OSError):
            to.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (sent := on_the_wire.get())[1]:
                time.sleep(max(0.0, sent[0] + delay - time.monotonic()))
                to.sendall(sent[1])
            to.shutdown(socket.SHUT_WR)

    delivering = _start(deliver)
    with suppress(OSError):
        while data := source.recv(1 << 20):
            on_the_wire.put((time.monotonic(), data))
    on_the_wire.put((0.0, b""))
    delivering.join()
