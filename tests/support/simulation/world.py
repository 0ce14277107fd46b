"""Fake replicas and a fake store that go wrong at random, before and after each call."""

import asyncio
import contextlib
import math

from rollout.cluster.health import Timeouts
from rollout.cluster.protocols import ReplicaDied
from tests.support.fake_replicas import WEIGHTS, FakeGroup, FakeReplica, FakeStore, published, published_weights
from tests.support.virtual_time import now

PATIENCE = Timeouts(start=60, stall=10, step=40)
RESUMED = {"unet.a": -1, "unet.d": -2}
LATENCIES = (0, 0, 0, 0.001, 0.02, 0.2)
FAULTS = {"die": 5, "refuse": 6, "lose": 3, "kill all": 1, "stop": 1.5, "slow": 1.5, "hang": 0.5, "other base": 1}


class Refusal(Exception):
    """An error of a replica's or the store's own, which is no death."""


class UnluckyReplica(FakeReplica):
    def __init__(self, index, group):
        super().__init__(index, group)
        self.at_fault = self.base != "base"  # so that it may be killed
        self.refused_sleep = self.was_slow = False
        self.silent_until, self.death = 0.0, asyncio.Event()

    @contextlib.asynccontextmanager
    async def call(self, method, stop=None):
        self.inside.append(method)
        try:
            await self._fate(method, may_refuse=True)
            yield
            await self._fate(method, may_refuse=False)
        finally:
            self.inside.remove(method)
        self.group.answered.append((method, now()))

    async def pulse(self):
        await self._while_silent()
        return 0

    async def prepare(self, *arguments):
        plan, inputs = await super().prepare(*arguments)
        self.group.losable += list(inputs.values())[:1]
        return plan, inputs

    async def condition(self):
        return "stopped" if self.silent_until == math.inf else "computing"

    async def kill(self):
        if self.index in self.group.enlisted and not (self.dead or self.at_fault):
            self.group.broken.append(f"replica {self.index} was killed though nothing was wrong with it")
        self.die()

    def die(self):
        self.dead = True
        self.death.set()

    async def _fate(self, method, may_refuse):
        await asyncio.sleep(self.group.dice.choice(LATENCIES))
        match self.group.fault():
            case "die":
                self.die()
            case "refuse" if may_refuse:
                self.at_fault |= method == "start"
                self.refused_sleep |= method == "sleep"
                await self._while_silent()
                raise Refusal(method)
            case "stop":
                self.at_fault, self.silent_until = True, math.inf
            case "slow" if not self.was_slow:
                self.was_slow, self.silent_until = True, max(self.silent_until, now() + 1.5 * PATIENCE.stall)
            case "hang":
                self.at_fault = True
                await self.death.wait()
        await self._while_silent()

    async def _while_silent(self):
        while not self.dead and now() < self.silent_until:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(None if self.silent_until == math.inf else self.silent_until):
                    await self.death.wait()
        if self.dead:
            raise ReplicaDied("it was killed")


class UnluckyStore(FakeStore):
    group = None

    async def enter(self, method):
        await asyncio.sleep(self.group.dice.choice(LATENCIES))
        match self.group.fault():
            case "refuse":
                raise Refusal(method)
            case "slow" | "stop" if method != "publish":
                await asyncio.sleep(5)


class World(FakeGroup):
    """`weather` is the chance of a fault at each await."""

    replica_class = UnluckyReplica

    def __init__(self, dice):
        self.dice, self.weather, self.faults = dice, 0.0, 0
        self.losable, self.enlisted, self.answered = [], set(), []
        store = UnluckyStore(has_checkpoints=dice.random() < 0.5)
        store.group = self
        if store.has_checkpoints and dice.random() < 0.3:
            store.stored["policy"] = published(0, "resumed")
        if store.has_checkpoints and dice.random() < 0.3:
            store.stored[WEIGHTS] = published_weights(0, RESUMED, "resumed")
        super().__init__(
            store,
            lora_path=published(0, "starting") if dice.random() < 0.3 else None,
            max_batch_size=dice.choice([None, 1, 2, 4]),
            merges=dice.random() < 0.5,
            asleep=dice.random() < 0.2,
            timeouts=PATIENCE,
        )

    def fault(self):
        """One for the caller to suffer, or None. Those that strike elsewhere are dealt here."""
        if self.dice.random() >= self.weather:
            return None
        self.faults += 1
        (fault,) = self.dice.choices(list(FAULTS), list(FAULTS.values()))
        if fault == "lose":
            blobs = self.store.kept[-2:] if self.dice.random() < 0.3 else self.losable[-3:]
            for blob in self.dice.sample(blobs, min(len(blobs), 1)):
                blob.lost = True
        elif fault == "kill all":
            self.kill_all()
        elif fault == "other base":
            self.base = "other" if self.base == "base" else "base"
        return fault

    def kill_all(self):
        for replica in self.replicas.values():
            replica.die()

    def alive(self):
        return [replica for replica in self.replicas.values() if not replica.dead]
