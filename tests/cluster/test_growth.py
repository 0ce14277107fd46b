"""A coordinator's work grows in step with its replicas. It is counted in calls, which do not depend on the machine."""

import asyncio
import cProfile

import pytest

from tests.support import virtual_time
from tests.support.fake_replicas import FakeGroup

WORK = {
    "a push": lambda group, _: group.push(1),
    "a sample for each": lambda group, replicas: group.generate(replicas),
    "four requests for each": lambda group, replicas: asyncio.gather(*(group.generate(1) for _ in range(4 * replicas))),
}


@pytest.mark.parametrize("merges", [False, True])
@pytest.mark.parametrize("work", WORK)
def test_eight_times_the_replicas_take_at_most_nine_times_the_calls(work, merges):
    async def calls(replicas):
        group = FakeGroup(merges=merges, max_batch_size=4)
        await group.send("add_replicas", replicas, None, None)
        await group.push(0)
        with cProfile.Profile() as profile:
            answer = await WORK[work](group, replicas)
        await group.coordinator.close()
        assert not any(isinstance(one, Exception) for one in (answer if isinstance(answer, list) else [answer]))
        return sum(entry.callcount for entry in profile.getstats())

    assert virtual_time.run(calls(128)) < 9 * virtual_time.run(calls(16))
