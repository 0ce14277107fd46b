"""Carrying out a scheduler's work on a group's replicas: each task goes to whichever is free."""

import asyncio
import contextlib
from typing import Any

from rollout.cluster.health import ReplicaProcess
from rollout.cluster.protocols import InputLost, ReplicaClient, ReplicaDied, spawn
from rollout.cluster.replica_set import ReplicaSet
from rollout.runtime.job import MERGED_SAMPLES, Barrier, BatchTask, Job, PrepareTask, Task
from rollout.runtime.scheduler import Scheduler

# Small requests that were sent together arrive one by one. An idle group that could merge them waits for a lull.
_LULL_SECONDS = 0.01
_GATHER_SECONDS = 0.1


class Dispatcher:
    """A scheduler, and the loop that hands its tasks to free replicas and reports their results back."""

    def __init__(self, replicas: ReplicaSet, max_batch_size: int | None, merges: bool) -> None:
        self.scheduler = Scheduler(replicas.state, max_batch_size)
        self._replicas = replicas
        self._merge_below = (max_batch_size or MERGED_SAMPLES) if merges else 0
        # Each replica's task and its number. It stays here until reported, as that decides what the replica does next.
        self._running: dict[ReplicaProcess, tuple[Task, int]] = {}
        self._finding_replica: asyncio.Future[None] | None = None
        self._gathering: tuple[asyncio.TimerHandle, float] | None = None  # and the time at which it must end

    def add(self, entry: Job | Barrier) -> None:
        """Queue a request or a change."""
        if isinstance(entry, Job) and len(entry.call.samples) < self._merge_below:
            self._gather()
        self.scheduler.add(entry)
        self.pump()

    def cancel(self, entry: Job | Barrier, reason: BaseException) -> bool:
        """Cancel a request or a change, and return whether that was in time."""
        cancelled = self.scheduler.cancel(entry, reason)
        self.pump()
        return cancelled

    def expire(self, job: Job) -> None:
        """Tell the scheduler that a request's `wait` has run out."""
        self.scheduler.expire(job)
        self.pump()

    def pump(self) -> None:
        """Start whatever can start. Called after anything that could change that."""
        scheduler = self.scheduler
        if unneeded := scheduler.unneeded_adapters():
            self._replicas.release(unneeded)
        if barrier := scheduler.next_barrier():
            spawn(self._run_barrier(barrier))
        if self._gathering:
            return
        roster = self._replicas.roster
        while scheduler.needs_executor:
            process = roster.first_free(self._running)
            if process is None:
                break
            task = scheduler.next_task(len(roster.serving))
            if task is None:
                break
            self._start(task, process)
        if not roster.serving and self._finding_replica is None and scheduler.needs_executor:
            self._finding_replica = spawn(self._find_a_replica())

    async def refresh_progress(self) -> None:
        """Ask each busy replica how far its task has got."""

        async def ask(process: ReplicaProcess, task: Task, number: int) -> None:
            with contextlib.suppress(Exception):
                task.progress = await process.call(lambda client: client.progress(number), aside=True)

        await asyncio.gather(*(ask(process, task, number) for process, (task, number) in self._running.items()))

    def stop(self, reason: BaseException) -> None:
        """Cancel everything in the queue."""
        for entry in self.scheduler.entries():
            self.scheduler.cancel(entry, reason)

    async def _run_barrier(self, barrier: Barrier) -> None:
        try:
            async with self._replicas.changing:
                barrier.on_done(await barrier.action())
        except Exception as error:
            barrier.on_refused(error)
        finally:
            self.scheduler.end_barrier()
            self.pump()

    def _start(self, task: Task, process: ReplicaProcess) -> None:
        number = next(self._replicas.numbers)
        self._running[process] = task, number
        task.on_drop = lambda: process.call(lambda client: client.drop(number, set(task.dropped)), aside=True)
        answer = process.call(lambda client: _execute(client, number, task))
        answer.add_done_callback(lambda _: self._report(process, answer))

    def _report(self, process: ReplicaProcess, answer: "asyncio.Future[Any]") -> None:
        task, _ = self._running.pop(process)
        self._replicas.roster.notify(process)
        task.on_drop = lambda: None  # it refers to the task
        error = answer.exception()
        if isinstance(error, ReplicaDied | InputLost):
            self.scheduler.lost(task, str(error), inputs_too=isinstance(error, InputLost))
        elif error:
            self.scheduler.failed(task, error)
        elif isinstance(task, PrepareTask):
            self.scheduler.prepared(task, *answer.result())
        elif isinstance(task, BatchTask):
            self.scheduler.finished(task, answer.result())
        self.pump()

    async def _find_a_replica(self) -> None:
        try:
            async with self._replicas.changing:
                await self._replicas.at_least_one()
        except Exception as error:
            self.scheduler.fail_runnable(error)
        finally:
            self._finding_replica = None
            self.pump()

    def _gather(self) -> None:
        """Hold tasks back until a lull, if the group is idle or is doing so already."""
        loop = asyncio.get_running_loop()
        if self._gathering:
            timer, deadline = self._gathering
            timer.cancel()
        elif self.scheduler.idle:
            deadline = loop.time() + _GATHER_SECONDS
        else:
            return
        self._gathering = loop.call_at(min(loop.time() + _LULL_SECONDS, deadline), self._end_gathering), deadline

    def _end_gathering(self) -> None:
        self._gathering = None
        self.pump()


async def _execute(client: ReplicaClient, number: int, task: Task) -> Any:
    if isinstance(task, PrepareTask):
        call = task.share.job.call
        return await client.prepare(number, call.request, task.share_to_prepare, call.group_size)
    assert isinstance(task, BatchTask)
    return await client.run(number, task.work, task.inputs)
