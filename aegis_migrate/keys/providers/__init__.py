"""Reads a secret from a file, a variable or a command. Each kind of HSM has a module here."""

import codecs
import os
import select
import subprocess
import time

from aegis_migrate import files
from aegis_migrate.errors import AegisMigrateError, SecretUnavailable, UsageError
from aegis_migrate.playbook.model import SecretSource

_COMMAND_SECONDS = 60
_MEGABYTES = 32  # room for the secrets of several hundred thousand tenants


def read_exact(source: SecretSource) -> bytes:
    """A secret may be any bytes, but UTF-16 would only ever be reported as a wrong secret."""
    raw = {"file": _read_file, "env": _read_env, "command": _read_command}[source.kind](source)
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and 0 in raw:
        raise UsageError(
            f"What {source} holds is UTF-16.",
            'Save it as UTF-8. If it is a binary key, write it in hex, and add encoding = "hex".',
        )
    return raw


def read(source: SecretSource) -> bytes:
    """The secret without what editors and shells add around it."""
    return tidy(read_exact(source))


def read_text(source: SecretSource) -> str:
    """A PIN or a password."""
    if not (text := files.text(read(source), source)):
        raise UsageError(f"What {source} holds is empty.", "Put the secret there.")
    return text


def tidy(raw: bytes) -> bytes:
    return raw.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")


def _read_file(source: SecretSource) -> bytes:
    try:
        return files.read(source.path, _MEGABYTES, "Name the file that holds the secret.")
    except OSError as error:
        raise SecretUnavailable(
            f"Can't read {source}: {error.strerror}.",
            "Paths in a playbook are relative to the playbook.",
        ) from None


def _read_env(source: SecretSource) -> bytes:
    value = os.environ.get(str(source.value))
    if not value:
        raise SecretUnavailable(
            f"The variable {source.value} is {'not set' if value is None else 'empty'}.",
            "Export it, or name another source in the playbook.",
        )
    return os.fsencode(value)


def _read_command(source: SecretSource) -> bytes:
    limit = _MEGABYTES * 1_000_000
    remedy = "Run it by hand in the playbook's folder: it must print the secret and exit with 0."
    try:
        printed, code = _run(source, limit)
    except subprocess.TimeoutExpired:
        problem = f"gave no answer in {_COMMAND_SECONDS} seconds"
    except OSError as error:
        problem = f"did not start ({error.strerror})"
    else:
        if len(printed) > limit:
            problem = f"printed more than the limit of {_MEGABYTES} MB"
        elif code:
            problem = f"exited with {code}"
        elif not tidy(printed):
            problem = "printed nothing"
            remedy += " A pipeline exits with 0 even if its first command fails."
        else:
            return printed
    raise AegisMigrateError(f"No secret came from {source}: it {problem}.", remedy)


def _run(source: SecretSource, limit: int) -> tuple[bytes, int]:
    """What the command printed, and its exit code. It is stopped once it passes the limit."""
    deadline, printed = time.monotonic() + _COMMAND_SECONDS, bytearray()
    # Its stderr is dropped, since a failing command may echo the secret.
    with subprocess.Popen(
        source.value,
        shell=isinstance(source.value, str),
        cwd=source.folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        assert process.stdout
        try:
            while select.select([process.stdout], [], [], max(0, deadline - time.monotonic()))[0]:
                if not (more := os.read(process.stdout.fileno(), 1 << 16)):
                    return bytes(printed), process.wait(deadline - time.monotonic())
                printed += more
                if len(printed) > limit:
                    return bytes(printed), 1
            raise subprocess.TimeoutExpired("", _COMMAND_SECONDS)
        finally:
            process.kill()
