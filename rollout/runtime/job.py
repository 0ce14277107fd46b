"""What a scheduler queues and hands out, and how one job's short batch is filled with other jobs' samples.

A `Job` is a request, with the samples that are still to do, and a `Barrier` is a call that changes the state.
A `Task` is the part of some jobs that one executor does next.
"""

import itertools
import time
import weakref
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from rollout.runtime.work import BatchPlan, BatchRows, GenerateCall, Share, Stack, Work, shares

MERGED_SAMPLES = 64  # with no max_batch_size, the most to which other calls fill a batch
_PREPARED_BATCHES = 4  # how many batches' worth of requests are prepared in the search for ones to share a batch with


class Stage(Enum):
    """How far a share is from being ready to denoise."""

    UNPREPARED = auto()
    PREPARING = auto()
    READY = auto()


class Run(NamedTuple):
    """Consecutive places among a call's samples, all of one kind."""

    places: range
    kind: Hashable


@dataclass(eq=False)
class ShareState:
    """A share of a job's samples, with how far it is prepared and the runs that are still to hand out."""

    job: "Job"
    places: range
    stage: Stage = Stage.UNPREPARED
    plan: BatchPlan | None = None
    inputs: Mapping[int, Any] = field(default_factory=dict)  # by group: what preparing gave, or a ref to it
    todo: deque[Run] = field(default_factory=deque)

    def describe(self) -> Share:
        call = self.job.call
        samples = call.samples[self.places.start : self.places.stop]
        return Share(call.ticket, samples, len(call.samples), self.job.stack)

    def prepared(self, plan: BatchPlan, inputs: Mapping[int, Any]) -> None:
        """Record what preparing gave, and cut the share into runs."""
        if self.plan is None:  # if it has one, its inputs were lost and some of it may be done
            start = self.places.start
            for kind, alike in itertools.groupby(self.places, lambda place: plan.kinds[self.job.group_at(place)]):
                stop = start + len(list(alike))
                self.todo.append(Run(range(start, stop), kind))
                start = stop
        self.stage, self.plan, self.inputs = Stage.READY, plan, inputs

    def can_join(self, kind: Hashable, room: int) -> bool:
        """Return whether its next samples can go into another call's batch, which has `room` for more."""
        if not (self.plan and self.plan.mergeable) or self.todo[0].kind != kind:
            return False
        return room >= (1 if self.plan.divisible else len(self.todo[0].places))

    def take(self, most: int | None) -> "JobPart":
        """Hand out up to `most` samples from the front."""
        places, kind = self.todo.popleft()
        taken = places[:most]
        rest = places[len(taken) :]
        if rest:
            self.todo.appendleft(Run(rest, kind))
        self.job.unassigned -= len(taken)
        return JobPart(self, Run(taken, kind))


class JobPart(NamedTuple):
    """A job's part in one batch."""

    share: ShareState
    run: Run

    def rows(self) -> BatchRows:
        call, places = self.share.job.call, self.run.places
        return BatchRows(call.ticket.call, places.start, call.samples[places.start : places.stop], call.group_size)

    def inputs(self) -> list[Any]:
        return [self.share.inputs[self.share.job.group_at(place)] for place in self.run.places]

    def put_back(self) -> None:
        """Return the samples to their share as a run of their own, so that they are done again in the same batch."""
        self.share.todo = deque(sorted([*self.share.todo, self.run], key=lambda run: run.places.start))
        self.share.job.unassigned += len(self.run.places)


class Job:
    """One request in a scheduler, from when it is queued until it ends.

    `on_part` gets each batch's result in sample order; then `on_end` gets the error, if there was one.
    """

    def __init__(
        self, call: GenerateCall, on_part: Callable[[Any], None], on_end: Callable[[BaseException | None], None]
    ) -> None:
        self.call = call
        self.id = call.ticket.call
        self.on_end = on_end
        self.patient = call.wait > 0  # it waits for wake and for its version, rather than fail
        self.stack = Stack()
        self.began: float | None = None
        self.shares: list[ShareState] = []
        self.unassigned = len(call.samples)
        self.finished = 0
        self.alone = False  # a batch that it shared has failed
        self.losses: Counter[int] = Counter()  # how often the work that starts at each place has been lost
        self.error: BaseException | None = None
        self._on_part = on_part
        self._delivered = 0
        self._early: dict[int, tuple[int, Any]] = {}

    @property
    def complete(self) -> bool:
        return self._delivered == len(self.call.samples)

    def group_at(self, place: int) -> int:
        return self.call.samples[place] // self.call.group_size

    def begin(self, stack: Stack, replicas: int, max_batch_size: int | None) -> None:
        """Fix the job's stack of adapters, and split its samples into shares."""
        self.stack, self.began = stack, time.monotonic()
        cut = shares(range(len(self.call.samples)), replicas, max_batch_size)
        self.shares = [ShareState(self, places) for places in cut]

    def first_at(self, stage: Stage) -> ShareState | None:
        """Return the first share at that stage with anything left to do."""
        for share in self.shares:
            if share.stage is stage and (share.plan is None or share.todo):
                return share
        return None

    def receive(self, places: range, result: Any) -> None:
        """Take one batch's result, and deliver all the results that are now in order."""
        self.finished += len(places)
        self._early[places.start] = places.stop, result
        while self._delivered in self._early:
            self._delivered, ready = self._early.pop(self._delivered)
            self._on_part(ready)

    def end(self) -> None:
        """Call `on_end`, and drop what the shares hold, as they and the job form a reference cycle."""
        error, self.error = self.error, None
        for share in self.shares:
            share.inputs = {}
        self.shares, self._early = [], {}
        self.on_end(error)


