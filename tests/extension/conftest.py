import pytest

from extension.keystore import Keystore


@pytest.fixture
def keys(db):
    return Keystore(db)
