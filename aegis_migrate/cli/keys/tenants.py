"""The legacy secrets of a column that has one for each tenant."""

from aegis_migrate.cli import options, output
from aegis_migrate.errors import UsageError
from aegis_migrate.migration import way_back


def store(playbook: options.PlaybookPath = options.DEFAULT_PLAYBOOK, dsn: options.Dsn = "") -> None:
    """Store the legacy secrets of new tenants, for a column that has `legacy.secret_by`."""
    with options.open_session(playbook, dsn) as session:
        changed = way_back.store_tenants(session)
    if not changed:
        raise UsageError("No column of this playbook has legacy.secret_by.")
    for target, count in changed.items():
        output.say(f"{target}: {count:,} tenants are new, or have a new secret.")