@dataclass(eq=False)
class Barrier:
    """A call that changes the state. It runs after the requests that came before it, and before those that follow.

    One that `overtakes` runs beside the requests that have begun. It waits for every earlier push or removal, which is
    a barrier that names an `adapter` or the weights, so that no request meets a pairing that the trainer never had.
    `on_done` gets what `action` returns; if that raises or never runs, `on_refused` gets the reason.
    """

    action: Callable[[], Any]
    on_done: Callable[[Any], None]
    on_refused: Callable[[BaseException], None]
    adapter: str | None = None
    overtakes: bool = False


class Task(ABC):
    """One executor's work until it is free again."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = list(dict.fromkeys(jobs))
        self.dropped: set[str] = set()  # those of them that have been cancelled, or have failed elsewhere
        self.on_drop: Callable[[], object] = lambda: None
        self.progress = 0.0

    @property
    def abandoned(self) -> bool:
        """Whether all of its jobs have been dropped."""
        return len(self.dropped) == len(self.jobs)

    @abstractmethod
    def starts(self) -> list[tuple[ShareState, int]]:
        """Return the share and the place at which each of its parts begins."""

    @abstractmethod
    def put_back(self) -> None:
        """Undo the handing out of this task. Jobs that shared it run alone from then on."""


class PrepareTask(Task):
    """A task that checks a share against the model, and encodes its prompts."""

    def __init__(self, share: ShareState) -> None:
        super().__init__([share.job])
        self.share = share
        self.share_to_prepare = share.describe()
        share.stage = Stage.PREPARING

    def starts(self) -> list[tuple[ShareState, int]]:
        return [(self.share, self.share.places.start)]

    def put_back(self) -> None:
        self.share.stage = Stage.UNPREPARED


class BatchTask(Task):
    """A task that denoises and decodes one or more batches."""

    def __init__(self, batches: Sequence[Sequence[JobPart]]) -> None:
        self.pieces = [piece for batch in batches for piece in batch]
        super().__init__([piece.share.job for piece in self.pieces])
        rows = [[piece.rows() for piece in batch] for batch in batches]
        self.work = Work(rows, self.jobs[0].stack)
        distinct = {id(inputs): inputs for piece in self.pieces for inputs in piece.inputs()}
        self.inputs = list(distinct.values())

    def starts(self) -> list[tuple[ShareState, int]]:
        return [(piece.share, piece.run.places.start) for piece in self.pieces]

    def put_back(self) -> None:
        for piece in self.pieces:
            piece.put_back()
        for job in self.jobs:
            job.alone = job.alone or len(self.jobs) > 1


class Pool:
    """Jobs of one merge key under one stack, oldest first, with the samples that each has left to hand out."""

    def __init__(self) -> None:
        self.jobs: OrderedDict[Job, int] = OrderedDict()
        self.samples = 0


class Pools:
    """Jobs by what they could share a batch with, so that filling a batch takes no look at all the others."""

    def __init__(self) -> None:
        self._pools: weakref.WeakValueDictionary[Hashable, Pool] = weakref.WeakValueDictionary()
        self._pool_of: dict[Job, Pool] = {}  # so a pool lasts as long as it has a job

    def like(self, job: Job, stack: Stack) -> Pool:
        """Return the pool that a job is in, or would be in."""
        return self._pool_of.get(job) or self._pools.setdefault((job.call.merge_key, stack), Pool())

    def count(self, job: Job, stack: Stack) -> None:
        """Add a job to its pool, or bring its count of samples up to date."""
        self._pool_of[job] = pool = self.like(job, stack)
        pool.samples += job.unassigned - pool.jobs.get(job, 0)
        pool.jobs[job] = job.unassigned

    def discard(self, job: Job) -> None:
        if pool := self._pool_of.pop(job, None):
            pool.samples -= pool.jobs.pop(job)


class Supply(NamedTuple):
    """The jobs that could fill one job's batch, and the executors that could take them."""

    begun: Pool
    queued: Pool
    offering: Sequence[Job]  # the others among the begun that have work to hand out, in turn
    executors: int  # that have no batch


def size_to_fill(share: ShareState) -> int | None:
    """Return the size to which other jobs may fill a share's next batch, or None if they may not."""
    plan = share.plan
    if plan is None or not plan.mergeable or share.job.alone or (plan.phased and len(share.todo) > 1):
        return None
    most = plan.max_batch_size or MERGED_SAMPLES
    return most if len(share.todo[0].places) < most else None


def merged_task(share: ShareState, most: int, supply: Supply, begin: Callable[[Job], None]) -> Task | None:
    """Return a batch that starts with `share`'s next samples, or a task that prepares another job to fill it.

    Return None while another executor is preparing such a job.
    """
    job, run = share.job, share.todo[0]
    begun, queued, offering, executors = supply
    # One executor does not take what would have kept another busy.
    even_split = -(-(begun.samples + queued.samples) // executors)
    room = min(most, even_split) - len(run.places)

    ready = [other.first_at(Stage.READY) for other in offering]
    alike = [other for other in ready if other and other.can_join(run.kind, room)]
    if sum(len(other.todo[0].places) for other in alike) < room:
        for other in offering:
            if unprepared := other.first_at(Stage.UNPREPARED):
                return PrepareTask(unprepared)
        if queued.jobs and begun.samples - job.unassigned < _PREPARED_BATCHES * most:
            oldest = next(iter(queued.jobs))
            begin(oldest)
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
