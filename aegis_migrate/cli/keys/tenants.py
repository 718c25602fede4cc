"""The legacy secrets of a column that has one for each tenant."""

from aegis_migrate.cli import options, output
from aegis_migrate.errors import UsageError
from aegis_migrate.migration import way_back
from aegis_migrate.wording import counted


def store(playbook: options.PlaybookPath = options.DEFAULT_PLAYBOOK, dsn: options.Dsn = "") -> None:
    """Store the legacy secrets of new tenants, for a column that has `legacy.secret_by`."""
    with options.open_session(playbook, dsn) as session:
        changed = way_back.store_tenants(session)
    if not changed:
        raise UsageError("No column of this playbook has legacy.secret_by.")
    for target, count in changed.items():
        output.say(f"{target}: stored a new secret for {counted(count, 'tenant')}.")
