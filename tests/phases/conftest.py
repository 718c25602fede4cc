import pytest

from support.project import create_player


@pytest.fixture
def player(project):
    """A project whose table has 50 rows: row n holds 'secret n'."""
    create_player(project.db)
    return project
