"""The ciphers and the key derivation by themselves, on one core, with no database."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from typing import Any

import pyaegis

from aegis_migrate.ciphers import _native
from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.sandbox.bench import host
from aegis_migrate.sandbox.bench.figures import Figure, Report, Target, take_turns
from aegis_migrate.sandbox.bench.rig import require

log = logging.getLogger(__name__)

SIZES = {16: "16 B", 64: "64 B", 256: "256 B", 1024: "1 kB", 16384: "16 kB"}
_IN_C = "Encryption in a C loop, with no call overhead"
_FROM_PYTHON = "Encryption from Python, with the overhead of a call for each message"

Timer = Callable[[int, int], float]  # the seconds for a message size and a number of repeats


def run(rows: int, runs: int, seconds: float) -> Report:
    report = Report("ciphers", {**host.describe(), "runs": runs})
    tables = {"c": (_IN_C, _in_c()), "python": (_FROM_PYTHON, _from_python())}
    for prefix, (title, timers) in tables.items():
        log.info("%s.", title)
        for size, column in SIZES.items():
            sides = {name: _calibrated(timer, size, seconds) for name, timer in timers.items()}
            for name, samples in take_turns(sides, runs).items():
                id = "_".join([prefix, *name.lower().replace(",", "").split(), str(size)])
                speeds = [size / each / 1e6 for each in samples]
                report.figures.append(Figure(id, name, "MB/s", speeds, None, title, column))
    report.notes.append(
        "Each message has its own initialization, and its tag if the cipher has one. From Python, "
        "the call outweighs the cipher on short messages, most of all for CBC and CTR, which build "
        "a context for each message, and which authenticate nothing. AES and ChaCha20 are "
        "OpenSSL's, through `cryptography`."
    )
    _against_libaegis(report, runs, seconds)
    _key_derivation(report, rows, runs)
    return report


@contextmanager
def _on_path(primitive: "_native.Primitive", path: str | None) -> Iterator[None]:
    _native.force_path(primitive, path)
    try:
        yield
    finally:
        _native.force_path(primitive, None)


def _calibrated(timer: Timer, size: int, seconds: float) -> Callable[[], float]:
    """Gives a function that times one message, and takes about this long to run."""
    repeats = 1
    # The better of two, since a first call can be slow.
    while (took := min(timer(size, repeats), timer(size, repeats))) < seconds / 10:
        repeats *= 4
    repeats = max(1, round(repeats * seconds / took))
    return lambda: timer(size, repeats) / repeats


def _in_c() -> dict[str, Timer]:
    def timer(key_len: int, path: str, size: int, repeats: int) -> float:
        with _on_path("aes", path):
            return _native.time_aegis(key_len, size, repeats)

    return {
        f"{cipher}, {path}": partial(timer, key_len, path)
        for cipher, key_len in (("AEGIS-128L", 16), ("AEGIS-256", 32))
        for path in _native.paths("aes")
    }


def _calls(function: Callable[..., object], arguments: Callable[[bytes], tuple[Any, ...]]) -> Timer:
    def timer(size: int, repeats: int) -> float:
        given = arguments(bytes(size))
        began = time.perf_counter()
        for _ in repeat(None, repeats):
            function(*given)
        return time.perf_counter() - began

    return timer


def _from_python() -> dict[str, Timer]:
    try:
        from cryptography.hazmat.primitives.ciphers import Cipher, aead, algorithms, modes
    except ImportError as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "cryptography"
        problem = "not installed" if is_absent else f"too old or broken: {error}"
        raise AegisMigrateError(
            f"This benchmark needs the `bench` extra, which is {problem}.",
            "Run `pip install --upgrade cryptography`, which is all that the extra adds.",
        ) from None

    def aegis(name: str, key: bytes, theirs: Any) -> dict[str, Timer]:
        return {
            f"{name}, ours": _calls(_native.aegis_encrypt, lambda text: (key, key, text, b"", 32)),
            f"{name}, pyaegis": _calls(theirs(32).encrypt, lambda text: (key, key, text)),
        }

    def authenticated(cipher: Any) -> Timer:
        return _calls(cipher.encrypt, lambda text: (bytes(12), text, None))

    def bare(key: bytes, mode: Any) -> Timer:
        cipher = Cipher(algorithms.AES(key), mode(bytes(16)))
        return _calls(lambda text: cipher.encryptor().update(text), lambda text: (text,))

    keys = {bits: os.urandom(bits // 8) for bits in (128, 192, 256)}
    return {
        **aegis("AEGIS-128L", keys[128], pyaegis.Aegis128L),
        **aegis("AEGIS-256", keys[256], pyaegis.Aegis256),
        **{f"AES-{bits}-GCM": authenticated(aead.AESGCM(key)) for bits, key in keys.items()},
        "ChaCha20-Poly1305": authenticated(aead.ChaCha20Poly1305(keys[256])),
        **{f"AES-{bits}-CBC": bare(key, modes.CBC) for bits, key in keys.items()},
        **{f"AES-{bits}-CTR": bare(key, modes.CTR) for bits, key in keys.items()},
    }


def _libaegis() -> Timer | None:
    """pyaegis's binding itself, since its wrapper allocates and copies every result."""
    try:
        from pyaegis._aegis_ffi import ffi, lib
    except ImportError:
        return None
    key, size = bytes(16), max(SIZES)
    out = ffi.new("uint8_t[]", size + 32)

    def arguments(text: bytes) -> tuple[Any, ...]:
        return out, 32, text, len(text), ffi.NULL, 0, key, key

    lib.aegis128l_encrypt(*arguments(bytes(size)))
    ours = _native.aegis_encrypt(key, key, bytes(size), b"", 32)
    require(bytes(ffi.buffer(out)) == ours, "libaegis and our AEGIS-128L disagree")
    return _calls(lib.aegis128l_encrypt, arguments)


