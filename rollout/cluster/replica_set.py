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

logger = logging.getLogger(__name__)

T = TypeVar("T")
_DEPTH_ATTEMPTS = 2  # to sleep or to wake, as one death may be chance


class Roster:
    """A group's replicas: which of them serve, which are free, and ways to wait for some."""

    def __init__(self, timeouts: Timeouts) -> None:
        self.handles: list[ReplicaHandle] = []
        self.joining: list[ReplicaHandle] = []  # loaded, and of use to a call that is waiting for a replica
        self.timeouts = timeouts
        self._identity: Mapping[str, str] | None = None
        self._changed = asyncio.Event()
        # Kept up as replicas change, so that handing out a task takes no look at all of them.
        self.serving: list[ReplicaProcess] = []
        self._positions: dict[ReplicaProcess, int] = {}  # in `serving`
        self._maybe_free: set[int] = set()

    def processes(self, *phases: Phase) -> list[ReplicaProcess]:
        """Return the processes that are in these phases, with those of the replicas that are joining."""
        return [handle.process for handle in (*self.handles, *self.joining) if handle.process.phase in phases]

    def check_identity(self, identity: Mapping[str, str]) -> None:
        """Refuse a replica whose model differs from that of the first one to load."""
        if self._identity is None:
            self._identity = identity
        check_identity(identity, self._identity)

    def first_free(self, taken: Container[ReplicaProcess]) -> ReplicaProcess | None:
        """Return a serving replica that is free and not `taken`, or None.

        One that is passed over is not looked at again until `notify` names it.
        """
        while self._maybe_free:
            position = min(self._maybe_free)
            process = self.serving[position]
            if not (process.busy or process.unresponsive or process in taken):
                return process
            self._maybe_free.remove(position)
        return None

    def notify(self, process: ReplicaProcess) -> None:
        """Take note that a process has changed."""
        self._changed.set()
        if (process.phase is Phase.SERVING) != (process in self._positions):
            self.recount()
        elif process in self._positions:
            self._maybe_free.add(self._positions[process])

    def recount(self) -> None:
        """Rebuild `serving`, as is needed after a change to `handles` or `joining`."""
        self._changed.set()
        self.serving = self.processes(Phase.SERVING)
        self._positions = {process: position for position, process in enumerate(self.serving)}
        self._maybe_free = set(self._positions.values())

    async def until_loaded(self, added: Sequence[ReplicaHandle]) -> None:
        """Wait for these replicas to load, or raise the first of their errors."""
        while True:
            errors = [handle.error for handle in added if handle.error]
            if errors:
                raise errors[0]
            if not any(handle.loading for handle in added):
                return
            await self._next_change()

    async def until_some(self, find: Callable[[], Awaitable[list[ReplicaProcess]]]) -> list[ReplicaProcess]:
        """Return the first processes that `find` gives, waiting for as long as any replica is loading.

        Replicas that have failed get one more try, as the cause may have gone.
        """
        end = asyncio.get_running_loop().time() + self.timeouts.start
        revived = False
        while not (processes := await find()):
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
                raise TimeoutError(f"no replica came back within {self.timeouts.start:g} s") from None
        return processes

    async def with_survivors(self, what: str, attempts: int, call: Callable[[ReplicaProcess], Awaitable[T]]) -> list[T]:
        """Make a change on the replicas, and return the survivors' results. Any can refuse it, and one must survive.

        If none is serving it goes to those that are behind, so that it can mend whatever keeps them there.
        """

        async def loaded() -> list[ReplicaProcess]:
            return self.processes(Phase.SERVING) or self.processes(Phase.BEHIND)

        for _ in range(attempts):
            processes = await self.until_some(loaded)
            if results := _survivors_results(await asyncio.gather(*map(call, processes), return_exceptions=True)):
                return results
        raise RuntimeError(
            f"every replica died during {what}, {attempts} times running, and nothing has changed; see their logs. "
            f"The last time: {processes[0].cause:.1000}"
        )

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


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

    async def initialise(self, founder: ReplicaProcess) -> None:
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
        """Wait until a replica is serving, catching up those that are behind."""
        tried: list[ReplicaProcess] = []

        async def caught_up() -> list[ReplicaProcess]:
            while untried := [process for process in self.roster.processes(Phase.BEHIND) if process not in tried]:
                tried.extend(untried)
                await asyncio.gather(*map(self.catch_up, untried))
            return self.roster.processes(Phase.SERVING)

        await self.roster.until_some(caught_up)

    async def catch_up(self, process: ReplicaProcess) -> None:
        """Bring a replica that is behind to the group's state, from whatever state it is in.

        It may have missed any update of weights, so it takes the sum of them all.
        """
        if process.phase is not Phase.BEHIND:
            return
        depth = self.depth
        retired = list(self.state.retired)
        adapters = self.state.held()
        wanted = {receipt: self._copies[receipt] for receipt in (self.state.weights, *adapters) if receipt}
        try:
            if depth.level:
                await process.call(lambda client: client.set_depth(depth))
            await process.call(lambda client: client.remove_all_but({receipt.name for receipt in adapters}))
            for receipt, refs in wanted.items():
                await self._send(process, receipt, refs, retired)
            if not depth.level:
                await process.call(lambda client: client.set_depth(depth))
        except ReplicaDied:
            return
        except Exception as error:
            if process.error is None:
                logger.warning("a replica cannot catch up with the group: %.500r", error)
            process.error = error.with_traceback(None)
            return
        await process.refresh()
        if process.phase is Phase.BEHIND:
            process.error = None
            process.phase = Phase.SERVING
            process.has_served = True
            self.roster.notify(process)
            self._release_on([process])  # requests may have ended meanwhile

    async def stage(
        self, process: ReplicaProcess, number: int, refs: AnyUpdate, timeout: float, versioned: bool
    ) -> StagedUpdate:
        """Stage an update on one replica. An adapter is staged beside any work that is running."""
        aside = process.busy and not refs.is_weights  # nothing may run beside new weights
        timeout = min(timeout, self.roster.timeouts.step / 2)  # or it would be taken for stuck
        return await process.call(lambda client: client.stage(number, refs, timeout, versioned, aside), aside=aside)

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
        """Make `receipt` part of the group's state, with `kept` as the group's copy of it."""
        if displaced := self.state.displaced_by(receipt, in_use):
            del self._copies[displaced]
        self.state.record(receipt, in_use)
        self._copies[receipt] = kept

    def release(self, receipts: Sequence[Receipt]) -> None:
        """Free retired versions that no request needs any more."""
        for receipt in receipts:
            self.state.release(receipt)
            del self._copies[receipt]
        self._release_on(self.roster.processes(Phase.SERVING))

    async def remove(self, name: str) -> None:
        """Remove an adapter from the checkpoints, the state and the replicas."""
        receipt = self.state.named(name)
        if self.store.has_checkpoints:
            await self.store.remove(name)
        del self.state.adapters[name], self._copies[receipt]
        names = set(self.state.adapters)
        await _change_each(self.roster.processes(Phase.SERVING), lambda client: client.remove_all_but(names))

    async def set_depth(self, depth: SleepDepth) -> None:
        """Sleep or wake, on all the replicas or none."""
        asked: list[ReplicaProcess] = []

        def ask(process: ReplicaProcess) -> "asyncio.Future[None]":
            asked.append(process)
            return process.call(lambda client: client.set_depth(depth))

        try:
            await self.roster.with_survivors("sleep" if depth.level else "wake", _DEPTH_ATTEMPTS, ask)
        except Exception:
            await _change_each(asked, lambda client: client.set_depth(self.depth))
            raise
        self.depth, self.state.level = depth, depth.level
        if depth.level:  # the trainer is about to use the memory, of those that do not serve too
            behind = [process for process in self.roster.processes(Phase.BEHIND) if process not in asked]
            await _change_each(behind, lambda client: client.set_depth(depth))
            for process in self.roster.processes(Phase.DEAD):
                await process.gone.wait()

    async def _adopt(self, process: ReplicaProcess, refs: AnyUpdate, versioned: bool) -> None:
        """Record an adapter that the group starts with, once a replica has checked it by staging it."""
        number = next(self.numbers)
        staged = await self.stage(process, number, refs, TIMEOUT, versioned)
        await process.call(lambda client: client.discard(number))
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

    def _release_on(self, processes: Sequence[ReplicaProcess]) -> None:
        retired = list(self.state.retired)
        for process in processes:
            process.change(lambda client: client.release_all_but(retired))

    async def _send(
        self, process: ReplicaProcess, receipt: Receipt, refs: AnyUpdate, in_use: Collection[Receipt]
    ) -> None:
        number = next(self.numbers)
        versioned = receipt.version is not None
        try:
            await self.stage(process, number, refs, TIMEOUT, versioned)
        except UpdateError as error:
            await self.stage(process, number, await self._recover(receipt, error), TIMEOUT, versioned)
        await process.call(lambda client: client.commit(number, in_use))


