import asyncio

from hypothesis import given
from hypothesis import strategies as st

from rollout.cluster.sequencer import Sequencer, Stamp

STAMPS = [Stamp(caller, number) for caller in "ab" for number in range(5)]


@given(st.permutations(STAMPS))
def test_each_callers_calls_are_admitted_in_the_order_sent_however_they_arrive(arrivals):
    admitted = []

    async def call(sequencer, stamp):
        await sequencer.admit(stamp)
        admitted.append(stamp)

    async def follow(sequencer, stamp):
        await sequencer.admitted(stamp)
        assert stamp in admitted

    async def run():
        sequencer = Sequencer()
        await asyncio.gather(follow(sequencer, STAMPS[3]), *(call(sequencer, stamp) for stamp in arrivals))

    asyncio.run(run())
    assert sorted(admitted, key=lambda stamp: stamp.caller) == STAMPS
