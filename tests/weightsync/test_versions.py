"""Which adapters a rewind of the policy abandons."""

import pytest

from weightsync import Receipt
from weightsync.versions import Versions

NAMES = {"a": "policy", "e": "ema", "t": "turbo"}


@pytest.mark.parametrize(
    ("pushes", "abandoned"),
    [
        pytest.param("a1 e1 a2 e2 a3 e3 a2'", {"ema"}, id="numbered as the policy"),
        pytest.param("a10 e1 a20 e2 a15", {"ema"}, id="with a count of its own"),
        pytest.param("a1 e512 a2 e1024 a1", {"ema"}, id="counting samples"),
        pytest.param("a1 e1 a2 e2 a2'", {"ema"}, id="the last step done again"),
        pytest.param("e1 a1 e2 a2 a2'", {"ema"}, id="pushed before its step's policy"),
        pytest.param("a10 e0 a20 e0' a30 a15", {"ema"}, id="changed under one number"),
        pytest.param("a1 a2 e2 e2 a1", {"ema"}, id="sent twice"),
        pytest.param("a10 e1 a20 e2 a15 a16 a30", {"ema"}, id="the policy's moving on mends nothing"),
        pytest.param("a10 e1 a20 e2 a15 e2'", set(), id="pushed again afterwards"),
        pytest.param("a10 e1 a20 e2 e1 a15", set(), id="rewound first"),
        pytest.param("a10 e1 a20 e2 e1 a15 a12", {"ema"}, id="rewound first, and then left behind"),
        pytest.param("a10 e1 a11 a20 a15", set(), id="from before the rewind"),
        pytest.param("a10 e1 a20 e2 a20", set(), id="the same policy is no rewind"),
        pytest.param("a10 t0 a20 a5", set(), id="fixed, as version 0"),
        pytest.param("t99 a10 a20 a15", set(), id="fixed, and older than the run"),
        pytest.param("a10 t99 a20 t99 a5", set(), id="fixed, and sent again at the restart"),
    ],
)
def test_a_rewind_abandons_what_may_come_from_the_steps_that_it_undoes(pushes, abandoned):
    """The word a3 is version 3 of the policy; a3' has that number and other values."""
    versions = Versions()
    for word in pushes.split():
        versions.record(Receipt(NAMES[word[0]], int(word[1:].rstrip("'")), word, 1))
    assert versions.abandoned == abandoned
