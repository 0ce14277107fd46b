import asyncio

from hypothesis import given
from hypothesis import strategies as st

from rollout.cluster.sequencer import CallNumber, Sequencer
from tests.support import virtual_time

STAMPS = [CallNumber(caller, number) for caller in "ab" for number in range(5)]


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


def test_callers_that_die_without_a_word_are_not_kept_for_ever_and_one_that_was_only_idle_goes_on_in_order():
    admitted = []

    async def call(sequencer, number):
        await sequencer.admit(CallNumber("idle", number))
        admitted.append(number)

    async def run():
        sequencer = Sequencer()
        await call(sequencer, 0)
        for number in range(3000):
            await sequencer.admit(CallNumber(f"dead {number}", 0))
            before = virtual_time.now()
            await sequencer.admit(CallNumber("trainer", number))
            assert virtual_time.now() == before
            await asyncio.sleep(60)
        kept = sum(map(len, vars(sequencer).values()))
        await asyncio.gather(*(call(sequencer, number) for number in (3, 1, 2)))
        return kept

    assert virtual_time.run(run()) <= 1024
    assert admitted == [0, 1, 2, 3]


def test_calls_with_short_timeouts_get_past_one_that_never_came():
    async def in_time(sequencer, number):
        try:
            await asyncio.wait_for(sequencer.admit(CallNumber("a", number)), 4)
        except TimeoutError:
            return False
        return True

    async def run():
        sequencer = Sequencer()
        return [await in_time(sequencer, number) for number in range(1, 6)]

    assert virtual_time.run(run()) == [False, False, False, True, True]
