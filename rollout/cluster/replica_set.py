"""A group's replicas, and the state that all must have: bringing each to it, and changing it on all at once."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Collection, Container, Mapping, Sequence
from typing import Any, TypeVar

from rollout.backends.executor import check_identity
from rollout.cluster.health import Call, Phase, ReplicaHandle, ReplicaProcess, Timeouts
from rollout.cluster.protocols import ReplicaDied, StagedUpdate, StoredDraft, UpdateStore, spawn
from rollout.runtime.scheduler import ATTEMPTS
from rollout.runtime.state import SleepDepth, State
from rollout.runtime.updates import Deadline, UpdateStep
from weightsync import Receipt, UpdateError
from weightsync.on_ray.refs import TIMEOUT, StoreFull
from weightsync.update import AnyUpdate
from weightsync.weights.manifest import WeightsManifest
from weightsync.weights.update import WeightsRefs

T = TypeVar("T")


class Roster:
    def __init__(self, patience: Timeouts) -> None:
        self.handles: list[ReplicaHandle] = []
        self.joining: list[ReplicaHandle] = []  # loaded, and of use to a call that is waiting for a replica
        self.patience = patience
        self._identity: Mapping[str, str] | None = None
        self._changed = asyncio.Event()
        # Kept up as replicas change, so that handing out a task takes no look at all of them.
        self.serving: list[ReplicaProcess] = []
        self._places: dict[ReplicaProcess, int] = {}  # in `serving`
        self._maybe_free: set[int] = set()

    def lives(self, *phases: Phase) -> list[ReplicaProcess]:
        return [handle.life for handle in (*self.handles, *self.joining) if handle.life.phase in phases]

    def check_identity(self, found: Mapping[str, str]) -> None:
        """The first replica to load pins it."""
        if self._identity is None:
            self._identity = found
        check_identity(found, self._identity)

    def first_free(self, taken: Container[ReplicaProcess]) -> ReplicaProcess | None:
        """One that is passed over is not looked at again until `notify` names it."""
        while self._maybe_free:
            place = min(self._maybe_free)
            life = self.serving[place]
            if not (life.busy or life.unresponsive or life in taken):
                return life
            self._maybe_free.remove(place)
        return None

    def notify(self, life: ReplicaProcess) -> None:
        """That replica has changed."""
        self._changed.set()
        if (life.phase is Phase.SERVING) != (life in self._places):
            self.recount()
        elif life in self._places:
            self._maybe_free.add(self._places[life])

    def recount(self) -> None:
        """After a change to `handles` or `joining`."""
        self._changed.set()
        self.serving = self.lives(Phase.SERVING)
        self._places = {life: place for place, life in enumerate(self.serving)}
        self._maybe_free = set(self._places.values())

    async def until_loaded(self, added: Sequence[ReplicaHandle]) -> None:
        """Raises the first of their errors."""
        while not (errors := [one.error for one in added if one.error]) and any(one.loading for one in added):
            await self._next_change()
        if errors:
            raise errors[0]

    async def until_some(self, find: Callable[[], Awaitable[list[ReplicaProcess]]]) -> list[ReplicaProcess]:
        """While any replica is loading. Those that have failed get one more try, as the cause may have gone."""
        end, revived = asyncio.get_running_loop().time() + self.patience.start, False
        while not (lives := await find()):
            if not any(handle.loading for handle in self.handles):
                failed = [handle for handle in self.handles if handle.failed]
                if revived or not failed:
                    errors = (handle.error for handle in self.handles if handle.error)
                    raise RuntimeError(f"no replica can serve: {next(errors, 'the group is starting, or closed')}")
                revived = True
                for handle in failed:
                    handle.revive()
            try:
                async with asyncio.timeout_at(end):
                    await self._next_change()
            except TimeoutError:
                raise TimeoutError(f"no replica came back within {self.patience.start:g} s") from None
        return lives

    async def with_survivors(self, what: str, attempts: int, call: Callable[[ReplicaProcess], Awaitable[T]]) -> list[T]:
        """Put a change to the replicas. Any of them can refuse it, and one at least must live through it.

        If none is serving it goes to those that are behind, so that it can mend whatever keeps them there.
        """

        async def loaded() -> list[ReplicaProcess]:
            return self.lives(Phase.SERVING) or self.lives(Phase.BEHIND)

        for _ in range(attempts):
            lives = await self.until_some(loaded)
            if results := _unless_refused(await asyncio.gather(*map(call, lives), return_exceptions=True)):
                return results
        raise RuntimeError(
            f"every replica died during {what}, {attempts} times running, and nothing has changed; see their logs. "
            f"The last time: {lives[0].cause:.1000}"
        )

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


def _unless_refused(outcomes: list[Any]) -> list[Any]:
    """Those of the replicas that lived."""
    lived = [outcome for outcome in outcomes if not isinstance(outcome, ReplicaDied)]
    for outcome in lived:
        if isinstance(outcome, BaseException):
            raise outcome
    return lived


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
