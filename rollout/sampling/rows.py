"""Taking a batch apart into rows that look the same in any batch, and putting the results together again."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import MappingProxyType

import torch
from torch import Tensor

Runs = list[int]  # so many real tokens, so many of padding, so many real...; the first and the last may be none
_padding: ContextVar[Mapping[int, list[Runs]]] = ContextVar("padding", default=MappingProxyType({}))
_joined: ContextVar[Mapping[int, list[int]]] = ContextVar("joined", default=MappingProxyType({}))


@contextlib.contextmanager
def leaving_out_padding(text: Tensor, others: int) -> Iterator[None]:
    """`text` is a mask of real tokens. It applies to any batch as long as it, or as it and `others` tokens after it."""
    runs = [_runs(row) for row in text.tolist()]
    joint = [[*own[:-1], own[-1] + others] for own in runs]
    token = _padding.set({text.shape[1]: runs, text.shape[1] + others: joint})
    try:
        yield
    finally:
        _padding.reset(token)


@contextlib.contextmanager
def of_lengths(*, padded: Sequence[list[int]], joined: Sequence[list[int]]) -> Iterator[None]:
    """Each list has every sample's number of tokens, in one kind of tensor.

    Those `padded` apply to any batch as long as their longest, and those `joined` to any matrix as long as their sum.
    """
    runs = {max(own): [[length, max(own) - length, 0] for length in own] for own in padded if min(own) < max(own)}
    padding, joining = _padding.set(runs), _joined.set({sum(own): own for own in joined})
    try:
        yield
    finally:
        _padding.reset(padding)
        _joined.reset(joining)


def padding_of(batch: Tensor) -> list[Runs] | None:
    padding = _padding.get().get(batch.shape[1]) if batch.dim() > 2 else None
    return padding if padding and len(padding) == len(batch) else None


def split(batch: Tensor) -> list[Tensor]:
    """Each row as a batch of one, without padding, and with the strides and alignment of a new tensor."""
    if samples := _joined_samples(batch):
        return [aligned(sample) for sample in samples]
    if padding := padding_of(batch):
        pieces = (row.split(runs, 1)[::2] for row, runs in zip(batch.split(1), padding, strict=True))
        return [split_whole(torch.cat(real, 1))[0] for real in pieces]
    return split_whole(batch)


def split_whole(batch: Tensor) -> list[Tensor]:
    shape = (1, *batch.shape[1:])
    rows = batch.contiguous().view(len(batch), math.prod(batch.shape[1:])).unbind()
    return [aligned(row).view(shape) for row in rows]


def each(function: Callable[..., Tensor], *batches: Tensor, by: Callable[[Tensor], list[Tensor]] = split) -> Tensor:
    """`function` of each row of the batches, joined, and padded as the first is."""
    first = batches[0]
    if not first.numel():
        return function(*batches)
    results = [function(*own) for own in zip(*map(by, batches), strict=True)]
    if not (padding := padding_of(first)):
        return torch.cat(results) if len(results) > 1 else results[0]
    pieces = []
    for row, runs in zip(results, padding, strict=True):
        for real, gap in zip(row.split(runs[::2], 1), [*runs[1::2], 0], strict=True):
            pieces += [real, row.new_zeros(1, gap, *row.shape[2:])]
    return torch.cat(pieces, 1).view(*first.shape[:2], *results[0].shape[2:])


def can_fill(batch: Tensor) -> bool:
    """Whether each row's real tokens lie together, at its start."""
    return batch.dim() > 1 and batch.numel() > 0 and not any(any(runs[2::2]) for runs in padding_of(batch) or ())


def fill(function: Callable[..., Tensor], shape: Sequence[int], *batches: Tensor) -> Tensor:
    """As `each`, but with no copy of the result, for a function that has an `out`. Rows have no batch dimension."""
    result = batches[0].new_zeros(shape) if padding_of(batches[0]) else batches[0].new_empty(shape)
    for target, *own in zip(*map(_real_parts, (result, *batches)), strict=True):
        own = [aligned(row) for row in own]
        if _is_aligned(target):
            function(*own, out=target)
        else:
            target.copy_(function(*own, out=torch.empty_like(target)))
    return result


def aligned(tensor: Tensor) -> Tensor:
    """Itself, or a copy that starts where a new tensor would. Kernels are chosen by that too."""
    return tensor if _is_aligned(tensor) else tensor.clone()


def _joined_samples(batch: Tensor) -> Sequence[Tensor]:
    """Of a matrix in which samples' tokens follow one another, each sample's. Of any other tensor, none."""
    lengths = _joined.get().get(len(batch)) if batch.dim() == 2 else None
    return batch.contiguous().split(lengths) if lengths else ()


def _real_parts(batch: Tensor) -> Sequence[Tensor]:
    if samples := _joined_samples(batch):
        return samples
    rows = batch.contiguous().view(-1).view(batch.shape).unbind()
    padding = padding_of(batch)
    return [row[: runs[0]] for row, runs in zip(rows, padding, strict=True)] if padding else rows


def _is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % (64 if tensor.is_cpu else 256) == 0


def _runs(mask: list[bool]) -> Runs:
    runs = [len(list(run)) for _, run in itertools.groupby([True, *mask, True])]
    runs[0] -= 1
    runs[-1] -= 1
    return runs
