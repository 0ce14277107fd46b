"""A group's own copies of its versions, in the object store of the launcher's node and in its checkpoint directory."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from weightsync import Receipt
from weightsync.base import BaseRecord
from weightsync.checkpoints.adapters import Checkpoints
from weightsync.checkpoints.directory import CheckpointDir, Push
from weightsync.on_ray.refs import TIMEOUT
from weightsync.update import AnyUpdate
from weightsync.weights.update import WeightsRefs, published_sum

T = TypeVar("T")


class RayStore:
    """An `UpdateStore` on Ray's object store. `launcher` is the Ray worker id of the launching process."""

    def __init__(self, launcher: str, checkpoints: Checkpoints | None, allow_other_base: bool) -> None:
        self.has_checkpoints = checkpoints is not None
        self._launcher = launcher
        self._thread: ThreadPoolExecutor | None = None  # made in the coordinator
        if checkpoints:
            self._directory = CheckpointDir(checkpoints, allow_other_base)

    async def keep(self, source: AnyUpdate, timeout: float) -> AnyUpdate:
        if source.owner == self._launcher:  # the group ends with that process anyway
            return source
        return await asyncio.to_thread(lambda: source.fetched(timeout).published())

    async def added(self, updates: Sequence[WeightsRefs]) -> WeightsRefs:
        return await asyncio.to_thread(published_sum, updates)

    async def resume(self, base: BaseRecord) -> list[AnyUpdate]:
        return await self.on_disk(self._directory.resume, base, lambda update: update.published())

    async def newest(self, receipt: Receipt) -> AnyUpdate:
        return await self.on_disk(lambda: self._directory.newest(receipt).published())

    async def draft(self, refs: AnyUpdate, abandoned: Sequence[str] = ()) -> "_Draft":
        drafting = self._submit(lambda: self._directory.draft(refs.fetched(TIMEOUT), abandoned))
        try:
            return _Draft(self, await asyncio.wrap_future(drafting))
        except asyncio.CancelledError:
            self._submit(lambda: drafting.result().withdraw())  # before any later draft
            raise

    async def remove(self, name: str) -> None:
        await self.on_disk(self._directory.remove, name)

    async def close(self) -> None:
        if self.has_checkpoints:
            await self.on_disk(self._directory.close)

    async def on_disk(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` on the thread that writes checkpoints, and return its result."""
        return await asyncio.wrap_future(self._submit(work, *arguments))

    def _submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        """Queue `work` on one thread, so that each step follows the last even if nobody waited for that."""
        self._thread = self._thread or ThreadPoolExecutor(1, "checkpoints")
        return self._thread.submit(work, *arguments)


class _Draft:
    """A `StoredDraft` whose steps run on the store's thread."""

    def __init__(self, store: RayStore, draft: Push) -> None:
        self._store, self._draft = store, draft

    async def publish(self) -> None:
        await self._store.on_disk(self._draft.publish)

    async def withdraw(self) -> None:
        await self._store.on_disk(self._draft.withdraw)

    async def tidy(self) -> None:
        await self._store.on_disk(self._draft.tidy)
