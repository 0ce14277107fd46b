"""Replicas and a store with no model, Ray or disk, for testing a coordinator. A batch's result is a `Made`."""

import asyncio
import contextlib
import dataclasses
import inspect
import itertools
from typing import NamedTuple

import numpy as np

import rollout
from rollout.cluster.coordinator import Coordinator, GroupConfig
from rollout.cluster.protocols import InputLost, ReplicaDied, ReplicaInfo, Reservation, StagedUpdate
from rollout.cluster.sequencer import CallNumber
from rollout.runtime.state import State
from rollout.runtime.work import BatchPlan, GenerateCall
from tests.support import virtual_time
from weightsync import Receipt, UpdateError, UpdateRefs
from weightsync.versions import Header, WeightsReceipt
from weightsync.weights.buckets import BucketWriter
from weightsync.weights.manifest import Entry, WeightsManifest
from weightsync.weights.update import Term, WeightsRefs, summed

WEIGHTS = None  # their key among the adapters' names


class Made(NamedTuple):
    samples: list[int]
    version: int | None
    replica: int
    digest: str | None
    base: str
    weights_version: int | None
    weights: frozenset[tuple[str, int]]


class Blob:
    """Something in the object store."""

    def __init__(self, data=None):
        self.data, self.lost = data, False


class Buckets:
    def __init__(self, refs):
        self.refs = refs

    def __getitem__(self, number):
        check_there(self.refs, [blob := self.refs.buckets[number]])
        return blob.data


def published(version, digest=None, name="policy"):
    return UpdateRefs(None, Blob(), Header(name, version, digest or str(version)))


def published_weights(version, values, digest=None):
    """Each tensor is 64 bytes of one number. The engine's name for "a" is "unet.a"."""
    filler, entries, digest = BucketWriter(Blob), [], digest or str(version)
    for name, value in values.items():
        component, _, name = name.rpartition(".")
        pieces = filler.add(np.full(8, value, np.int64).view(np.uint8))
        entries.append(Entry(component, name, "int64", (8,), "", tuple(pieces)))
    filler.flush()
    return weights_refs(WeightsManifest(version, digest, tuple(entries)), filler.held)


def weights_refs(manifest, blobs):
    return WeightsRefs(manifest.encode(), tuple(blobs), "publisher")


def values_in(refs):
    buckets, values = Buckets(refs), {}
    for entry in WeightsManifest.decode(refs.manifest).entries:
        (piece,) = entry.pieces
        values[entry.full_name] = int(buckets[piece.bucket][piece.slot].view(np.int64)[0])
    return values


class Steered:
    """It stays inside any method that is in `held`, and raises once from any that is in `faults`."""

    def __init__(self):
        self.held, self.faults, self.inside = set(), {}, []

    async def enter(self, method, stop=lambda: False):
        self.inside.append(method)
        try:
            await asyncio.sleep(0)
            pause = 0.001
            while method in self.held and not stop():
                await asyncio.sleep(pause := min(1.1 * pause, 1))
        finally:
            self.inside.remove(method)
        if fault := self.faults.pop(method, None):
            raise fault


