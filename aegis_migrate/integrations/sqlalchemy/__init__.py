"""A column type in place of the `PGPString` recipe. docs/sqlalchemy.md is the reference."""

from aegis_migrate.integrations.sqlalchemy import _assigning, _raw, _searching  # noqa: F401
from aegis_migrate.integrations.sqlalchemy._alembic import prepare_schema, skip_migrated
from aegis_migrate.integrations.sqlalchemy._application_mode import use_playbook
from aegis_migrate.integrations.sqlalchemy._type import AegisType

__all__ = ["AegisType", "prepare_schema", "skip_migrated", "use_playbook"]
AegisType.__module__ = __name__  # Alembic writes this name into revisions
