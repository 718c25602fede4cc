import pytest


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    """No client of these tests keeps keys."""
    monkeypatch.setattr("aegis_migrate.keyadmin.waits.REFRESH_SECONDS", 0.0)
    monkeypatch.setattr("aegis_migrate.keyadmin.waits.CUT_OFF_SECONDS", 0.0)
