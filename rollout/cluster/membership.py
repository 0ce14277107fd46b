"""Adding replicas to a group, keeping them up to date between its calls, and ending them."""

import asyncio
from collections.abc import Sequence
from typing import Any

from rollout.cluster.dispatcher import Dispatcher
from rollout.cluster.health import Phase, ReplicaHandle, ReplicaProcess, ReplicaSettings
from rollout.cluster.on_ray.metrics import Metrics
from rollout.cluster.protocols import ReplicaFactory, Reservation, spawn
from rollout.cluster.replica_set import ReplicaSet

_WATCH_SECONDS = 1.0
_REPORT_SECONDS = 10.0
_RETRY_SECONDS = 30.0  # the longest between tries to catch up, each of which holds up the group's changes


class Membership:
    """The owner of a group's replicas: it starts them, watches over them and frees their placement."""

    def __init__(self, replicas: ReplicaSet, dispatcher: Dispatcher, factory: ReplicaFactory, metrics: Metrics) -> None:
        self._replicas = replicas
        self._dispatcher = dispatcher
        self._factory = factory
        self._metrics = metrics
        self._roster = replicas.roster
        self._settings = ReplicaSettings(
            self._roster.timeouts, self._roster.check_identity, metrics.restarts.inc, self._changed
        )
        self._reservations: list[Reservation] = []
        self._warned_of: set[str] = set()
        self._background: list[asyncio.Future[None]] = []

    async def add(self, count: int, placement_group: Any, bundles: Sequence[int] | None) -> list[str]:
        """Add `count` replicas, all or none, and return the warnings that are new. The others serve meanwhile."""
        reservation = await self._factory.reserve(count, placement_group, bundles)
        self._reservations.append(reservation)
        existing = len(self._roster.handles)
        asleep = bool(self._replicas.depth.level or existing)
        added = [
            ReplicaHandle(index, place, self._settings, asleep, founder=not index)
            for index, place in enumerate(reservation.places, existing)
        ]
        try:
            await self._roster.until_loaded(added)
            if existing:  # a call that has no replica keeps `changing` until it finds one
                self._roster.joining += added
                self._roster.recount()
            await self._enlist(added)
        except BaseException:
            self._no_longer_joining(added)
            await asyncio.shield(spawn(self._end(added, [reservation])))
            raise
        notices = sorted({notice for handle in added for notice in handle.notices} - self._warned_of)
        self._warned_of.update(notices)
        return notices

    async def close(self) -> None:
        """End every replica and free its placement."""
        for task in self._background:
            task.cancel()
        await self._end(self._roster.handles, list(self._reservations))

    def show_gauges(self) -> None:
        """Set the metrics of versions and memory."""
        self._metrics.show(self._replicas.state, [handle.describe() for handle in self._roster.handles])

    def _changed(self, process: ReplicaProcess) -> None:
        self._roster.notify(process)
        self._dispatcher.pump()

    async def _enlist(self, added: Sequence[ReplicaHandle]) -> None:
        """Bring loaded replicas to the group's state, and make them members."""
        handles = self._roster.handles
        async with self._replicas.changing:
            if not handles:
                await self._replicas.initialise(added[0].process)
            await asyncio.gather(*(self._replicas.catch_up(handle.process) for handle in added))
            for handle in added:
                if handle.process.phase is not Phase.SERVING:
                    raise handle.error or RuntimeError(f"a new replica died as it caught up: {handle.process.cause}")
            if not handles:
                self._background.append(spawn(self._keep_reporting()))
            for handle in added:
                handle.index = len(handles)  # another call may have added some meanwhile
                handles.append(handle)
                self._background.append(spawn(self._keep_up_to_date(handle)))
            self._no_longer_joining(added)
        self._dispatcher.scheduler.replicas = len(handles)
        self._dispatcher.pump()

    def _no_longer_joining(self, added: Sequence[ReplicaHandle]) -> None:
        self._roster.joining = [handle for handle in self._roster.joining if handle not in added]
        self._roster.recount()

    async def _end(self, handles: Sequence[ReplicaHandle], reservations: Sequence[Reservation]) -> None:
        await asyncio.gather(*(handle.close() for handle in handles))
        for reservation in reservations:
            if reservation in self._reservations:
                self._reservations.remove(reservation)
                reservation.release()

    async def _keep_up_to_date(self, handle: ReplicaHandle) -> None:
        """Catch a replica up whenever it falls behind, without waiting for a request to need it."""
        pause = _WATCH_SECONDS
        while True:
            await asyncio.sleep(pause)
            if handle.process.phase is Phase.BEHIND:
                async with self._replicas.changing:
                    await self._replicas.catch_up(handle.process)
                self._dispatcher.pump()
            pause = min(2 * pause, _RETRY_SECONDS) if handle.error and not handle.failed else _WATCH_SECONDS

    async def _keep_reporting(self) -> None:
        """Refresh the idle replicas' reports and the gauges, for as long as the group runs."""
        while True:
            for process in self._roster.processes(Phase.SERVING):
                if not (process.busy or process.unresponsive):
                    spawn(process.refresh())
            for _ in range(round(_REPORT_SECONDS / _WATCH_SECONDS)):
                self.show_gauges()
                await asyncio.sleep(_WATCH_SECONDS)
