"""An update's steps on all of a group's replicas."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from typing import Any

from rollout.cluster.background import spawn
from rollout.cluster.client import StagedUpdate, StoredDraft
from rollout.cluster.life import Call, Life
from rollout.cluster.replica_set import ReplicaSet
from rollout.runtime.deadline import Deadline, Step
from rollout.runtime.scheduler import ATTEMPTS
from weightsync import Receipt, UpdateError
from weightsync.update import AnyUpdate


class GroupTransaction:
    """A `Transaction`."""

    def __init__(
        self, replicas: ReplicaSet, refs: AnyUpdate, deadline: Deadline, in_use: Callable[[], Collection[Receipt]]
    ) -> None:
        self.nbytes = 0
        self._replicas, self._refs, self._deadline, self._in_use = replicas, refs, deadline, in_use
        self._number = next(replicas.numbers)
        self._lives: list[Life] = []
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
            self._deadline.enter(Step.STAGING)  # summing may copy a whole model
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

    async def _stage_on(self, life: Life) -> StagedUpdate:
        self._deadline.enter(Step.STAGING)
        self._lives.append(life)
        return await self._replicas.stage(life, self._number, self._refs, self._deadline.to_fetch, True)

    def _on_each(self, call: Call[None]) -> list["asyncio.Future[Any]"]:
        """The answers to wait for. A replica that is at work does it before its next task."""
        changes = [(life.busy, life.change(call)) for life in self._lives]
        return [change for busy, change in changes if not busy]

    async def _while_there_is_time(self, answers: list["asyncio.Future[Any]"]) -> None:
        if answers:
            await asyncio.wait(answers, timeout=self._deadline.left)
