"""Replicas with no model and no Ray, for testing a coordinator. A batch's result is a `Made`."""

import asyncio
import contextlib
import dataclasses
import inspect
import itertools
from typing import NamedTuple
from unittest import mock

import rollout
from rollout.cluster.client import ReplicaDied, Reservation, StagedUpdate
from rollout.cluster.coordinator import Coordinator, GroupConfig
from rollout.cluster.sequencer import Stamp
from rollout.runtime.batch import GenerateCall, Plan
from rollout.runtime.state import State
from weightsync import Receipt, UpdateRefs


class Made(NamedTuple):
    samples: list[int]
    version: int | None
    replica: int


class FakeReplica:
    """It stays inside any method that is in `held`, and raises once from any that is in `faults`."""

    actor = None

    def __init__(self, index, config):
        self.index, self.config = index, config
        self.state = State()
        self.staged, self.dropped, self.faults = {}, {}, {}
        self.held, self.inside, self.batches = set(), [], []
        self.dead = False

    async def _enter(self, method, stop=lambda: False):
        self.inside.append(method)
        try:
            await asyncio.sleep(0)
            while method in self.held and not (self.dead or stop()):
                await asyncio.sleep(0.001)
        finally:
            self.inside.remove(method)
        fault = self.faults.pop(method, None)
        self.dead = self.dead or isinstance(fault, ReplicaDied)
        if self.dead or fault:
            raise fault or ReplicaDied()

    async def start(self, asleep):
        self.state.level = int(asleep)
        return {"node": "node"} | await self.status()

    async def stage(self, number, source, timeout, keep, aside):
        await self._enter("stage")
        self.staged[number] = Receipt(source.name, source.version, source.digest, 1)
        return StagedUpdate(self.staged[number], 0, source if keep else None)

    async def commit(self, number, in_use):
        await self._enter("commit")
        self.state.record(self.staged.pop(number), in_use)

    async def discard(self, number):
        await self._enter("discard")
        self.staged.pop(number, None)

    async def release_all_but(self, retired):
        await self._enter("release")
        for receipt in set(self.state.retired).difference(retired):
            self.state.release(receipt)

    async def remove(self, names, checkpoints):
        await self._enter("remove")
        for name in names:
            self.state.adapters.pop(name, None)

    async def sleep(self, level, release_lora):
        await self._enter("sleep")
        self.state.level = level

    async def wake(self):
        await self._enter("wake")
        self.state.level = 0

    async def prepare(self, number, request, share, group_size):
        await self._enter("prepare")
        self._check_serves(share.adapter)
        groups = dict.fromkeys(share.members(group_size), "kind")
        return Plan(groups, self.config.max_batch_size, self.config.batch_invariant), groups

    async def run(self, number, work, inputs):
        def unwanted():
            return {rows.call for rows in work.rows} <= self.dropped.get(number, set())

        await self._enter("run", unwanted)
        if unwanted():
            raise rollout.Cancelled
        self._check_serves(work.adapter)
        self.batches.append(sum(len(rows.samples) for rows in work.rows))
        return [Made(list(rows.samples), work.adapter and work.adapter.version, self.index) for rows in work.rows]

    async def drop(self, number, calls):
        self.dropped.setdefault(number, set()).update(calls)

    async def progress(self, number):
        return 0.5

    async def status(self):
        await self._enter("status")
        return self.state.describe()

    async def ping(self):
        await self._enter("ping")

    async def close(self):
        pass

    async def kill(self):
        self.dead = True

    def _check_serves(self, adapter):
        assert not self.state.level
        assert adapter is None or adapter in self.state.held()


class FakeGroup:
    """A coordinator's factory and its caller. Each verb returns a task."""

    def __init__(self, **options):
        self.config = GroupConfig("fake", "launcher", **options)
        self.coordinator = Coordinator(self.config, self, mock.MagicMock(timing=contextlib.nullcontext))
        self.replicas = {}  # the latest life of each
        self._indices, self._numbers = itertools.count(), itertools.count()

    async def reserve(self, count, placement_group, bundles):
        def place(index):
            self.replicas[index] = FakeReplica(index, self.config)
            return self.replicas[index]

        indices = itertools.islice(self._indices, count)
        return Reservation([lambda index=index: place(index) for index in indices], lambda: None)

    def send(self, verb, *arguments):
        stamp = Stamp("caller", next(self._numbers))
        task = asyncio.ensure_future(getattr(self.coordinator, verb)(stamp, *arguments))
        task.stamp = stamp
        return task

    def push(self, version, overtake=False):
        return self.send("update_lora", UpdateRefs(None, None, "policy", version, str(version)), False, 30, overtake)

    def generate(self, size, wait=0, **fields):
        call = GenerateCall.of(rollout.Request(group_size=size, steps=2, seed=0, **fields), None)
        return self.send("generate", dataclasses.replace(call, wait=wait))

    def versions(self):
        return [[receipt.version for receipt in one.state.held()] for one in self.replicas.values()]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def with_group(replicas=2, **options):
    """Makes a test of a coroutine function, whose first argument is a group that serves version 0."""

    def decorate(scenario):
        async def run(arguments):
            group = FakeGroup(**options)
            async with asyncio.timeout(60):
                await group.send("add_replicas", replicas, None, None)
                await group.push(0)
                await scenario(group, **arguments)
                await group.coordinator.close()

        def test(**arguments):
            asyncio.run(run(arguments))

        test.__signature__ = inspect.Signature(list(inspect.signature(scenario).parameters.values())[1:])
        return test

    return decorate
