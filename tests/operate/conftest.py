import pytest

from aegis_migrate.database.connection import Database
from aegis_migrate.reports import progress
from support.project import create_player


@pytest.fixture
def filling(project):
    """Take a table of this many rows to phase 2."""

    def prepare(rows, **playbook):
        create_player(project.db, rows)
        project.write(**playbook).to(2)
        return project

    return prepare


@pytest.fixture
def look(db):
    """The progress, more cheaply than through `status`."""
    with Database(db.dsn) as watcher:
        yield lambda: progress.load(watcher, "player-pii")
