import pytest


@pytest.fixture
def no_waits(monkeypatch):
    """No client of these tests keeps keys."""
    monkeypatch.setattr("aegis_migrate.keyadmin.waits.REFRESH_SECONDS", 0.0)
