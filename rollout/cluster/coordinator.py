"""The one place that orders a group's verbs and knows its versions. Only refs and receipts pass through it."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rollout.cluster.client import ReplicaDied, ReplicaFactory, Reservation
from rollout.cluster.dispatcher import Dispatcher
from rollout.cluster.handle import ReplicaHandle, raise_first
from rollout.cluster.metrics import Metrics
from rollout.cluster.replica_set import ReplicaSet
from rollout.cluster.sequencer import Sequencer, Stamp
from rollout.cluster.transaction import GroupTransaction
from rollout.errors import Cancelled, traceback_to_note
from rollout.runtime.batch import GenerateCall
from rollout.runtime.job import Job
from rollout.runtime.tasks import Barrier
from rollout.runtime.updates import Pushed, take_update
from weightsync import UpdateRefs
from weightsync.checkpoints import Checkpoints

_WATCH_SECONDS = 1.0
_STATUS_SECONDS = 2.0


@dataclass(frozen=True)
class GroupConfig:
    name: str
    launcher: str  # its Ray worker id
    checkpoints: Checkpoints | None = None
    max_batch_size: int | None = None
    batch_invariant: bool = False
    asleep: bool = False
    restart_timeout: float = 1800.0


class Coordinator:
    """A verb that takes a `stamp` joins the queue in the order in which its caller sent it.

    One that is cancelled returns a `Cancelled`, as Ray prints any error that is raised and never fetched.
    """

    def __init__(self, config: GroupConfig, factory: ReplicaFactory, metrics: Metrics | None = None) -> None:
        self._config = config
        self._factory = factory
        self._metrics = metrics or Metrics(config.name)
        self._replicas = ReplicaSet(config.checkpoints, config.asleep, config.restart_timeout)
        self._dispatcher = Dispatcher(self._replicas, config.max_batch_size, config.batch_invariant)
        self._sequencer = Sequencer()
        self._entries: dict[Stamp, Job | Barrier] = {}
        self._reservations: list[Reservation] = []
        self._watchers: list[asyncio.Future[None]] = []

    async def update_lora(
        self, stamp: Stamp, refs: UpdateRefs, rewind: bool, timeout: float, overtake: bool
    ) -> Pushed | Cancelled:
        async def push() -> Pushed:
            # The group ends with its launcher, so what that process published lasts as long as a copy of our own would.
            lasting = refs.owner == self._config.launcher
            in_use = self._dispatcher.scheduler.adapters_in_use
            transaction = GroupTransaction(self._replicas, refs, timeout, lasting, in_use)
            pushed = await take_update(transaction, self._replicas.state, rewind=rewind)
            self._metrics.update_bytes.inc(transaction.nbytes, {"adapter": pushed.receipt.name})
            self._report_gauges()
            return pushed

        return await self._change(stamp, "update_lora", push, refs.name, overtake)

    async def remove_lora(self, stamp: Stamp, name: str) -> Cancelled | None:
        return await self._change(stamp, "remove_lora", lambda: self._replicas.remove(name), name)

    async def sleep(self, stamp: Stamp, level: int, release_lora: bool) -> Cancelled | None:
        return await self._change(stamp, "sleep", lambda: self._replicas.sleep(level, release_lora))

    async def wake(self, stamp: Stamp) -> Cancelled | None:
        return await self._change(stamp, "wake", self._replicas.wake)

    async def generate(self, stamp: Stamp, call: GenerateCall) -> list[Any] | Cancelled:
        """A ref to each batch."""
        try:
            return [ref async for refs in self.stream(stamp, call) for ref in refs]
        except Cancelled as reason:
            return Cancelled(*reason.args)

    async def stream(self, stamp: Stamp, call: GenerateCall) -> AsyncIterator[list[Any]]:
        """Each batch's ref, in a list of one so that Ray passes it on and does not fetch it."""
        await self._sequencer.admit(stamp)
        parts: asyncio.Queue[Any] = asyncio.Queue()
        job = Job(call, parts.put_nowait, parts.put_nowait)
        with self._entered(stamp, "generate", job), self._patience(job):
            while (part := await _get_or_raise(parts)) is not None:
                yield [part]
        assert job.began is not None
        self._metrics.took("generate", time.monotonic() - job.began)

    async def cancel(self, stamp: Stamp) -> bool:
        await self._sequencer.admitted(stamp)
        entry = self._entries.get(stamp)
        return entry is not None and self._dispatcher.cancel(entry, Cancelled("the call was cancelled"))

    async def progress(self, stamp: Stamp) -> float:
        await self._briefly([self._dispatcher.refresh_progress()])
        job = self._entries.get(stamp)
        return self._dispatcher.scheduler.progress(job) if isinstance(job, Job) else 0.0

    async def status(self, stamp: Stamp) -> dict[str, Any]:
        """It does not queue. A replica that does not answer in time shows its last report."""
        await self._sequencer.admit(stamp)
        await self._briefly([*map(self._ask, self._replicas.serving()), self._dispatcher.refresh_progress()])
        replicas = [handle.describe() for handle in self._replicas.handles]
        sizes = dict.fromkeys(key for replica in replicas for key in replica if key.endswith("_bytes"))
        totals = {key: sum(replica.get(key, 0) for replica in replicas) for key in sizes}
        own = self._replicas.state.describe() | self._dispatcher.scheduler.describe()
        return {"name": self._config.name, **own, **totals, "replicas": replicas}

    async def add_replicas(self, stamp: Stamp, count: int, placement_group: Any, bundles: Sequence[int] | None) -> None:
        """The others go on serving while these load."""
        await self._sequencer.admit(stamp)
        reservation = await self._factory.reserve(count, placement_group, bundles)
        self._reservations.append(reservation)
        known = len(self._replicas.handles)
        asleep = self._config.asleep or known > 0
        added = [
            ReplicaHandle(known + at, place, asleep, self._metrics.restarts.inc, self._dispatcher.pump)
            for at, place in enumerate(reservation.places)
        ]
        try:
            await self._loaded(added)
            await self._enlist(added)
        except BaseException as error:
            self._metrics.refused("add_replicas", error)
            await asyncio.gather(*(handle.close() for handle in added))
            self._reservations.remove(reservation)
            reservation.release()
            raise

    async def actors(self) -> list[Any]:
        return [handle.client.actor for handle in self._replicas.handles]

    async def lifetime(self) -> None:
        """It never returns, so its caller hears of this actor's death."""
        await asyncio.sleep(math.inf)

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        self._dispatcher.stop(Cancelled("the engine group is closed"))
        await asyncio.gather(*(handle.close() for handle in self._replicas.handles))
        while self._reservations:
            self._reservations.pop().release()

    async def _change(
        self,
        stamp: Stamp,
        phase: str,
        change: Callable[[], Awaitable[Any]],
        adapter: str | None = None,
        overtakes: bool = False,
    ) -> Any:
        await self._sequencer.admit(stamp)
        ended: asyncio.Queue[Any] = asyncio.Queue()

        async def action() -> None:
            with self._metrics.timing(phase):
                ended.put_nowait(await change())

        try:
            with self._entered(stamp, phase, Barrier(action, ended.put_nowait, adapter, overtakes)):
                return await _get_or_raise(ended)
        except Cancelled as reason:
            return Cancelled(*reason.args)

    @contextlib.contextmanager
    def _entered(self, stamp: Stamp, phase: str, entry: Job | Barrier) -> Iterator[None]:
        """If Ray cancels the call, so is the entry, unless it is a change that has begun."""
        self._entries[stamp] = entry
        self._dispatcher.add(entry)
        try:
            yield
        except Exception as error:
            self._metrics.refused(phase, error)
            raise
        except BaseException:
            self._dispatcher.cancel(entry, Cancelled("the call was cancelled"))
            raise
        finally:
            del self._entries[stamp]

    @contextlib.contextmanager
    def _patience(self, job: Job) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if job.patient:
                stack.callback(
                    asyncio.get_running_loop().call_later(job.call.wait, self._dispatcher.expire, job).cancel
                )
            yield

    async def _loaded(self, added: Sequence[ReplicaHandle]) -> None:
        timeout = self._config.restart_timeout
        for loading in asyncio.as_completed([handle.loading for handle in added], timeout=timeout):
            try:
                await loading
            except TimeoutError:
                raise TimeoutError(f"the replicas did not start within {timeout:g} s") from None
            raise_first([handle.error for handle in added])

    async def _enlist(self, added: Sequence[ReplicaHandle]) -> None:
        replicas = self._replicas
        async with replicas.changing:
            first = not replicas.handles
            if first:
                await replicas.resume(added[0])
            await asyncio.gather(*map(replicas.catch_up, added))
            raise_first([handle.error for handle in added])
            replicas.handles += added
            self._dispatcher.scheduler.replicas = len(replicas.handles)
        duties = [*map(self._watch, added), *([self._keep_reporting()] if first else [])]
        self._watchers += map(self._dispatcher.spawn, duties)
        self._dispatcher.pump()

    async def _briefly(self, questions: Sequence[Any]) -> None:
        await asyncio.wait(map(self._dispatcher.spawn, questions), timeout=_STATUS_SECONDS)

    async def _ask(self, handle: ReplicaHandle) -> None:
        with contextlib.suppress(ReplicaDied):
            handle.report |= await handle.aside(lambda client: client.status())

    async def _watch(self, handle: ReplicaHandle) -> None:
        """Notice a death, and mend it, without waiting for the next call."""
        beats = 0
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            await self._dispatcher.mend(handle)
            if handle.serving and not handle.busy:
                with contextlib.suppress(Exception):
                    await (handle.aside(lambda client: client.ping()) if beats % 10 else self._ask(handle))
                beats += 1

    async def _keep_reporting(self) -> None:
        while True:
            self._report_gauges()
            await asyncio.sleep(_WATCH_SECONDS)

    def _report_gauges(self) -> None:
        """Ray drops a gauge that has not been set for a while, so these are set again and again."""
        for name, receipt in self._replicas.state.adapters.items():
            if receipt.version is not None:
                self._metrics.version.set(receipt.version, {"adapter": name})
        for handle in self._replicas.handles:
            for place in ("device", "host", "disk"):
                tags = {"replica": str(handle.index), "place": place}
                self._metrics.memory.set(handle.report.get(f"{place}_bytes", 0), tags)


async def _get_or_raise(outcomes: "asyncio.Queue[Any]") -> Any:
    """An error is left in none of the frames that it holds, as that cycle would keep their refs in the object store."""
    outcome = await outcomes.get()
    if not isinstance(outcome, BaseException):
        return outcome
    if outcome.__traceback__ and not hasattr(outcome, "__notes__"):
        traceback_to_note(outcome)
    try:
        raise outcome.with_traceback(None)
    finally:
        del outcome
