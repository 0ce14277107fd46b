"""Rounds of random calls, delivered out of order and cancelled at random, and then a calm in which all must mend."""

import asyncio
import dataclasses
import functools
import itertools
import logging
import random
from unittest import mock

import rollout
from rollout.result.indexing import Ticket
from rollout.runtime.work import GenerateCall
from tests.support import virtual_time
from tests.support.fake_replicas import WEIGHTS, published, published_weights, until, values_in
from tests.support.simulation.promises import NAMES, TENSORS, Call, Model, Slot, State
from tests.support.simulation.world import RESUMED, World
from tests.support.virtual_time import now
from weightsync.weights import buckets

_VERBS = {"generate": 9, "update_lora": 6, "update_weights": 5, "wake": 3, "sleep": 2, "remove_lora": 1}
_VERBS["add_replicas"] = 0.4
_BUCKET_BYTES = 192  # three tensors
_ROUND_SECONDS = 2000  # after which a call is taken to wait for ever
_DELIVERY_SECONDS = 0.01
_RENAME_SECONDS = 0.2  # of a checkpoint, which a timeout does not cut short


def simulate(seed):
    """Returns the calls, with how each ended. An AssertionError names the seed."""
    logging.disable(logging.ERROR)
    try:
        with mock.patch.object(buckets, "BUCKET_BYTES", _BUCKET_BYTES):
            return virtual_time.run(_Schedule(seed).play())
    except Exception as error:
        raise AssertionError(f"seed {seed}: {error!r}") from error
    finally:
        logging.disable(logging.NOTSET)


