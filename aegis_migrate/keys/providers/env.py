"""A secret in an environment variable."""

import os

from aegis_migrate.errors import SecretUnavailable
from aegis_migrate.playbook.model import SecretSource


def read(source: SecretSource) -> bytes:
    value = os.environ.get(str(source.value))
    if not value:
        raise SecretUnavailable(
            f"The variable {source.value} is {'not set' if value is None else 'empty'}.",
            "Export it, or name another source in the playbook.",
        )
    return os.fsencode(value)
