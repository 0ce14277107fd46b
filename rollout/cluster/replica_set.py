"""The state that every replica must have, and bringing each replica to it before it serves."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollout.cluster.client import ReplicaClient, ReplicaDied, Source, StagedUpdate
from rollout.cluster.handle import Call, Life, ReplicaHandle, raise_first
from rollout.runtime.scheduler import ATTEMPTS
from rollout.runtime.state import State
from weightsync import Receipt, UpdateError, UpdateRefs
from weightsync.checkpoints import Checkpoints
from weightsync.refs import TIMEOUT

logger = logging.getLogger(__name__)


@dataclass
class StoredUpdate:
    receipt: Receipt
    # By node. The coordinator or its launcher owns these, so they outlive any other publisher, and the replicas.
    copies: dict[str, UpdateRefs] = field(default_factory=dict)


class ReplicaSet:
    """Its coroutines are awaited only while holding `changing`, so the state cannot change under them."""

    def __init__(self, checkpoints: Checkpoints | None, asleep: bool, restart_timeout: float) -> None:
        self.handles: list[ReplicaHandle] = []
        self.state = State()
        self.state.level = int(asleep)
        self.checkpoints = checkpoints
        self.changing = asyncio.Lock()
        self.numbers = itertools.count()  # for staged updates and for tasks
        self._stored: dict[Receipt, StoredUpdate] = {}
        self._removed: set[str] = set()
        self._release_lora = False
        self._restart_timeout = restart_timeout

    def serving(self) -> list[ReplicaHandle]:
        return [handle for handle in self.handles if handle.serving]

    async def at_least_one(self) -> list[ReplicaHandle]:
        """The replicas that are up to date. Waits for a restart only if there is none."""
        while True:
            await asyncio.gather(*(self.catch_up(handle) for handle in self.handles if not handle.error))
            if serving := self.serving():
                return serving
            if loading := self._loading():
                await self._wait_for_one(loading)
            elif all(handle.error or handle.life is Life.ENDED for handle in self.handles):
                await asyncio.gather(*map(self.catch_up, self.handles))
                if not (self.serving() or self._loading()):
                    errors = (handle.error for handle in self.handles if handle.error)
                    raise RuntimeError(f"no replica can serve: {next(errors, 'the group is starting, or closed')}")

    async def resume(self, handle: ReplicaHandle) -> None:
        """Learn from the first replica what the group starts with: `lora_path`, and the checkpoints."""
        for name, fields in handle.report["adapters"].items():
            self.record(StoredUpdate(Receipt(name, **fields)), ())
        if checkpoints := self.checkpoints:
            number = next(self.numbers)
            for name in await handle.call(lambda client: client.stored_names(checkpoints)):
                staged = await self.stage(handle, number, (checkpoints, name), TIMEOUT, keep=True)
                await handle.call(lambda client: client.discard(number))
                self.record(StoredUpdate(staged.receipt, copies_on(handle, staged)), ())
                logger.info("resumed version %s of %r from %s", staged.receipt.version, name, checkpoints.root)

    async def catch_up(self, handle: ReplicaHandle) -> None:
        if handle.life is not Life.BEHIND:
            return
        life, level, retired = handle.client, self.state.level, list(self.state.retired)
        wanted = [self._stored[receipt] for receipt in self.state.held() if receipt.version is not None]
        try:
            await handle.call(lambda client: client.remove(sorted(self._removed), None))
            if level:
                await handle.call(self._to_present_level)
            for stored in wanted:
                await self._send(handle, stored, retired)
            if not level:
                await handle.call(self._to_present_level)
            handle.report |= await handle.call(lambda client: client.status())  # the last is from when it loaded
        except ReplicaDied:
            return
        except Exception as error:
            if handle.error is None:
                logger.warning("replica %d cannot catch up with the group: %.500r", handle.index, error)
            handle.error = error
        else:
            if handle.client is life and handle.life is Life.BEHIND:
                handle.error, handle.life = None, Life.SERVING
                self._release_on([handle])  # requests may have ended meanwhile

    async def stage(
        self, handle: ReplicaHandle, number: int, source: Source, timeout: float, *, keep: bool
    ) -> StagedUpdate:
        aside = handle.busy
        send = handle.aside if aside else handle.call
        return await send(lambda client: client.stage(number, source, timeout, keep, aside))

    def record(self, stored: StoredUpdate, in_use: Collection[Receipt]) -> None:
        if displaced := self.state.displaced_by(stored.receipt, in_use):
            del self._stored[displaced]
        self.state.record(stored.receipt, in_use)
        self._stored[stored.receipt] = stored
        self._removed.discard(stored.receipt.name)

    def release(self, receipts: Sequence[Receipt]) -> None:
        """Retired versions that no request needs any more."""
        for receipt in receipts:
            self.state.release(receipt)
            del self._stored[receipt]
        self._release_on(self.serving())

    async def remove(self, name: str) -> None:
        receipt = self.state.named(name)
        await self._on_one(lambda client: client.remove([name], self.checkpoints))
        del self.state.adapters[name], self._stored[receipt]
        self._removed.add(name)
        await self._change_each(self.serving(), lambda client: client.remove([name], None))

    async def sleep(self, level: int, release_lora: bool) -> None:
        await self._on_all_or_none(lambda client: client.sleep(level, release_lora))
        self.state.level = max(level, self.state.level)
        self._release_lora = release_lora or self._release_lora

    async def wake(self) -> None:
        await self._on_all_or_none(lambda client: client.wake())
        self.state.level, self._release_lora = 0, False

    def _release_on(self, handles: Sequence[ReplicaHandle]) -> None:
        retired = list(self.state.retired)
        for handle in handles:
            handle.change(lambda client: client.release_all_but(retired))

    async def _on_all_or_none(self, call: Call[None]) -> None:
        """A replica that dies will catch up by itself."""
        handles = await self.at_least_one()
        results = await asyncio.gather(*(handle.call(call) for handle in handles), return_exceptions=True)
        if refusals := [result for result in results if result and not isinstance(result, ReplicaDied)]:
            await self._change_each(handles, self._to_present_level)
            raise_first(refusals)

    async def _on_one(self, call: Call[None]) -> None:
        for _ in range(ATTEMPTS):
            with contextlib.suppress(ReplicaDied):
                return await (await self.at_least_one())[0].call(call)
        raise RuntimeError(f"replicas died {ATTEMPTS} times running during this call; see their logs")

    async def _change_each(self, handles: Sequence[ReplicaHandle], call: Call[None]) -> None:
        await asyncio.gather(*(handle.change(call) for handle in handles), return_exceptions=True)

    async def _to_present_level(self, client: ReplicaClient) -> None:
        await (client.sleep(self.state.level, self._release_lora) if self.state.level else client.wake())

    async def _send(self, handle: ReplicaHandle, stored: StoredUpdate, in_use: Collection[Receipt]) -> None:
        node, receipt = handle.report["node"], stored.receipt
        sources: list[Source] = [stored.copies[where] for where in sorted(stored.copies, key=lambda at: at != node)]
        if self.checkpoints:
            sources.append((self.checkpoints, receipt.name))
        number = next(self.numbers)
        for source in sources:
            with contextlib.suppress(UpdateError):
                staged = await self.stage(handle, number, source, TIMEOUT, keep=node not in stored.copies)
                if staged.receipt == receipt:
                    stored.copies |= copies_on(handle, staged)
                    return await handle.call(lambda client: client.commit(number, in_use))
                await handle.call(lambda client: client.discard(number))
        raise UpdateError(f"version {receipt.version} of {receipt.name!r} was lost with the nodes that held it")

    def _loading(self) -> list["asyncio.Future[Any]"]:
        return [handle.loading for handle in self.handles if handle.life is Life.LOADING]

    async def _wait_for_one(self, loading: list["asyncio.Future[Any]"]) -> None:
        done, _ = await asyncio.wait(loading, timeout=self._restart_timeout, return_when=asyncio.FIRST_COMPLETED)
        if not done:
            raise TimeoutError(f"no replica came back within {self._restart_timeout:g} s")


def copies_on(handle: ReplicaHandle, staged: StagedUpdate) -> dict[str, UpdateRefs]:
    return {handle.report["node"]: staged.copy} if staged.copy else {}
