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
    """Make `layout` the current layout of tokens within this block."""
    token = ragged.set(layout)
    try:
        yield
    finally:
        ragged.reset(token)


def with_mask(text: Tensor, others: int) -> Ragged:
    """Return the layout for `text`, a mask of real tokens. It fits a batch as long as it, or `others` tokens longer."""
    runs = tuple(_runs(row) for row in text.tolist())
    joint = tuple((*own[:-1], own[-1] + others) for own in runs)
    return Ragged({text.shape[1]: runs, text.shape[1] + others: joint}, {})


def with_lengths(*, padded: Sequence[list[int]], joined: Sequence[list[int]]) -> Ragged:
    """Return the layout for lists that each have every sample's number of tokens, in one kind of tensor.

    Those `padded` apply to any batch as long as their longest, and those `joined` to any matrix as long as their sum.
    """
    runs: dict[int, Padding] = {}
    for lengths in padded:
        longest = max(lengths)
        if min(lengths) < longest:
            runs[longest] = tuple((length, longest - length, 0) for length in lengths)
    return Ragged(runs, {sum(lengths): tuple(lengths) for lengths in joined})


def padding_of(batch: Tensor) -> Padding | None:
    """Return each row's padding, if the current layout has any for a batch of this shape."""
    layout = ragged.get()
    padding = layout.padded.get(batch.shape[1]) if layout and batch.dim() > 2 else None
    return padding if padding and len(padding) == len(batch) else None


def joined_lengths(batch: Tensor) -> tuple[int, ...] | None:
    """Return each sample's number of tokens, if this is a matrix in which they follow one another."""
    layout = ragged.get()
    return layout.joined.get(len(batch)) if layout and batch.dim() == 2 else None


def real_tokens(padding: Padding) -> Tensor:
    """Return the mask of real tokens, as [B, tokens] bools on the host."""
    flags = [[place % 2 == 0 for place, run in enumerate(runs) for _ in range(run)] for runs in padding]
    return torch.tensor(flags, device="cpu")


def split(batch: Tensor) -> list[Tensor]:
    """Return each row as a batch of one, without padding, and with the strides and alignment of a new tensor."""
    samples = _joined_samples(batch)
    if samples:
        return [aligned(sample) for sample in samples]
    padding = padding_of(batch)
    if padding:
        pieces = (row.split(list(runs), 1)[::2] for row, runs in zip(batch.split(1), padding, strict=True))
        return [split_whole(torch.cat(real, 1))[0] for real in pieces]
    return split_whole(batch)


def split_whole(batch: Tensor) -> list[Tensor]:
    """Return each row as an aligned, contiguous batch of one, with any padding left in."""
    shape = (1, *batch.shape[1:])
    rows = batch.contiguous().view(len(batch), math.prod(batch.shape[1:])).unbind()
    return [aligned(row).view(shape) for row in rows]


def each(function: Callable[..., Tensor], *batches: Tensor, by: Callable[[Tensor], list[Tensor]] = split) -> Tensor:
    """Apply `function` to each row of the batches. Join the results, and pad them as the first batch is padded."""
    first = batches[0]
    if not first.numel():
        return function(*batches)
    results = [function(*operands) for operands in zip(*map(by, batches), strict=True)]
    padding = padding_of(first)
    if not padding:
        return torch.cat(results) if len(results) > 1 else results[0]
    pieces = []
    for row, runs in zip(results, padding, strict=True):
        for real, gap in zip(row.split(list(runs[::2]), 1), [*runs[1::2], 0], strict=True):
            pieces += [real, row.new_zeros(1, gap, *row.shape[2:])]
    return torch.cat(pieces, 1).view(*first.shape[:2], *results[0].shape[2:])


def can_fill(batch: Tensor) -> bool:
    """Return whether `fill` can take this batch: each row's real tokens must lie together, at its start."""
    return batch.dim() > 1 and batch.numel() > 0 and not any(any(runs[2::2]) for runs in padding_of(batch) or ())


def fill(function: Callable[..., Tensor], shape: Sequence[int], *batches: Tensor) -> Tensor:
    """Do as `each` does, with no copy of the result, for a function that has an `out`. Rows have no batch dimension."""
    result = batches[0].new_zeros(shape) if padding_of(batches[0]) else batches[0].new_empty(shape)
    for target, *operands in zip(*map(_real_parts, (result, *batches)), strict=True):
        operands = [aligned(row) for row in operands]
        if misalignment(target):
            target.copy_(function(*operands, out=torch.empty_like(target)))
        else:
            function(*operands, out=target)
    return result


def aligned(tensor: Tensor) -> Tensor:
    """Return the tensor, or a copy that starts where a new tensor would. Kernels are chosen by alignment too."""
    return tensor.clone() if misalignment(tensor) else tensor


def misalignment(tensor: Tensor) -> int:
    """Return how many bytes past the alignment of a new tensor this one starts."""
    return tensor.data_ptr() % (HOST_ALIGNMENT if tensor.is_cpu else DEVICE_ALIGNMENT)


def _joined_samples(batch: Tensor) -> Sequence[Tensor]:
    """Return each sample's tokens, if this is a matrix in which they follow one another, and else nothing."""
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
