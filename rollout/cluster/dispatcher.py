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
    def __init__(self, replicas: ReplicaSet, max_batch_size: int | None, merges: bool) -> None:
        self.scheduler = Scheduler(replicas.state, max_batch_size)
        self._replicas = replicas
        self._small = (max_batch_size or MERGED_SAMPLES) if merges else 0
        self._running: dict[ReplicaProcess, tuple[Task, int]] = {}  # until reported, as that decides what it does next
        self._rescue: asyncio.Future[None] | None = None
        self._gathering: tuple[asyncio.TimerHandle, float] | None = None  # and the time at which it must end

    def add(self, entry: Job | Barrier) -> None:
        if isinstance(entry, Job) and len(entry.call.samples) < self._small:
            self._gather()
        self.scheduler.add(entry)
        self.pump()

    def cancel(self, entry: Job | Barrier, reason: BaseException) -> bool:
        cancelled = self.scheduler.cancel(entry, reason)
        self.pump()
        return cancelled

    def expire(self, job: Job) -> None:
        self.scheduler.expire(job)
        self.pump()

    def pump(self) -> None:
        """Start whatever can start. Called after anything that could change that."""
        scheduler = self.scheduler
        if unneeded := scheduler.unneeded_adapters():
            self._replicas.release(unneeded)
        if barrier := scheduler.next_barrier():
            spawn(self._pass(barrier))
        if self._gathering:
            return
        roster = self._replicas.roster
        while scheduler.needs_executor and (life := roster.first_free(self._running)):
            task = scheduler.next_task(len(roster.serving))
            if task is None:
                break
            self._start(task, life)
        if not roster.serving and self._rescue is None and scheduler.needs_executor:
            self._rescue = spawn(self._find_a_replica())

    async def refresh_progress(self) -> None:
        async def ask(life: ReplicaProcess, task: Task, number: int) -> None:
            with contextlib.suppress(Exception):
                task.progress = await life.call(lambda client: client.progress(number), aside=True)

        await asyncio.gather(*(ask(life, *what) for life, what in self._running.items()))

    def stop(self, reason: BaseException) -> None:
        for entry in self.scheduler.entries():
            self.scheduler.cancel(entry, reason)

    async def _pass(self, barrier: Barrier) -> None:
        try:
            async with self._replicas.changing:
                barrier.on_done(await barrier.action())
        except Exception as error:
            barrier.on_refused(error)
        finally:
            self.scheduler.end_barrier()
            self.pump()

    def _start(self, task: Task, life: ReplicaProcess) -> None:
        number = next(self._replicas.numbers)
        self._running[life] = task, number
        task.on_drop = lambda: life.call(lambda client: client.drop(number, set(task.dropped)), aside=True)
        answer = life.call(lambda client: _execute(client, number, task))
        answer.add_done_callback(lambda _: self._report(life, answer))

    def _report(self, life: ReplicaProcess, answer: "asyncio.Future[Any]") -> None:
        task, _ = self._running.pop(life)
        self._replicas.roster.notify(life)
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
            self._rescue = None
            self.pump()

    def _gather(self) -> None:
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