class _Schedule:
    def __init__(self, seed):
        self.dice, self.opens_with_a_race = random.Random(seed), seed % 5 == 0
        self.world = world = World(self.dice)
        start = Slot(None, "starting") if world.lora_path else Slot()
        resumed, stored = Slot(0, "resumed", 0), world.store.stored
        state = State(int(world.config.asleep), resumed if "policy" in stored else start)
        if WEIGHTS in stored:
            state = state._replace(weights=resumed, values=frozenset(RESUMED.items()))
        self.model = Model(state)
        self.numbers, self.history, self.pushed = itertools.count(1), [], []

    async def play(self):
        world, dice = self.world, self.dice
        await self.round([Call("add_replicas", size=dice.choice([1, 2, 2, 3]))])
        if self.opens_with_a_race:  # random calls seldom overtake a request that has batches still to run
            await self.round([Call("wake"), Call("update_lora", "policy", next(self.numbers), "overtaken")])
            overtaking = Call("update_lora", "policy", next(self.numbers), "overtaking", overtake=True)
            await self.round([Call("generate", size=6), overtaking])
        for _ in range(dice.randint(1, 3)):
            world.weather = dice.choice([0, 0.01, 0.03, 0.08, 0.2])
            await self.round([self.any_call() for _ in range(dice.randint(1, 8))], meddle=True)
        await self.calm()
        world.enlisted.clear()
        await world.coordinator.close()
        await asyncio.sleep(10)
        assert (world.rooms, world.alive(), len(asyncio.all_tasks())) == ([], [], 1), "something outlives the group"
        return self.history

    def any_call(self):
        dice = self.dice
        (verb,), number = dice.choices(list(_VERBS), list(_VERBS.values())), next(self.numbers)
        call = Call(verb, name=dice.choice([*NAMES, "policy", "policy"]), level=dice.randint(1, 2), size=1)
        if verb.startswith("update"):
            call.version, call.digest = number if dice.random() < 0.85 else 0, f"push {number}"
            call.rewind = dice.random() < (0.1 if call.version else 0.5)
            call.seconds = dice.choice([None, None, 0.3, 3, 20])
        if verb == "update_lora":
            call.overtake = dice.random() < 0.4
        elif verb == "update_weights":
            self.choose_weights(call, number)
        elif verb == "generate":
            call.size, call.seconds = dice.choice([1, 1, 3, 6]), dice.choice([None, None, 2])
            call.version = dice.choice([None, None, None, max(number - 2, 0)])
        return call

    def choose_weights(self, call, number):
        """Some are pushed again, so that one receipt stands for several sums."""
        dice, call.name = self.dice, "weights"
        names = dice.sample(TENSORS, dice.choice([1, 1, 2, 3, 5]))
        call.values = {name: 10 * number + at for at, name in enumerate(names)}
        if self.pushed and dice.random() < 0.2:
            again = dice.choice(self.pushed)
            call.version, call.digest, call.values = again.version, again.digest, again.values
            call.rewind = dice.random() < 0.5
        self.pushed.append(call)

    async def round(self, calls, meddle=False):
        """Returns the state and the status once all is quiet."""
        world = self.world
        async with asyncio.timeout(_ROUND_SECONDS):
            running = []
            for call in calls:
                running.append(asyncio.ensure_future(self.make(call, world.stamp(), meddle)))
                await asyncio.sleep(self.dice.choice([0, 0, 0.01, 0.3]))
            await asyncio.gather(*running)
            world.weather = 0
            await asyncio.wait([last := world.send("remove_lora", "nothing")])  # it follows any change that is unheard
            last.exception()
            await until(lambda: not any(replica.inside for replica in world.alive()))
            status = await world.send("status")
        self.history += calls
        self.model.follow(calls, faultless=not world.faults)
        state = self.model.observe(status)
        self.check(calls, state, status)
        return state, status

    async def make(self, call, stamp, meddle):
        world, dice = self.world, self.dice
        await asyncio.sleep(dice.random() * _DELIVERY_SECONDS)
        call.began = now()
        method = "push" if call.verb.startswith("update") else call.verb
        task = asyncio.ensure_future(getattr(world.coordinator, method)(stamp, *self.arguments(call)))
        task.add_done_callback(lambda _: setattr(call, "ended", now()))
        if meddle and dice.random() < 0.2:
            await asyncio.wait([task], timeout=dice.choice([0, 0.001, 0.05, 0.5, 2]))
            if dice.random() < 0.5:
                task.cancel()  # as ray.cancel does
            else:
                call.cancelled = await world.coordinator.cancel(stamp)
        await asyncio.wait([task])
        if not task.cancelled():
            call.outcome = task.exception() or task.result()

    def arguments(self, call):
        match call.verb:
            case "update_lora":
                self.world.losable.append((refs := published(call.version, call.digest, call.name)).buffer)
                return refs, call.rewind, call.overtake, call.seconds
            case "update_weights":
                prefix = self.dice.choice(["", "unet."])
                values = {prefix + name: value for name, value in call.values.items()}
                self.world.losable += (refs := published_weights(call.version, values, call.digest)).buckets
                return refs, call.rewind, False, call.seconds
            case "generate":
                template = _generate_call(call.size, call.name)
                ticket = Ticket.issue(template.request, template.samples)
                return [dataclasses.replace(template, ticket=ticket, min_version=call.version, wait=call.seconds or 0)]
        return {"remove_lora": [call.name], "sleep": [call.level, False], "add_replicas": [call.size, None, None]}.get(
            call.verb, []
        )

    def check(self, calls, state, status):
        world = self.world
        assert not world.broken, world.broken
        assert (status["queue_depth"], status["running"]) == (0, []), status
        assert not any(replica.staged and not replica.inside for replica in world.alive()), (
            "a staged update was left behind"
        )
        if len(status["replicas"]) == sum(map(len, world.rooms)):
            world.enlisted.update(*world.rooms)
        if world.store.has_checkpoints:
            stored = {name: (refs.version, refs.digest) for name, refs in world.store.stored.items()}
            wanted = {name: held for name, held in state.adapters().items() if held[0] is not None}
            wanted |= {WEIGHTS: state.weights[:2]} if state.weights.digest else {}
            assert stored == wanted, f"the checkpoints are {stored}, and the group has {wanted}"
            if refs := world.store.stored.get(WEIGHTS):
                self.model.observe_weights(refs.version, frozenset(values_in(refs).items()), "the checkpoint")
        for replica in world.alive() if state.level else ():
            assert replica.state.level or replica.refused_sleep, f"replica {replica.index} is awake in a sleeping group"
        for call in calls:
            if call.verb.startswith("update") and call.seconds:
                assert call.ended - call.began <= call.seconds + _RENAME_SECONDS + 1e-6, f"too late: {call}"
            if call.verb == "wake" and call.outcome is None:
                woke = any(method == "wake" and call.began <= at for method, at in world.answered)
                assert woke, f"no replica lived through {call}"

    async def calm(self):
        """The publishers and all replicas die, and nothing else goes wrong."""
        world = self.world
        world.base = "base"
        for blob in world.losable:
            blob.lost = True
        world.kill_all()
        await asyncio.sleep(2)
        state, _ = await self.must([Call("wake")])
        lost = any(blob.lost for blob in world.store.kept)
        if lost and (not world.store.has_checkpoints or state.policy.digest == "starting"):
            await self.must([Call("update_lora", name, next(self.numbers), "mending") for name in state.adapters()])
        elif any(possible.abandoned for possible in self.model.states):
            await self.must([Call("update_lora", "other", next(self.numbers), "mending")])
        if lost and state.weights.digest and not world.store.has_checkpoints:
            await self.must([Call("update_weights", "weights", next(self.numbers), "all", dict.fromkeys(TENSORS, 0))])
        state, _ = await self.must([Call("generate", name, size=3) for name in {"policy": 0, **state.adapters()}])
        async with asyncio.timeout(_ROUND_SECONDS):
            while "restarting" in await world.shown("state"):
                await asyncio.sleep(1)
        assert all(not replica.state.retired for replica in world.alive()), "an overtaken version was left behind"

    async def must(self, calls):
        found = await self.round(calls)
        assert not any(call.failed for call in calls), f"the group has not mended: {calls}"
        return found


@functools.cache
def _generate_call(size, name):
    return GenerateCall.of(rollout.Request(group_size=size, steps=2, seed=0, adapter=name), None)