def _against_libaegis(report: Report, runs: int, seconds: float) -> None:
    libaegis, size = _libaegis(), max(SIZES)
    if libaegis is None:
        report.notes.append("libaegis is left out: this pyaegis does not expose its binding.")
        return

    def net_speed(timer: Timer) -> Callable[[], float]:
        full, empty = (_calibrated(timer, each, seconds) for each in (size, 0))
        # A difference doubles the noise, so each term is the best of five.
        return lambda: size / (min(full() for _ in range(5)) - min(empty() for _ in range(5))) / 1e6

    sides = {"ours": net_speed(partial(_native.time_aegis, 16)), "libaegis": net_speed(libaegis)}
    ours, theirs = (
        report.add(f"net_{name}", f"AEGIS-128L at 16 kB, net: {name}", "MB/s", samples)
        for name, samples in take_turns(sides, runs).items()
    )
    report.add_ratio("share_of_libaegis", "Ours / libaegis", "%", ours, theirs, Target(90))
    report.notes.append(
        "A net speed counts a 16 kB message's time less an empty one's, each the best of five, "
        "into a ready buffer. That takes the call, initialization and tag out of both sides."
    )


def _message(number: int) -> bytes:
    """A message whose key derivation is like pgcrypto's, with a count byte from 96 to 127."""
    key_packet = b"\xc3\x0d\x04\x07\x03\x02" + os.urandom(8) + bytes([96 + number % 32])
    return key_packet + b"\xd2\x40\x01" + os.urandom(63)


def _key_derivation(report: Report, rows: int, runs: int) -> None:
    log.info("Key derivation, on each path.")
    messages, passphrase = [_message(n) for n in range(rows)], os.urandom(16).hex().encode()

    def rate(path: str) -> float:
        with _on_path("s2k", path):
            return rows / _native.time_s2k(messages, passphrase)

    sides = {path: partial(rate, path) for path in _native.paths("s2k")}
    for path, samples in take_turns(sides, runs).items():
        report.add(f"s2k_{path}", f"Key derivation: {path}", "keys/s", samples)
    report.notes.append(
        f"Keys are derived in one batch of {rows:,}, with pgcrypto's default counts and a "
        "passphrase of 32 characters."
    )
