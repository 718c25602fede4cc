"""What applications import. docs/applications.md is the reference.

The ORM support is in `aegis_migrate.integrations.django` and `.sqlalchemy`.
"""

from aegis_migrate.errors import AegisMigrateError, DecryptionError
from aegis_migrate.integrations._client import Client
from aegis_migrate.integrations._watch import Flags

__all__ = ["AegisMigrateError", "Client", "DecryptionError", "Flags"]
