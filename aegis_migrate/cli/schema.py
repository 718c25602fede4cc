"""`schema`: the SQL to commit to a project's own migrations."""

from aegis_migrate.cli import options
from aegis_migrate.reports import schema_file


def schema(
    playbook: options.PlaybookPath = options.DEFAULT_PLAYBOOK, dsn: options.Dsn = ""
) -> None:
    """Print SQL that gives a fresh database the sealed columns, for Flyway or the like.

    It holds no secret, and can be repeated. Where the new columns are open or final, it does
    nothing. Where they are closed, or there are legacy values, it fails and changes nothing.
    """
    with options.open_session(playbook, dsn) as session:
        print(schema_file.text(session))  # as it is: `output.say` would escape parts of a name