class FakeReplica(Steered):
    """While it is `stopped` it answers nothing. Its node sees it as `seen`."""

    actor = None

    def __init__(self, index, group):
        super().__init__()
        self.index, self.group, self.base = index, group, group.base
        self.state = State()
        self.state.loaded = group.loaded
        self.staged, self.dropped, self.batches, self.weights = {}, {}, [], {}
        self.faults |= group.faults_of_all
        self.held |= group.held_by_all
        self.dead = self.stopped = False
        self.seen, self.steps = "stopped", 0

    @contextlib.asynccontextmanager
    async def call(self, method, stop=lambda: False):
        try:
            await self.enter(method, lambda: self.dead or stop())
        except ReplicaDied:
            self.dead = True
        while self.stopped and not self.dead:
            await asyncio.sleep(0.5)
        if self.dead:
            raise ReplicaDied("it was killed")
        yield

    async def start(self, asleep, founder):
        self.state.level = int(asleep)
        async with self.call("start"):
            return ReplicaInfo({"node": "node", "pid": 1} | self.state.describe(), {"unet": self.base})

    async def starting_adapter(self):
        return self.group.lora_path

    async def base_record(self):
        return None

    async def stage(self, number, refs, timeout, versioned, aside):
        async with self.call("stage"):
            check_there(refs)
            if refs.is_weights:
                self._check_no_new_weights("stage more")
                values = {f"unet.{name.removeprefix('unet.')}": value for name, value in values_in(refs).items()}
                receipt = WeightsReceipt("weights", refs.version, refs.digest, len(values))
            else:
                values, receipt = {}, Receipt(refs.name, refs.version if versioned else None, refs.digest, 1)
            self.staged[number] = receipt, values
            return StagedUpdate(receipt, 0, list(values))

    async def commit(self, number, in_use):
        receipt, values = self.staged.pop(number)
        async with self.call("commit"):
            self.state.record(receipt, in_use)
            self.weights |= values

    async def discard(self, number):
        self.staged.pop(number, None)
        async with self.call("discard"):
            pass

    async def release_all_but(self, retired):
        async with self.call("release"):
            for receipt in set(self.state.retired).difference(retired):
                self.state.release(receipt)

    async def remove_all_but(self, names):
        async with self.call("remove"):
            self.state.adapters = {name: one for name, one in self.state.adapters.items() if name in names}

    async def set_depth(self, depth):
        async with self.call("sleep" if depth.level else "wake"):
            self._check_no_new_weights("change its depth")
            self.state.level = depth.level

    async def prepare(self, number, request, share, group_size):
        async with self.call("prepare"):
            self._check_serves(share.stack)
            config, groups = self.group.config, share.members(group_size)
            plan = BatchPlan(dict.fromkeys(groups, "kind"), config.max_batch_size, config.merges)
            return plan, dict.fromkeys(groups, Blob())

    async def run(self, number, work, inputs):
        def unwanted():
            return {rows.call for rows in work.rows} <= self.dropped.get(number, set())

        async with self.call("run", unwanted):
            if unwanted():
                raise rollout.Cancelled
            if any(blob.lost for blob in inputs):
                raise InputLost
            self._check_serves(work.stack)
            self.batches.append(sum(len(rows.samples) for rows in work.rows))
            last = work.stack.last
            version, digest = (last.version, last.digest) if last else (None, None)
            weights = self.state.weights_version, frozenset(self.weights.items())
            return [Made(list(rows.samples), version, self.index, digest, self.base, *weights) for rows in work.rows]

    async def drop(self, number, calls):
        self.dropped.setdefault(number, set()).update(calls)

    async def progress(self, number):
        return 0.5

    async def status(self):
        async with self.call("status"):
            return self.state.describe()

    async def pulse(self):
        async with self.call("pulse"):
            return self.steps

    async def condition(self):
        await self.enter("condition")
        return self.seen

    async def close(self):
        pass

    async def kill(self):
        self.dead = True

    def _check_no_new_weights(self, what):
        """Staged weights are laid out for the model as it is, and at its level."""
        if any(values for _, values in self.staged.values()):
            self.group.broken.append(
                f"replica {self.index} was told to {what} between staging weights and their commit"
            )

    def _check_serves(self, stack):
        self._check_no_new_weights("work")
        if self.state.level or not set(stack.receipts) <= set(self.state.held()):
            self.group.broken.append(f"replica {self.index} was given work on {stack} at {self.state.describe()}")


def blobs_of(refs):
    return refs.buckets if refs.is_weights else [refs.buffer]


def check_there(refs, blobs=None):
    if any(blob.lost for blob in blobs or blobs_of(refs)):
        raise UpdateError(f"version {refs.version} is lost")


