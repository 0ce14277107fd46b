import asyncio

from hypothesis import given
from hypothesis import strategies as st

from rollout.cluster.turns import Gate, Sequencer


@given(st.lists(st.booleans(), max_size=8).flatmap(lambda kinds: st.permutations(list(enumerate(kinds)))))
def test_calls_take_their_turns_in_the_order_sent_however_they_arrive(arrivals):
    started, running, overlaps = [], set(), []

    async def call(gate, sequencer, number, exclusive):
        await sequencer.admit("caller", number)
        async with gate.turn(exclusive=exclusive):
            started.append(number)
            running.add(number)
            for _ in range(20):
                overlaps.append(set(running))
                await asyncio.sleep(0)
            running.remove(number)

    async def run():
        gate, sequencer = Gate(), Sequencer()
        await asyncio.gather(*(call(gate, sequencer, *arrival) for arrival in arrivals))

    asyncio.run(run())
    kinds = dict(arrivals)
    assert started == sorted(kinds)
    assert all(len(together) == 1 for together in overlaps if any(kinds[number] for number in together))
    for number in range(1, len(kinds)):
        assert kinds[number] or kinds[number - 1] or any({number - 1, number} <= together for together in overlaps)
