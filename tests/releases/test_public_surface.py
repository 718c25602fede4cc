"""Nothing of a release's public surface goes. Additions pass. A snapshot is never edited."""

import json
import re
from pathlib import Path

import pytest

from releases import surface

SNAPSHOTS = sorted(Path(__file__).parent.glob("*/surface.json"))
# The changelog has the upgrade step for each.
REMOVED = re.compile(r"command aegis-migrate bench (traffic|locks|backfill --against)")


@pytest.mark.slow
@pytest.mark.parametrize("part", surface.PARTS)
def test_all_that_was_released_is_still_there(project, part):
    released = {fact for path in SNAPSHOTS for fact in json.loads(path.read_text())[part]}
    assert released
    gone = released - set(surface.PARTS[part](project))
    assert sorted(fact for fact in gone if not REMOVED.match(fact)) == []
