"""An update's steps on all of a group's replicas."""

import asyncio
from collections.abc import Callable, Collection
from typing import Any

from rollout.cluster.client import ReplicaDied
from rollout.cluster.handle import Call, ReplicaHandle, raise_first
from rollout.cluster.replica_set import ReplicaSet, StoredUpdate, copies_on
from rollout.runtime.scheduler import ATTEMPTS
from weightsync import Receipt, UpdateRefs


class GroupTransaction:
    """`lasting` says that the publisher will live as long as the group, so that no copy of our own is needed."""

    def __init__(
        self,
        replicas: ReplicaSet,
        refs: UpdateRefs,
        timeout: float,
        lasting: bool,
        in_use: Callable[[], Collection[Receipt]],
    ) -> None:
        self.nbytes = 0
        self._replicas, self._refs, self._timeout, self._lasting = replicas, refs, timeout, lasting
        self._in_use = in_use
        self._number = next(replicas.numbers)
        self._handles: list[ReplicaHandle] = []
        self._deaths = 0

    async def stage(self) -> Receipt:
        while True:
            self._handles = await self._replicas.at_least_one()
            try:
                self._stored = await self._stage_on_all()
            except ReplicaDied:
                await self._after_a_death()
            else:
                return self._stored.receipt

    async def store(self) -> None:
        checkpoints = self._replicas.checkpoints
        while checkpoints:
            try:
                return await self._handles[0].aside(lambda client: client.save(self._number, checkpoints))
            except ReplicaDied:
                await self._after_a_death()
                await self.stage()

    async def commit(self) -> None:
        """From here the update stands: a replica that fails to commit serves nothing until it has caught up."""
        in_use = set(self._in_use())
        self._replicas.record(self._stored, in_use)
        await self._on_each(lambda client: client.commit(self._number, in_use))

    async def discard(self) -> None:
        await self._on_each(lambda client: client.discard(self._number))

    async def _stage_on_all(self) -> StoredUpdate:
        one_on_each_node = {handle.report["node"]: handle for handle in self._handles}.values()
        keepers = () if self._lasting else one_on_each_node
        staging = [
            self._replicas.stage(handle, self._number, self._refs, self._timeout, keep=handle in keepers)
            for handle in self._handles
        ]
        results: list[Any] = await asyncio.gather(*staging, return_exceptions=True)
        raise_first(results)
        self.nbytes = results[0].nbytes
        stored = StoredUpdate(results[0].receipt, {"launcher": self._refs} if self._lasting else {})
        for handle, staged in zip(self._handles, results, strict=True):
            stored.copies |= copies_on(handle, staged)
        return stored

    async def _after_a_death(self) -> None:
        await self.discard()
        self._deaths += 1
        if self._deaths == ATTEMPTS:
            raise RuntimeError(f"replicas died {ATTEMPTS} times running while taking version {self._refs.version}")

    async def _on_each(self, call: Call[None]) -> None:
        """A replica that is at work does it before its next task, and nobody waits for that."""
        awaited = []
        for handle in self._handles:
            busy = handle.busy
            change = handle.change(call)
            if not busy:
                awaited.append(change)
        await asyncio.gather(*awaited, return_exceptions=True)
