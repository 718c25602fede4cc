"""What the tests of `bench` and of the experiments share."""

import pytest

from support.servers import VERSION

SMALL = ("--rows", 200, "--postgres", VERSION)


def targets(figures):
    return {name: figure["target"] for name, figure in figures.items() if "target" in figure}


def assert_ratio(figures, ratio, of, to, scale=1):
    pairs = zip(figures[of]["samples"], figures[to]["samples"], strict=True)
    assert figures[ratio]["samples"] == pytest.approx([scale * a / b for a, b in pairs])
