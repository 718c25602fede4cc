"""A run is found again by its job's name and purpose, so both stay as they were released."""

import pytest

from aegis_migrate.engine.jobs.fill import Fill
from aegis_migrate.engine.jobs.keep import Keep
from aegis_migrate.engine.jobs.rebuild import Rebuild
from aegis_migrate.engine.jobs.reencrypt import Reencrypt
from aegis_migrate.engine.jobs.verify import Verify, VerifyRebuilt, VerifySeals


@pytest.mark.parametrize(
    ("job", "name", "purpose"),
    [
        (Fill("m", ()), "fill", "(False, False, False, (), [])"),
        (Keep("m", ()), "keep", "(False, False, False, (), [])"),
        (Rebuild("m", ()), "rebuild", "(False, False, False, (), [])"),
        (Reencrypt("m", (), (7,)), "reencrypt", "(False, False, False, (7,), [])[]"),
        (Verify("m", (), True, frozenset({9, 8})), "verify", "(True, False, False, (), [8, 9])"),
        (VerifyRebuilt("m", ()), "verify", "(False, True, False, (), [])"),
        (VerifySeals("m", ()), "verify", "(False, False, True, (), [])"),
    ],
)
def test_a_job_is_stored_as_released(job, name, purpose):
    assert (job.name, job.purpose) == (name, purpose)
