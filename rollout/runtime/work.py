"""What a scheduler and an executor say to each other. It describes work, and has no tensors of that work."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from rollout.errors import Cancelled
from rollout.request import Request
from rollout.result.indexing import Ticket, check_samples
from rollout.result.policy import Applied, Scales
from rollout.runtime import limits
from weightsync import Receipt


def batches(items: Iterable[int], most: int | None, kind: Callable[[int], object]) -> Iterator[list[int]]:
    """Yield consecutive runs of items of one `kind`, each of at most `most`."""
    for _, alike in itertools.groupby(items, kind):
        run = list(alike)
        size = most or len(run)
        yield from (run[at : at + size] for at in range(0, len(run), size))


def shares(samples: range, replicas: int, most: int | None) -> list[range]:
    """Split samples into even, consecutive shares, at most one for each replica.

    If there are batches enough to go round, the shares' batches are those that one replica would run.
    """
    unit = most if most and len(samples) > most * (replicas - 1) else 1
    units = -(-len(samples) // unit)
    edges = [-(-units * number // replicas) * unit for number in range(replicas + 1)]
    slices = [samples[start:stop] for start, stop in itertools.pairwise(edges)]
    return [share for share in slices if share]


@dataclass(frozen=True)
class Stack:
    """Pushed adapters, each at one version and with its scale, in the order in which they are added."""

    entries: tuple[tuple[Receipt, float], ...] = ()
    restated: Scales = field(default_factory=Scales)  # what was said of the pipeline's own PEFT adapters

    @property
    def receipts(self) -> list[Receipt]:
        return [receipt for receipt, _ in self.entries]

    @property
    def last(self) -> Receipt | None:
        return self.entries[-1][0] if self.entries else None

    def applied(self) -> tuple[Applied, ...]:
        return tuple(Applied(receipt.name, receipt.version, receipt.digest, scale) for receipt, scale in self.entries)


@dataclass(frozen=True)
class GenerateCall:
    """A call of `generate` or `stream`, as far as a scheduler needs to know it."""

    request: Any  # in a group a ref, as it can hold embeddings
    samples: Sequence[int]
    ticket: Ticket
    group_size: int
    steps: int
    scales: Scales
    min_version: int | None
    merge_key: Hashable  # calls that differ in this cannot share a batch; whether others can, only the model knows
    wait: float = 0.0

    @classmethod
    def of(cls, request: Request, samples: Any) -> Self:
        """Check a request and the `samples` picked from it, and issue the call's ticket."""
        if not isinstance(request, Request):
            raise TypeError(f"expected a rollout.Request, got {type(request).__name__}")
        samples = check_samples(samples, request.size)
        limits.check_request(request, request.size if samples == range(request.size) else len(samples))
        return cls(
            request=request,
            samples=samples,
            ticket=Ticket.issue(request, samples),
            group_size=request.group_size,
            steps=request.steps,
            scales=request.scales,
            min_version=request.min_version,
            merge_key=_merge_key(request),
        )


def _merge_key(request: Request) -> Hashable:
    numbers = sorted((name, value) for name, value in (request.inputs or {}).items() if isinstance(value, int | float))
    sizes = request.steps, request.height, request.width
    return request.scales, request.guidance_scale, *sizes, *numbers


@dataclass(frozen=True)
class Share:
    """Some of a call's samples, to be made ready for denoising: all of them, or in a group one replica's part."""

    ticket: Ticket
    samples: Sequence[int]
    total: int  # how many the whole call has
    stack: Stack
    encoders: str | None = None  # the executor's key for the encoders' present weights and adapters

    def members(self, group_size: int) -> dict[int, list[int]]:
        """Return the wanted members of each group, with the groups in the order of their first samples."""
        by_group: dict[int, list[int]] = {}
        for sample in self.samples:
            by_group.setdefault(sample // group_size, []).append(sample % group_size)
        return by_group


@dataclass(frozen=True)
class BatchPlan:
    """How a prepared share may be cut into batches."""

    kinds: Mapping[int, Hashable]  # by group; a batch has one kind
    max_batch_size: int | None
    mergeable: bool = False  # its samples may share a batch with another call's
    phased: bool = False  # denoise all, then decode all: offloaded, each component then comes to the device once
    divisible: bool = True  # it may be cut anywhere to fill such a batch, as `replay` needs no batch intact


class BatchRows(NamedTuple):
    """One call's samples in one batch."""

    call: str
    start: int  # the place of the first among the call's samples
    samples: Sequence[int]
    group_size: int

    def identities(self) -> list[tuple[int, int]]:
        """Return each sample's group, and which member of that group it is."""
        return [divmod(sample, self.group_size) for sample in self.samples]


@dataclass(frozen=True)
class Work:
    """Batches to denoise and decode, under one stack."""

    batches: Sequence[Sequence[BatchRows]]
    stack: Stack

    @property
    def rows(self) -> list[BatchRows]:
        return [rows for batch in self.batches for rows in batch]


class Control:
    """The progress and cancellation of an executor's running task, which other threads read and write."""

    def __init__(self, calls: set[str], dropped: set[str], between_steps: Callable[[], None] | None = None) -> None:
        self.dropped = dropped  # calls whose samples are no longer wanted
        self.progress = 0.0  # the part of the denoising that is done
        self._calls = calls
        self._between_steps = between_steps

    def check(self) -> None:
        """Raise `Cancelled` if none of the work is wanted. An executor calls it before each step."""
        if self._between_steps:
            self._between_steps()
        if self._calls <= self.dropped:
            raise Cancelled("the request was cancelled")