class GroupTransaction:
    """An update's steps on all of a group's replicas. It is a `Transaction`."""

    def __init__(
        self, replicas: ReplicaSet, refs: AnyUpdate, deadline: Deadline, in_use: Callable[[], Collection[Receipt]]
    ) -> None:
        self.nbytes = 0
        self._replicas = replicas
        self._refs = refs
        self._deadline = deadline
        self._in_use = in_use
        self._number = next(replicas.numbers)
        self._processes: list[ReplicaProcess] = []
        self._draft: StoredDraft | None = None

    async def stage(self) -> Receipt:
        """Stage the update on the replicas. The group takes its own copy meanwhile, so that the publisher may die."""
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
        """Draft the checkpoint. A disk that hangs fails this push, and does not hold up the calls behind it."""
        if not self._replicas.store.has_checkpoints:
            return
        left = self._deadline.left
        step = self._replicas.roster.timeouts.step
        deadline_first = left is not None and left <= step
        try:
            async with asyncio.timeout(left if deadline_first else step):
                self._draft = await self._replicas.store.draft(self._stored, abandoned)
        except TimeoutError:
            late = UpdateError(f"nothing has changed: the checkpoint was not written in {step:g} s, the step_timeout")
            raise (self._deadline.expire() if deadline_first else None) or late from None

    async def commit(self) -> None:
        """Record the update, after which it stands. A replica that fails to commit must catch up before it serves."""
        if self._draft:
            await self._draft.publish()
        in_use = set(self._in_use())
        draft, self._draft = self._draft, None
        self._replicas.record(self._receipt, self._kept, in_use)
        tidying = [spawn(draft.tidy())] if draft else []
        await self._wait_until_deadline(self._on_each(lambda client: client.commit(self._number, in_use)) + tidying)

    async def discard(self) -> None:
        if self._draft:
            await self._draft.withdraw()
        await self._wait_until_deadline(self._on_each(lambda client: client.discard(self._number)))

    async def _stage_on(self, process: ReplicaProcess) -> StagedUpdate:
        self._deadline.enter(UpdateStep.STAGING)
        self._processes.append(process)
        return await self._replicas.stage(process, self._number, self._refs, self._deadline.to_fetch, True)

    def _on_each(self, call: Call[None]) -> list["asyncio.Future[Any]"]:
        """Make a change on each replica, and return the answers of the idle ones, to wait for.

        A busy one makes it before its next task.
        """
        changes = [(process.busy, process.change(call)) for process in self._processes]
        return [change for busy, change in changes if not busy]

    async def _wait_until_deadline(self, answers: list["asyncio.Future[Any]"]) -> None:
        if answers:
            await asyncio.wait(answers, timeout=self._deadline.left)


async def _change_each(processes: Sequence[ReplicaProcess], call: Call[None]) -> None:
    await asyncio.gather(*(process.change(call) for process in processes), return_exceptions=True)


def _survivors_results(outcomes: list[Any]) -> list[Any]:
    """Return the results of the replicas that survived, or raise the first error among them."""
    survived = [outcome for outcome in outcomes if not isinstance(outcome, ReplicaDied)]
    for outcome in survived:
        if isinstance(outcome, BaseException):
            raise outcome
    return survived
