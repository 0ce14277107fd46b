"""Telling one request's groups from another's, through fetching in parts, slicing and concatenation."""

import bisect
import dataclasses
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from PIL.Image import Image

from rollout.request import Request
from rollout.sampling.spec import Conditioning, Sample


class Ticket(NamedTuple):
    """What one call of `generate` stamps on its samples."""

    call: str  # tells its batches from another call's
    origin: str  # tells its groups from another request's

    @classmethod
    def issue(cls, request: Request, samples: Sequence[int]) -> "Ticket":
        """The parts of a request know each other by what it asks for, as any process may have fetched them."""
        call = uuid.uuid4().hex
        if len(set(samples)) == request.size:
            return cls(call, call)
        asked = {name: value for name, value in vars(request).items() if name != "min_version"}
        if isinstance(request.adapter, Mapping):  # its order counts
            asked["adapter"] = tuple(request.adapter.items())
        return cls(call, xxhash.xxh3_128_hexdigest(repr(frozen(asked)).encode()))


def relabelled(samples: Sequence[Sample]) -> list[Sample]:
    """Each request keeps its labels, unless an earlier one has any of them: then it goes on from the highest.

    A request takes up a label for each of its prompts, present or not, so ranks that hold other parts of it agree.
    """
    offsets: dict[str, int] = {}
    counts: dict[str, int] = {}
    for sample in samples:
        offsets.setdefault(sample.origin, sample.label - sample.group)
        counts[sample.origin] = max(counts.get(sample.origin, 0), sample.groups)
    taken: list[tuple[int, int]] = []  # each request's (start, stop), in order
    for origin, count in counts.items():
        below = bisect.bisect_left(taken, (offsets[origin] + count,))  # how many start before this one stops
        if below and taken[below - 1][1] > offsets[origin]:
            offsets[origin] = taken[-1][1]
        bisect.insort(taken, (offsets[origin], offsets[origin] + count))
    conditionings: dict[tuple[str, int], Conditioning | None] = {}  # each batch from a replica brings its own copy
    return [
        dataclasses.replace(
            sample,
            label=offsets[sample.origin] + sample.group,
            conditioning=conditionings.setdefault((sample.call, sample.group), sample.conditioning),
        )
        for sample in samples
    ]


def frozen(value: Any) -> Any:
    """A hashable value that is equal, and has the same repr, wherever `value` has the same contents."""
    if isinstance(value, Mapping):
        return tuple((name, frozen(item)) for name, item in sorted(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(frozen, value))
    if isinstance(value, Image):
        return value.mode, value.size, xxhash.xxh3_128_digest(value.tobytes() + bytes(value.getpalette() or ()))
    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return str(value.dtype), tuple(value.shape), xxhash.xxh3_128_digest(data.data)
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, xxhash.xxh3_128_digest(value.tobytes())
    return value