class FakeStore(Steered):
    """`stored` has each name's newest checkpoint, and under `WEIGHTS` the sum of those."""

    def __init__(self, has_checkpoints):
        super().__init__()
        self.has_checkpoints, self.stored, self.kept = has_checkpoints, {}, []

    async def keep(self, source, timeout):
        await self.enter("keep")
        check_there(source)
        return self._copy(source)

    async def added(self, updates):
        await self.enter("added")
        terms = [Term(WeightsManifest.decode(one.manifest), one.buckets, Buckets(one)) for one in updates]
        return weights_refs(*summed(terms, self._put))

    async def resume(self, base):
        return list(map(self._copy, self.stored.values()))

    async def newest(self, receipt):
        name = WEIGHTS if receipt.is_weights else receipt.name
        await self.enter("newest")
        if name not in self.stored:
            raise UpdateError(f"there is no checkpoint of {name}")
        return self._copy(self.stored[name])

    async def draft(self, refs, abandoned):
        await self.enter("draft")
        check_there(refs)
        if not refs.is_weights:
            return FakeDraft(self, refs.name, refs)
        earlier = values_in(self.stored[WEIGHTS]) if WEIGHTS in self.stored else {}
        return FakeDraft(self, WEIGHTS, published_weights(refs.version, earlier | values_in(refs), refs.digest))

    async def remove(self, name):
        await self.enter("unlink")
        self.stored.pop(name, None)

    async def close(self):
        pass

    def _copy(self, refs):
        if refs.is_weights:
            return dataclasses.replace(refs, buckets=tuple(self._put(blob.data) for blob in refs.buckets))
        return dataclasses.replace(refs, buffer=self._put())

    def _put(self, data=None):
        self.kept.append(Blob(data))
        return self.kept[-1]


class FakeDraft:
    def __init__(self, store, name, refs):
        self.store, self.name, self.refs, self.found = store, name, refs, dict(store.stored)

    async def publish(self):
        self.store.stored[self.name] = self.refs
        await self.store.enter("publish")

    async def withdraw(self):
        self.store.stored = self.found

    async def tidy(self):
        pass


class NoMetrics:
    timing = contextlib.nullcontext

    def __getattr__(self, name):
        return self

    def __call__(self, *arguments):
        pass


class FakeGroup:
    """A coordinator's factory and its caller. Each verb returns a task.

    A new replica loads `base`, and starts with `faults_of_all` and `held_by_all`. `broken` lists the misuses of any.
    """

    replica_class = FakeReplica

    def __init__(self, store=None, lora_path=None, loaded=(), **options):
        self.loaded = list(loaded)
        self.config = GroupConfig("fake", **options)
        self.store, self.lora_path = store or FakeStore(False), lora_path
        self.coordinator = Coordinator(self.config, self, self.store, NoMetrics())
        self.replicas = {}  # the latest life of each
        self.base, self.faults_of_all, self.held_by_all = "base", {}, set()
        self.broken, self.rooms = [], []
        self._indices, self._numbers = itertools.count(), itertools.count()

    async def reserve(self, count, placement_group, bundles):
        def place(index):
            self.replicas[index] = self.replica_class(index, self)
            return self.replicas[index]

        indices = list(itertools.islice(self._indices, count))
        self.rooms.append(indices)
        return Reservation([lambda index=index: place(index) for index in indices], lambda: self.rooms.remove(indices))

    def stamp(self):
        return CallNumber("caller", next(self._numbers))

    def send(self, verb, *arguments):
        stamp = self.stamp()
        task = asyncio.ensure_future(getattr(self.coordinator, verb)(stamp, *arguments))
        task.stamp = stamp
        return task

    def push(self, version, overtake=False, timeout=None):
        return self.send("push", published(version), False, overtake, timeout)

    def push_weights(self, version, timeout=None, **values):
        return self.send("push", published_weights(version, values), False, False, timeout)

    def generate(self, size, wait=0, **fields):
        call = GenerateCall.of(rollout.Request(group_size=size, steps=2, seed=0, **fields), None)
        return self.send("generate", dataclasses.replace(call, wait=wait))

    def versions(self):
        return [[receipt.version for receipt in one.state.held()] for one in self.replicas.values()]

    async def shown(self, key):
        return [replica.get(key) for replica in (await self.send("status"))["replicas"]]


async def until(condition):
    pause = 0.001
    while not condition():
        await asyncio.sleep(pause := min(1.05 * pause, 0.5))


def with_group(replicas=2, checkpoints=False, **options):
    """Makes a test of a coroutine function, whose first argument is a group that serves version 0. Time is virtual."""

    def decorate(scenario):
        async def run(arguments):
            group = FakeGroup(FakeStore(checkpoints), **options)
            async with asyncio.timeout(10_000):
                await group.send("add_replicas", replicas, None, None)
                await group.push(0)
                await scenario(group, **arguments)
                await group.coordinator.close()
            assert (group.broken, group.rooms) == ([], [])

        def test(**arguments):
            virtual_time.run(run(arguments))

        test.__signature__ = inspect.Signature(list(inspect.signature(scenario).parameters.values())[1:])
        return test

    return decorate
