"""A secret in a file."""

from aegis_migrate.errors import SecretUnavailable
from aegis_migrate.playbook.model import SecretSource


def read(source: SecretSource) -> bytes:
    try:
        return source.path.read_bytes()
    except OSError as error:
        raise SecretUnavailable(
            f"Can't read {source}: {error.strerror}.",
            "Paths in a playbook are relative to the playbook.",
        ) from None
