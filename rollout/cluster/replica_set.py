"""The state that every replica must have: bringing each replica to it, and changing it on all of them or none."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any

from rollout.cluster.background import spawn
from rollout.cluster.client import ReplicaDied, StagedUpdate, StoredDraft, UpdateStore
from rollout.cluster.life import Call, Phase, ReplicaProcess
from rollout.cluster.roster import Roster
from rollout.runtime.scheduler import ATTEMPTS
from rollout.runtime.state import SleepDepth, State
from rollout.runtime.updates import Deadline, UpdateStep
from weightsync import Receipt, UpdateError
from weightsync.refs import TIMEOUT, StoreFull
from weightsync.update import AnyUpdate
from weightsync.weights.manifest import WeightsManifest
from weightsync.weights.update import WeightsRefs

logger = logging.getLogger(__name__)

_DEPTH_ATTEMPTS = 2  # one death may be chance


class ReplicaSet:
    """A group's state, and its own copy of each version.

    Its coroutines are awaited only while holding `changing`, so the state cannot change under them.
    """

    def __init__(self, roster: Roster, store: UpdateStore, asleep: bool) -> None:
        self.roster, self.store = roster, store
        self.state = State()
        self.state.level = int(asleep)
        self.depth = SleepDepth(int(asleep))
        self.changing = asyncio.Lock()
        self.numbers = itertools.count()  # for staged updates and for tasks
        # The group's own copy of all that it serves, for replicas that catch up. Of weights it is the updates' sum.
        self._copies: dict[Receipt, AnyUpdate] = {}

    async def found(self, founder: ReplicaProcess) -> None:
        """Learn what the group starts with: its pipeline's own adapters, `lora_path`, and then the checkpoints."""
        self.state.loaded = founder.report.get("loaded_adapters", [])
        if update := await founder.call(lambda client: client.starting_adapter()):
            await self._adopt(founder, await self.store.keep(update, TIMEOUT), versioned=False)
        if self.store.has_checkpoints:
            for refs in await self.store.resume(await founder.call(lambda client: client.base_record())):
                if isinstance(refs, WeightsRefs):  # they are verified as the replicas catch up
                    self.record(WeightsManifest.decode(refs.manifest).receipt, refs, ())
                else:
                    await self._adopt(founder, refs, versioned=True)

    async def at_least_one(self) -> None:
        """Returns once a replica is serving."""
        tried: list[ReplicaProcess] = []

        async def caught_up() -> list[ReplicaProcess]:
            while untried := [life for life in self.roster.lives(Phase.BEHIND) if life not in tried]:
                tried.extend(untried)
                await asyncio.gather(*map(self.catch_up, untried))
            return self.roster.lives(Phase.SERVING)

        await self.roster.until_some(caught_up)

    async def catch_up(self, life: ReplicaProcess) -> None:
        """From whatever state it is in. It may have missed any update of weights, so it takes their whole sum."""
        if life.phase is not Phase.BEHIND:
            return
        depth, retired = self.depth, list(self.state.retired)
        adapters = self.state.held()
        wanted = {receipt: self._copies[receipt] for receipt in (self.state.weights, *adapters) if receipt}
        try:
            if depth.level:
                await life.call(lambda client: client.set_depth(depth))
            await life.call(lambda client: client.remove_all_but({receipt.name for receipt in adapters}))
            for receipt, refs in wanted.items():
                await self._send(life, receipt, refs, retired)
            if not depth.level:
                await life.call(lambda client: client.set_depth(depth))
        except ReplicaDied:
            return
        except Exception as error:
            if life.error is None:
                logger.warning("a replica cannot catch up with the group: %.500r", error)
            life.error = error.with_traceback(None)
            return
        await life.refresh()
        if life.phase is Phase.BEHIND:
            life.error, life.phase, life.has_served = None, Phase.SERVING, True
            self.roster.notify(life)
            self._release_on([life])  # requests may have ended meanwhile

    async def stage(
        self, life: ReplicaProcess, number: int, refs: AnyUpdate, timeout: float, versioned: bool
    ) -> StagedUpdate:
        aside = life.busy and not refs.is_weights  # nothing may run beside new weights
        timeout = min(timeout, self.roster.patience.step / 2)  # or it would be taken for stuck
        return await life.call(lambda client: client.stage(number, refs, timeout, versioned, aside), aside=aside)

    async def weights_after(self, update: AnyUpdate) -> AnyUpdate:
        """Return the sum of the weights that the group will have if `update` is committed."""
        served = self.state.weights
        if served is None:
            return await self.store.added([update])
        try:
            return await self.store.added([self._copies[served], update])
        except StoreFull:
            raise
        except UpdateError as error:
            return await self.store.added([await self._recover(served, error), update])

    def record(self, receipt: Receipt, kept: AnyUpdate, in_use: Collection[Receipt]) -> None:
        if displaced := self.state.displaced_by(receipt, in_use):
            del self._copies[displaced]
        self.state.record(receipt, in_use)
        self._copies[receipt] = kept

    def release(self, receipts: Sequence[Receipt]) -> None:
        """Retired versions that no request needs any more."""
        for receipt in receipts:
            self.state.release(receipt)
            del self._copies[receipt]
        self._release_on(self.roster.lives(Phase.SERVING))

    async def remove(self, name: str) -> None:
        receipt = self.state.named(name)
        if self.store.has_checkpoints:
            await self.store.remove(name)
        del self.state.adapters[name], self._copies[receipt]
        names = set(self.state.adapters)
        await _change_each(self.roster.lives(Phase.SERVING), lambda client: client.remove_all_but(names))

    async def set_depth(self, depth: SleepDepth) -> None:
        """On all the replicas or none."""
        asked: list[ReplicaProcess] = []

        def ask(life: ReplicaProcess) -> "asyncio.Future[None]":
            asked.append(life)
            return life.call(lambda client: client.set_depth(depth))

        try:
            await self.roster.with_survivors("sleep" if depth.level else "wake", _DEPTH_ATTEMPTS, ask)
        except Exception:
            await _change_each(asked, lambda client: client.set_depth(self.depth))
            raise
        self.depth, self.state.level = depth, depth.level
        if depth.level:  # the trainer is about to use the memory, of those that do not serve too
            behind = [life for life in self.roster.lives(Phase.BEHIND) if life not in asked]
            await _change_each(behind, lambda client: client.set_depth(depth))
            for life in self.roster.lives(Phase.DEAD):
                await life.gone.wait()

    async def _adopt(self, life: ReplicaProcess, refs: AnyUpdate, versioned: bool) -> None:
        number = next(self.numbers)
        staged = await self.stage(life, number, refs, TIMEOUT, versioned)
        await life.call(lambda client: client.discard(number))
        self.record(staged.receipt, refs, ())

    async def _recover(self, receipt: Receipt, error: UpdateError) -> AnyUpdate:
        """Read a copy back from the checkpoints, after it has failed with `error`."""
        stored = None
        if receipt.version is not None and self.store.has_checkpoints:
            stored = await self.store.newest(receipt)
        if stored is None or (stored.version, stored.digest) != (receipt.version, receipt.digest):
            what = "all the weights that have been updated" if receipt.is_weights else repr(receipt.name)
            raise UpdateError(f"the next push of {what} will mend the group: {error}") from None
        if receipt in self._copies:
            self._copies[receipt] = stored
        return stored

    def _release_on(self, lives: Sequence[ReplicaProcess]) -> None:
        retired = list(self.state.retired)
        for life in lives:
            life.change(lambda client: client.release_all_but(retired))

    async def _send(self, life: ReplicaProcess, receipt: Receipt, refs: AnyUpdate, in_use: Collection[Receipt]) -> None:
        number, versioned = next(self.numbers), receipt.version is not None
        try:
            await self.stage(life, number, refs, TIMEOUT, versioned)
        except UpdateError as error:
            await self.stage(life, number, await self._recover(receipt, error), TIMEOUT, versioned)
        await life.call(lambda client: client.commit(number, in_use))


