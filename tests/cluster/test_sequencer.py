import asyncio

from hypothesis import given
from hypothesis import strategies as st

from rollout.cluster.sequencer import Sequencer, Stamp
from tests.support import virtual_time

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


@given(st.permutations(STAMPS), st.sampled_from([None, STAMPS[1], STAMPS[3]]))
def test_nothing_is_kept_for_a_caller_that_has_left_even_if_a_call_never_came(arrivals, lost):
    async def run():
        sequencer = Sequencer()
        calls = [(sequencer.forget if one.number == 4 else sequencer.admit)(one) for one in arrivals if one != lost]
        await asyncio.gather(sequencer.admitted(STAMPS[3]), *calls)
        await sequencer.admitted(STAMPS[0])  # a late cancellation
        return vars(sequencer)

    assert not any(virtual_time.run(run()).values())
