"""The order of an engine's or a group's calls, and which samples go into each batch.

It reads no tensor, and has no thread or timer. Its driver asks for a barrier or task, runs it, and reports back.

    add -> queued -> begun, with its stack fixed -> its shares prepared -> its batches run -> ended
             ^  |
             waiting for wake or a version, if the call asked to wait
"""

import contextlib
import itertools
import logging
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lora import AdapterError
from rollout.errors import EngineAsleep, StaleVersion
from rollout.runtime import limits
from rollout.runtime.job import (
    Barrier,
    BatchTask,
    Job,
    Pools,
    PrepareTask,
    ShareState,
    Stage,
    Supply,
    Task,
    merged_task,
    size_to_fill,
)
from rollout.runtime.state import State
from rollout.runtime.work import BatchPlan, Stack
from weightsync import Receipt

logger = logging.getLogger(__name__)

ATTEMPTS = 4  # deaths after which some work is taken to be what kills replicas
_REFUSALS = (EngineAsleep, StaleVersion, AdapterError)


class Scheduler:
    """The queue of an engine's or a group's jobs and barriers, which hands out work as executors come free."""

    def __init__(self, state: State, max_batch_size: int | None) -> None:
        self.replicas = 1  # all of a group's, even while some are down, so that a fault never changes a batch
        self._state = state
        self._max_batch_size = max_batch_size
        self._queue: OrderedDict[Job | Barrier, None] = OrderedDict()
        self._waiting: dict[Job, None] = {}
        self._begun: dict[Job, int] = {}  # each with its turn
        self._turns = itertools.count()
        self._barrier: Barrier | None = None
        self._tasks: dict[Task, None] = {}
        # The rest follow from those. They keep a task's cost from growing with the queue or with the executors.
        self._offering: set[Job] = set()  # every begun job that has work to hand out, and some that turn out not to
        self._begun_pools = Pools()
        self._upcoming_pools: Pools | None = None  # made at first need after the barriers change
        self._barriers = 0  # queued or running
        self._batches = 0  # among the tasks

    @property
    def idle(self) -> bool:
        return not (self._queue or self._begun or self._barrier or self._tasks)

    @property
    def barrier(self) -> Barrier | None:
        """The barrier that is running, if any."""
        return self._barrier

    @property
    def needs_executor(self) -> bool:
        """Whether a job has begun, or could begin now."""
        return bool(self._begun) or (self._barrier is None and isinstance(self._front(), Job))

    def add(self, entry: Job | Barrier) -> None:
        """Queue a job or a barrier. If the queue is full, a job ends at once with an error."""
        self._state.calls += 1
        if isinstance(entry, Job) and len(self._queue) + len(self._waiting) >= limits.QUEUE:
            entry.on_end(
                RuntimeError(f"the queue is full, at {limits.QUEUE:,} requests; wait for some, or cancel them")
            )
        elif isinstance(entry, Job):
            self._queue[entry] = None
            if self._upcoming_pools and not self._barriers:
                self._pool(entry, self._upcoming_pools)
        else:
            self._add_barrier(entry)

    def cancel(self, entry: Job | Barrier, reason: BaseException) -> bool:
        """Cancel a job or a barrier. Return False if it has ended, or is a barrier that has begun.

        A job ends once no executor is working only for it.
        """
        if isinstance(entry, Barrier):
            if entry not in self._queue:
                return False
            del self._queue[entry]
            self._count_barriers(-1)
            entry.on_refused(reason)
        elif entry in self._begun:
            self._stop(entry, reason)
        elif entry in self._queue or entry in self._waiting:
            self._unqueue(entry)
            self._waiting.pop(entry, None)
            entry.on_end(reason)
        else:
            return False
        return True

    def entries(self) -> list[Job | Barrier]:
        """Return every job and barrier that could be cancelled."""
        return [*self._begun, *self._waiting, *self._queue]

    def expire(self, job: Job) -> None:
        """End a job's time to wait for wake or for its version."""
        job.patient = False
        if job in self._waiting:
            self._admit(job)

    def next_barrier(self) -> Barrier | None:
        """Return a barrier that may run now, if there is one. Call `end_barrier` after it."""
        if self._barrier:
            return None
        entry = self._front()
        if not isinstance(entry, Barrier) or (self._begun and not entry.overtakes):
            return None
        self._barrier = entry
        del self._queue[entry]
        return entry

    def end_barrier(self) -> None:
        """Record that the running barrier has ended.

        Waiting jobs that can now be served go first, so that none misses a wake that a sleep follows.
        """
        self._barrier = None
        self._count_barriers(-1)
        ready = [job for job in self._waiting if self._refusal(job) is None]
        for job in ready:
            del self._waiting[job]
        if ready:
            self._insert(self._leading_overtakers(), ready)

    def adapters_in_use(self) -> set[Receipt]:
        return {receipt for job in self._begun for receipt in job.stack.receipts}

    def unneeded_adapters(self) -> list[Receipt]:
        """Return the retired adapters that no running job uses."""
        retired = self._state.retired
        return [receipt for receipt in retired if not any(receipt in job.stack.receipts for job in self._begun)]

    def next_task(self, executors: int = 1) -> Task | None:
        """Return a task for a free executor, of the `executors` that are serving.

        Report how it ended with `prepared`, `finished`, `failed` or `lost`.
        """
        task = None
        for job in self._in_turn():
            task = task or self._task_for(job, executors)
        if task is None and self._barrier is None:
            entry = self._front()
            if isinstance(entry, Job):
                self._begin(entry)
                task = self._task_for(entry, executors)
        if task:
            self._tasks[task] = None
            self._batches += isinstance(task, BatchTask)
            self._update_offers(task.jobs)
        return task

    def prepared(self, task: PrepareTask, plan: BatchPlan, inputs: Mapping[int, Any]) -> None:
        """Record that a share has been prepared."""
        if not task.abandoned:
            task.share.prepared(plan, inputs)
        self._retire(task)

    def finished(self, task: BatchTask, results: Sequence[Any]) -> None:
        """Deliver a task's results, of which there is one for each of its work's rows."""
        for piece, result in zip(task.pieces, results, strict=True):
            if piece.share.job.id not in task.dropped:
                piece.share.job.receive(piece.run.places, result)
        self._retire(task)

    def failed(self, task: Task, error: BaseException) -> None:
        """Record a task's error. If several jobs shared it, each is tried again alone to find whose it is."""
        if len(task.jobs) == 1:
            self._stop(task.jobs[0], error)
        elif not task.abandoned:
            logger.warning("a batch of %d requests failed, so each now runs alone: %.500r", len(task.jobs), error)
            task.put_back()
        self._retire(task)

    def lost(self, task: Task, cause: str = "", *, inputs_too: bool = False) -> None:
        """Hand a task out again, as its executor died or, with `inputs_too`, what was prepared for it is gone."""
        task.put_back()
        for share, place in task.starts():
            if inputs_too and share.stage is Stage.READY:
                share.stage = Stage.UNPREPARED
            share.job.losses[place] += 1
            if share.job.losses[place] >= ATTEMPTS:
                message = f"replicas died, or lost their inputs, {ATTEMPTS} times during this generate; see their logs"
                self._stop(share.job, RuntimeError(f"{message}. The last time: {cause:.1000}"))
        self._retire(task)

    def interrupted(self) -> None:
        """Take back all running work, as the only executor was interrupted and will report none of it."""
        for task in list(self._tasks):
            task.put_back()
            self._retire(task)
        if self._barrier:
            self._barrier.on_refused(RuntimeError("the call was interrupted"))
            self.end_barrier()

    def fail_runnable(self, error: BaseException) -> None:
        """Fail the jobs whose turn it is, as no executor is left. The rest may get one once those have let go."""
        for job in list(self._begun or self._upcoming()):
            self.cancel(job, error)

    def progress(self, job: Job) -> float:
        return _progress(job, self._under_way())

    def describe(self) -> dict[str, Any]:
        """Return the scheduler's part of `status`: the queue's depth and the running requests."""
        under_way = self._under_way()
        running = [
            {
                "id": job.id,
                "version": job.stack.last.version if job.stack.last else None,
                "samples": len(job.call.samples),
                "finished": job.finished,
                "progress": _progress(job, under_way),
            }
            for job in self._begun
        ]
        queued = sum(isinstance(entry, Job) for entry in self._queue)
        return {"queue_depth": queued + len(self._waiting), "running": running}

    def _under_way(self) -> Mapping[Job, float]:
        """Return how many samples' worth of each job the running batches have done."""
        done: dict[Job, float] = defaultdict(float)
        for task in self._tasks:
            for piece in task.pieces if isinstance(task, BatchTask) else ():
                done[piece.share.job] += task.progress * len(piece.run.places)
        return done

    def _add_barrier(self, barrier: Barrier) -> None:
        self._count_barriers(1)
        if not barrier.overtakes:
            self._queue[barrier] = None
            return
        place = self._leading_overtakers()
        for at, other in enumerate(self._queue):
            if isinstance(other, Barrier) and other.adapter is not None:
                place = max(place, at + 1)
        self._insert(place, [barrier])

    def _count_barriers(self, more: int) -> None:
        """Change the count of barriers, and forget the upcoming jobs and their stacks, which barriers decide."""
        self._barriers += more
        self._upcoming_pools = None

    def _unqueue(self, job: Job) -> None:
        self._queue.pop(job, None)
        if self._upcoming_pools:
            self._upcoming_pools.discard(job)

    def _front(self) -> Job | Barrier | None:
        """Return the queue's first entry, after turning away the jobs there that cannot be served."""
        while self._queue:
            entry = next(iter(self._queue))
            if isinstance(entry, Barrier) or self._admit(entry):
                return entry
        return None

    def _admit(self, job: Job) -> bool:
        """Return whether a job can be served now. If it cannot, fail it or set it aside to wait."""
        error = self._refusal(job)
        if error is None:
            return True
        if isinstance(error, AdapterError) or not job.call.wait:
            self.cancel(job, error)
        elif job.patient:
            self._unqueue(job)
            self._waiting[job] = None
        else:
            self.cancel(job, type(error)(f"{error} (waited {job.call.wait:g} s)"))
        return False

    def _refusal(self, job: Job) -> Exception | None:
        try:
            self._stack_for(job)
        except _REFUSALS as error:
            return error.with_traceback(None)
        return None

    def _stack_for(self, job: Job) -> Stack:
        return self._state.resolve(job.call.scales, job.call.min_version)

    def _leading_overtakers(self) -> int:
        leading = itertools.takewhile(lambda entry: isinstance(entry, Barrier) and entry.overtakes, self._queue)
        return len(list(leading))

    def _insert(self, place: int, entries: Sequence[Job | Barrier]) -> None:
        ahead = list(itertools.islice(self._queue, place))
        for entry in reversed([*ahead, *entries]):
            self._queue[entry] = None
            self._queue.move_to_end(entry, last=False)

    def _upcoming(self) -> Iterator[Job]:
        """Yield the queued jobs that no barrier holds back."""
        for entry in () if self._barrier else self._queue:
            if isinstance(entry, Barrier):
                return
            yield entry

    def _pooled_upcoming(self) -> Pools:
        if self._upcoming_pools is None:
            self._upcoming_pools = Pools()
            for job in self._upcoming():
                self._pool(job, self._upcoming_pools)
        return self._upcoming_pools

    def _pool(self, job: Job, pools: Pools) -> None:
        with contextlib.suppress(*_REFUSALS):
            pools.count(job, self._stack_for(job))

    def _begin(self, job: Job) -> None:
        job.begin(self._stack_for(job), min(self.replicas, len(job.call.samples)), self._max_batch_size)
        self._begun[job] = next(self._turns)
        self._unqueue(job)

    def _update_offers(self, jobs: Sequence[Job]) -> None:
        """Recount what these jobs have to hand out. Call it after anything that changes that."""
        for job in jobs:
            offers = job in self._begun and job.unassigned > 0 and not job.error
            if offers:
                self._offering.add(job)
            else:
                self._offering.discard(job)
            if offers and not job.alone:
                self._begun_pools.count(job, job.stack)
            else:
                self._begun_pools.discard(job)

    def _in_turn(self) -> list[Job]:
        return sorted(self._offering, key=self._begun.__getitem__)

    def _task_for(self, job: Job, executors: int) -> Task | None:
        if share := job.first_at(Stage.UNPREPARED):
            return PrepareTask(share)
        share = job.first_at(Stage.READY)
        if share is None or share.plan is None:
            self._offering.discard(job)  # until one of its tasks ends
            return None
        if most := size_to_fill(share):
            return self._merged(share, most, executors)
        batches = [[share.take(share.plan.max_batch_size)]]
        while share.plan.phased and share.todo:
            batches.append([share.take(share.plan.max_batch_size)])
        return BatchTask(batches)

    def _merged(self, share: ShareState, most: int, executors: int) -> Task | None:
        job = share.job
        begun = self._begun_pools.like(job, job.stack)
        queued = self._pooled_upcoming().like(job, job.stack)
        offering = [other for other in self._in_turn() if other is not job and other in begun.jobs]
        supply = Supply(begun, queued, offering, executors=max(executors - self._batches, 1))
        return merged_task(share, most, supply, self._begin)

    def _stop(self, job: Job, reason: BaseException) -> None:
        if job.error or job not in self._begun:
            return
        job.error = reason
        for task in self._tasks:
            if job in task.jobs:
                task.dropped.add(job.id)
                task.on_drop()
        self._end_if_over([job])

    def _retire(self, task: Task) -> None:
        del self._tasks[task]
        self._batches -= isinstance(task, BatchTask)
        self._end_if_over(task.jobs)

    def _end_if_over(self, jobs: Sequence[Job]) -> None:
        self._update_offers(jobs)
        for job in jobs:
            stopping = job.error and any(task.abandoned and job in task.jobs for task in self._tasks)
            if job in self._begun and (job.complete or job.error) and not stopping:
                del self._begun[job]
                job.end()


def _progress(job: Job, under_way: Mapping[Job, float]) -> float:
    return (job.finished + under_way.get(job, 0.0)) / len(job.call.samples)