async def _change_each(lives: Sequence[ReplicaProcess], call: Call[None]) -> None:
    await asyncio.gather(*(life.change(call) for life in lives), return_exceptions=True)


class GroupTransaction:
    """An update's steps on all of a group's replicas. It is a `Transaction`."""

    def __init__(
        self, replicas: ReplicaSet, refs: AnyUpdate, deadline: Deadline, in_use: Callable[[], Collection[Receipt]]
    ) -> None:
        self.nbytes = 0
        self._replicas, self._refs, self._deadline, self._in_use = replicas, refs, deadline, in_use
        self._number = next(replicas.numbers)
        self._lives: list[ReplicaProcess] = []
        self._draft: StoredDraft | None = None

    async def stage(self) -> Receipt:
        """The group takes its own copy meanwhile, so that the publisher may die."""
        what = f"the push of {self._refs.header.title}"
        staged, kept = await asyncio.gather(
            self._replicas.roster.with_survivors(what, ATTEMPTS, self._stage_on),
            self._replicas.store.keep(self._refs, self._deadline.to_fetch),
            return_exceptions=True,
        )
        if isinstance(staged, BaseException):
            raise staged
        if isinstance(kept, BaseException):
            raise kept
        self._receipt, self.nbytes, names = staged[0]
        self._stored = self._kept = kept.renamed(names)
        if kept.is_weights:
            self._deadline.enter(UpdateStep.STAGING)  # summing may copy a whole model
            self._kept = await self._replicas.weights_after(self._stored)
        return self._receipt

    async def store(self, abandoned: Sequence[str]) -> None:
        """A disk that hangs fails this push, and does not hold up the calls behind it."""
        if not self._replicas.store.has_checkpoints:
            return
        left, step = self._deadline.left, self._replicas.roster.patience.step
        own = left is not None and left <= step
        try:
            async with asyncio.timeout(left if own else step):
                self._draft = await self._replicas.store.draft(self._stored, abandoned)
        except TimeoutError:
            late = UpdateError(f"nothing has changed: the checkpoint was not written in {step:g} s, the step_timeout")
            raise (self._deadline.expire() if own else None) or late from None

    async def commit(self) -> None:
        """Once it is recorded it stands: a replica that fails to commit serves nothing until it has caught up."""
        if self._draft:
            await self._draft.publish()
        draft, self._draft, in_use = self._draft, None, set(self._in_use())
        self._replicas.record(self._receipt, self._kept, in_use)
        tidying = [spawn(draft.tidy())] if draft else []
        await self._while_there_is_time(self._on_each(lambda client: client.commit(self._number, in_use)) + tidying)

    async def discard(self) -> None:
        if self._draft:
            await self._draft.withdraw()
        await self._while_there_is_time(self._on_each(lambda client: client.discard(self._number)))

    async def _stage_on(self, life: ReplicaProcess) -> StagedUpdate:
        self._deadline.enter(UpdateStep.STAGING)
        self._lives.append(life)
        return await self._replicas.stage(life, self._number, self._refs, self._deadline.to_fetch, True)

    def _on_each(self, call: Call[None]) -> list["asyncio.Future[Any]"]:
        """The answers to wait for. A replica that is at work does it before its next task."""
        changes = [(life.busy, life.change(call)) for life in self._lives]
        return [change for busy, change in changes if not busy]

    async def _while_there_is_time(self, answers: list["asyncio.Future[Any]"]) -> None:
        if answers:
            await asyncio.wait(answers, timeout=self._deadline.left)
