"""Jobs by what they could share a batch with, so that filling a batch takes no look at all the others."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable

from rollout.runtime.job import Job
from rollout.runtime.stack import Stack


class Pool:
    """Jobs of one likeness under one stack, oldest first, with the samples that each has left to hand out."""

    def __init__(self) -> None:
        self.jobs: OrderedDict[Job, int] = OrderedDict()
        self.samples = 0


class Pools:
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
