"""Filling one job's short batch with other jobs' samples."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from rollout.runtime.job import BatchTask, Job, PrepareTask, ShareState, Stage, Task
from rollout.runtime.stack import Stack

MERGED_SAMPLES = 64  # with no max_batch_size, the most to which other calls fill a batch
_PREPARED_BATCHES = 4  # how many batches' worth of requests are prepared in the search for ones to share a batch with


class Pool:
    """Jobs of one likeness under one stack, oldest first, with the samples that each has left to hand out."""

    def __init__(self) -> None:
        self.jobs: OrderedDict[Job, int] = OrderedDict()
        self.samples = 0


class Pools:
    """Jobs by what they could share a batch with, so that filling a batch takes no look at all the others."""

    def __init__(self) -> None:
        self._pools: weakref.WeakValueDictionary[Hashable, Pool] = weakref.WeakValueDictionary()
        self._pool_of: dict[Job, Pool] = {}  # so a pool lasts as long as it has a job

    def like(self, job: Job, stack: Stack) -> Pool:
        """The one that it is in, or would be."""
        return self._pool_of.get(job) or self._pools.setdefault((job.call.likeness, stack), Pool())

    def count(self, job: Job, stack: Stack) -> None:
        """Add it, or bring its samples up to date."""
        self._pool_of[job] = pool = self.like(job, stack)
        pool.samples += job.unassigned - pool.jobs.get(job, 0)
        pool.jobs[job] = job.unassigned

    def discard(self, job: Job) -> None:
        if pool := self._pool_of.pop(job, None):
            pool.samples -= pool.jobs.pop(job)


class Supply(NamedTuple):
    """The jobs that are like one job."""

    begun: Pool
    queued: Pool
    offering: Sequence[Job]  # the others among the begun that have work to hand out, in turn
    executors: int  # that have no batch


def size_to_fill(share: ShareState) -> int | None:
    """The size to which others may fill its next batch, if they may."""
    plan = share.plan
    if plan is None or not plan.mergeable or share.job.alone or (plan.phased and len(share.todo) > 1):
        return None
    most = plan.max_batch_size or MERGED_SAMPLES
    return most if len(share.todo[0].places) < most else None


def next_task(share: ShareState, most: int, supply: Supply, begin: Callable[[Job], None]) -> Task | None:
    """A batch that starts with `share`'s next samples, or a step towards one. None while another executor takes one."""
    job, run = share.job, share.todo[0]
    begun, queued, offering, executors = supply
    # One executor does not take what would have kept another busy.
    room = min(most, -(-(begun.samples + queued.samples) // executors)) - len(run.places)

    ready = [other.first_at(Stage.READY) for other in offering]
    alike = [other for other in ready if other and other.can_join(run.kind, room)]
    if sum(len(other.todo[0].places) for other in alike) < room:
        for other in offering:
            if unprepared := other.first_at(Stage.UNPREPARED):
                return PrepareTask(unprepared)
        if queued.jobs and begun.samples - job.unassigned < _PREPARED_BATCHES * most:
            begin(oldest := next(iter(queued.jobs)))
            return PrepareTask(oldest.shares[0])
        small = (other for other in begun.jobs if other is not job and other.unassigned < most)
        if any(other.first_at(Stage.PREPARING) for other in small):
            return None
    pieces = [share.take(None)]
    for companion in alike:
        if companion.can_join(run.kind, room):
            pieces.append(companion.take(room))
            room -= len(pieces[-1].run.places)
    return BatchTask([pieces])
