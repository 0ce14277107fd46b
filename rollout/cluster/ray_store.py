"""A group's own copies of its versions, in the object store of the launcher's node and in its checkpoint directory."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from rollout.cluster.client import Refs
from weightsync import Update, UpdateRefs
from weightsync.base_record import BaseRecord
from weightsync.checkpoint_dir import CheckpointDir, Push
from weightsync.checkpoints import Checkpoints
from weightsync.refs import TIMEOUT, as_refs, awaited_update
from weightsync.weights import refs as weights_refs
from weightsync.weights.refs import WeightsRefs
from weightsync.weights.update import WeightsUpdate

T = TypeVar("T")


class RayStore:
    """An `UpdateStore`. `launcher` is a Ray worker id."""

    def __init__(self, launcher: str, checkpoints: Checkpoints | None, allow_other_base: bool) -> None:
        self.has_checkpoints = checkpoints is not None
        self._launcher = launcher
        self._thread: ThreadPoolExecutor | None = None  # made in the coordinator
        if checkpoints:
            self._directory = CheckpointDir(checkpoints, allow_other_base)

    async def keep(self, source: Update | Refs, timeout: float) -> Refs:
        if isinstance(source, Update):
            return await asyncio.to_thread(as_refs, source)
        if source.owner == self._launcher:  # the group ends with that process anyway
            return source
        return await asyncio.to_thread(_put, await _fetched(source, timeout))

    async def added(self, total: WeightsRefs | None, later: WeightsRefs) -> WeightsRefs:
        return await asyncio.to_thread(weights_refs.added, total, later)

    async def resume(self, base: BaseRecord) -> list[Refs]:
        return await self.on_disk(self._directory.resume, base, _put)

    async def newest(self, name: str) -> UpdateRefs:
        return await self.on_disk(lambda: as_refs(self._directory.checkpoints.newest(name)))

    async def newest_weights(self) -> WeightsRefs:
        return await self.on_disk(lambda: weights_refs.as_refs(self._directory.newest_weights()))

    async def draft(self, refs: Refs) -> "_Draft":
        made = self._submit(self._directory.draft, await _fetched(refs, TIMEOUT))
        try:
            return _Draft(self, await asyncio.wrap_future(made))
        except asyncio.CancelledError:
            self._submit(lambda: made.result().withdraw())  # before any later draft
            raise

    async def remove(self, name: str) -> None:
        await self.on_disk(self._directory.remove, name)

    async def close(self) -> None:
        if self.has_checkpoints:
            await self.on_disk(self._directory.close)

    async def on_disk(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._submit(work, *arguments))

    def _submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        """On one thread, so that each step follows the last even if nobody waited for that."""
        self._thread = self._thread or ThreadPoolExecutor(1, "checkpoints")
        return self._thread.submit(work, *arguments)


async def _fetched(refs: Refs, timeout: float) -> Update | WeightsUpdate:
    """Buckets of weights come one at a time, as they are read."""
    if isinstance(refs, WeightsRefs):
        return weights_refs.as_update(refs, timeout)
    return await awaited_update(refs, timeout)


def _put(update: Update | WeightsUpdate) -> Refs:
    return weights_refs.as_refs(update) if isinstance(update, WeightsUpdate) else as_refs(update)


class _Draft:
    def __init__(self, store: RayStore, draft: Push) -> None:
        self._store, self._draft = store, draft

    async def publish(self) -> None:
        await self._store.on_disk(self._draft.publish)

    async def withdraw(self) -> None:
        await self._store.on_disk(self._draft.withdraw)

    async def tidy(self) -> None:
        await self._store.on_disk(self._draft.tidy)
