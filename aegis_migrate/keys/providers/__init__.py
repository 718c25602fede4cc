"""Where secrets come from: a module for each kind of source."""

import codecs

from aegis_migrate.errors import UsageError
from aegis_migrate.keys.providers import command, env, file
from aegis_migrate.playbook.model import SecretSource


def read_exact(source: SecretSource) -> bytes:
    return {"file": file.read, "env": env.read, "command": command.read}[source.kind](source)


def read(source: SecretSource) -> bytes:
    """The secret without what editors and shells add around it."""
    return tidy(read_exact(source))


def read_text(source: SecretSource) -> str:
    """A PIN or a password."""
    try:
        text = read(source).decode()
    except UnicodeDecodeError:
        text = ""
    if not text:
        raise UsageError(f"What {source} holds is empty, or not UTF-8.", "Put the secret there.")
    return text


def tidy(raw: bytes) -> bytes:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raw = raw.decode("utf-16", "replace").encode()
    return raw.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
