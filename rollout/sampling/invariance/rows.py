"""Taking a batch apart into rows that look the same in any batch, and putting the results together again."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

HOST_ALIGNMENT, DEVICE_ALIGNMENT = 64, 256  # in bytes, of a new tensor
Runs = tuple[int, ...]  # so many real tokens, so many of padding, so many real...; the first and the last may be none
Padding = tuple[Runs, ...]  # for each row


@dataclasses.dataclass(frozen=True)
class Ragged:
    """Where the samples of one call of a model have their tokens. A tensor is known by its length."""

    padded: Mapping[int, Padding]  # by the length of a batch's second dimension
    joined: Mapping[int, tuple[int, ...]]  # each sample's tokens, by the length of a matrix that has them all
    kept: dict[Hashable, Any] = dataclasses.field(default_factory=dict)  # what has been worked out for these

    def key(self) -> Hashable:
        return tuple(self.padded.items()), tuple(self.joined.items())


ragged: ContextVar[Ragged | None] = ContextVar("ragged", default=None)


@contextlib.contextmanager
def laid_out(layout: Ragged | None) -> Iterator[None]:
    token = ragged.set(layout)
    try:
        yield
    finally:
        ragged.reset(token)


def with_mask(text: Tensor, others: int) -> Ragged:
    """`text` is a mask of real tokens. It applies to any batch as long as it, or as it and `others` tokens after it."""
    runs = tuple(_runs(row) for row in text.tolist())
    joint = tuple((*own[:-1], own[-1] + others) for own in runs)
    return Ragged({text.shape[1]: runs, text.shape[1] + others: joint}, {})


def with_lengths(*, padded: Sequence[list[int]], joined: Sequence[list[int]]) -> Ragged:
    """Each list has every sample's number of tokens, in one kind of tensor.

    Those `padded` apply to any batch as long as their longest, and those `joined` to any matrix as long as their sum.
    """
    unequal = [own for own in padded if min(own) < max(own)]
    runs = {max(own): tuple((length, max(own) - length, 0) for length in own) for own in unequal}
    return Ragged(runs, {sum(own): tuple(own) for own in joined})


def padding_of(batch: Tensor) -> Padding | None:
    layout = ragged.get()
    padding = layout.padded.get(batch.shape[1]) if layout and batch.dim() > 2 else None
    return padding if padding and len(padding) == len(batch) else None


def joined_lengths(batch: Tensor) -> tuple[int, ...] | None:
    """Each sample's number of tokens, if this is a matrix in which they follow one another."""
    layout = ragged.get()
    return layout.joined.get(len(batch)) if layout and batch.dim() == 2 else None


def real_tokens(padding: Padding) -> Tensor:
    """[B, tokens], bool, on the host."""
    flags = [[place % 2 == 0 for place, run in enumerate(runs) for _ in range(run)] for runs in padding]
    return torch.tensor(flags, device="cpu")


def split(batch: Tensor) -> list[Tensor]:
    """Each row as a batch of one, without padding, and with the strides and alignment of a new tensor."""
    if samples := _joined_samples(batch):
        return [aligned(sample) for sample in samples]
    if padding := padding_of(batch):
        pieces = (row.split(list(runs), 1)[::2] for row, runs in zip(batch.split(1), padding, strict=True))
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
        for real, gap in zip(row.split(list(runs[::2]), 1), [*runs[1::2], 0], strict=True):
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
        if misalignment(target):
            target.copy_(function(*own, out=torch.empty_like(target)))
        else:
            function(*own, out=target)
    return result


def aligned(tensor: Tensor) -> Tensor:
    """Itself, or a copy that starts where a new tensor would. Kernels are chosen by that too."""
    return tensor.clone() if misalignment(tensor) else tensor


def misalignment(tensor: Tensor) -> int:
    """In bytes."""
    return tensor.data_ptr() % (HOST_ALIGNMENT if tensor.is_cpu else DEVICE_ALIGNMENT)


def _joined_samples(batch: Tensor) -> Sequence[Tensor]:
    """Of a matrix in which samples' tokens follow one another, each sample's. Of any other tensor, none."""
    lengths = joined_lengths(batch)
    return batch.contiguous().split(list(lengths)) if lengths else ()


def _real_parts(batch: Tensor) -> Sequence[Tensor]:
    if samples := _joined_samples(batch):
        return samples
    rows = batch.contiguous().view(-1).view(batch.shape).unbind()
    padding = padding_of(batch)
    return [row[: runs[0]] for row, runs in zip(rows, padding, strict=True)] if padding else rows


def _runs(mask: list[bool]) -> Runs:
    runs = [len(list(run)) for _, run in itertools.groupby([True, *mask, True])]
    runs[0] -= 1
    runs[-1] -= 1
    return tuple(runs)
